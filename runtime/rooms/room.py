"""The handles that users hold on rooms."""

from collections.abc import Iterable
from types import TracebackType
from typing import Any

from ...events import Failure, KvratchetError
from ...events.record import REJECTED
from ...events.text import loggable
from ...fsm.room.receiver import RECEIVER, describe_wait
from ...fsm.room.receiver_data import BlocksNamed
from ...fsm.room.sender import OUT_OF_STEP
from ...fsm.room.sender_data import Chunk
from ...fsm.room.status import SETTLED, Status
from ..core import Waiting, awaitable, blocking
from ..handles import Closable, Handle, check_bytes, layer_indices
from .block_args import Blocks, Starts, read_blocks, read_destination
from .pool import Pool
from .room_impl import RoomImpl


class TransferError(KvratchetError):
    """A room failed. Its blocks are not free until the room is also `releasable`."""

    def __init__(self, room: str, failure: Failure) -> None:
        super().__init__(room, failure)
        self.failure = failure
        """The first cause of the room's failure."""

    def __str__(self) -> str:
        return f"room {self.args[0]} failed: {self.failure}"


class RoomExistsError(KvratchetError, ValueError):
    """A room with this id and attempt is open, or ended within the last ten minutes or 20,000 rooms.

    To try a transfer again, raise its `attempt`.
    """


