"""Room handles that note what their owner asked for and was told, so that the wire can hold them to it."""

# pyright: reportPrivateUsage=false

from typing import TYPE_CHECKING, Any, cast

from ..fsm.room.protocol import Destination
from ..fsm.room.sending import Chunk
from ..runtime.room import Receiver, Room, Sender, Status
from ..transports.pool import Pool

if TYPE_CHECKING:
    from .driver import SimDriver


def bytes_of(pool: Pool, block: int) -> bytes:
    return b"".join(pool.views([block]))


class AuditedRoom(Room):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.driver = cast("SimDriver", self._host.driver)
        self.blocks: tuple[int, ...] = ()
        self.partner: AuditedRoom | None = None

    def poll(self) -> Status:
        self.driver.polled()
        return self._status

    @property
    def releasable(self) -> bool:
        self.driver.polled()
        return self._releasable

    def _publish(self) -> None:
        before = self._status
        super()._publish()
        if self._status is not before:
            self.driver.world._auditor.status_changed(self, before)


class AuditedSender(AuditedRoom, Sender):
    contents: tuple[bytes, ...] = ()
    """What each block held when it was sent."""

    def _send(self, chunk: Chunk) -> None:
        if self._status is not Status.FAILED and not self._entity.data.last:
            self.blocks += chunk.blocks
            if self._pool.is_backed:
                self.contents += tuple(bytes_of(self._pool, block) for block in chunk.blocks)
        super()._send(chunk)


class AuditedReceiver(AuditedRoom, Receiver):
    start = 0

    def _grant(self, blocks: tuple[int, ...], start: int) -> Destination:
        if self.driver.world._inspects_steps:
            self.driver.world._auditor.freed(self._desk.held.values(), self._pool, blocks, f"given to {self._key}")
        self.blocks, self.start = blocks, start
        self.driver.world._wire.destinations[self._host.peer, self._ticket] = self
        return super()._grant(blocks, start)
