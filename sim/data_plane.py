"""The `sim` transport. It moves blocks in virtual time, and shows every write that lands to the safety checker."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from ..events.peers import address_of, name_of
from ..runtime.rooms.transport_adapter import TransportAdapter
from ..transports.address import Site
from ..transports.copying import land_bytes, read_bytes
from ..transports.memory import Memory
from ..transports.plugin import Fences, Listener, Target, Transport, WriteOrder
from .audit.room_observer import ObservedRoom, observer_of
from .audit.safety import SafetyChecker
from .bandwidth import BandwidthModel
from .control_plane import SimControlPlane
from .node_process import NodeProcess
from .scheduler import Action, Scheduler


@dataclass(slots=True, eq=False)
class _Write:
    """One write, from when the transport takes it until it lands or is lost."""

    order: WriteOrder
    transport: "SimTransport"
    source: ObservedRoom
    target: tuple[str, int]
    """The receiving peer and its room's ticket."""
    delay_s: float | None = None
    """The time from leaving the link to landing, or None if the write never lands."""
    breaks: bool = False
    """Whether a `FailWrites` fault makes the write report an error as it begins."""
    has_begun: bool = False
    reported: bool = False
    """Whether the sender has been given the outcome. After an early error, the bytes may still land."""
    contents: bytes | None = None
    """The bytes, if they were read from the source at an early error."""
    withdrawn: bool = False
    """Whether the write was cancelled before it began."""


