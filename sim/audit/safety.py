"""The safety invariants of rooms. They compare what users were told with what the data plane did."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import repeat

import numpy as np

from ...events.event import Value
from ...events.peers import node_name_of
from ...fsm.room.status import Status
from ...runtime.rooms.pool import PoolImpl
from ...transports.plugin import WriteOrder
from ..scheduler import Scheduler
from .room_observer import Cell, ObservedRoom, observer_of


class Violation(Value):
    """One breach of an invariant in a simulation."""

    kind: str
    """Which invariant was broken, such as `reuse`, `false_success` or `leak`. The manual's page on the simulator lists
    them.
    """
    time: float
    """The virtual time at which the breach was found, in seconds."""
    node: str
    """The name of the node or rank on which it was found."""
    key: str
    """The key of the entity concerned, which `World.story` takes. It is empty if there is none."""
    message: str
    """What happened, in words."""

    def __str__(self) -> str:
        return f"{self.kind} at {self.time:.6f} s on {self.node}: {self.message}"


class SafetyChecker:
    """Checks the reads, writes and statuses of rooms, and collects the violations of every check in a world."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.violations: list[Violation] = []
        self.allowed: frozenset[str] = frozenset()
        """The kinds of violation that the test allows."""
        self._scheduler = scheduler
        self._origins: defaultdict[PoolImpl, dict[int, tuple[ObservedRoom, int, int]]] = defaultdict(dict)
        """For each block, the room that last wrote to it, and the layer and block that this was read from."""

    def report(self, kind: str, node: str, key: str, message: str) -> None:
        if kind not in self.allowed:
            self.violations.append(Violation(kind, self._scheduler.now, node, key, message))

    def source_read(self, room: ObservedRoom) -> None:
        """Check that a sender's blocks, which a write now reads, have not been reported releasable."""
        if room.impl.is_releasable and not room.process.dead:
            self._report_room("reuse", room, "was read after it was reported releasable")

    def land(self, source: ObservedRoom, room: ObservedRoom, order: WriteOrder) -> None:
        """Check that a write may land in `room`, and note where each of its blocks came from."""
        if room.impl.is_releasable:
            self._report_room("reuse", room, f"was written by {source.process.name} after it was reported releasable")
        if not (_takes_as_partner(source, room) and _takes_as_partner(room, source)):
            self._report_room("id_clash", room, "has more than one group of senders or of receivers")
        blocks = room.blocks[order.pool][order.offset : order.offset + len(order.blocks)]
        origins = zip(repeat(source), repeat(order.source.first_layer), order.blocks)
        self._origins[room.impl.pools[order.pool]].update(zip(blocks, origins, strict=False))

    def check_freed(self, pool: PoolImpl, blocks: Iterable[int], how: str = "freed") -> None:
        """Report any of these blocks that a room which is not releasable still has."""
        freed = set(blocks)
        for room in map(observer_of, pool.rooms):
            if early := freed.intersection(room.blocks[room.impl.pools.index(pool)]):
                what = f"is {room.impl.status.name} and not releasable, but blocks {sorted(early)} were {how}"
                self._report_room("reuse", room, what)

    def status_changed(self, room: ObservedRoom, before: Status) -> None:
        """Check that a room has not moved backwards, and that a receiver which succeeds has the right blocks."""
        status = room.impl.status
        if before is Status.FAILED or Status.FAILED < status < before:
            self._report_room("stray_event", room, f"went back from {before.name} to {status.name}")
        if status is Status.SUCCESS:
            for pool in range(len(room.starts)):
                if wrong := self._wrong_origin(room, pool) or _wrong_bytes(room, pool):
                    self._report_room("false_success", room, f"succeeded, but {wrong}")

    def _wrong_origin(self, room: ObservedRoom, pool: int) -> str | None:
        """Return why a pool's blocks did not come from the right room and positions, or None if they did."""
        origins, checked = self._origins[room.impl.pools[pool]], None
        blocks, start = room.blocks[pool], room.starts[pool]
        # If one source has written all the blocks in order, then checking the first is checking them all.
        if blocks and (first := origins.get(blocks[0])):
            in_order = zip(
                repeat(first[0]), repeat(first[1]), first[0].sent_blocks[pool, first[1]][start : start + len(blocks)]
            )
            blocks = blocks[:1] if list(map(origins.get, blocks)) == list(in_order) else blocks
        for position, block in enumerate(blocks, start):
            if block not in origins:
                return f"block {block} was never written"
            source, layer, source_block = origins[block]
            if source is not checked:
                ours, theirs = room.impl.entity.data.terms.request, source.impl.entity.data.terms.request
                if source.impl.key != room.impl.key or (ours != theirs and None not in (ours, theirs)):
                    return f"block {block} holds the KV of room {source.impl.key}, request {theirs}"
                checked = source
            sent = source.sent_blocks[pool, layer]
            if position >= len(sent) or sent[position] != source_block:
                return f"block {block} holds source block {source_block}, which is not the request's block {position}"
            if room.wants_all and len(sent) > room.starts[pool] + len(room.blocks[pool]):
                return f"it has only {len(room.blocks[pool])} of the request's {len(sent)} blocks"
        return None

    def _report_room(self, kind: str, room: ObservedRoom, what: str) -> None:
        self.report(kind, room.process.name, room.impl.key, f"room {room.impl.key} {what}")


def _takes_as_partner(room: ObservedRoom, other: ObservedRoom) -> bool:
    """Note that `room` exchanges bytes with `other`. Return whether its partners are still one group of ranks."""
    first = next(iter(room.partners.values()), other)
    same_node = node_name_of(first.process.peer) == node_name_of(other.process.peer)
    return room.partners.setdefault(other.process.layout.rank, other) is other and same_node


def _wrong_bytes(room: ObservedRoom, pool: int) -> str | None:
    """Return where a receiver's bytes differ from what its sources held when they sent, or None if nowhere."""
    blocks, layout = room.blocks[pool], room.impl.pools[pool].layout
    if not blocks or room.cell(pool, 0, blocks[0]) is None:
        return None
    sources = list(room.partners.values())
    if not sources:
        return f"block {blocks[0]} was never written"
    layouts = [layout, *(source.impl.pools[pool].layout for source in sources)]
    heads, axis = max(each.heads for each in layouts), max(each.axis for each in layouts)
    for position, block in enumerate(blocks, room.starts[pool]):
        for index, layer in enumerate(layout.held_layers()):
            ours = _by_head(room.cell(pool, index, block), room.heads(heads), axis)
            sent = [_by_head(_sent(source, pool, layer, position), source.heads(heads), axis) for source in sources]
            for head, found in ours.items():
                if not any(head in theirs and np.array_equal(theirs[head], found) for theirs in sent):
                    return f"block {block} differs, in layer {layer} and head {head}, from what was sent"
    return None


def _sent(source: ObservedRoom, pool: int, layer: int, position: int) -> Cell | None:
    """Return what a source sent for one of the model's layers at one position of the request, if it sent any."""
    index = layer - source.impl.pools[pool].layout.held_layers().start
    blocks = source.sent_blocks.get((pool, index), ())
    return source.contents.get((pool, index, blocks[position])) if position < len(blocks) else None


def _by_head(cell: Cell | None, heads: range, axis: int) -> dict[int, Cell]:
    return {} if cell is None else dict(zip(heads, np.split(cell, len(heads), axis), strict=True))
