"""A node's figures for Prometheus. They are read when it scrapes, so a step pays only for a few additions."""

from bisect import bisect_left
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from ..events import Event, Record
from ..events.extras import from_extra
from ..events.peers import name_of
from ..fsm.serving.request import QUEUED, REQUEST, RUNNING, RequestView
from ..fsm.serving.resumption import may_be_resumed
from ..fsm.table import NEW, Entity
from .handles import host_of
from .node import Node
from .rooms.service import RoomService

if TYPE_CHECKING:
    from prometheus_client import Metric

_BUCKETS_S = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0)
_FAMILIES = {
    "entities": ("gauge", "Unfinished entities"),
    "records": ("counter", "Events, by verdict"),
    "failures": ("counter", "Entities that failed, by code"),
    "state_seconds": ("histogram", "Time in a state, counted on leaving it"),
    "sent_bytes": ("counter", "Bytes of blocks that have landed at a peer"),
    "quarantined_blocks": ("gauge", "Destination blocks that are held for lack of proof"),
    "quarantined_rooms": ("gauge", "Failed rooms whose blocks are held for lack of proof"),
    "dropped": ("counter", "Messages, frames and connections that were refused"),
    "log_lag_records": ("gauge", "Records that are not yet stored"),
    "log_failing": ("gauge", "1 while the log stops new work"),
}
_MAX_CODES = 100
"""Each failure code is a time series, and users choose their own, so further ones are counted as `other`."""
_TIME_TO_RESUME_S = 60
"""How long a request that may be resumed has for that, before it counts as failed."""

Sample = tuple[str, str, dict[str, str], float]
"""One sample's family, its suffix, its labels and its value."""


class Metrics:
    """A collector of nodes' figures for `prometheus_client`. It needs the `metrics` extra.

    Register it with `REGISTRY.register(Metrics(node))`. It counts from the moment that it is made.

    Args:
        nodes: One or more nodes, with different names.

    Raises:
        RuntimeError: A node is still a standby.
        ValueError: Two of the nodes have the same name.
        ModuleNotFoundError: The `metrics` extra is not installed.
    """

    def __init__(self, *nodes: Node) -> None:
        with from_extra("metrics", "Metrics"):
            from prometheus_client import Metric
        self._metric = Metric
        self._figures = {name_of(node.peer): _NodeFigures(node) for node in nodes}
        if len(self._figures) < len(nodes):
            raise ValueError("nodes that share a Metrics need different names")

    def collect(self) -> "list[Metric]":
        """Return the current figures. `prometheus_client` calls this on each scrape."""
        families = {name: self._metric(f"kvratchet_{name}", about, kind) for name, (kind, about) in _FAMILIES.items()}
        for node, figures in self._figures.items():
            for name, suffix, labels, value in figures.samples():
                families[name].add_sample(f"kvratchet_{name}{suffix}", {"node": node, **labels}, value)
        return list(families.values())