class Room(Handle[RoomImpl], Closable):
    """One side of one transfer: a `Sender` or a `Receiver`. Any thread may use it."""

    def __init__(self, impl: RoomImpl, attempt: int) -> None:
        self.id = impl.id
        """The id that the room was opened with."""
        self.attempt = attempt
        """The attempt that the room was opened with."""
        self._impl, self._host = impl, impl.host
        self._status_source = impl.observer or impl  # An observer counts polls, and a live room pays nothing for that.
        impl.handle = self

    def poll(self) -> Status:
        """Return the room's status. This never blocks or raises, and it still works after `close`."""
        return self._status_source.status

    @property
    def failure(self) -> Failure | None:
        """The first cause of the room's failure, or None if it has not failed."""
        return self._impl.entity.failure

    @property
    def metadata(self) -> bytes | None:
        """The bytes that the sender attached with `send`, or None. A receiver has them by the time of `SUCCESS`.

        If several sending ranks attach some, these are from the lowest of them. Empty bytes count as attached.
        """
        return self._impl.entity.data.metadata

    @property
    def releasable(self) -> bool:
        """Whether the library will never touch this room's blocks again, so that you may reuse them.

        A failed room may take a while to become releasable. Once this is true it stays true.
        """
        return self._status_source.is_releasable

    @blocking
    def wait(self, timeout: float | None = None) -> Waiting[None]:
        """Wait until the room has succeeded.

        Args:
            timeout: The seconds to wait, or None for no limit.

        Raises:
            TransferError: The room has failed.
            TimeoutError: The time ran out. The room goes on.
        """
        room = self._impl
        if not (yield self._host.until(room, lambda: room.status in SETTLED, timeout)):
            entity, machine = room.entity, room.machine
            what = describe_wait(entity) if machine is RECEIVER else machine.states[entity.state].waits_for
            raise TimeoutError(f"room {room.key} is still {room.status.name} after {timeout} s, and waits for {what}")
        if room.is_releasable:
            room.table.changes.mark_result_read(self, size := room.metadata_bytes())
            room.table.ended_unclosed.mark_result_read(self, size)
        if self.failure is not None:
            raise TransferError(room.key, self.failure)

    wait_async = awaitable(wait)
    """The awaitable twin of `wait`."""

    @blocking
    def wait_releasable(self, timeout: float | None = None) -> Waiting[None]:
        """Wait until the room is `releasable`, whether it succeeds or fails. This also works after `close`.

        Args:
            timeout: The seconds to wait, or None for no limit.

        Raises:
            TimeoutError: The time ran out, or the node closed, while the blocks were still held.
        """
        if not (yield self._host.until(self._impl, lambda: self._impl.is_releasable, timeout)):
            until = "when its node closed" if self._host.is_closed else f"after {timeout} s"
            raise TimeoutError(f"the blocks of room {self._impl.key} were still held {until}")

    wait_releasable_async = awaitable(wait_releasable)
    """The awaitable twin of `wait_releasable`."""

    def abort(self, reason: str = "aborted by its owner") -> None:
        """Fail the room with the code `aborted`, and the other side too unless that has already succeeded.

        Until you close it, this also fails a room that has succeeded.

        Args:
            reason: The message of the failure.
        """
        self._impl.fail(Failure("aborted", loggable(reason)), self)

    def close(self) -> None:
        """Give the room up, and abort it if it is unfinished. `poll` and `releasable` go on working.

        The end of a `with` block does the same. A room that you do not close runs to its end, and the node forgets it
        once it is releasable.
        """
        self._impl.close(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None:
            with self._impl.host.lock:  # The room must not succeed between the check and the abort.
                if self._impl.status not in SETTLED:
                    self.abort(f"the room was closed before it finished, by {type(error).__name__}")
        self.close()

    def __repr__(self) -> str:
        return repr(self._impl)


class Sender(Room):
    """The sending side of a room. `Node.sender` and `Assignment.sender` make one."""

    @property
    def wanted(self) -> range | dict[Pool, range] | None:
        """The positions in the request of the blocks that the receivers want, or None before `WAITING_FOR_INPUT`.

        For a room with several pools, it is a dict with a range for each pool.
        """
        wanted: list[range] | None = self._impl.entity.data.wanted()
        if wanted is None:
            return None
        pools = self._impl.pool_handles
        return wanted[0] if len(pools) == 1 else dict(zip(pools, wanted, strict=False))

    def send(
        self,
        blocks: Blocks,
        *,
        last: bool = True,
        metadata: bytes | None = None,
        layers: int | Iterable[int] | None = None,
        after: Any = None,
    ) -> None:
        """Send the request's next blocks. This does not wait, and it does nothing on a failed room.

        Always begin with the request's first block. Those that the receiver already has are skipped. Leave the blocks
        unchanged until the room is `releasable`.

        Args:
            blocks: Block numbers in the request's order, or a list of ranges of them. It may be empty. For a room with
                several pools, give a dict from pool to blocks; a pool that is left out gets none from this call.
            last: Pass False if more blocks or layers will follow.
            metadata: Up to 8 MiB for the receiver, such as the first token.
            layers: Send only this layer or these layers, numbered as in this rank's pool. Each layer has its own
                position in the request, so send each chunk once for each layer.
            after: A recorded `torch.cuda.Event`. The blocks are read only once it has completed. By default they are
                read once the current stream has done all that is queued on it now.

        Raises:
            ValueError: The last chunk was already sent, or a block is outside the pool, is not allocated, or is still
                being written by a receiver. Or the layers of this chunk have not all been sent equally far.
            RuntimeError: This is the last chunk of an assignment whose `incoming` room has not yet succeeded.
        """
        room = self._impl
        attached = None if metadata is None else check_bytes(metadata, "metadata")
        if after is not None and not hasattr(after, "query"):
            raise TypeError(f"after is a torch.cuda.Event, not {type(after).__name__}")
        read = read_blocks(room, blocks)
        rows = tuple([lengths or () for _, lengths in read])
        indices = tuple([indices for indices, _ in read])
        some_layers = None
        if layers is not None:
            counts = [pool.layers for pool, some in zip(room.pools, indices, strict=True) if some]
            some_layers = layer_indices(layers, min(counts, default=max(pool.layers for pool in room.pools)))
        with self._host.lock:
            if room.status is not Status.FAILED:
                self._submit_chunk(
                    Chunk(indices, bool(last), attached, some_layers, rows if any(rows) else None), after
                )

    def _submit_chunk(self, chunk: Chunk, after: Any) -> None:
        room = self._impl
        room.check_blocks(chunk.blocks)
        if chunk.last and room.before_last_chunk is not None:
            room.before_last_chunk()
        events = [pool.memory and pool.memory.record_event() if after is None else after for pool in room.pools]
        room.ready_events[room.entity.data.chunks + 1] = events
        record = room.submit(chunk) if room.ticket in room.table.followed else None
        if record is not None and record.reason == OUT_OF_STEP:
            raise ValueError(f"room {room.key} cannot take this chunk: {OUT_OF_STEP}; name the others in layers=")
        if record is None or record.verdict == REJECTED:
            raise ValueError(f"room {room.key} has had its last chunk; pass last=False for all the others")
        room.claim(chunk.blocks)
        if room.observer is not None:
            room.observer.sent(chunk, is_computed=after is None)


class Receiver(Room):
    """The receiving side of a room. `Node.receiver` and `Assignment.receiver` make one."""

    def receive(self, blocks: Blocks, *, start: Starts = 0, partial: bool = False) -> None:
        """Name the blocks to write to, for a room that was opened without them. It does nothing on a failed room.

        `blocks`, `start` and `partial` are as for `Node.receiver`. On a GPU, the blocks are written only once the
        current stream has done all that is queued on it now. The call does not wait for that.

        Raises:
            ValueError: The room already has its blocks, or a block is named twice, is outside the pool, is not
                allocated, or is in another room that is not releasable.
        """
        room = self._impl
        with self._host.lock:
            if room.status is Status.FAILED:
                return
            if room.entity.data.destination is not None or room.ticket in room.table.delayed_grants:
                raise ValueError(f"room {room.key} already has its blocks")
            if destination := room.name_blocks(*read_destination(room, blocks, start, partial)):
                room.submit(BlocksNamed(destination))
