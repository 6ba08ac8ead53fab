"""The service that joins the room machines to users' pools and handles."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import count
from numbers import Integral
from typing import Any, TypeVar

from ...events.codec import Envelope
from ...events.event import Event, Message, Value
from ...events.peers import node_name_of
from ...events.record import APPLIED, Cause
from ...fsm import Entity, Machine
from ...fsm.effects import NODE
from ...fsm.room.hold import HOLD, QUARANTINED, RELEASED, HoldData, Proof
from ...fsm.room.join_filter import JoinFilter
from ...fsm.room.protocol import Deadlines, Find, Found, RoomConfig, SourceGroup, room_key
from ...fsm.room.rank_directory import Present, RankDirectory
from ...fsm.room.receiver import RECEIVER
from ...fsm.room.receiver_data import OpenReceiver
from ...fsm.room.sender import SENDER
from ...fsm.room.sender_data import OpenSender
from ...fsm.room.status import STATUS_OF, Status
from ...transports.plugin import Fences
from ..core import Host, Messenger, Service, check_peer
from ..handles import check_id, check_int, check_ints, impl_of
from ..options import NodeOptions
from .agreement import RankAgreement
from .block_args import Blocks, Starts, read_destination
from .pool import PoolImpl, QuarantineError
from .pool_registry import PoolRegistry, Pools
from .room import Receiver, Room, RoomExistsError, Sender
from .room_impl import RoomImpl, RoomObserver, RoomTable
from .source_cache import SourceCache
from .transport_adapter import Handshake, TransportAdapter

R = TypeVar("R", bound=Room)

_PROOFS: dict[Fences, Proof] = {True: "fence", "peer": "drain_or_fence", False: "drain"}

_never_freed: list[object] = []
"""The memory of closed nodes that a peer may still write to. Freeing it could corrupt whatever took its place."""


class Quarantined(Value):
    """A failed room whose blocks in one pool are still held, since nothing proves that writes to them have stopped."""

    id: int | str
    """The room's id."""
    attempt: int
    """The room's attempt."""
    pool: str
    """The name of the pool."""
    writers: tuple[str, ...]
    """The peers that may still write. It is empty if the room waits only for this node's own transport."""
    since: float
    """When the quarantine began, on the node's clock."""


