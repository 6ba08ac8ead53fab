"""Registers a rank's layers as pools, and finds a request's blocks in them.

Layers share a pool if they are alike and use the same block table. A pool's block may be only a part of the engine's
block, so that engines whose blocks differ in size can still exchange KV.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from ...runtime import Node, Pool, Shard
from .commands import Span
from .facts import Facts, pool_name


@dataclass(frozen=True)
class Part:
    """A part of one layer's cache that divides among the ranks in one way. Most layers have only one."""

    tensors: tuple[Any, ...]
    """Torch views of equal shape. Their first two axes count the pool's blocks."""
    heads: int | None = None
    """The number of heads on all ranks together, or None if each rank holds the whole part."""
    axis: int | None = None
    """The axis that runs over the heads, counted from the end."""
    facts: Facts = field(default_factory=dict[str, str])
    """What the bytes mean."""


@dataclass(frozen=True)
class Layer:
    """One layer's cache on this rank."""

    name: str
    table: int
    """The index of its block table among a request's spans."""
    parts: list[Part]
    scales: str = ""
    """The factors by which K and V were quantized, unless they are all 1."""


class _Kind(NamedTuple):
    """What all the layers of one pool have in common."""

    table: int
    name_pattern: str
    """Keeps a draft's layers apart. They are on the last pipeline stage, wherever their names would sort."""
    part: int
    shape: tuple[int, ...]
    """The first axis counts rows for each of the engine's blocks, since stages may differ in how many they have."""
    dtype: str
    heads: int | None
    axis: int | None
    facts: tuple[tuple[str, str], ...]


class _Member(NamedTuple):
    """A layer in a pool. Members sort as the layers do in the model."""

    order: tuple[str | int, ...]
    stage: int
    name: str
    scales: str


class _Registered(NamedTuple):
    pool: Pool
    table: int
    per_block: int
    """How many of the pool's blocks make one of the engine's."""
    tensors: list[Any]


class RankPools:
    """The pools of one rank.

    Args:
        layers: This rank's layers.
        blocks: The engine's number of blocks, or None if each tensor's first axis counts them.
        facts: What else two engines must share. They go into the first pool's name.
        stage: This rank's pipeline stage.
        gather: Takes this rank's value, and returns that of each stage.
    """

    def __init__(
        self,
        node: Node,
        layers: Iterable[Layer],
        *,
        blocks: int | None = None,
        facts: Facts,
        stage: int = 0,
        gather: Callable[[Any], Iterable[Any]] = lambda value: [value],
    ) -> None:
        own: dict[tuple[_Kind, _Member], Part] = {}
        for layer in layers:
            member = _Member(_natural_order(layer.name), stage, layer.name, layer.scales)
            own |= {(_kind_of(layer, index, blocks), member): part for index, part in enumerate(layer.parts)}
        kinds = _members_by_kind(entry for entries in gather(list(own)) for entry in entries)
        numbers = {member: number for number, member in enumerate(sorted({m for ms in kinds.values() for m in ms}))}
        self.pools: list[Pool] = []
        """Every pool of the engine, with those of which this stage has no layer."""
        self.tables: dict[Pool, int] = {}
        """The block table of each of those pools."""
        self._held: list[_Registered] = []
        for index, (kind, members) in enumerate(kinds.items()):
            pool_facts = {**(facts if index == 0 else {}), **dict(kind.facts), **_scale_facts(members)}
            if len(kinds) > 1:
                pool_facts["layers"] = ",".join(str(numbers[member]) for member in members)
            held = [own[kind, member].tensors for member in members if member.stage == stage]
            first = sum(member.stage < stage for member in members)
            shard = Shard(heads=kind.heads, axis=kind.axis, layers=len(members), first_layer=first)
            self.pools.append(pool := node.register(pool_name(index, pool_facts), held, shard=shard, block_axes=2))
            self.tables[pool] = kind.table
            if held:
                tensors = [tensor for layer in held for tensor in layer]
                self._held.append(_Registered(pool, kind.table, prod(kind.shape[:2]), tensors))

    def blocks_of(self, spans: Sequence[Span]) -> dict[Pool, list[int]]:
        """Return each pool's blocks that hold the spans' tokens."""
        found: dict[Pool, list[int]] = {}
        for pool, table, per_block, _ in self._held:
            span = spans[table]
            blocks = [block * per_block + index for block in span.blocks for index in range(per_block)]
            found[pool] = blocks[: _count_parts(span, per_block)]
        return found

    def starts_of(self, spans: Sequence[Span]) -> dict[Pool, int]:
        """Return, for each pool, how many of the producer's blocks come before the spans."""
        return {
            pool: (spans[table].start - spans[table].first) * per_block // spans[table].block_tokens
            for pool, table, per_block, _ in self._held
        }

    def bytes_of(self, blocks: dict[Pool, list[int]]) -> int:
        """Return the size of the blocks that `blocks_of` has returned."""
        return sum(
            len(blocks[pool]) * len(tensors) * prod(tensors[0].shape[2:]) * tensors[0].element_size()
            for pool, _, _, tensors in self._held
        )

    def zero_unfilled(self, spans: Sequence[Span]) -> None:
        """Zero each span's last block if a load will fill only a part of it. On a GPU, this only queues work."""
        for _, table, per_block, tensors in self._held:
            span, rows = spans[table], per_block // tensors[0].shape[1]
            if _count_parts(span, per_block) % per_block:
                for tensor in tensors:
                    tensor[span.blocks[-1] * rows : (span.blocks[-1] + 1) * rows].zero_()


def _count_parts(span: Span, per_block: int) -> int:
    """Return how many leading parts of the span's blocks hold its tokens."""
    return -((span.start - span.end) * per_block // span.block_tokens)


def _kind_of(layer: Layer, index: int, blocks: int | None) -> _Kind:
    part, pattern = layer.parts[index], re.sub(r"\d+", "", layer.name)
    (rows, *row_shape), dtype = part.tensors[0].shape, str(part.tensors[0].dtype)
    shape = (rows // (blocks or rows), *row_shape)
    return _Kind(layer.table, pattern, index, shape, dtype, part.heads, part.axis, tuple(part.facts.items()))


def _members_by_kind(entries: Iterable[tuple[_Kind, _Member]]) -> dict[_Kind, list[_Member]]:
    """Group the layers of all stages into pools, in an order that does not depend on how the model is split."""
    kinds: defaultdict[_Kind, list[_Member]] = defaultdict(list)
    for kind, member in sorted(entries, key=lambda entry: (entry[1], entry[0].part)):
        if (earlier := kinds[kind]) and (earlier[-1].stage > member.stage or earlier[-1].name == member.name):
            raise ValueError(
                f"each layer must be on one pipeline stage, in the model's order, and {member.name} is not"
            )
        earlier.append(member)
    return kinds


def _natural_order(name: str) -> tuple[str | int, ...]:
    """Return a key by which layer 2 sorts before layer 10."""
    return tuple(int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", name)))


def _scale_facts(members: list[_Member]) -> Facts:
    if not any(member.scales for member in members):
        return {}
    scales = [member.scales or "1,1" for member in members]
    return {"kv_scales": scales[0] if len(set(scales)) == 1 else "/".join(scales)}