class SimDataPlane:
    """The network for writes, which all the simulated transports of a world share."""

    def __init__(
        self,
        scheduler: Scheduler,
        control_plane: SimControlPlane,
        checker: SafetyChecker,
        bytes_per_s: float,
        fences: Fences,
    ) -> None:
        self.fences: Fences = fences
        self.copies = fences is True
        """Whether the receiver copies the bytes into its blocks, as over TCP. Otherwise writes are one-sided."""
        self.destinations: dict[tuple[str, int], ObservedRoom] = {}
        """The receiving rooms, by peer and ticket. An entry goes once no write can reach its room any more."""
        self.in_doubt: set[tuple[str, int]] = set()
        """The peers and tickets for which a write has reported an error although it may still land."""
        self.in_flight = 0
        self.quiet_at = 0.0
        """When the last write is due to land."""
        self.slowed: list[tuple[Sequence[str], float]] = []
        """The nodes and the delay of each `SlowWrites` fault."""
        self.failing: list[tuple[Sequence[str], float | None]] = []
        """The nodes and the `land_after_s` of each `FailWrites` fault."""
        self.links = BandwidthModel(scheduler, bytes_per_s, self._begin, self._leave_link)
        self.delays: list[tuple[float, float]] = []
        """When each delay that a fault has added to a write or a tier copy begins, and when it ends."""
        self.failed_at = -math.inf
        """When a fault last made a write or a tier copy fail."""
        self._scheduler = scheduler
        self._control_plane = control_plane
        self._checker = checker
        self._stalled: list[_Write] = []
        """The writes that wait for a pause or a partition to end."""
        self._carried_at: dict[tuple[str, str], float] = {}
        """By writer and reader, when a write last left their link."""

    def launch(self, order: WriteOrder, transport: "SimTransport", source: ObservedRoom) -> _Write:
        """Queue a write on the link to its receiver, under the faults that hold now."""
        name = transport.process.name
        write = _Write(order, transport, source, (order.peer, int(order.grant)))
        write.delay_s = self._control_plane.latency_s + sum(delay for nodes, delay in self.slowed if name in nodes)
        for nodes, lands_after_s in self.failing:
            if name in nodes:
                write.breaks = True
                write.delay_s = None if lands_after_s is None else write.delay_s + lands_after_s
                break
        self.in_flight += 1
        size = len(order.blocks) * order.memory.geometry.bytes_per_block(order.source)
        self.links.enqueue(name, name_of(order.peer), write, size)
        return write

    def cancel(self, write: _Write, *, for_good: bool = False) -> None:
        """End a write early if the transport can. A one-sided write that has begun ends only with `for_good`."""
        if self.copies or for_good:
            self._report_early(write, "cancelled")
        elif not write.has_begun:
            write.withdrawn = True
            self._report(write, "cancelled", in_doubt=False)

    def idle_s(self, writer: NodeProcess, peer: str) -> float:
        """Return the seconds since a byte of the writer's last reached the peer, as `Transport.idle_s` does."""
        reader = self._control_plane.listening.get(address_of(peer))
        if reader is None or self._is_blocked(writer, reader):
            return math.inf
        if self.links.is_busy(writer.name, name_of(peer)):
            return 0
        return self._scheduler.now - self._carried_at.get((writer.name, name_of(peer)), -math.inf)

    def note_delay(self, seconds: float) -> None:
        """Note that faults hold up a write or a tier copy for this long, from now."""
        if seconds > 0:
            self.delays.append((self._scheduler.now, self._scheduler.now + seconds))

    def delay_within(self, seconds: float) -> float:
        """Return the total time for which faults have held up writes and tier copies in the last `seconds`."""
        now = self._scheduler.now
        return sum(max(0.0, min(end, now) - max(begin, now - seconds)) for begin, end in self.delays)

    def after_latency(self, process: NodeProcess, action: Action, argument: object) -> None:
        self._scheduler.at(self._scheduler.now + self._control_plane.latency_s, process, action, argument)

    def retry_stalled(self) -> None:
        stalled, self._stalled = self._stalled, []
        for write in stalled:
            self._scheduler.at(self._scheduler.now, None, self._arrive, write)

    def _begin(self, write: _Write) -> None:
        write.has_begun = True
        if write.breaks:
            self.failed_at = self._scheduler.now
            self._scheduler.at(self._scheduler.now, None, lambda _: self._report_early(write, "the link failed"))

    def _leave_link(self, write: _Write) -> None:
        self._carried_at[write.transport.process.name, name_of(write.order.peer)] = self._scheduler.now
        if write.delay_s is None:
            self.in_flight -= 1
        else:
            self.note_delay(write.delay_s - self._control_plane.latency_s)
            self.quiet_at = max(self.quiet_at, end := self._scheduler.now + write.delay_s)
            self._scheduler.at(end, None, self._arrive, write)

    def _report_early(self, write: _Write, why: str) -> None:
        """Report an error for a write that may still land. Its bytes are read now, since its source is then freed."""
        if not write.reported and not write.transport.process.dead:
            write.contents = self._read(write)
            self._report(write, why, in_doubt=True)

    def _read(self, write: _Write) -> bytes:
        self._checker.source_read(write.source)
        return b"" if type(write.order.memory) is Memory else read_bytes(write.order)

    def _land(self, write: _Write, room: ObservedRoom) -> None:
        order, contents = write.order, self._read(write) if write.contents is None else write.contents
        self._checker.land(write.source, room, order)
        memory = room.impl.pools[order.pool].memory
        blocks = room.blocks[order.pool][order.offset :][: len(order.blocks)]
        if contents and blocks and memory is not None and type(memory) is not Memory:
            land_bytes(memory, blocks, order.target, contents)

    def _arrive(self, write: _Write) -> None:
        """Land a write that has reached its receiver, or have it refused, or hold it while either side is blocked."""
        writer, room = write.transport.process, self.destinations.get(write.target)
        if room is not None and not room.process.dead and not writer.dead and self._is_blocked(writer, room.process):
            self._stalled.append(write)
            return
        self.in_flight -= 1
        if writer.dead and not self.copies:
            return  # A dead process makes no one-sided write. Over TCP, what it had buffered still arrives.
        landed = room is not None and not room.process.dead and self._accepts(room, write)
        if room is not None and landed and not write.withdrawn:
            self._land(write, room)
        if not write.reported:
            self._report(write, None if landed else "the receiver refused the write", in_doubt=False)

    def _is_blocked(self, writer: NodeProcess, reader: NodeProcess) -> bool:
        if not writer.running or (self.copies and not reader.running):
            return True
        return bool(self._control_plane.cuts) and self._control_plane.is_cut(writer.name, reader.name)

    def _accepts(self, room: ObservedRoom, write: _Write) -> bool:
        """Return whether the write fits the room's blocks, and has been neither revoked nor fenced."""
        order, theirs = write.order, cast(SimTransport, room.impl.table.transport)
        if order.offset + len(order.blocks) > len(room.blocks[order.pool]):
            return False
        if self.fences == "peer":
            return not (theirs.closed or (room.impl.ticket, write.transport.process.peer) in theirs.cut_off)
        return not self.copies or room.impl.ticket in theirs.granted

    def _report(self, write: _Write, error: str | None, *, in_doubt: bool) -> None:
        write.reported = True
        if in_doubt:
            self.in_doubt.add(write.target)
        self.after_latency(write.transport.process, write.transport.end, (write, error, in_doubt))


