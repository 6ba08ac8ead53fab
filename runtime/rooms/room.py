"""The handles that users hold on rooms."""

# A handle and its desk are two halves of one thing; their shared members are private to users only.
# pyright: reportPrivateUsage=false

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

from msgspec.structs import replace

from ...events.errors import KvratchetError
from ...events.event import Event, Failure
from ...events.record import REJECTED, Record
from ...events.text import loggable
from ...fsm.machine import Machine
from ...fsm.room.protocol import BlockRange, Destination, OwnerAborted
from ...fsm.room.receiver import RECEIVER
from ...fsm.room.receiver_data import BlocksNamed
from ...fsm.room.sender import OUT_OF_STEP, SENDER
from ...fsm.room.sender_data import Chunk
from ...fsm.room.status import SETTLED, STATUS_OF, Status
from ...fsm.table import FAILED, Entity
from ..handles.closing import Closable
from ..handles.validation import block_indices, check_bytes, check_int, layer_indices
from .allocation import check_current
from .claims import BlockOwner
from .pool import Pool

if TYPE_CHECKING:
    from .service import RoomDesk

T = TypeVar("T")

Pools = Pool | Sequence[Pool]
Blocks = Iterable[int] | Iterable[range] | dict[Pool, Any]
Starts = int | dict[Pool, int]
Indices = tuple[tuple[int, ...], ...]
"""Blocks, for each of a room's pools."""


class TransferError(KvratchetError):
    """A room failed. That does not make its blocks free to use: see `releasable`."""

    def __init__(self, room: str, failure: Failure) -> None:
        super().__init__(room, failure)
        self.failure = failure

    def __str__(self) -> str:
        return f"room {self.args[0]} failed: {self.failure}"


class RoomExistsError(KvratchetError, ValueError):
    """This id and attempt is open, or was closed only lately."""


