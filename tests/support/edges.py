"""Which test takes each built-in edge that the fuzzer's first 300 seeds do not. `tests/edges.txt` lists them."""

from collections import defaultdict
from contextlib import contextmanager
from functools import cache
from unittest import mock

from helpers import ROOT

from kvratchet.fsm.entity_store import EntityStore


def text_of(machine, before, event, after):
    return f"{machine} {before} -{event}-> {after}"


@cache
def listed():
    """Return the edges that each test or seed must take, by the test's id or by `seed N`."""
    edges = defaultdict(set)
    for line in (ROOT / "tests/edges.txt").read_text().splitlines():
        edge, _, taker = line.partition(": ")
        edges[taker].add(edge)
    return dict(edges)


@contextmanager
def recording():
    """Collect the edges that are taken in this process inside the block."""
    taken, step = set(), EntityStore.step

    def record(store, key, event, now, seq):
        row, before, after = result = step(store, key, event, now, seq)
        if row.targets:
            taken.add(text_of(store.name, before.state, type(event).__name__, after.state))
        return result

    with mock.patch.object(EntityStore, "step", record):
        yield taken
