"""Works out which ranks hold which heads and layers, and so what each sending rank writes to each receiving rank.

These are pure functions of the two sides' layouts, so every rank gets the same answers without asking another.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from typing import Annotated

from msgspec import Meta

from ...events.event import Value
from ...events.window import Window

MAX_RANKS = 4096


class RankLayout(Value):
    """One rank's position among its node's ranks.

    Ranks are numbered by data-parallel group, then by pipeline stage, then by tensor rank.
    """

    rank: int = 0
    """This rank's number."""
    world_size: int = 1
    """How many ranks the node has."""
    stages: int = 1
    """How many pipeline stages each group has."""
    groups: int = 1
    """How many data-parallel groups the node has."""

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size <= MAX_RANKS:
            raise ValueError(
                f"rank must be below world_size, which is 1 to {MAX_RANKS}; they are {self.rank} and {self.world_size}"
            )
        if self.stages < 1 or self.groups < 1 or self.world_size % (self.stages * self.groups):
            raise ValueError(
                f"world_size={self.world_size} does not divide into groups={self.groups} of stages={self.stages}"
            )

    @property
    def tensor_size(self) -> int:
        """The number of tensor ranks in each stage."""
        return self.world_size // (self.stages * self.groups)

    @property
    def group(self) -> int:
        """This rank's data-parallel group."""
        return self.rank * self.groups // self.world_size

    def ranks_of(self, group: int) -> range:
        """Return the ranks of a data-parallel group."""
        size = self.world_size // self.groups
        return range(group * size, (group + 1) * size)


SINGLE_RANK = RankLayout()


class PoolLayout(Value):
    """The shape of one pool as the whole model would hold it, so that any two ranks can compare their pools."""

    pool: str = ""
    """The pool's name."""
    layers: int = 0
    """The number of layers over all pipeline stages."""
    dtype: str = ""
    """The name of the element type."""
    block_shape: tuple[int, ...] = ()
    """The shape of one block of one tensor, with all heads."""
    tensors_per_layer: int = 1
    """How many tensors each layer has, such as 2 for separate keys and values."""
    heads: int = 1
    """The number of heads. Ranks that outnumber the heads hold copies, so with one head each holds everything."""
    axis: int = 0
    """The tensors' axis that runs over the heads, or 0 if none was given."""
    stage: tuple[int, int] | None = None
    """The first layer and the end layer that this rank holds, or None if it holds all layers."""

    def __post_init__(self) -> None:
        first, end = self.stage or (0, self.layers)
        has_axis = 0 < self.axis <= len(self.block_shape)
        splits = self.heads > 0 and self.block_shape[self.axis - 1] % self.heads == 0 if has_axis else self.heads == 1
        if not (splits and (has_axis or not self.axis) and 0 <= first <= end <= self.layers):
            raise ValueError(f"{self} contradicts itself")

    def held_layers(self) -> range:
        return range(*self.stage) if self.stage else range(self.layers)


class Share(Value, array_like=True):
    """The layers and heads of a pool that one sending rank writes to one receiving rank.

    Both are numbered as in the whole model, and each range excludes its end.
    """

    first_layer: int
    end_layer: int
    first_head: int
    end_head: int
    heads: Annotated[int, Meta(ge=1)]
    """The number of heads in the whole model."""