class Room(Closable):
    """One side of one transfer. Any thread may use it."""

    _machine: ClassVar[Machine[Any]]
    _writes_blocks: ClassVar[bool]
    _entity: Entity[Any]
    _ranks: tuple[int, ...] | None = None

    def __init__(
        self, desk: "RoomDesk", id: int | str, attempt: int, key: str, pools: tuple[Pool, ...], ticket: int
    ) -> None:
        self.id = id
        self.attempt = attempt
        self._desk = desk
        self._host = desk.host
        self._key = key
        self._pools = pools
        self._claimed: dict[Pool, set[int]] = {}
        """Its blocks, until it is releasable."""
        self._pinned: list[tuple[BlockOwner, list[int]]] = []
        """Those of them that an allocator or a cache has handed out."""
        self._granted: dict[Pool, int] = {}
        """How many blocks a peer may write to."""
        self._ticket = ticket
        self._status = Status.BOOTSTRAPPING
        self._released = self._releasable = self._closed = False
        self._on_change: Callable[[Room], None] | None = None

    def poll(self) -> Status:
        return self._status

    @property
    def failure(self) -> Failure | None:
        """The first cause."""
        return self._entity.failure

    @property
    def metadata(self) -> bytes | None:
        """What the lowest sending rank attached. A receiver has it by the time of `SUCCESS`."""
        return self._entity.data.metadata

    @property
    def releasable(self) -> bool:
        """Whether the library has finished with this room's blocks for good. It never reverts."""
        return self._releasable

    def wait(self, timeout: float | None = None) -> None:
        """Returns on success. Raises `TransferError` on failure, or `TimeoutError`, which changes nothing."""
        self._check_success(self._host.waits.until(self, self._is_settled, timeout), timeout)

    async def wait_async(self, timeout: float | None = None) -> None:
        self._check_success(await self._host.waits.until_async(self, self._is_settled, timeout), timeout)

    def wait_releasable(self, timeout: float | None = None) -> None:
        self._check_released(self._host.waits.until(self, lambda: self._releasable, timeout), timeout)

    async def wait_releasable_async(self, timeout: float | None = None) -> None:
        self._check_released(await self._host.waits.until_async(self, lambda: self._releasable, timeout), timeout)

    def abort(self, reason: str = "aborted by its owner") -> None:
        """Fails the room on both sides."""
        self._fail(Failure("aborted", loggable(reason)))

    def close(self) -> None:
        """Gives the room up, aborting it if it is unfinished. The handle goes on answering.

        A room that is not closed runs to its end, and the node then forgets it.
        """
        with self._host.lock:
            if not self._closed:
                self._closed = True
                self._desk.close_room(self)

    def __repr__(self) -> str:
        return f"<{self._machine.name} of room {self._key}: {self._status.name}>"

    def _is_settled(self) -> bool:
        return self._status in SETTLED

    def _check_success(self, settled: bool, timeout: float | None) -> None:
        if not settled:
            entity = self._entity
            source = getattr(entity.data, "address", None)
            raise TimeoutError(
                f"room {self._key} is still {self._status.name} after {timeout} s, and waits for"
                f" {self._machine.states[entity.state].waits_for}" + f"; its source is {source}" * bool(source)
            )
        self._desk.collected(self)
        if self.failure is not None:
            raise TransferError(self._key, self.failure)

    def _check_released(self, released: bool, timeout: float | None) -> None:
        if not released:
            until = "when its node closed" if self._host.closed else f"after {timeout} s"
            raise TimeoutError(f"the blocks of room {self._key} were still held {until}")

    def _fail(self, failure: Failure) -> None:
        with self._host.lock:
            host = self._host
            if self._closed or self._status is Status.FAILED or not host.is_running():
                return
            if self._ticket in self._desk.unclosed:
                self._submit(OwnerAborted(failure))
            elif not host.closing:
                # The node no longer follows a room that has succeeded, but its owner may still fail it.
                self._entity, host.stale[self] = replace(self._entity, state=FAILED, failure=failure), None
                if self._is_remembered():
                    self._submit(OwnerAborted(failure))
                host.settle(host.now())

    def _is_remembered(self) -> bool:
        """Whether the node still has its entity. Once the tombstone is gone, the key may be another room's."""
        entity = self._host.engine.get(self._machine, self._key)
        return entity is not None and entity.data.ticket == self._ticket

    def _size(self) -> int:
        return len(self.metadata or b"")

    def _submit(self, event: Event) -> Record[Event]:
        return self._host.submit(self._machine, self._key, event)

    def _by_pool(self, given: T | dict[Pool, T], what: str, missing: T) -> list[T]:
        if not isinstance(given, dict):
            if len(self._pools) > 1:
                raise TypeError(f"room {self._key} has several pools, so give {what} as {{pool: ...}}")
            return [given]
        by_pool = cast(dict[Pool, T], given)
        for pool in by_pool:
            if pool not in self._pools:
                raise ValueError(f"{what} names {pool!r}, and the pools of room {self._key} are {list(self._pools)}")
        return [by_pool.get(pool, missing) for pool in self._pools]

    def _read_blocks(self, blocks: Blocks) -> list[tuple[tuple[int, ...], tuple[int, ...] | None]]:
        """For each pool, its blocks, and the lengths of the row ranges that they came as."""
        by_pool = list(zip(self._by_pool(cast(Any, blocks), "blocks", ()), self._pools, strict=True))
        for some, pool in () if self._status is Status.FAILED else by_pool:
            check_current(some, pool._history)
        return [block_indices(some, pool.name, pool.blocks) for some, pool in by_pool]

    def _check_blocks(self, indices: Indices) -> None:
        writes = self._writes_blocks
        advice = "give this room other blocks" if writes else "send it once that room has succeeded"
        for pool, blocks in zip(self._pools, indices, strict=True):
            pool._check_unclaimed(blocks, writes=writes, advice=advice)
            if pool._owner is not None:
                pool._owner.check_usable(blocks, writes=writes)

    def _claim(self, indices: Indices) -> None:
        for pool, blocks in () if self._released else zip(self._pools, indices, strict=True):
            claimed = self._claimed.setdefault(pool, set())
            if fresh := [block for block in dict.fromkeys(blocks) if block not in claimed]:
                claimed.update(fresh)
                pool._claims.add(fresh, writes=self._writes_blocks)
                if pool._owner is not None:
                    pool._owner.pin(fresh)
                    self._pinned.append((pool._owner, fresh))

    def _let_go(self) -> None:
        self._released = True
        while self._claimed:
            pool, blocks = self._claimed.popitem()
            pool._claims.remove(blocks, writes=self._writes_blocks)
        while self._pinned:
            owner, blocks = self._pinned.pop()
            owner.unpin(blocks)

    def _publish(self) -> None:
        status = STATUS_OF[self._entity.state]
        if status is not self._status or self._released != self._releasable:
            self._releasable = self._released  # first, for whoever sees SUCCESS without the lock
            self._status = status
            self._desk.changes.add(self, self._size() if self._releasable else 0)
            if self._desk.agreements is not None:
                self._desk.agreements.changed(self)
            self._host.waits.wake(self)
            if self._on_change is not None:
                self._on_change(self)
            if self._releasable and status in SETTLED:
                self._desk.forget_room(self)


