"""Joins the room machines to users' pools and handles."""

# pyright: reportPrivateUsage=false

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any, TypeVar

from ...events.event import Event, Value
from ...events.record import APPLIED
from ...fsm.room import hold
from ...fsm.room.hold import HOLD
from ...fsm.room.protocol import Closed, Deadlines, RoomConfig, room_key
from ...fsm.room.receiver import RECEIVER
from ...fsm.room.receiver_data import OpenReceiver
from ...fsm.room.sender import SENDER
from ...fsm.room.sender_data import OpenSender
from ...fsm.room.sharding import RankLayout
from ...fsm.room.status import STATUS_OF, Status
from ...fsm.table import Entity
from ...transports.plugin import Fences, Transport
from ...transports.tensors import memory_of
from ..core.host import Host
from ..core.messaging import Switchboard
from ..handles.changes import Changes
from ..handles.validation import check_id, check_int, check_ints
from .agreement import Agreements
from .pool import Pool, Shard, layout_of
from .room import Blocks, Pools, Receiver, Room, RoomExistsError, Sender, Starts
from .source_cache import Directory
from .transport_adapter import Dock

R = TypeVar("R", bound=Room)

_PROOFS: dict[Fences, hold.Proof] = {True: "fence", "peer": "drain_or_fence", False: "drain"}


class Quarantined(Value):
    """A failed room whose blocks in this pool are still held for lack of proof."""

    id: int | str
    attempt: int
    pool: str
    writers: tuple[str, ...]
    """The peers that have not drained. Empty when it is our own transport that has not answered."""
    since: float