def heads_held(heads: int, rank: int, tensor_size: int) -> range:
    """Return the heads that a rank holds."""
    first = rank % tensor_size * heads // tensor_size
    return range(first, first + max(1, heads // tensor_size))


def heads_sent(heads: int, source: int, source_size: int, target: int, target_size: int) -> range:
    """Return the heads that rank `source` sends to rank `target`. The sizes count each side's tensor ranks.

    Where several sending ranks hold copies of a head, the receivers that want it are spread evenly over them.
    """
    source_copies, target_copies = max(1, source_size // heads), max(1, target_size // heads)
    if target % target_copies * source_copies // target_copies != source % source_copies:
        return range(0)
    return overlap(heads_held(heads, source, source_size), heads_held(heads, target, target_size))


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


@lru_cache(maxsize=256)
def pairings(
    senders: range, source_size: int, receivers: tuple[int, ...], target_size: int, heads: tuple[int, ...]
) -> dict[int, tuple[int, ...]]:
    """Return, for each sending rank, the receiving ranks that join it. `heads` has a count for each receiving pool.

    A receiver joins its tensor ranks in every stage. It therefore need not know where the stages divide, and it gets
    the last stage's metadata. A sender that no receiver needs is still given one, because otherwise it could not
    finish.
    """

    def needs(target: int, source: int) -> bool:
        return target_size == 1 or any(heads_sent(n, source, source_size, target, target_size) for n in heads)

    return {
        source: tuple(target for target in receivers if needs(target, source))
        or (receivers[index * len(receivers) // len(senders)],)
        for index, source in enumerate(senders)
    }


def describe_difference(ours: PoolLayout, our_place: RankLayout, theirs: PoolLayout, their_place: RankLayout) -> str:
    """Return why the sender's pool cannot fill the receiver's, or an empty string if it can."""
    fields = ["layers", "dtype", "block_shape", "tensors_per_layer"]
    # A side with one tensor rank has every head, so it need not say where they are.
    if (ours.axis or our_place.tensor_size > 1) and (theirs.axis or their_place.tensor_size > 1):
        fields += ["heads", "axis"]
    if not (ours.held_layers() and theirs.held_layers()):  # A stage without layers knows no shapes.
        fields = ["layers"]
    pairs = ((field, getattr(ours, field), getattr(theirs, field)) for field in fields)
    return "; ".join(f"{field} is {a!r} on the sender and {b!r} on the receiver" for field, a, b in pairs if a != b)


def share_of(ours: PoolLayout, our_place: RankLayout, theirs: PoolLayout, their_place: RankLayout) -> Share | None:
    """Return what the sender (ours) writes of this pool to the receiver (theirs), or None if it writes nothing."""
    heads, layers = max(ours.heads, theirs.heads), overlap(ours.held_layers(), theirs.held_layers())
    sent = heads_sent(heads, our_place.rank, our_place.tensor_size, their_place.rank, their_place.tensor_size)
    return Share(layers.start, layers.stop, sent.start, sent.stop, heads) if layers and sent else None


@lru_cache(maxsize=4096)
def windows(
    ours: PoolLayout, our_place: RankLayout, theirs: PoolLayout, their_place: RankLayout, layers: range
) -> tuple[Window, Window] | None:
    """Return the window that a write reads and the window that it fills, or None if the receiver gets none of it.

    `layers` are the layers to write, numbered from the sender's own first layer.
    """
    share, base = share_of(ours, our_place, theirs, their_place), ours.held_layers().start
    if share is None:
        return None
    due = overlap(range(base + layers.start, base + layers.stop), range(share.first_layer, share.end_layer))
    axis = ours.axis or theirs.axis
    return (_window(ours, our_place, share, due, axis), _window(theirs, their_place, share, due, axis)) if due else None


def _window(layout: PoolLayout, place: RankLayout, share: Share, layers: range, axis: int) -> Window:
    """Translate whole-model layers and heads into a window of one rank's own tensors."""
    base, held = layout.held_layers().start, heads_held(share.heads, place.rank, place.tensor_size)
    if len(held) == share.end_head - share.first_head:
        return Window(layers.start - base, layers.stop - base)
    width = layout.block_shape[axis - 1] // share.heads
    start, stop = (share.first_head - held.start) * width, (share.end_head - held.start) * width
    return Window(layers.start - base, layers.stop - base, axis, start, stop)


def covers_exactly(shares: Sequence[Share], layout: PoolLayout, place: RankLayout) -> bool:
    """Return whether these shares give the receiver each of its heads, in each of its layers, exactly once."""
    if not shares or any(share.heads != shares[0].heads for share in shares):
        return False
    boxes = [(range(s.first_layer, s.end_layer), range(s.first_head, s.end_head)) for s in shares]
    if any(overlap(a[0], b[0]) and overlap(a[1], b[1]) for a, b in combinations(boxes, 2)):
        return False
    wanted = len(layout.held_layers()) * len(heads_held(shares[0].heads, place.rank, place.tensor_size))
    return sum(len(layers) * len(heads) for layers, heads in boxes) == wanted
