"""Joins the room machines to users' handles on one side, and to the transport on the other."""

# pyright: reportPrivateUsage=false

from collections.abc import Iterable
from itertools import count
from typing import Any, TypeVar

from ..events.event import Event, Failure, Value
from ..events.peers import is_peer
from ..events.record import APPLIED
from ..fsm.engine import Asked
from ..fsm.room import hold, protocol
from ..fsm.room.hold import HOLD
from ..fsm.room.protocol import Deadlines, Layout, Terms, hold_key, room_key
from ..fsm.room.receiver import RECEIVER, OpenReceiver
from ..fsm.room.sender import SENDER
from ..fsm.room.sending import OpenSender, WriteFailed, Written
from ..fsm.table import Entity
from ..transports.address import split_address
from ..transports.plugin import Transport, WriteOrder
from ..transports.pool import Pool, make_pool
from .changes import Changes
from .checks import check_address, id_text, whole_number
from .host import Host
from .room import STATUS_OF, Receiver, Room, RoomExistsError, Sender, Status, destination_blocks

R = TypeVar("R", bound=Room)


class Quarantined(Value):
    """A failed room whose blocks are still held for lack of proof."""

    id: int | str
    attempt: int
    pool: str
    writers: tuple[str, ...]
    """The peers that have not drained. Empty when it is our own transport that has not answered."""
    since: float