class RoomDesk:
    sender_type: type[Sender] = Sender
    receiver_type: type[Receiver] = Receiver

    def __init__(self, host: Host, place: RankLayout, transport: Transport, switchboard: Switchboard) -> None:
        self.host = host
        self.place = place
        self.transport = transport
        self.pools: dict[str, Pool] = {}
        self.changes: Changes[Room] = Changes(host)
        self.held: dict[int, Room] = {}
        """By ticket, the rooms that are not yet releasable."""
        self.unclosed: dict[int, Room] = {}
        """By ticket, the rooms that the node still follows: until they are closed, or have ended and are releasable."""
        self.on_open: dict[tuple[str, str], Callable[[Room], object]] = {}
        """By machine and key, the callback to run when that room opens."""
        self._ended: Changes[Room] = Changes(host)
        """The latest rooms that ended unclosed, which the first call of `agree` must still cover."""
        self._quarantined: dict[int, Entity[hold.HoldData]] = {}
        self.dock = Dock(host, transport, self.held, switchboard)
        self.agreements: Agreements | None = None
        """From the first call of `agree` on."""
        self._whole_group = tuple(place.ranks_of(place.group))
        self._directory = Directory(host)
        self._finder = switchboard.finder
        self._tickets = count(1)
        self._proof: hold.Proof = _PROOFS[transport.fences]
        self._has_fenced_all = False
        self._registering = threading.Lock()
        """Pinning memory takes long, so that is not done under the node's lock. This one is taken first."""
        host.engine.watch(SENDER, self._room_changed)
        host.engine.watch(RECEIVER, self._room_changed)
        host.engine.watch(HOLD, self._hold_changed)

    # Pools

    def register(self, name: str, layers: Any, shard: Shard | None) -> Pool:
        memory = memory_of(check_id(name, "a pool's name"), layers)
        pool = Pool(self, memory, layout_of(memory.name, memory.geometry, shard, self.place))
        # Check before taking `_registering`, which may stay locked for ever in a forked child.
        with self.host.lock:
            self.host.check_open()
        with self._registering:
            with self.host.lock:
                self.host.check_open()
                if pool.name in self.pools:
                    raise ValueError(f"there already is a pool named {name!r}")
            self.transport.register(memory)
            with self.host.lock:
                same_memory = (other for other in self.pools.values() if not other._tensors.isdisjoint(pool._tensors))
                pool._claims = next(same_memory, pool)._claims
                self.pools[pool.name] = pool
        return pool

    def close_transport(self) -> None:
        with self._registering:
            self.dock.close()
            self._has_fenced_all = bool(self.transport.fences)

    def await_kernels(self, pools: Iterable[Pool]) -> None:
        """Before blocks are granted, and without the lock: work that is queued on a GPU may still use them."""
        for pool in () if self.transport._awaits_kernels else pools:
            if (memory := pool._memory) is not None:
                memory.synchronize()

    def close_pool(self, pool: Pool) -> None:
        with self.host.lock:
            pool._closing = True
            pool._on_close()
            for room in list(pool._rooms):
                room.abort(f"pool {pool.name!r} was closed")
            if pool._stop_copier is not None:
                pool._stop_copier()
            self._let_go_if_unused(pool)

    def copier_stopped(self, pool: Pool) -> None:
        pool._stop_copier = pool._cache_id = pool._owner = pool._history = pool._receivers = None
        self._let_go_if_unused(pool)
        self.host.waits.wake(self)

    def _let_go_if_unused(self, pool: Pool) -> None:
        if pool._closing and pool._memory is not None and not (pool._stop_copier or pool._rooms):
            if not self.host.closing:
                self.transport.unregister(pool._memory)
            pool._memory = None
            del self.pools[pool.name]
            self.host.waits.wake(pool)

    # Rooms

    def sender(
        self,
        id: int | str,
        pools: Pools,
        attempt: int,
        request: int | str | None,
        deadlines: Deadlines | None,
        aliases: tuple[str, ...] = (),
    ) -> Sender:
        with self.host.lock:
            room = self._new_room(self.sender_type, id, attempt, pools)
            terms = self._terms(room, request, deadlines)
            self._open(room, OpenSender(room._ticket, terms, self.host.timeouts.drain, aliases))
            return room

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
        source_group: int | None = None,
        aliases: tuple[str, ...] = (),
        partial: bool = False,
    ) -> Receiver:
        self._finder.check(source, "source")
        if blocks is None and (start or partial):
            raise ValueError(f"{'start=' if start else 'partial='} goes with the blocks: pass it to receive()")
        group = None if source_group is None else check_int(source_group, "source_group")
        if blocks is not None:
            self.await_kernels(self._own_pools(pools))
        with self.host.lock:
            room = self._new_room(self.receiver_type, id, attempt, pools)
            terms = self._terms(room, request, deadlines)
            room._ranks = None if ranks is None else self._some_ranks(ranks)
            # Check this first, or a repeated id would be reported as a conflict over blocks.
            if room._key in self.host.engine.store(RECEIVER).open:
                raise _exists(room)
            named = None if blocks is None else room._read_destination(blocks, start, partial)
            if self.agreements is not None and self.agreements.has_failed(room):
                named = None
            known = "" if group else self._directory.lone_peer(source)
            opening = OpenReceiver(
                room._ticket, terms, self._proof, self.host.timeouts.drain, "" if known else source, known,
                None if named is None else room._grant(*named), room._ranks or self._whole_group, group, aliases,
            )  # fmt: skip
            try:
                self._open(room, opening)
            except ValueError:
                self.transport.revoke(room._ticket)
                raise
            return room

    def status(self, id: int | str, attempt: int) -> Status | None:
        key = room_key(check_id(id, "a room's id"), attempt)
        with self.host.lock:
            rooms: list[Entity[Any] | None] = [self.host.engine.get(m, key) for m in (SENDER, RECEIVER)]
        return min((STATUS_OF[room.state] for room in rooms if room and room.data.ticket), default=None)

    def start_agreeing(self) -> Agreements:
        with self.host.lock:
            if self.agreements is None:
                rooms = self.held | self.unclosed | {room._ticket: room for room in self._ended.take(0)}
                self.agreements = Agreements(self.host, self.place, rooms.values())
            return self.agreements

    def quarantined(self) -> list[Quarantined]:
        with self.host.lock:
            rooms = ((self.held[ticket], entity) for ticket, entity in sorted(self._quarantined.items()))
            return [Quarantined(r.id, r.attempt, p.name, h.data.writers, h.since) for r, h in rooms for p in r._pools]

    def quarantined_blocks(self) -> Counter[Pool]:
        blocks: Counter[Pool] = Counter()
        for ticket in self._quarantined:
            blocks.update(self.held[ticket]._granted)
        return blocks

    def pool_quarantined_beyond(self, share: float) -> Pool | None:
        return next((pool for pool, count in self.quarantined_blocks().items() if count > share * pool.blocks), None)

    def close_room(self, room: Room) -> None:
        if room._releasable:
            self.changes.discard(room)
            self._ended.discard(room)
        self._stop_following(room)

    def forget_room(self, room: Room) -> None:
        """Lets go of a room that has ended and is releasable, whether or not its owner still has the handle."""
        if self.agreements is None and not room._closed:
            self._ended.add(room, room._size())
        self._stop_following(room)

    def collected(self, room: Room) -> None:
        """Its owner has had the outcome from `wait`."""
        if room._releasable:
            self.changes.collected(room, size := room._size())
            self._ended.collected(room, size)

    def close_all(self) -> None:
        for room in [*self.unclosed.values(), *self.changes.peek()]:
            room.close()

    def _stop_following(self, room: Room) -> None:
        if room._ticket in self.unclosed and room._is_remembered() and self.host.is_running():
            room._submit(Closed())
        self.unclosed.pop(room._ticket, None)

    def is_settled(self) -> bool:
        return not (self.host.engine.store(HOLD).open or any(p._stop_copier for p in self.pools.values()))

    def release_after_stop(self) -> list[Pool]:
        """Returns the pools that are still unsafe."""
        with self.host.lock:
            for room in list(self.held.values()) if self._has_fenced_all else ():
                self._release(room)
                room._releasable = True
            for pool in list(self.pools.values()):
                pool._closing = True
                self._let_go_if_unused(pool)
            return list(self.pools.values())

    def _terms(self, room: Room, request: int | str | None, deadlines: Deadlines | None) -> RoomConfig:
        if deadlines is not None and not isinstance(deadlines, Deadlines):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"deadlines must be a Deadlines(...), not {deadlines!r}")
        label = None if request is None else check_id(request, "request")
        return RoomConfig(
            tuple([pool._layout for pool in room._pools]), self.transport.name, self.place, label, deadlines
        )

    def _some_ranks(self, ranks: Iterable[int]) -> tuple[int, ...]:
        chosen = check_ints(ranks, "ranks")
        if self.place.rank not in chosen or not set(chosen) <= set(self._whole_group):
            raise ValueError(f"ranks={list(chosen)} must include rank {self.place.rank}, and only others of its group")
        return chosen

    def _own_pools(self, given: Pools) -> tuple[Pool, ...]:
        if type(given) is Pool and given._desk is self and not given._closing:
            return (given,)
        pools: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if not pools or not all(isinstance(pool, Pool) and pool._desk is self for pool in pools):
            raise ValueError("pool must be what this node's register() returned, or a list of such")
        for pool in pools:
            if pool._closing:
                raise ValueError(f"pool {pool.name!r} is closed")
        return tuple(sorted(set(pools), key=lambda pool: pool.name))

    def _new_room(self, kind: type[R], id: int | str, attempt: int, pools: Pools) -> R:
        self.host.check_usable()
        attempt = check_int(attempt, "attempt")
        key = room_key(check_id(id, "a room's id"), attempt)
        return kind(self, id, attempt, key, self._own_pools(pools), next(self._tickets))

    def _open(self, room: Room, opening: Event) -> None:
        self.held[room._ticket] = self.unclosed[room._ticket] = room
        for pool in room._pools:
            pool._rooms[room] = None
        try:
            if (self.agreements and self.agreements.is_undecided(room)) or room._submit(opening).verdict != APPLIED:
                raise _exists(room)
        except ValueError:
            del self.unclosed[room._ticket]
            self._release(room)
            raise
        if self.agreements is not None:
            self.agreements.opened(room)
        if self.on_open and (tell := self.on_open.get((room._machine.name, room._key))):
            tell(room)

    def _release(self, room: Room) -> None:
        room._let_go()
        for pool in room._pools:
            pool._rooms.pop(room, None)
        self._quarantined.pop(room._ticket, None)
        del self.held[room._ticket]  # This comes last, so that `close` can repeat the rest after Ctrl-C.
        for pool in room._pools:
            self._let_go_if_unused(pool)

    def _room_changed(self, before: Entity[Any], after: Entity[Any]) -> None:
        room = self.unclosed.get(after.data.ticket)
        if room is not None:
            room._entity = after
            if before.state != after.state or not before.data.ticket:
                self.host.stale[room] = None

    def _hold_changed(self, _: Entity[hold.HoldData], after: Entity[hold.HoldData]) -> None:
        # A restart also steps the holds of the last incarnation, which have no room here.
        if after.state == hold.QUARANTINED and after.data.ticket in self.held:
            self._quarantined[after.data.ticket] = after
        elif after.state == hold.RELEASED:
            room = self.held[after.data.ticket]
            self._release(room)
            self.host.stale[room] = None
            if self.host.closing:
                self.host.waits.wake(self)


def _exists(room: Room) -> RoomExistsError:
    what = f"room {room.id!r}, attempt {room.attempt},"
    return RoomExistsError(f"{what} is open or was closed lately; use a new id or attempt")