class _NodeFigures:
    """The counters and histograms of one node."""

    def __init__(self, node: Node) -> None:
        self._node, self._host = node, host_of(node)
        self._unfinished = Counter[tuple[str, str]]()
        self._in_use: set[str] = set()
        """The user's machines, and the built-in ones that have had an entity. A node uses only a few of those."""
        self._cut_off = OrderedDict[tuple[str, str], tuple[float, str]]()
        """By machine and id, the time and the code of each failure of a request that may yet be resumed."""
        self._verdicts = Counter[tuple[str, str]]()
        self._failures = Counter[tuple[str, str]]()
        self._durations = defaultdict[tuple[str, str], list[float]](lambda: [0.0] * (len(_BUCKETS_S) + 2))
        """By machine and state: the count in each bucket, the count beyond them all, and the sum of the times."""
        with self._host.lock:
            if self._host.is_standby:  # The records that a standby replays would go uncounted.
                self._host.check_open()
            self._first_seq = self._host.engine.seq + 1
            self._host.inline_listeners.append(self._count_verdicts)
            for name, store in self._host.engine.stores.items():
                self._unfinished.update({(name, s.name): 0 for s in store.states.values() if not s.final})
                self._unfinished.update(
                    (name, e.state) for e in store.open.values() if (name, e.state) in self._unfinished
                )
                if store.open or not store.is_built_in:
                    self._in_use.add(name)
                self._host.engine.watch(store.machine, partial(self._follow, name))

    def samples(self) -> list[Sample]:
        with self._host.lock:
            self._count_unresumed(self._host.now())
            return [*self._of_machines(), *self._of_node()]

    def _count_verdicts(self, records: list[Record[Event]]) -> None:
        self._verdicts.update([(record.machine, record.verdict) for record in records if record.seq >= self._first_seq])

    def _follow(self, machine: str, before: Entity[Any], after: Entity[Any]) -> None:
        if before.state == after.state:
            return
        if before.state == NEW:
            self._in_use.add(machine)
            if self._cut_off and isinstance(after.data, RequestView) and after.data.task.resumptions:
                self._cut_off.pop((machine, after.data.task.id), None)
        if (machine, after.state) in self._unfinished:
            self._unfinished[machine, after.state] += 1
        if before.state == NEW and after.state == RUNNING and machine == REQUEST.name:
            self._durations[machine, QUEUED][0] += 1  # It was routed at once, so it waited for no time.
        if before.state != NEW and (machine, before.state) in self._unfinished:
            self._unfinished[machine, before.state] -= 1
            duration, seconds = self._durations[machine, before.state], max(0, after.since - before.since)
            duration[bisect_left(_BUCKETS_S, seconds)] += 1
            duration[-1] += seconds
        if after.failure is None:
            return
        self._count_unresumed(after.since)
        task = after.data.task if isinstance(after.data, RequestView) else None
        if task and may_be_resumed(task, after.failure) and (machine, task.id) not in self._cut_off:
            self._cut_off[machine, task.id] = after.since, after.failure.code
        else:
            self._count_failure(machine, after.failure.code)

    def _count_unresumed(self, now: float) -> None:
        while self._cut_off and now - next(iter(self._cut_off.values()))[0] >= _TIME_TO_RESUME_S:
            (machine, _), (_, code) = self._cut_off.popitem(last=False)
            self._count_failure(machine, code)

    def _count_failure(self, machine: str, code: str) -> None:
        has_room = (machine, code) in self._failures or len(self._failures) < _MAX_CODES
        self._failures[machine, code if has_room else "other"] += 1

    def _of_machines(self) -> Iterator[Sample]:
        for (machine, state), count in self._unfinished.items():
            if machine in self._in_use:
                yield "entities", "", {"machine": machine, "state": state}, count
        for (machine, verdict), count in self._verdicts.items():
            yield "records", "_total", {"machine": machine, "verdict": verdict}, count
        for (machine, code), count in self._failures.items():
            yield "failures", "_total", {"machine": machine, "code": code}, count
        for (machine, state), (*counts, total_s) in self._durations.items():
            labels = {"machine": machine, "state": state}
            for limit, count in zip((*map(str, _BUCKETS_S), "+Inf"), accumulate(counts), strict=True):
                yield "state_seconds", "_bucket", labels | {"le": limit}, count
            yield "state_seconds", "_count", labels, sum(counts)
            yield "state_seconds", "_sum", labels, total_s

    def _of_node(self) -> Iterator[Sample]:
        service, writer = self._host.service(RoomService), self._host.log_writer
        blocks, rooms = service.quarantined_blocks(), Counter(room.pool for room in service.quarantined())
        for name, pool in service.pools.by_name.items():
            yield "sent_bytes", "_total", {"pool": name}, service.adapter.sent_bytes[name]
            yield "quarantined_blocks", "", {"pool": name}, blocks[pool]
            yield "quarantined_rooms", "", {"pool": name}, rooms[name]
        for reason, count in self._node.dropped().items():
            yield "dropped", "_total", {"reason": reason}, count
        yield "log_lag_records", "", {}, self._host.engine.seq - writer.stored_seq
        yield "log_failing", "", {}, writer.error is not None
