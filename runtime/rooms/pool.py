"""Registered memory, and how it is split over a node's ranks."""

# pyright: reportPrivateUsage=false

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from ...events.errors import KvratchetError
from ...events.event import Value
from ...fsm.room.sharding import PoolLayout, RankLayout, heads_held
from ...transports.memory import Geometry, Memory
from ..handles.closing import AsyncClosable
from ..handles.validation import check_int
from .allocation import History
from .claims import BlockOwner, Claims

if TYPE_CHECKING:
    from .room import Room
    from .service import RoomDesk


class QuarantineError(KvratchetError, RuntimeError):
    """A node or a pool closed without proof that some of its blocks are safe from writes."""


class Shard(Value, kw_only=True):
    """Which part of the whole model's cache a rank's pool is. Without one, every rank holds all of it."""

    heads: int | None = None
    """The whole model's KV heads. Tensor ranks hold equal runs of them, and copies once they outnumber them."""
    axis: int | None = None
    """The axis of each tensor that runs over its heads. Axis 0 is the block."""
    layers: int | None = None
    """The whole model's layers, where pipeline stages divide them."""
    first_layer: int = 0
    """Where this stage's begin."""


class Pool(AsyncClosable):
    """Made by `Node.register`. Block `i` is row `i` of every layer."""

    def __init__(self, desk: "RoomDesk", memory: Memory, layout: PoolLayout) -> None:
        self.name = memory.name
        self.blocks = memory.geometry.blocks
        self.layers = memory.geometry.layers
        self._desk = desk
        self._layout = layout
        self._memory: Memory | None = memory
        self._rooms: dict[Room, None] = {}
        """Its rooms that are not yet releasable."""
        self._tensors = frozenset(() if type(memory) is Memory else memory.tensors())
        self._claims = Claims()
        """Shared with any other pool of the node that has one of its tensors."""
        self._receivers: dict[int, Room] | None = None
        """Under a cache, the latest receiver of each leased block."""
        self._owner: BlockOwner | None = None
        self._history: History | None = None
        self._on_close: Callable[[], None] = lambda: None
        self._cache_id: str | None = None
        """The name and generation of the cache that its `CacheWorker` serves."""
        self._stop_copier: Callable[[], None] | None = None
        """While a `CacheWorker` may touch its blocks."""
        self._closing = False

    def close(self, timeout: float | None = 5) -> None:
        """Aborts the rooms that still hold its blocks, waits for those, and lets go of the tensors and the name.

        Raises `QuarantineError` if proof is still lacking by then. The pool then closes once that comes.
        """
        if not self._desk.host.is_inherited:
            self._desk.close_pool(self)
            self._check_closed(self._desk.host.waits.until(self, self._is_closed, timeout))

    async def aclose(self, timeout: float | None = 5) -> None:
        if not self._desk.host.is_inherited:
            self._desk.close_pool(self)
            self._check_closed(await self._desk.host.waits.until_async(self, self._is_closed, timeout))

    def __repr__(self) -> str:
        return f"<Pool {self.name}: {self.blocks} blocks, {self.layers} layers>"

    def _check_unclaimed(self, blocks: Collection[int], *, writes: bool, advice: str) -> None:
        if (block := self._claims.first_conflict(blocks, writes=writes)) is not None:
            pools = (pool for pool in self._desk.pools.values() if pool._claims is self._claims)
            holder = next(room for pool in pools for room in pool._rooms if block in room._claimed.get(pool, ()))
            raise ValueError(f"block {block} of pool {self.name!r} is in {holder!r}, which is not releasable; {advice}")

    def _is_closed(self) -> bool:
        return self._memory is None

    def _check_closed(self, closed: bool) -> None:
        if not closed and self._stop_copier is not None:
            raise QuarantineError(f"a tier copy of pool {self.name!r} has not ended, so it stays allocated")
        if not closed:
            raise QuarantineError(
                f"{len(self._rooms)} room(s) of pool {self.name!r} lack proof that their writes"
                " have stopped, so it stays allocated; do not reuse it"
            )


def layout_of(name: str, geometry: Geometry, shard: Shard | None, place: RankLayout) -> PoolLayout:
    if not isinstance(shard, Shard | None):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise TypeError(f"shard must be a Shard(...), not {shard!r}")
    shard = shard or Shard()
    try:
        heads, axis, block_shape = _whole_block(shard, geometry.block_shape, place)
        layers, stage = _whole_layers(shard, geometry.layers, place)
    except ValueError as error:
        raise ValueError(f"pool {name!r}: {error}") from None
    return PoolLayout(name, layers, geometry.dtype, block_shape, geometry.tensors_per_layer, heads, axis, stage)


def _whole_block(shard: Shard, shape: tuple[int, ...], place: RankLayout) -> tuple[int, int, tuple[int, ...]]:
    if shard.heads is None and shard.axis is None:
        return 1, 0, shape
    if shard.heads is None or shard.axis is None:
        raise ValueError("a Shard needs both heads= and axis=, or neither")
    heads, ranks = check_int(shard.heads, "heads", 1), place.tensor_size
    axis = check_int(shard.axis, "axis", -(2**53))
    axis += len(shape) + 1 if axis < 0 else 0
    if not 0 < axis <= len(shape):
        raise ValueError(f"axis={shard.axis} is not an axis within a block: axis 0 counts them, and each is {shape}")
    if heads % ranks and ranks % heads:
        raise ValueError(f"heads={heads} cannot be split evenly over {ranks} tensor ranks")
    held = len(heads_held(heads, place.rank, ranks))
    if shape[axis - 1] % held:
        raise ValueError(f"each of {ranks} ranks holds {held} of heads={heads}, but axis {axis} has {shape[axis - 1]}")
    return heads, axis, (*shape[: axis - 1], shape[axis - 1] // held * heads, *shape[axis:])


def _whole_layers(shard: Shard, held: int, place: RankLayout) -> tuple[int, tuple[int, int] | None]:
    if shard.layers is None and place.stages > 1:
        raise ValueError("on a node with stages, say which layers it holds: Shard(layers=..., first_layer=...)")
    layers = held if shard.layers is None else check_int(shard.layers, "layers", 1)
    first = check_int(shard.first_layer, "first_layer")
    if first + held > layers or (place.stages == 1 and held < layers):
        raise ValueError(
            f"{held} layers from first_layer={first} do not fit layers={layers} with stages={place.stages}"
        )
    return layers, (first, first + held) if held < layers else None
