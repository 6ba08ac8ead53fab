"""Describes vLLM's KV tensors as layers that can be registered as pools."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..common.pools import Layer
from .formats import SLICE_TOKENS, Platform, read_format
from .pages import page_parts
from .states import state_parts


def read_layers(
    config: Any, cache_config: Any, caches: Mapping[str, Any], platform: Platform, ranks: int
) -> list[Layer]:
    """Return each layer that has KV or a state of its own.

    Args:
        config: vLLM's `VllmConfig`, after the model was loaded.
        cache_config: Its `KVCacheConfig`.
        caches: Each layer's tensor, as `[pages, head axis, tokens, width]`. A block may be several pages.
        ranks: The number of tensor ranks.
    """
    blocks, layout = cache_config.num_blocks, config.cache_config.kv_cache_layout
    groups = cache_config.kv_cache_groups
    layers: list[Layer] = []
    for table, name, spec in _own_layers(cache_config, caches):
        if (cache := caches[name]).ndim != 4 or len(cache) % blocks:
            raise ValueError(
                f"vLLM has a KV layer of shape {tuple(cache.shape)} for {blocks} blocks; kvratchet knows no such layout"
            )
        if hasattr(spec, "mamba_type"):
            module = config.compilation_config.static_forward_context.get(name)
            parts = state_parts(cache, spec, module, ranks=ranks, is_conv_dim_first=platform.is_conv_dim_first)
            layers.append(Layer(name, table, parts))
        else:
            format, tokens = read_format(config, name, spec, platform), spec.block_size * blocks // len(cache)
            is_full = _keeps_every_token(groups[table], spec)
            # With several groups, vLLM picks block sizes that make their pages equal, and those depend on the ranks.
            unit = SLICE_TOKENS if is_full and len(groups) > 1 and format.can_slice(tokens) else tokens
            # A window starts at a block, so both engines must have the same blocks, and not only the same pages.
            facts = {"block_size": str(unit)} if is_full else {"window_block_size": str(spec.block_size)}
            parts = page_parts(cache, format, facts, layout=layout, ranks=ranks, slices=tokens // unit)
            layers.append(Layer(name, table, parts, format.scales))
    return layers


def _own_layers(cache_config: Any, caches: Mapping[str, Any]) -> Iterator[tuple[int, str, Any]]:
    """Yield the group, name and spec of each layer, without those that only read another layer's tensor."""
    addresses: set[int] = set()
    for index, group in enumerate(cache_config.kv_cache_groups):
        # Groups lie in the same memory, so only within a group does an address identify a tensor.
        distinct: dict[int, tuple[int, str, Any]] = {}
        for name, spec in _specs_of(group).items():
            if name in caches:
                distinct.setdefault(caches[name].data_ptr(), (index, name, spec))
        addresses.update(distinct)
        yield from distinct.values()
    for name, cache in caches.items():
        if cache.data_ptr() not in addresses:
            raise ValueError(f"vLLM does not say how it stores the KV of layer {name!r}")


def _keeps_every_token(group: Any, spec: Any) -> bool:
    if hasattr(group, "manager_cls"):
        return any(kind.__name__ == "FullAttentionManager" for kind in group.manager_cls.__mro__)
    return any(kind.__name__ == "FullAttentionSpec" for kind in type(spec).__mro__)  # This is vLLM 0.32.


def _specs_of(group: Any) -> dict[str, Any]:
    """Return the KV cache spec of each layer in a group."""
    if hasattr(group, "kv_cache_specs"):
        return group.kv_cache_specs
    shared = group.kv_cache_spec  # In vLLM 0.32 a group has one spec, which may hold one for each layer.
    return getattr(shared, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, shared)
