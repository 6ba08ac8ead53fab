"""The state behind a room's handle: its entity, its status, and its claim on its blocks."""

from collections.abc import Callable
from itertools import filterfalse
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from ...events import Event, Failure, Record
from ...fsm import FAILED, Entity, Machine
from ...fsm.room.protocol import SUCCESS, BlockRange, Closed, Destination, OwnerAborted
from ...fsm.room.receiver import RECEIVER
from ...fsm.room.sender_data import Chunk
from ...fsm.room.status import SETTLED, STATUS_OF, Status
from ...transports.plugin import Transport
from ..core import Host
from ..handles import Changes, impl_of
from .claims import BlockOwner
from .pool import Pool, PoolImpl

Indices = tuple[tuple[int, ...], ...]
"""Block numbers, for each of a room's pools."""


class RoomObserver(Protocol):
    """Is told what one room's owner asks for and sees. The simulator checks its invariants through this."""

    @property
    def status(self) -> Status:
        """The room's status. The handle reads it from here, so that the observer sees each poll."""
        ...

    @property
    def is_releasable(self) -> bool:
        """Whether the room is releasable, likewise."""
        ...

    def sent(self, chunk: Chunk, *, is_computed: bool) -> None:
        """The sender has accepted a chunk. Its blocks may still be being computed, if the owner passed `after=`."""

    def granting(self, blocks: Indices, ranges: tuple[BlockRange, ...]) -> None:
        """The receiver is about to let its sources write to these blocks."""

    def status_changed(self, before: Status) -> None: ...


class DelayedGrant(NamedTuple):
    """A receiver's blocks that queued GPU work may still use, so that its sources may not write to them yet."""

    events: list[Any]
    """For each pool, the CUDA event after which they may, or None."""
    indices: Indices
    ranges: tuple[BlockRange, ...]


class RoomTable:
    """The rooms that one node keeps track of."""

    def __init__(self, host: Host, transport: Transport) -> None:
        self.host = host
        self.transport = transport
        self.held: dict[int, RoomImpl] = {}
        """By ticket, the rooms that are not yet releasable."""
        self.followed: dict[int, RoomImpl] = {}
        """By ticket, the rooms whose entities are still followed: until they are closed, or have ended and are
        releasable."""
        self.changes: Changes[Any] = Changes(host)
        """The handles that `Node.changes` will return."""
        self.ended_unclosed: Changes[Any] = Changes(host)
        """The rooms that have recently ended without being closed. They are kept for the first call of `agree`."""
        self.report_to_agreement: Callable[[RoomImpl], None] | None = None
        """Set from the first call of `agree` on."""
        self.delayed_grants: dict[int, DelayedGrant] = {}
        """By ticket, the grants that wait for the GPU."""
        self.poll_events: Callable[[], None] = lambda: None
        """Starts the thread that makes those grants. The transport's adapter sets it."""


