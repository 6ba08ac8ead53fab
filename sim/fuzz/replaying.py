"""What the logs of a finished case must show."""

from collections.abc import Iterator

from msgspec import Raw

from ...events.log.reading import UNDECODED_EVENTS, read_stream
from ...events.record import APPLIED, Record
from ...fsm.engine import Engine
from ...runtime.core.recovery import Recovery
from ...runtime.handles import host_of, impl_of
from ...runtime.services import BUILT_IN
from ..driver import driver_of
from ..world import World

Edge = tuple[str, str, str, str]
"""Machine, state before, event, state after."""


def check_logs(world: World, edges: set[Edge]) -> None:
    """Also notes the edges that were taken."""
    impl_of(world).store_logs()
    for stream in dict.fromkeys(driver_of(node).stream for node in impl_of(world).nodes.values()):
        engine, records = Engine(stream, BUILT_IN), list[Record[Raw]]()
        for _, some in read_stream(impl_of(world).disks.of(stream), stream, UNDECODED_EVENTS):
            records += some
        for record, mismatch in engine.replay(records):
            impl_of(world).checker.report("replay", stream, record.key, f"record {record.seq}: {mismatch}")
        for record in records:
            if (record.reason or "").startswith("raised"):
                impl_of(world).checker.report("stray_event", stream, record.key, f"record {record.seq} {record.reason}")
            if record.verdict == APPLIED:
                event = engine.stores[record.machine].machine.codec.decode(record.event)
                edges.add((record.machine, record.before, type(event).__name__, record.after))
        for kind, why in (*_differences(world, stream, engine), *_words_of_the_deposed(world, records)):
            impl_of(world).checker.report(kind, stream, stream, why)


def _differences(world: World, stream: str, replayed: Engine) -> Iterator[tuple[str, str]]:
    for machine, live in host_of(world.node(stream)).engine.stores.items():
        again = replayed.stores[machine]
        if (again.open, again.tombstones) != (live.open, live.tombstones):
            yield "replay", f"replaying {machine} does not give the live state"
    for seq in (disk := impl_of(world).disks.of(stream)).snapshots(stream):
        rebuilt, resumed = Recovery(), Engine(stream, BUILT_IN)
        rebuilt.begin(resumed, disk, stream, until=seq)
        rebuilt.replay_tail(resumed, disk, stream)
        if rebuilt.snapshot is None or rebuilt.snapshot.seq != seq or _contents(resumed) != _contents(replayed):
            yield "replay", f"the snapshot at {seq} and its tail differ from a replay"


def _words_of_the_deposed(world: World, records: list[Record[Raw]]) -> Iterator[tuple[str, str]]:
    """A node may act on a leader's record only if the log has it, and never after acting on a successor's."""
    for stream, row in impl_of(world).leases.items():
        stored = read_stream(impl_of(world).disks.of(stream), stream, UNDECODED_EVENTS)
        writers = {record.seq: record.node for _, some in stored for record in some}
        epochs, highest = {holder: epoch for epoch, holder in enumerate(row.holders, 1)}, dict[str, int]()
        for record in records:
            if record.cause is not None and record.cause[0] in epochs and record.node not in epochs:
                leader, seq = record.cause
                if seq not in writers or epochs[writers[seq]] > epochs[leader]:  # it may re-send a predecessor's
                    yield "stale_peer", f"record {record.seq} follows from {leader}'s record {seq}, which is lost"
                if epochs[leader] < highest.get(record.node, 0):
                    yield "stale_peer", f"record {record.seq} obeys {leader} after its successor"
                highest[record.node] = max(epochs[leader], highest.get(record.node, 0))


def _contents(engine: Engine) -> list[object]:
    return [population.snapshot() for population in engine.stores.values()]