class RoomService(Service):
    """Opens rooms, keeps their handles in step with their entities, and frees their blocks when their holds end."""

    machines = (SENDER, RECEIVER, HOLD)

    def __init__(self, host: Host, options: NodeOptions) -> None:
        super().__init__()
        self.layout, self.leader, self.transport = options.layout, options.leader, options.transport
        self.pools = PoolRegistry(host, self.layout, self.transport)
        self.table = RoomTable(host, self.transport)
        self.on_open: dict[tuple[str, str], Callable[[Room], object]] = {}
        """By machine and key, the function to call when that room opens."""
        self.make_observer: Callable[[RoomImpl], RoomObserver] | None = None
        """If set, it is called with each new room."""
        self._host = host
        self._messenger = host.service(Messenger)
        self._failure_log = options.failure_log
        self.adapter = TransportAdapter(self.table, self._messenger)
        self._agreement: RankAgreement | None = None
        self._quarantined: dict[int, Entity[HoldData]] = {}
        """By ticket, the holds that are in quarantine."""
        self._whole_group = tuple(self.layout.ranks_of(self.layout.group))
        self._sources = SourceCache(host)
        self._ranks = RankDirectory(host.peer, self.layout, self.leader, host.timeouts.suspect)
        self._join_filter = JoinFilter(host.engine, drains=self.transport.fences is not True)
        self._tickets = count(1)
        self._proof: Proof = _PROOFS[self.transport.fences]
        self._has_fenced_all = False
        self.effect_handlers = self.adapter.effect_handlers
        self.message_handlers = {Find: self._answer_find, Present: self._note_rank, Handshake: self.adapter.hear}
        self.message_filters = {SENDER: self._join_filter.admits, RECEIVER: self._has_valid_sources}
        self.pending_addresses = {RECEIVER: lambda room: () if room.data.sources else (room.data.address,)}
        host.liveness.always_beats = self.leader is not None
        host.engine.watch(SENDER, self._room_changed)
        host.engine.watch(RECEIVER, self._room_changed)
        host.engine.watch(HOLD, self._hold_changed)

    # Opening rooms. The arguments are those of `Node.sender` and `Node.receiver`.

    def sender(
        self,
        id: int | str,
        pools: Pools,
        attempt: int,
        request: int | str | None,
        deadlines: Deadlines | None,
        aliases: tuple[str, ...] = (),
    ) -> Sender:
        with self._host.lock:
            handle = self._new_room(Sender, SENDER, id, attempt, pools)
            room = impl_of(handle)
            config = self._config(room, request, deadlines)
            self._open(handle, OpenSender(room.ticket, config, self._host.timeouts.drain, aliases, True))
            return handle

    def receiver(
        self,
        id: int | str,
        pools: Pools,
        blocks: Blocks | None,
        source: str,
        start: Starts,
        attempt: int,
        request: int | str | None,
        deadlines: Deadlines | None,
        ranks: Iterable[int] | None = None,
        source_group: SourceGroup = None,
        aliases: tuple[str, ...] = (),
        partial: bool = False,
    ) -> Receiver:
        self._messenger.names.check_target(source, "source")
        if blocks is None and (start or partial):
            raise ValueError(f"{'start=' if start else 'partial='} goes with the blocks: pass it to receive()")
        if source_group == "by_id" and not (isinstance(id, Integral) and int(id) >= 0):
            raise ValueError(f'with source_group="by_id", the id must be a whole number from 0, not {id!r}')
        group = source_group if source_group in (None, "by_id") else check_int(source_group, "source_group")
        with self._host.lock:
            handle = self._new_room(Receiver, RECEIVER, id, attempt, pools)
            room = impl_of(handle)
            config = self._config(room, request, deadlines)
            room.ranks = None if ranks is None else self._check_ranks(ranks)
            # Check this first, or a repeated id would be reported as a conflict over blocks.
            if room.key in self._host.engine.store(RECEIVER).open:
                raise _exists(handle)
            named = None if blocks is None else read_destination(room, blocks, start, partial)
            if self._agreement is not None and self._agreement.has_failed(room):
                named = None
            known = "" if group else self._sources.cached_peer(source)
            destination = None if named is None else room.name_blocks(*named)
            opening = OpenReceiver(
                room.ticket, config, self._proof, self._host.timeouts.drain, "" if known else source, known,
                destination, room.ranks or self._whole_group, group, aliases,
                closes_itself=True, finds_every_rank=not known,
            )  # fmt: skip
            try:
                self._open(handle, opening)
            except ValueError:
                self.transport.revoke(room.ticket)
                raise
            return handle

    def _new_room(self, kind: type[R], machine: Machine[Any], id: int | str, attempt: int, pools: Pools) -> R:
        self._host.check_usable()
        attempt = check_int(attempt, "attempt")
        key = room_key(check_id(id, "a room's id"), attempt)
        room = RoomImpl(self.table, machine, id, key, self.pools.check(pools), next(self._tickets))
        if self.make_observer is not None:
            room.observer = self.make_observer(room)
        return kind(room, attempt)

    def _config(self, room: RoomImpl, request: int | str | None, deadlines: Deadlines | None) -> RoomConfig:
        if deadlines is not None and not isinstance(deadlines, Deadlines):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"deadlines must be a Deadlines(...), not {deadlines!r}")
        label = None if request is None else check_id(request, "request")
        layouts = tuple([pool.layout for pool in room.pools])
        return RoomConfig(layouts, self.transport.name, self.layout, label, deadlines)

    def _check_ranks(self, ranks: Iterable[int]) -> tuple[int, ...]:
        chosen = check_ints(ranks, "ranks")
        if self.layout.rank not in chosen or not set(chosen) <= set(self._whole_group):
            raise ValueError(f"ranks={list(chosen)} must include rank {self.layout.rank}, and only others of its group")
        return chosen

    def _open(self, handle: Room, opening: Event) -> None:
        room = impl_of(handle)
        self.table.held[room.ticket] = self.table.followed[room.ticket] = room
        for pool in room.pools:
            pool.rooms[room] = None
        try:
            if (self._agreement and self._agreement.is_undecided(room)) or room.submit(opening).verdict != APPLIED:
                raise _exists(handle)
        except ValueError:
            del self.table.followed[room.ticket]
            room.release_blocks()
            raise
        if self._agreement is not None:
            self._agreement.opened(handle)
        if self.on_open and (on_open := self.on_open.get((room.machine.name, room.key))):
            on_open(handle)

    # Questions

    def status(self, id: int | str, attempt: int) -> Status | None:
        key = room_key(check_id(id, "a room's id"), attempt)
        with self._host.lock:
            rooms: list[Entity[Any] | None] = [self._host.engine.get(m, key) for m in (SENDER, RECEIVER)]
        return min((STATUS_OF[room.state] for room in rooms if room and room.data.ticket), default=None)

    def agreement(self) -> RankAgreement:
        """Return this rank's part in `Node.agree`. It is made at the first call, so that other nodes pay nothing."""
        table = self.table
        with self._host.lock:
            if self._agreement is None:
                rooms = {ticket: room.handle for ticket, room in (table.held | table.followed).items()}
                rooms |= {impl_of(handle).ticket: handle for handle in table.ended_unclosed.take(0)}
                self._agreement = RankAgreement(self._host, self.layout, rooms.values())
                table.report_to_agreement = self._agreement.changed
            return self._agreement

    def quarantined(self) -> list[Quarantined]:
        with self._host.lock:
            rooms = ((self.table.held[ticket], hold) for ticket, hold in sorted(self._quarantined.items()))
            return [
                Quarantined(room.id, room.handle.attempt, pool.name, hold.data.writers, hold.since)
                for room, hold in rooms
                for pool in room.pools
            ]

    def quarantined_blocks(self) -> Counter[PoolImpl]:
        blocks: Counter[PoolImpl] = Counter()
        for ticket in self._quarantined:
            blocks.update(self.table.held[ticket].granted)
        return blocks

    # Following the entities

    def _room_changed(self, before: Entity[Any], after: Entity[Any]) -> None:
        room = self.table.followed.get(after.data.ticket)
        if room is not None:
            room.entity = after
            if before.state != after.state or not before.data.ticket:
                self._host.to_refresh[room.refresh] = None

    def _hold_changed(self, before: Entity[HoldData], after: Entity[HoldData]) -> None:
        """Give a room's blocks back when its hold is released. While the node runs, nothing else does."""
        ticket = after.data.ticket
        # A restart also steps the holds of the last incarnation, which have no room here.
        if after.state == QUARANTINED and ticket in self.table.held:
            self._quarantined[ticket] = after
            if before.state != QUARANTINED and self._failure_log is not None:
                users = ", ".join(after.data.writers) or "this node's transport"
                why = f"its blocks stay held until there is proof that {users} can no longer touch them"
                self._failure_log.report(logging.WARNING, HOLD.name, after, QUARANTINED, why)
        elif after.state == RELEASED:
            self._quarantined.pop(ticket, None)
            (room := self.table.held[ticket]).release_blocks()
            self._host.to_refresh[room.refresh] = None
            if self._host.is_closing:
                self._host.waits.wake(self._host)

    # Messages

    def heartbeat(self) -> None:
        if self.leader is not None:
            self._messenger.send(self.leader, NODE, "", Present(self.layout), is_heartbeat=True)

    def _note_rank(self, present: Present, envelope: Envelope, now: float) -> None:
        if why := self._ranks.register(present.sender, present.place, now):
            self._messenger.refuse(present.sender, envelope.to, why)
            self._messenger.connection_log.drop("from a rank of another node")

    def _answer_find(self, find: Find, envelope: Envelope, now: float) -> None:
        self._messenger.send(find.sender, RECEIVER.name, envelope.key, self._ranks.find(find, envelope.key, now))

    def _has_valid_sources(self, key: str, message: Message, now: float, cause: Cause | None) -> bool:
        try:
            for source in message.sources if type(message) is Found else ():
                check_peer(source.peer)
        except ValueError:
            self._messenger.connection_log.drop("unreadable")
            return False
        return True

    # Closing

    def is_in_use(self) -> bool:
        return bool(self.table.followed or self.table.held) or self._has_cache_worker()

    def abort(self) -> None:
        for handle in [*(room.handle for room in self.table.followed.values()), *self.table.changes.peek()]:
            handle.close()

    def drain(self, timeout: float) -> None:
        holds = self._host.engine.store(HOLD).open
        self._host.waits.wait(self._host, lambda: not (holds or self._has_cache_worker()), timeout)

    def stop(self) -> None:
        with self.pools.registering:
            self.adapter.close()
            self._has_fenced_all = bool(self.transport.fences)

    def close(self) -> None:
        """Free the pools that are safe, and raise `QuarantineError` if any is not."""
        with self._host.lock:
            for room in list(self.table.held.values()) if self._has_fenced_all else ():
                self._quarantined.pop(room.ticket, None)
                room.release_blocks()
                room.is_releasable = True
            for pool in list(self.pools.by_name.values()):
                pool.is_closing = True
                pool.release_if_unused()
            unsafe = sorted(map(repr, self.pools.by_name))
        if unsafe:
            _never_freed.append(self)
            what = f"{len(self.table.held)} room(s)" if self.table.held else "the tier copies"
            raise QuarantineError(
                f"{what} of {node_name_of(self._host.peer)} closed without proof that their writes have stopped,"
                f" so pool {', '.join(unsafe)} stays allocated; do not reuse it"
            )

    def _has_cache_worker(self) -> bool:
        return any(pool.stop_cache_worker for pool in self.pools.by_name.values())


def _exists(room: Room) -> RoomExistsError:
    what = f"room {room.id!r}, attempt {room.attempt},"
    return RoomExistsError(f"{what} is open or ended recently; use a new id or attempt")