class RoomImpl:
    """One side of one room. Its caller holds the node's lock, unless a method takes the lock itself."""

    entity: Entity[Any]
    handle: Any = None
    """The user's `Room`. It is let go once the room is over, so that the two do not keep each other alive."""
    observer: RoomObserver | None = None
    on_change: Callable[[Any], None] | None = None
    """Called with the handle when the status or the releasability changes. The room's assignment sets it."""
    before_last_chunk: Callable[[], None] | None = None
    """Raises if the sender's owner cannot have computed all of its blocks yet."""
    ranks: tuple[int, ...] | None = None
    """The ranks of this node that open the receiver. None means every rank of its group."""

    def __init__(
        self, table: RoomTable, machine: Machine[Any], id: int | str, key: str, pools: tuple[Pool, ...], ticket: int
    ) -> None:
        self.table = table
        self.host = table.host
        self.machine = machine
        self.id = id
        self.key = key
        self.ticket = ticket
        """A number that no other room of this incarnation has. A receiver's also goes into the room's messages."""
        self.pool_handles = pools
        self.pools = tuple(map(impl_of, pools))
        self.status = Status.BOOTSTRAPPING
        self.is_releasable = False
        """What the owner sees. It follows the hold's release at the end of the step."""
        self.claimed: dict[PoolImpl, set[int]] = {}
        """Its blocks, until its hold is released."""
        self.granted: dict[PoolImpl, int] = {}
        """On a receiver, how many blocks its sources may write to."""
        self.ready_events: dict[int, list[Any]] = {}
        """On a sender, by chunk and then by pool, the CUDA event after which the blocks may be read, or None."""
        self._is_receiver = machine is RECEIVER
        self._pinned: list[tuple[BlockOwner, list[int]]] = []
        """Those of its blocks that an allocator or a cache has handed out."""
        self._is_hold_released = self._is_closed = False

    def __repr__(self) -> str:
        return f"<{self.machine.name} of room {self.key}: {self.status.name}>"

    # Events

    def submit(self, event: Event) -> Record[Event]:
        return self.host.submit(self.machine, self.key, event)

    def abort(self, reason: str) -> None:
        self.fail(Failure("aborted", reason), self.handle)

    def fail(self, failure: Failure, handle: object) -> None:
        """Fail the room, even after its success. It takes the lock.

        `handle` is passed in because `self.handle` is cleared when the room ends.
        """
        host = self.host
        with host.lock:
            if self._is_closed or self.status is Status.FAILED or not host.is_running():
                return
            if self.ticket in self.table.followed:
                self.submit(OwnerAborted(failure))
            elif not host.is_closing:
                # The room has succeeded and its entity is no longer followed, so the copy here is changed directly.
                with host.step() as step:
                    self.entity, self.handle = replace(self.entity, state=FAILED, failure=failure), handle
                    host.to_refresh[self.refresh] = None
                    if self._is_remembered():
                        step.submit(self.machine, self.key, OwnerAborted(failure))

    def close(self, handle: object) -> None:
        """Give the room up, which aborts it if it is unfinished. Takes the lock."""
        with self.host.lock:
            if not self._is_closed:
                self._is_closed = True
                if self.is_releasable:
                    self.table.changes.discard(handle)
                    self.table.ended_unclosed.discard(handle)
                self._stop_following()

    def refresh(self) -> None:
        """Show the owner the state that a step has arrived at."""
        table, handle, before, status = self.table, self.handle, self.status, STATUS_OF[self.entity.state]
        is_over = self._is_hold_released and status in SETTLED
        if status is not before or self._is_hold_released != self.is_releasable:
            # This is set first, so that whoever sees SUCCESS without the lock also sees that the blocks are free.
            self.is_releasable = self._is_hold_released
            self.status = status
            table.changes.add(handle, self.metadata_bytes() if self.is_releasable else 0)
            if table.report_to_agreement is not None:
                table.report_to_agreement(self)
            self.host.waits.wake(self)
            if self.on_change is not None:
                self.on_change(handle)
            if is_over:
                if table.report_to_agreement is None and not self._is_closed:
                    table.ended_unclosed.add(handle, self.metadata_bytes())
                self._stop_following()
            if self.observer is not None and status is not before:
                self.observer.status_changed(before)
        if is_over and self.refresh not in self.host.to_refresh:
            self.handle = None

    def metadata_bytes(self) -> int:
        return len(self.entity.data.metadata or b"")

    def _stop_following(self) -> None:
        is_open = self.ticket in self.table.followed and self._is_remembered() and self.entity.state != SUCCESS
        if is_open and self.host.is_running():  # A room that has succeeded has closed itself.
            self.submit(Closed())
        self.table.followed.pop(self.ticket, None)

    def _is_remembered(self) -> bool:
        """Return whether the node still has the entity. Once its tombstone is gone, another room may take the key."""
        entity = self.host.engine.get(self.machine, self.key)
        return entity is not None and entity.data.ticket == self.ticket

    # Blocks

    def check_blocks(self, indices: Indices) -> None:
        """Raise `ValueError` unless the room may use these blocks."""
        advice = "give this room other blocks" if self._is_receiver else "send it once that room has succeeded"
        for pool, blocks in zip(self.pools, indices, strict=True):
            pool.check_unclaimed(blocks, writes=self._is_receiver, advice=advice)
            if pool.owner is not None:
                pool.owner.check_usable(blocks, writes=self._is_receiver)

    def claim(self, indices: Indices) -> None:
        """Keep these blocks from other rooms, and from being handed out again, until `release_blocks`."""
        for pool, blocks in () if self._is_hold_released else zip(self.pools, indices, strict=True):
            claimed = self.claimed.setdefault(pool, set())
            if fresh := list(filterfalse(claimed.__contains__, dict.fromkeys(blocks))):
                claimed.update(fresh)
                pool.claims.add(fresh, writes=self._is_receiver)
                if pool.owner is not None:
                    pool.owner.pin(fresh)
                    self._pinned.append((pool.owner, fresh))

    def name_blocks(self, indices: Indices, ranges: tuple[BlockRange, ...]) -> Destination | None:
        """Claim a receiver's blocks and `grant` them. Return None if the grant has to wait for the GPU."""
        pools = () if self.table.transport.awaits_kernels else self.pools
        events = [pool.memory and pool.memory.record_event() for pool in pools]
        destination = None if any(event is not None for event in events) else self.grant(indices, ranges)
        self.claim(indices)
        for pool, blocks in zip(self.pools, indices, strict=True):
            if pool.receivers is not None:
                pool.receivers.update(dict.fromkeys(blocks, self))
        if destination is None:
            self.table.delayed_grants[self.ticket] = DelayedGrant(events, indices, ranges)
            self.table.poll_events()
        return destination

    def grant(self, indices: Indices, ranges: tuple[BlockRange, ...]) -> Destination:
        """Open a receiver's blocks to its sources, and return what they need in order to write."""
        if self.observer is not None:
            self.observer.granting(indices, ranges)
        targets = [(pool.memory, blocks) for pool, blocks in zip(self.pools, indices, strict=True) if pool.memory]
        grant = self.table.transport.grant(self.ticket, targets)
        self.granted = dict(zip(self.pools, map(len, indices), strict=True))
        return Destination(ranges, grant)

    def release_blocks(self) -> None:
        """Give up the blocks, now that nothing can touch them. If Ctrl-C interrupts this, it can be called again."""
        self._is_hold_released = True
        self.table.delayed_grants.pop(self.ticket, None)
        while self.claimed:
            pool, blocks = self.claimed.popitem()
            pool.claims.remove(blocks, writes=self._is_receiver)
        while self._pinned:
            owner, blocks = self._pinned.pop()
            owner.unpin(blocks)
        for pool in self.pools:
            pool.rooms.pop(self, None)
        del self.table.held[self.ticket]
        for pool in self.pools:
            pool.release_if_unused()
