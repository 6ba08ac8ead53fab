"""Hypothesis strategies for a world's faults and requests. Each shrinks towards fewer and simpler ones."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

from hypothesis import strategies as st

from ..faults import (
    Cancel,
    Crash,
    DamageDisk,
    FailLog,
    FailWrites,
    Fault,
    FaultPlan,
    Hang,
    HoldGil,
    Partition,
    Pause,
    Shutdown,
    Skew,
    SlowWrites,
)
from ..traces.trace import Arrival

_OPTIONS: dict[type[Fault], dict[str, list[Any]]] = {
    SlowWrites: {"by_s": [1.0, 10.0, 60.0]},
    FailWrites: {"land_after_s": [None, 1.0, 10.0]},
    Cancel: {"share": [1.0, 0.5]},
    Partition: {"direction": ["both", "in", "out"]},
    Pause: {},
    HoldGil: {},
    Hang: {},
    Crash: {"lose_log_tail": [False, True]},
    Shutdown: {},
    Skew: {"by_s": [7200.0, -7200.0]},
    FailLog: {},
    DamageDisk: {"share": [1.0, 0.5]},
}
"""For each kind of fault, the values of its own fields."""


def _instants(within_s: float) -> st.SearchStrategy[float]:
    """Return a strategy for 21 evenly spaced times from 0 to `within_s`."""
    return st.integers(0, 20).map(lambda step: step * within_s / 20)


def _faults(kind: type[Fault], nodes: Sequence[str], within_s: float) -> st.SearchStrategy[Fault]:
    """Return a strategy for one kind of fault.

    It draws the duration and the options as one choice, because Hypothesis deletes only short runs of choices.
    """
    options: dict[str, list[Any]] = {"for_s": [1.0, 10.0, 70.0], **_OPTIONS[kind]}
    variants = [dict(zip(options, values, strict=True)) for values in product(*options.values())]

    # With `builds`, a failure's report would show a call of this function, and not a fault that can be pasted.
    @st.composite
    def fault(draw: st.DrawFn) -> Fault:
        node, at_s = draw(st.sampled_from(nodes)), draw(_instants(within_s))
        return kind(nodes=(node,), at_s=at_s, **draw(st.sampled_from(variants)))

    return fault()


def fault_plans(
    nodes: Sequence[str], *, kinds: Iterable[type[Fault]] | None = None, within_s: float = 2.0, max_faults: int = 4
) -> st.SearchStrategy[FaultPlan]:
    """Return a strategy for a `FaultPlan` with lost, repeated and delayed messages, and faults on nodes.

    Every fault ends, after at most 70 s. Give the test `@settings(deadline=None)`, because a world may take longer to
    run than Hypothesis allows by default. A plan shrinks towards fewer faults.

    Args:
        nodes: The names of the nodes that faults may affect.
        kinds: The classes of fault to draw. By default, all but `FailLog`, under which a loop has to expect `LogError`.
        within_s: Faults begin within this many seconds of the start.
        max_faults: The most faults in one plan.

    Raises:
        ValueError: `nodes` is empty, or is a single string.
        TypeError: An entry of `kinds` is not a class of fault.
    """
    if isinstance(nodes, str) or not nodes:
        raise ValueError(f"nodes must be a list of names, not {nodes!r}")
    chosen = [kind for kind in _OPTIONS if kind is not FailLog] if kinds is None else list(kinds)
    if unknown := [kind for kind in chosen if kind not in _OPTIONS]:
        raise TypeError(f"kinds lists classes such as Crash, not {unknown[0]!r}")
    faults = st.one_of([_faults(kind, nodes, within_s) for kind in chosen])
    share = st.sampled_from([0.0, 0.05, 0.3])
    return st.builds(
        FaultPlan,
        drop=share,
        duplicate=share,
        delay=share,
        max_delay_s=st.sampled_from([1.0, 10.0]),
        faults=st.lists(faults, max_size=max_faults if chosen else 0).map(tuple),
    )


def workloads(
    *, max_requests: int = 6, max_tokens: int = 64, block_tokens: int = 16, within_s: float = 2.0
) -> st.SearchStrategy[list[Arrival]]:
    """Return a strategy for a list of requests in order of time, some of which share a prefix.

    Each request has `time_s`, `prompt_tokens`, `output_tokens` and `block_hashes`. A list shrinks towards fewer and
    larger requests, since it takes fewer large ones to use up a pool.

    Args:
        max_requests: The most requests in one list. There is at least one.
        max_tokens: The most tokens in a prompt, and in an answer.
        block_tokens: How many tokens each block hash covers.
        within_s: Requests arrive within this many seconds of the start.

    Raises:
        ValueError: `max_requests`, `max_tokens` or `block_tokens` is below 1.
    """
    if min(max_requests, max_tokens, block_tokens) < 1:
        raise ValueError("max_requests, max_tokens and block_tokens must be at least 1")

    def arrival(time_s: float, prompt_tokens: int, output_tokens: int, family: int) -> Arrival:
        hashes = range(family * max_tokens, family * max_tokens + prompt_tokens // block_tokens)
        return Arrival(time_s, prompt_tokens, output_tokens, tuple(hashes))

    tokens = st.integers(0, max_tokens - 1).map(lambda fewer: max_tokens - fewer)
    arrivals = st.lists(
        st.builds(arrival, _instants(within_s), tokens, tokens, st.integers(0, 2)), min_size=1, max_size=max_requests
    )
    return arrivals.map(lambda drawn: sorted(drawn, key=lambda one: one.time_s))