class SimTransport(Transport):
    """One node's transport plugin in a simulation."""

    name = "sim"
    awaits_kernels = True

    def __init__(self, data_plane: SimDataPlane, process: NodeProcess) -> None:
        self.fences = data_plane.fences
        self.process = process
        self.granted: set[int] = set()
        self.cut_off: set[tuple[int, str]] = set()
        """The tickets and writers that are fenced. Unlike a real fence, this spares the writers' other rooms."""
        self.closed = False
        self._data_plane = data_plane
        self._writes: dict[int, dict[_Write, None]] = {}
        """By ticket, the writes whose outcome the node has yet to get."""

    def start(self, site: Site, listener: Listener) -> None:
        self._adapter = cast(TransportAdapter, listener)

    def grant(self, ticket: int, targets: Sequence[Target]) -> bytes:
        self.granted.add(ticket)
        return b"%d" % ticket

    def revoke(self, ticket: int) -> None:
        self.granted.discard(ticket)
        if self._data_plane.copies:
            self._data_plane.destinations.pop((self.process.peer, ticket), None)
            self._report_fence(ticket)

    def fence(self, ticket: int, writers: Sequence[str]) -> None:
        self.cut_off.update((ticket, writer) for writer in writers)
        self._report_fence(ticket)

    def _report_fence(self, ticket: int) -> None:
        """Report a fence after a delay, as a real transport must first stop copying or cut the writers off."""
        if ticket in self._adapter.held:
            self._data_plane.after_latency(self.process, self._adapter.fenced, ticket)

    def write(self, order: WriteOrder) -> None:
        source = observer_of(self._adapter.held[order.ticket])
        source.note_contents(order.pool, range(order.source.first_layer, order.source.end_layer), tuple(order.blocks))
        self._writes.setdefault(order.ticket, {})[self._data_plane.launch(order, self, source)] = None

    def idle_s(self, peer: str, ticket: int) -> float:
        return self._data_plane.idle_s(self.process, peer)

    def cancel(self, ticket: int) -> None:
        for write in self._writes.get(ticket, ()):
            if not write.reported:
                self._data_plane.cancel(write)

    def close(self) -> None:
        self.granted.clear()
        self.closed = True
        for writes in self._writes.values() if self.fences else ():
            for write in writes:
                self._data_plane.cancel(write, for_good=True)

    def end(self, outcome: tuple[_Write, str | None, bool]) -> None:
        """Give the node a write's outcome: the write, its error if any, and whether it may still land."""
        write, error, in_doubt = outcome
        del (writes := self._writes[write.order.ticket])[write]
        if not writes:
            del self._writes[write.order.ticket]
        if error is None:
            self._adapter.landed(write.order)
        else:
            self._adapter.failed(write.order, error, in_doubt=in_doubt)
