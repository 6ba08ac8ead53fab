"""Makes pools of vLLM's KV tensors."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ...runtime import Node, Pool, Shard


def register(node: Node, caches: Mapping[str, Any], *, blocks: int, heads: int | None) -> list[Pool]:
    """A layer is `[kernel blocks, this rank's heads, tokens, width]`. `heads` is the model's, unless all is copied."""
    distinct = {(cache.data_ptr(), cache.shape): cache for _, cache in sorted(caches.items())}  # layers may share one
    alike: defaultdict[object, list[Any]] = defaultdict(list)
    for cache in distinct.values():
        if cache.ndim != 4 or len(cache) % blocks:
            raise ValueError(
                f"vLLM has a KV layer of shape {tuple(cache.shape)} for {blocks} blocks; kvratchet knows no such layout"
            )
        alike[cache.shape, cache.dtype].append(cache if len(cache) == blocks else cache.unflatten(0, (blocks, -1)))
    return [
        node.register(f"kv-{index}", layers, shard=_shard(layers[0], node.world_size, heads))
        for index, layers in enumerate(alike.values())
    ]


def _shard(layer: Any, ranks: int, heads: int | None) -> Shard | None:
    if heads is None:
        return None
    own = layer.shape[-3]
    # A draft model's layers may have other heads than the target's. Only a single one can be a copy.
    return Shard(heads=own * ranks if own > 1 else min(heads, ranks), axis=-3)
