"""How the ranks of a node divide a pool among them."""

from ...events.event import Value
from ...fsm.room.sharding import PoolLayout, RankLayout, heads_held
from ...transports.memory import Geometry
from ..handles import check_int


class Shard(Value, kw_only=True):
    """Says which part of the whole model's cache one rank's pool holds. Without a shard, each rank holds all of it.

    Give `heads` and `axis` for tensor parallelism, and `layers` and `first_layer` for pipeline parallelism.
    """

    heads: int | None = None
    """The number of KV heads in the whole model. Each tensor rank holds an equal run of them. If there are more ranks
    than heads, several ranks hold copies of one head."""
    axis: int | None = None
    """The axis of each tensor that runs over the heads. Axis 0 is the block, and negative axes count from the end.

    The axis may be fused with the width of a head that follows it. A node with one tensor rank may leave out both
    `heads` and `axis`, even if the other side gives them.
    """
    layers: int | None = None
    """The number of layers in the whole model. A node with several pipeline stages needs it."""
    first_layer: int = 0
    """The index, in the whole model, of the first layer that this rank holds."""


def layout_of(name: str, geometry: Geometry, shard: Shard | None, layout: RankLayout) -> PoolLayout:
    """Describe the pool as the whole model would hold it. Raises `ValueError` if the shard does not fit."""
    if not isinstance(shard, Shard | None):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise TypeError(f"shard must be a Shard(...), not {shard!r}")
    shard = shard or Shard()
    try:
        layers, stage = _whole_layers(shard, geometry.layers, layout)
        if geometry.layers:
            heads, axis, block_shape = _whole_block(shard, geometry.block_shape, layout)
        else:  # The heads still decide which ranks meet, so every stage must know them.
            heads = 1 if shard.heads is None else check_int(shard.heads, "heads", 1)
            axis, block_shape = 1, (heads,)
    except ValueError as error:
        raise ValueError(f"pool {name!r}: {error}") from None
    return PoolLayout(name, layers, geometry.dtype, block_shape, geometry.tensors_per_layer, heads, axis, stage)


def _whole_block(shard: Shard, shape: tuple[int, ...], layout: RankLayout) -> tuple[int, int, tuple[int, ...]]:
    if shard.heads is None and shard.axis is None:
        return 1, 0, shape
    if shard.heads is None or shard.axis is None:
        raise ValueError("a Shard needs both heads= and axis=, or neither")
    heads, ranks = check_int(shard.heads, "heads", 1), layout.tensor_size
    axis = check_int(shard.axis, "axis", -(2**53))
    axis += len(shape) + 1 if axis < 0 else 0
    if not 0 < axis <= len(shape):
        raise ValueError(f"axis={shard.axis} is not an axis within a block: axis 0 counts them, and each is {shape}")
    if heads % ranks and ranks % heads:
        raise ValueError(f"heads={heads} cannot be split evenly over {ranks} tensor ranks")
    held = len(heads_held(heads, layout.rank, ranks))
    if shape[axis - 1] % held:
        raise ValueError(f"each of {ranks} ranks holds {held} of heads={heads}, but axis {axis} has {shape[axis - 1]}")
    return heads, axis, (*shape[: axis - 1], shape[axis - 1] // held * heads, *shape[axis:])


def _whole_layers(shard: Shard, held: int, layout: RankLayout) -> tuple[int, tuple[int, int] | None]:
    if shard.layers is None and layout.stages > 1:
        raise ValueError("on a node with stages, say which layers it holds: Shard(layers=..., first_layer=...)")
    if not held and layout.stages == 1:
        raise ValueError("it needs at least one layer")
    layers = held if shard.layers is None else check_int(shard.layers, "layers", 1)
    first = check_int(shard.first_layer, "first_layer")
    if first + held > layers or (layout.stages == 1 and held < layers):
        raise ValueError(
            f"{held} layers from first_layer={first} do not fit layers={layers} with stages={layout.stages}"
        )
    return layers, (first, first + held) if held < layers else None
