"""Registers vLLM's KV tensors as pools."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...runtime import Node, Pool, Shard
from .facts import Facts, pool_name
from .formats import Format


def register(
    node: Node, caches: Mapping[str, Any], formats: Mapping[str, Format], *, blocks: int, facts: Facts
) -> list[Pool]:
    """Register one pool for each kind of layer, under a name that says what its bytes mean.

    Args:
        caches: Each layer's tensor, as `[kernel blocks, head axis, tokens, width]`. Layers may share one.
        formats: The format of each tensor, under the name of at least one of its layers.
        blocks: The scheduler's number of blocks. Each may be several kernel blocks.
        facts: What else two engines must share. They go into the first pool's name.
    """
    by_kind: defaultdict[object, list[tuple[int, Any, Format]]] = defaultdict(list)
    for number, (cache, format) in enumerate(_distinct(caches, formats)):
        _check_layout(cache, blocks)
        layer = cache if len(cache) == blocks else cache.unflatten(0, (blocks, -1))
        by_kind[cache.shape, cache.dtype, replace(format, scales="")].append((number, layer, format))
    pools: list[Pool] = []
    for index, members in enumerate(by_kind.values()):
        format, layers = members[0][2], [layer for _, layer, _ in members]
        pool_facts = {"kv_cache_dtype": format.dtype, "attention_backend": format.backend}
        if any(each.scales for _, _, each in members):
            scales = [each.scales or "1,1" for _, _, each in members]
            pool_facts["kv_scales"] = scales[0] if len(set(scales)) == 1 else "/".join(scales)
        if len(by_kind) > 1:
            pool_facts["layers"] = ",".join(str(number) for number, _, _ in members)
        heads = _heads(format, node.world_size)
        if format.splits_by_head:
            shard = Shard(heads=heads, axis=-3)
        else:
            # A rank's page moves whole, as if it were one head, and only to a rank that holds the same heads.
            pool_facts["unsplittable_heads_per_rank"] = str(format.local_heads)
            layers, shard = [layer.unsqueeze(1) for layer in layers], Shard(heads=heads // format.local_heads, axis=1)
        name = pool_name(index, pool_facts if index else {**facts, **pool_facts})
        pools.append(node.register(name, layers, shard=None if format.is_replicated else shard))
    return pools


def _distinct(caches: Mapping[str, Any], formats: Mapping[str, Format]) -> list[tuple[Any, Format]]:
    """Return each tensor once, in the order of the layers' names."""
    known = {(caches[name].data_ptr(), caches[name].shape): (caches[name], formats[name]) for name in sorted(formats)}
    for name, cache in caches.items():
        if (cache.data_ptr(), cache.shape) not in known:
            raise ValueError(f"vLLM does not say how it stores the KV of layer {name!r}")
    return list(known.values())


def _check_layout(cache: Any, blocks: int) -> None:
    if cache.ndim != 4 or len(cache) % blocks:
        raise ValueError(
            f"vLLM has a KV layer of shape {tuple(cache.shape)} for {blocks} blocks; kvratchet knows no such layout"
        )
    if not cache[:1].is_contiguous():
        raise ValueError(
            "kvratchet's connector needs each KV block in one piece, with heads before tokens, as in the layout LBHNC;"
            " unset VLLM_KV_CACHE_LAYOUT, or choose an attention backend that has this layout"
        )


def _heads(format: Format, ranks: int) -> int:
    """Return the whole layer's KV heads. Ranks hold copies of a head only once each is down to a single one."""
    if format.is_replicated:
        return format.local_heads
    return format.local_heads * ranks if format.local_heads > 1 else min(format.max_heads, ranks)
