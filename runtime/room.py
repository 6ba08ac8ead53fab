"""The handles that users hold on rooms."""

# A handle and its desk are two halves of one thing; their shared members are private to users only.
# pyright: reportPrivateUsage=false

from collections.abc import Callable, Iterable
from enum import IntEnum
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar, Self

from ..events.event import Event, Failure
from ..events.record import REJECTED, Record
from ..fsm.engine import loggable
from ..fsm.machine import Machine
from ..fsm.room import protocol, sending
from ..fsm.room.receiver import RECEIVER, BlocksNamed
from ..fsm.room.sender import SENDER
from ..fsm.table import FAILED, Entity
from ..transports.pool import Pool
from .checks import attached_bytes, block_indices, whole_number

if TYPE_CHECKING:
    from .desk import RoomDesk


class Status(IntEnum):
    """`FAILED` is lowest, so that the minimum over ranks is the group's status."""

    FAILED = 0
    BOOTSTRAPPING = 1
    BOOTSTRAPPED = 2
    WAITING_FOR_INPUT = 3
    TRANSFERRING = 4
    SUCCESS = 5


STATUS_OF = {
    FAILED: Status.FAILED,
    protocol.BOOTSTRAPPING: Status.BOOTSTRAPPING,
    protocol.BOOTSTRAPPED: Status.BOOTSTRAPPED,
    protocol.WAITING_FOR_INPUT: Status.WAITING_FOR_INPUT,
    protocol.TRANSFERRING: Status.TRANSFERRING,
    sending.BETWEEN_CHUNKS: Status.TRANSFERRING,
    sending.SENT: Status.TRANSFERRING,
    protocol.SUCCESS: Status.SUCCESS,
}
SETTLED = (Status.FAILED, Status.SUCCESS)


class TransferError(Exception):
    """A room failed. That does not make its blocks free to use: see `releasable`."""

    def __init__(self, room: str, failure: Failure) -> None:
        super().__init__(room, failure)
        self.failure = failure

    def __str__(self) -> str:
        return f"room {self.args[0]} failed: {self.failure}"


class RoomExistsError(ValueError):
    """This id and attempt is open, or was closed only lately."""


class Room:
    """One side of one transfer. Any thread may use it."""

    _machine: ClassVar[Machine[Any]]
    _entity: Entity[Any]

    def __init__(self, desk: "RoomDesk", id: int | str, attempt: int, key: str, pool: Pool, ticket: int) -> None:
        self.id = id
        self.attempt = attempt
        self._desk = desk
        self._host = desk.host
        self._key = key
        self._pool = pool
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
        if not self._host.wait(self, lambda: self._status in SETTLED, timeout):
            raise TimeoutError(f"room {self._key} is still {self._status.name} after {timeout} s")
        if self.failure is not None:
            raise TransferError(self._key, self.failure)

    def wait_releasable(self, timeout: float | None = None) -> None:
        if not self._host.wait(self, lambda: self._releasable, timeout):
            until = "when its node closed" if self._host.closed else f"after {timeout} s"
            raise TimeoutError(f"the blocks of room {self._key} were still held {until}")

    def abort(self, reason: str = "aborted by its owner") -> None:
        """Fails the room on both sides."""
        with self._host.lock:
            if not self._closed and self._status is not Status.FAILED:
                self._submit(protocol.OwnerAborted(Failure("aborted", loggable(reason))))

    def close(self) -> None:
        """Gives the room up, aborting it if it is unfinished. The handle goes on answering."""
        with self._host.lock:
            if not self._closed:
                self._closed = True
                self._desk.close_room(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{self._machine.name} of room {self._key}: {self._status.name}>"

    def _submit(self, event: Event) -> Record[Event]:
        return self._host.submit(self._machine, self._key, event)

    def _publish(self) -> None:
        status = STATUS_OF[self._entity.state]
        if status is not self._status or self._released != self._releasable:
            self._releasable = self._released  # first, for whoever sees SUCCESS without the lock
            self._status = status
            self._desk.changes.add(self)
            self._host.wake(self)
            if self._on_change is not None:
                self._on_change(self)


class Sender(Room):
    _machine = SENDER

    @property
    def wanted(self) -> range | None:
        """The positions in the request that the receiver wants, from `WAITING_FOR_INPUT` on."""
        return self._entity.data.wanted()

    def send(self, blocks: Iterable[int], *, last: bool = True, metadata: bytes | None = None) -> None:
        """Adds the request's next blocks, counting from its first. Does nothing on a failed room.

        Leave the blocks unchanged until the room is `releasable`.
        """
        attached = None if metadata is None else attached_bytes(metadata, "metadata")
        self._send(sending.Chunk(block_indices(blocks, self._pool), bool(last), attached))

    def _send(self, chunk: sending.Chunk) -> None:
        with self._host.lock:
            if self._status is not Status.FAILED and (self._closed or self._submit(chunk).verdict == REJECTED):
                raise ValueError(f"room {self._key} has had its last chunk; pass last=False for all the others")


class Receiver(Room):
    _machine = RECEIVER

    def receive(self, blocks: Iterable[int], *, start: int = 0) -> None:
        """Names the blocks of a room that was opened without. Does nothing on a failed room."""
        indices, start = destination_blocks(blocks, self._pool), whole_number(start, "start")
        with self._host.lock:
            if self._entity.data.destination is not None:
                raise ValueError(f"room {self._key} already has its blocks")
            if self._status is not Status.FAILED:
                self._submit(BlocksNamed(self._grant(indices, start)))

    def _grant(self, blocks: tuple[int, ...], start: int) -> protocol.Destination:
        return protocol.Destination(start, len(blocks), self._desk.transport.grant(self._ticket, self._pool, blocks))


def destination_blocks(blocks: Iterable[int], pool: Pool) -> tuple[int, ...]:
    indices = block_indices(blocks, pool)
    if len(set(indices)) < len(indices):
        raise ValueError("a destination block is named twice, so one source block would overwrite another")
    return indices
