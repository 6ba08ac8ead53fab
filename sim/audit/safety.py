"""The safety invariants, checked from outside the machines: by what users were told and what the wire did."""

# pyright: reportPrivateUsage=false

from collections import defaultdict
from collections.abc import Iterable
from itertools import repeat

import numpy as np

from ...events.event import Value
from ...events.peers import node_name_of
from ...fsm.room.status import Status
from ...runtime.rooms.pool import Pool
from ...runtime.rooms.room import Room
from ...transports.plugin import WriteOrder
from ..scheduler import Scheduler
from .audited_rooms import AuditedReceiver, AuditedRoom, AuditedSender, Cell


class Violation(Value):
    kind: str
    time: float
    node: str
    key: str
    """The entity to ask the story of."""
    message: str

    def __str__(self) -> str:
        return f"{self.kind} at {self.time:.6f} s on {self.node}: {self.message}"


class SafetyChecker:
    def __init__(self, scheduler: Scheduler) -> None:
        self.violations: list[Violation] = []
        self._scheduler = scheduler
        self._stamps: defaultdict[Pool, dict[int, tuple[AuditedSender, int, int]]] = defaultdict(dict)
        """For each block, the room that last wrote to it, and the layer and block that this was read from."""

    def report(self, kind: str, node: str, key: str, message: str) -> None:
        self.violations.append(Violation(kind, self._scheduler.now, node, key, message))

    def source_read(self, room: AuditedSender) -> None:
        if room._releasable and not room.driver.dead:
            self._blame("reuse", room, "was read after it was reported releasable")

    def land(self, source: AuditedSender, room: AuditedReceiver, order: WriteOrder) -> None:
        if room._releasable:
            self._blame("reuse", room, f"was written by {source.driver.name} after it was reported releasable")
        if not (_takes_as_partner(source, room) and _takes_as_partner(room, source)):
            self._blame("id_clash", room, "has more than one group of senders or of receivers")
        blocks = room.blocks[order.pool][order.offset : order.offset + len(order.blocks)]
        stamps = zip(repeat(source), repeat(order.source.first_layer), order.blocks)
        self._stamps[room._pools[order.pool]].update(zip(blocks, stamps, strict=False))

    def freed(self, held: Iterable[Room], pool: Pool, blocks: Iterable[int], how: str = "freed") -> None:
        freed = set(blocks)
        for room in held:
            if isinstance(room, AuditedRoom) and pool in room._pools:
                early = freed.intersection(room.blocks[room._pools.index(pool)])
                if early:
                    what = f"is {room._status.name} and not releasable, but blocks {sorted(early)} were {how}"
                    self._blame("reuse", room, what)

    def status_changed(self, room: AuditedRoom, before: Status) -> None:
        status = room._status
        if before is Status.FAILED or Status.FAILED < status < before:
            self._blame("stray_event", room, f"went back from {before.name} to {status.name}")
        if status is Status.SUCCESS and isinstance(room, AuditedReceiver):
            for pool in range(len(room.starts)):
                if wrong := self._wrong_origin(room, pool) or _wrong_bytes(room, pool):
                    self._blame("false_success", room, f"succeeded, but {wrong}")

    def _wrong_origin(self, room: AuditedReceiver, pool: int) -> str | None:
        stamps, checked = self._stamps[room._pools[pool]], None
        for position, block in enumerate(room.blocks[pool], room.starts[pool]):
            if block not in stamps:
                return f"block {block} was never written"
            source, layer, source_block = stamps[block]
            if source is not checked:
                ours, theirs = room._entity.data.terms.request, source._entity.data.terms.request
                if source._key != room._key or (ours != theirs and None not in (ours, theirs)):
                    return f"block {block} holds the KV of room {source._key}, request {theirs}"
                checked = source
            sent = source.sent[pool, layer]
            if position >= len(sent) or sent[position] != source_block:
                return f"block {block} holds source block {source_block}, which is not the request's block {position}"
            if room.wants_all and len(sent) > room.starts[pool] + len(room.blocks[pool]):
                return f"it has only {len(room.blocks[pool])} of the request's {len(sent)} blocks"
        return None

    def _blame(self, kind: str, room: AuditedRoom, what: str) -> None:
        self.report(kind, room.driver.name, room._key, f"room {room._key} {what}")


def _takes_as_partner(room: AuditedRoom, other: AuditedRoom) -> bool:
    first = next(iter(room.partners.values()), other)
    same_node = node_name_of(first._host.peer) == node_name_of(other._host.peer)
    return room.partners.setdefault(other._desk.place.rank, other) is other and same_node


def _wrong_bytes(room: AuditedReceiver, pool: int) -> str | None:
    """Each head of each layer must be what a rank that wrote here held when it sent."""
    blocks, layout = room.blocks[pool], room._pools[pool]._layout
    if not blocks or room.cell(pool, 0, blocks[0]) is None:
        return None
    sources = [source for source in room.partners.values() if isinstance(source, AuditedSender)]
    if not sources:
        return f"block {blocks[0]} was never written"
    layouts = [layout, *(source._pools[pool]._layout for source in sources)]
    heads, axis = max(each.heads for each in layouts), max(each.axis for each in layouts)
    for position, block in enumerate(blocks, room.starts[pool]):
        for index, layer in enumerate(layout.held_layers()):
            ours = _by_head(room.cell(pool, index, block), room.heads(heads), axis)
            sent = [_by_head(_sent(source, pool, layer, position), source.heads(heads), axis) for source in sources]
            for head, found in ours.items():
                if not any(head in theirs and np.array_equal(theirs[head], found) for theirs in sent):
                    return f"block {block} differs, in layer {layer} and head {head}, from what was sent"
    return None


def _sent(source: AuditedSender, pool: int, layer: int, position: int) -> Cell | None:
    index = layer - source._pools[pool]._layout.held_layers().start
    blocks = source.sent.get((pool, index), ())
    return source.contents.get((pool, index, blocks[position])) if position < len(blocks) else None


def _by_head(cell: Cell | None, heads: range, axis: int) -> dict[int, Cell]:
    return {} if cell is None else dict(zip(heads, np.split(cell, len(heads), axis), strict=True))