class RoomDesk:
    sender_type: type[Sender] = Sender
    receiver_type: type[Receiver] = Receiver

    def __init__(self, host: Host, transport: Transport) -> None:
        self.host = host
        self.transport = transport
        self.changes: Changes[Room] = Changes(host)
        self.held: dict[int, Room] = {}
        """By ticket, the rooms that are not yet releasable."""
        self._unclosed: dict[int, Room] = {}
        self._layouts: dict[Pool, Layout] = {}
        self._started = False
        self._tickets = count(1)
        self._writes_started: dict[int, int] = {}
        host.engine.watch(SENDER, self._room_changed)
        host.engine.watch(RECEIVER, self._room_changed)
        host.engine.watch(HOLD, self._hold_changed)
        host.perform(protocol.Write, self._write)
        host.perform(protocol.CancelWrites, lambda effect, _: transport.cancel(effect.ticket))
        host.perform(protocol.Revoke, lambda effect, _: transport.revoke(effect.ticket))

    def register(self, name: str, layers: Any) -> Pool:
        pool = make_pool(id_text(name, "a pool's name"), layers)
        with self.host.lock:
            self.host.check_open()
            if any(other.name == pool.name for other in self._layouts):
                raise ValueError(f"there already is a pool named {name!r}")
            if not self._started:
                self.transport.start(split_address(self.host.driver.address)[0], self)
                self._started = True
            self.transport.register(pool)
            self._layouts[pool] = Layout(pool.name, pool.layers, pool.dtype, pool.block_shape, self.transport.name)
        return pool

    def sender(
        self, id: int | str, pool: Pool, attempt: int, request: int | str | None, deadlines: Deadlines | None
    ) -> Sender:
        terms = self._terms(pool, request, deadlines)
        with self.host.lock:
            room = self._new_room(self.sender_type, id, attempt, pool)
            return self._open(room, OpenSender(room._ticket, terms, self.host.timeouts.drain))

    def receiver(
        self,
        id: int | str,
        pool: Pool,
        blocks: Iterable[int] | None,
        source: str,
        start: int,
        attempt: int,
        request: int | str | None,
        deadlines: Deadlines | None,
    ) -> Receiver:
        terms = self._terms(pool, request, deadlines)
        check_address(source, "source")
        if blocks is None and start:
            raise ValueError("start= goes with the blocks: pass it to receive()")
        indices = None if blocks is None else destination_blocks(blocks, pool)
        start = whole_number(start, "start")
        address, sources = ("", (source,)) if is_peer(source) else (source, ())
        proof = "fence" if self.transport.fences else "drain"
        with self.host.lock:
            room = self._new_room(self.receiver_type, id, attempt, pool)
            destination = None if indices is None else room._grant(indices, start)
            drain_s = self.host.timeouts.drain
            try:
                return self._open(
                    room, OpenReceiver(room._ticket, terms, proof, drain_s, address, sources, destination)
                )
            except ValueError:
                self.transport.revoke(room._ticket)
                raise

    def status(self, id: int | str, attempt: int) -> Status | None:
        key = room_key(id_text(id, "a room's id"), attempt)
        with self.host.lock:
            rooms: list[Entity[Any] | None] = [self.host.engine.get(m, key) for m in (SENDER, RECEIVER)]
        return min((STATUS_OF[room.state] for room in rooms if room and room.data.ticket), default=None)

    def quarantined(self) -> list[Quarantined]:
        with self.host.lock:
            holds = self.host.engine.population(HOLD).open.values()
            rooms = ((self.held[h.data.ticket], h) for h in holds if h.state == hold.QUARANTINED)
            return [Quarantined(r.id, r.attempt, r._pool.name, h.data.writers, h.since) for r, h in rooms]

    def close_room(self, room: Room) -> None:
        if room._releasable:
            self.changes.discard(room)
        # A room that opened on a tombstone may have outlived it, and its key may be another room's by now.
        entity = self.host.engine.get(room._machine, room._key)
        if entity is not None and entity.data.ticket == room._ticket and self.host.is_running():
            room._submit(protocol.Closed())
        self._unclosed.pop(room._ticket, None)

    def close_all(self) -> None:
        for room in list(self._unclosed.values()):
            room.close()

    def is_settled(self) -> bool:
        return not self.host.engine.population(HOLD).open

    def release_after_stop(self) -> list[Room]:
        """Returns the rooms that are still unsafe. Closing a transport that fences has fenced them all."""
        if not self.transport.fences:
            return list(self.held.values())
        for room in self.held.values():
            room._released = room._releasable = True
        return []

    def stop_transport(self) -> None:
        if self._started:
            self.transport.close()

    def landed(self, order: WriteOrder) -> None:
        self._end_write(order, Written(order.number))

    def failed(self, order: WriteOrder, why: str, *, in_doubt: bool) -> None:
        self._end_write(order, WriteFailed(order.number, Failure("write_failed", why, order.peer), in_doubt))

    def fenced(self, ticket: int) -> None:
        with self.host.lock:
            room = self.held.get(ticket)
            if room is not None and self.host.is_running():
                self.host.submit(HOLD, hold_key(room._key, ticket), hold.Fenced())

    def _terms(self, pool: Pool, request: int | str | None, deadlines: Deadlines | None) -> Terms:
        if not isinstance(pool, Pool) or pool not in self._layouts:  # pyright: ignore[reportUnnecessaryIsInstance]
            raise ValueError("pool must be what this node's register() returned")
        if not isinstance(deadlines, Deadlines | None):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"deadlines must be a Deadlines(...), not {deadlines!r}")
        return Terms(self._layouts[pool], None if request is None else id_text(request, "request"), deadlines)

    def _new_room(self, kind: type[R], id: int | str, attempt: int, pool: Pool) -> R:
        self.host.check_usable()
        attempt = whole_number(attempt, "attempt")
        return kind(self, id, attempt, room_key(id_text(id, "a room's id"), attempt), pool, next(self._tickets))

    def _open(self, room: R, opening: Event) -> R:
        self.held[room._ticket] = self._unclosed[room._ticket] = room
        try:
            if room._submit(opening).verdict != APPLIED:
                raise RoomExistsError(
                    f"room {room.id!r}, attempt {room.attempt}, is open or was closed lately; use a new id or attempt"
                )
        except ValueError:
            del self.held[room._ticket], self._unclosed[room._ticket]
            raise
        return room

    def _room_changed(self, before: Entity[Any], after: Entity[Any]) -> None:
        room = self._unclosed.get(after.data.ticket)
        if room is not None:
            room._entity = after
            if before.state != after.state or not before.data.ticket:
                self.host.stale[room] = None

    def _hold_changed(self, _: Entity[hold.Hold], after: Entity[hold.Hold]) -> None:
        if after.state == hold.RELEASED:
            room = self.held.pop(after.data.ticket)
            room._released = True
            self._writes_started.pop(room._ticket, None)
            self.host.stale[room] = None
            if self.host.closing:
                self.host.wake(self)

    def _write(self, write: protocol.Write, _: Asked) -> None:
        room = self.held.get(write.ticket)
        # Writes are owed, so they are asked for again until they end. Each is started only once.
        if room is None or write.number <= self._writes_started.get(write.ticket, 0):
            return
        self._writes_started[write.ticket] = write.number
        order = WriteOrder(write.ticket, write.number, write.peer, write.grant, write.offset, room._pool, write.blocks)
        try:
            self.transport.write(order)
        except Exception as error:
            self.failed(order, f"the transport refused the write: {error!r}", in_doubt=True)

    def _end_write(self, order: WriteOrder, event: Event) -> None:
        with self.host.lock:
            room = self.held.get(order.ticket)
            if room is not None and self.host.is_running():
                room._submit(event)
