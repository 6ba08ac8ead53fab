"""Replays the logs of a finished case, and checks them against the live state and the snapshots."""

from collections.abc import Iterator

from msgspec import Raw

from ...events.log.reading import read_stream
from ...events.record import APPLIED
from ...fsm.engine import RAISED, Engine
from ...fsm.outcome import FULL_RECORDS, FullRecord
from ...fsm.replay import replay
from ...runtime.core.recovery import Recovery
from ...runtime.handles import host_of
from ..driver import driver_of
from ..simulation import Simulation

Edge = tuple[str, str, str, str]
"""A transition that was taken: the machine, the state before, the event and the state after."""
Log = list[FullRecord[Raw]]


def check_logs(simulation: Simulation, edges: set[Edge]) -> None:
    """Report what is wrong in the logs of a simulation, and add the edges that were taken to `edges`."""
    simulation.store_logs()
    streams = dict.fromkeys(driver_of(node).stream for node in simulation.nodes.values())
    logs = {stream: _records(simulation, stream) for stream in streams}
    for stream, records in logs.items():
        engine = _engine_like(simulation, stream)
        for record, mismatch in replay(engine, records, "check"):
            simulation.checker.report("replay", stream, record.key, f"record {record.seq}: {mismatch}")
        for record in records:
            if (record.reason or "").startswith(RAISED):
                simulation.checker.report("stray_event", stream, record.key, f"record {record.seq} {record.reason}")
            if record.verdict == APPLIED:
                event = engine.stores[record.machine].machine.codec.decode(record.event)
                edges.add((record.machine, record.before, type(event).__name__, record.after))
        for kind, why in (*_differences(simulation, stream, engine), *_stale_leader_effects(simulation, logs, records)):
            simulation.checker.report(kind, stream, stream, why)


def _differences(simulation: Simulation, stream: str, replayed: Engine) -> Iterator[tuple[str, str]]:
    """Yield a kind and a message wherever the live state, or a snapshot and its tail, differs from a replay."""
    for machine, live in host_of(simulation.nodes.current(stream)).engine.stores.items():
        again = replayed.stores[machine]
        if (again.open, again.tombstones) != (live.open, live.tombstones):
            yield "replay", f"replaying {machine} does not give the live state"
    expected = _contents(replayed)
    for seq in (disk := simulation.disks.of(stream)).snapshots(stream):
        rebuilt, resumed = Recovery(), _engine_like(simulation, stream)
        rebuilt.begin(resumed, disk, stream, until=seq)
        rebuilt.replay_tail(resumed, disk, stream)
        if rebuilt.snapshot is None or rebuilt.snapshot.seq != seq or _contents(resumed) != expected:
            yield "replay", f"the snapshot at {seq} and its tail differ from a replay"


def _stale_leader_effects(simulation: Simulation, logs: dict[str, Log], records: Log) -> Iterator[tuple[str, str]]:
    """Yield a kind and a message for each record that follows from a leader's record when it must not.

    A node may act on a leader's record only if the log has it, and never after acting on a successor's.
    """
    for stream, row in simulation.leases.items():
        writers = {record.seq: record.node for record in logs[stream]}
        epochs, highest = {holder: epoch for epoch, holder in enumerate(row.holders, 1)}, dict[str, int]()
        for record in records:
            if record.cause is not None and record.cause[0] in epochs and record.node not in epochs:
                leader, seq = record.cause
                # A leader may re-send what follows from a predecessor's record.
                if seq not in writers or epochs[writers[seq]] > epochs[leader]:
                    yield "stale_peer", f"record {record.seq} follows from {leader}'s record {seq}, which is lost"
                if epochs[leader] < highest.get(record.node, 0):
                    yield "stale_peer", f"record {record.seq} obeys {leader} after its successor"
                highest[record.node] = max(epochs[leader], highest.get(record.node, 0))


def _engine_like(simulation: Simulation, stream: str) -> Engine:
    """Return an empty engine with the machines of a stream's node."""
    live = host_of(simulation.nodes.current(stream)).engine
    return Engine(stream, [store.machine for store in live.stores.values()])


def _records(simulation: Simulation, stream: str) -> Log:
    batches = read_stream(simulation.disks.of(stream), stream, FULL_RECORDS)
    return [record for _, records in batches for record in records]


def _contents(engine: Engine) -> list[object]:
    return [store.snapshot() for store in engine.stores.values()]
