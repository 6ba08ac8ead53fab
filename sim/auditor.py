"""The safety invariants, checked from outside the machines: by what users were told and what the wire did."""

# pyright: reportPrivateUsage=false

from collections import defaultdict
from collections.abc import Iterable
from itertools import repeat

from ..events.event import Value
from ..runtime.room import Room, Status
from ..transports.plugin import WriteOrder
from ..transports.pool import Pool
from .audited_rooms import AuditedReceiver, AuditedRoom, AuditedSender, bytes_of
from .scheduler import Scheduler


class Violation(Value):
    kind: str
    time: float
    node: str
    key: str
    """The entity to ask the story of."""
    message: str

    def __str__(self) -> str:
        return f"{self.kind} at {self.time:.6f} s on {self.node}: {self.message}"


class Auditor:
    def __init__(self, scheduler: Scheduler) -> None:
        self.violations: list[Violation] = []
        self._scheduler = scheduler
        self._stamps: defaultdict[Pool, dict[int, tuple[AuditedSender, int]]] = defaultdict(dict)
        """For each block, the room that last wrote it and the block that it was read from."""

    def report(self, kind: str, node: str, key: str, message: str) -> None:
        self.violations.append(Violation(kind, self._scheduler.now, node, key, message))

    def source_read(self, room: AuditedSender) -> None:
        if room._releasable and not room.driver.dead:
            self._blame("reuse", room, "was read after it was reported releasable")

    def land(self, source: AuditedSender, room: AuditedReceiver, order: WriteOrder, contents: list[bytes]) -> None:
        if not contents:
            return
        if room._releasable:
            self._blame("reuse", room, f"was written by {source.driver.name} after it was reported releasable")
        if (source.partner or room) is not room or (room.partner or source) is not source:
            self._blame("id_clash", room, "has more than one sender or receiver")
        source.partner, room.partner = room, source
        blocks = room.blocks[order.offset : order.offset + len(order.blocks)]
        self._stamps[room._pool].update(zip(blocks, zip(repeat(source), order.blocks), strict=False))
        if room._pool.is_backed:
            for block, content in zip(blocks, contents, strict=False):
                position = 0
                for view in room._pool.views([block]):
                    view[:] = content[position : position + len(view)].ljust(len(view), b"\0")
                    position += len(view)

    def freed(self, held: Iterable[Room], pool: Pool, blocks: Iterable[int], how: str = "freed") -> None:
        freed = set(blocks)
        for room in held:
            if isinstance(room, AuditedRoom) and room._pool is pool and not freed.isdisjoint(room.blocks):
                early = sorted(freed.intersection(room.blocks))
                self._blame("reuse", room, f"is {room._status.name} and not releasable, but blocks {early} were {how}")

    def status_changed(self, room: AuditedRoom, before: Status) -> None:
        status = room._status
        if before is Status.FAILED or Status.FAILED < status < before:
            self._blame("stray_event", room, f"went back from {before.name} to {status.name}")
        if status is Status.SUCCESS and isinstance(room, AuditedReceiver) and (wrong := self._wrong_block(room)):
            self._blame("false_success", room, f"succeeded, but {wrong}")

    def _wrong_block(self, room: AuditedReceiver) -> str | None:
        stamps, checked = self._stamps[room._pool], None
        for position, block in enumerate(room.blocks, room.start):
            if block not in stamps:
                return f"block {block} was never written"
            source, source_block = stamps[block]
            if source is not checked:
                ours, theirs = room._entity.data.terms.request, source._entity.data.terms.request
                if source._key != room._key or (ours != theirs and None not in (ours, theirs)):
                    return f"block {block} holds the KV of room {source._key}, request {theirs}"
                checked = source
            if position >= len(source.blocks) or source.blocks[position] != source_block:
                return f"block {block} holds source block {source_block}, which is not the request's block {position}"
            if source.contents and source.contents[position] != bytes_of(room._pool, block):
                return f"block {block} differs from what source block {source_block} held when it was sent"
        return None

    def _blame(self, kind: str, room: AuditedRoom, what: str) -> None:
        self.report(kind, room.driver.name, room._key, f"room {room._key} {what}")