class Sender(Room):
    _machine = SENDER
    _writes_blocks = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._before_last_chunk: Callable[[], None] | None = None
        """Raises if the room's owner cannot have computed all of its blocks yet."""
        self._computed_by: dict[int, list[Any]] = {}
        """By chunk and pool, the event after which its blocks may be read, if any."""

    @property
    def wanted(self) -> range | dict[Pool, range] | None:
        """The positions in the request that the receivers want, from `WAITING_FOR_INPUT` on."""
        wanted: list[range] | None = self._entity.data.wanted()
        if wanted is None:
            return None
        return wanted[0] if len(self._pools) == 1 else dict(zip(self._pools, wanted, strict=False))

    def send(
        self,
        blocks: Blocks,
        *,
        last: bool = True,
        metadata: bytes | None = None,
        layers: int | Iterable[int] | None = None,
        after: Any = None,
    ) -> None:
        """Adds the request's next blocks, counting from its first. Does nothing on a failed room.

        With `layers`, they are the next blocks of those layers only. They are read once the CUDA event `after`
        has completed: by default, once the current stream has done what is queued on it now.
        Leave them unchanged until the room is `releasable`.
        """
        attached = None if metadata is None else check_bytes(metadata, "metadata")
        if after is not None and not hasattr(after, "query"):
            raise TypeError(f"after is a torch.cuda.Event, not {type(after).__name__}")
        read = self._read_blocks(blocks)
        rows = tuple([lengths or () for _, lengths in read])
        some_layers = None
        if layers is not None:
            counts = [pool.layers for pool, (indices, _) in zip(self._pools, read, strict=True) if indices]
            some_layers = layer_indices(layers, min(counts, default=max(pool.layers for pool in self._pools)))
        indices = tuple([indices for indices, _ in read])
        self._send(Chunk(indices, bool(last), attached, some_layers, rows if any(rows) else None), after)

    def _send(self, chunk: Chunk, after: Any) -> None:
        with self._host.lock:
            if self._status is Status.FAILED:
                return None
            self._check_blocks(chunk.blocks)
            if chunk.last and self._before_last_chunk is not None:
                self._before_last_chunk()
            marks = [pool._memory and pool._memory.record_event() if after is None else after for pool in self._pools]
            self._computed_by[self._entity.data.chunks + 1] = marks
            record = self._submit(chunk) if self._ticket in self._desk.unclosed else None
            if record is not None and record.verdict != REJECTED:
                return self._claim(chunk.blocks)
            if record is not None and record.reason == OUT_OF_STEP:
                raise ValueError(f"room {self._key} cannot take this chunk: {OUT_OF_STEP}; name the others in layers=")
            raise ValueError(f"room {self._key} has had its last chunk; pass last=False for all the others")


class Receiver(Room):
    _machine = RECEIVER
    _writes_blocks = True

    def receive(self, blocks: Blocks, *, start: Starts = 0, partial: bool = False) -> None:
        """Names the blocks of a room that was opened without. Does nothing on a failed room.

        `start` and `partial` are as for `Node.receiver`.
        """
        self._desk.await_kernels(self._pools)
        with self._host.lock:
            if self._status is Status.FAILED:
                return
            if self._entity.data.destination is not None:
                raise ValueError(f"room {self._key} already has its blocks")
            self._submit(BlocksNamed(self._grant(*self._read_destination(blocks, start, partial))))

    def _read_destination(self, blocks: Blocks, start: Starts, partial: bool) -> tuple[Indices, tuple[BlockRange, ...]]:
        read, wants = self._read_blocks(blocks), list[BlockRange]()
        starts = [0] * len(read) if start == 0 else self._by_pool(start, "start", 0)
        for (indices, rows), first in zip(read, starts, strict=True):
            if len(set(indices)) < len(indices):
                raise ValueError("a destination block is named twice, so one source block would overwrite another")
            if rows is not None and first:
                raise ValueError("start= does not go with row ranges: have the sender leave out those that you have")
            wants.append(BlockRange(check_int(first, "start"), len(indices), rows, not partial))
        all_indices = tuple([indices for indices, _ in read])
        self._check_blocks(all_indices)
        return all_indices, tuple(wants)

    def _grant(self, indices: Indices, wants: tuple[BlockRange, ...]) -> Destination:
        targets = [(pool._memory, blocks) for pool, blocks in zip(self._pools, indices, strict=True) if pool._memory]
        grant = self._desk.transport.grant(self._ticket, targets)
        self._claim(indices)
        for pool, blocks in zip(self._pools, indices, strict=True):
            if pool._receivers is not None:
                pool._receivers.update(dict.fromkeys(blocks, self))
        self._granted = dict(zip(self._pools, map(len, indices), strict=True))
        return Destination(wants, grant)
