"""Reads how vLLM stores each layer's KV. Two layers of one shape and torch dtype may still differ in that."""

from dataclasses import dataclass
from typing import Any

_QUANT_MODES_WITH_OWN_PAGES = ("NVFP4", "CUSTOM")
"""An NVFP4 page has all heads' data and then all heads' scales. Nothing is known about a plugin's page."""


@dataclass(frozen=True)
class Format:
    """How one layer's KV is stored on this rank.

    Attributes:
        dtype: What the bytes mean. vLLM keeps most quantized types in uint8 tensors.
        backend: The attention backend, which decides the order within a page.
        local_heads: The KV heads on this rank.
        max_heads: An upper bound on the layer's KV heads across all ranks. Ranks beyond this number hold copies.
        is_replicated: Every rank holds the whole layer.
        splits_by_head: Each head is one run of the tensor's head axis, so ranks can exchange parts of a page.
        scales: The factors by which K and V were quantized, unless they are all 1.
    """

    dtype: str
    backend: str
    local_heads: int
    max_heads: int
    is_replicated: bool = False
    splits_by_head: bool = True
    scales: str = ""


def read_formats(config: Any, cache_config: Any, caches: dict[str, Any], *, is_fnuz: bool) -> dict[str, Format]:
    """Return the format of each layer that has KV of its own.

    Args:
        config: vLLM's `VllmConfig`, after the model was loaded.
        cache_config: Its `KVCacheConfig`.
        caches: Each layer's tensor.
        is_fnuz: This GPU has AMD's variant of the FP8 types.
    """
    modules = config.compilation_config.static_forward_context
    return {
        name: _format(config, spec, modules.get(name), caches[name], is_fnuz)
        for group in cache_config.kv_cache_groups
        for name, spec in _specs_of(group).items()
        if name in caches
    }


def _specs_of(group: Any) -> dict[str, Any]:
    """Return the KV cache spec of each layer in a group."""
    if hasattr(group, "kv_cache_specs"):
        return group.kv_cache_specs
    shared = group.kv_cache_spec  # In vLLM 0.32 a group has one spec, which may hold one for each layer.
    return getattr(shared, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, shared)


def _format(config: Any, spec: Any, module: Any, cache: Any, is_fnuz: bool) -> Format:
    dtype = _dtype(config, module, is_fnuz)
    has_own_pages = spec.kv_quant_mode.name in _QUANT_MODES_WITH_OWN_PAGES or dtype.startswith("nvfp4")
    has_plain_heads = spec.num_head_slots is None
    return Format(
        dtype=dtype,
        backend=_backend(config, module),
        local_heads=cache.shape[1] if has_plain_heads else spec.num_kv_heads,
        max_heads=_max_heads(config, module),
        is_replicated=spec.max_tp_shards == 1,
        splits_by_head=getattr(spec, "kv_head_major_slots", False) or (has_plain_heads and not has_own_pages),
        scales=_scales(config, module),
    )


def _dtype(config: Any, module: Any, is_fnuz: bool) -> str:
    """Return the layer's KV type. A checkpoint or `--kv-cache-dtype-skip-layers` can override the engine's type."""
    dtype = getattr(module, "kv_cache_dtype", None) or config.cache_config.cache_dtype
    dtype = {"auto": config.model_config.dtype, "fp8": "fp8_e4m3"}.get(dtype, dtype)
    dtype = str(dtype).removeprefix("torch.")
    return f"{dtype}_fnuz" if is_fnuz and "fp8" in dtype else dtype


def _backend(config: Any, module: Any) -> str:
    if module is None:
        return getattr(config.attention_config.backend, "name", "auto")
    name = module.get_attn_backend().get_name()
    # The CPU backend orders a page for the instruction set that it uses.
    return f"{name}:{module.isa}" if hasattr(module, "isa") else name


def _max_heads(config: Any, module: Any) -> int:
    """Return an upper bound on the KV heads of a layer, which may belong to the target or to a draft model."""
    target, draft = config.model_config, getattr(config.speculative_config, "draft_model_config", None)
    if draft is None:
        models = [target]
    elif any(map(_is_draft, config.compilation_config.static_forward_context.values())):
        models = [draft if _is_draft(module) else target]
    else:  # Not every model runner marks the draft's layers.
        models = [target, draft]
    return max(1 if model.use_mla else model.get_total_num_kv_heads() for model in models)


def _is_draft(module: Any) -> bool:
    return getattr(module, "is_draft_layer", False)


def _scales(config: Any, module: Any) -> str:
    """Return the layer's K and V scales as text, or an empty string if they are all 1."""
    scales = [getattr(module, name).flatten().tolist() for name in ("_k_scale", "_v_scale") if hasattr(module, name)]
    quantization: dict[str, Any] = getattr(config.model_config.hf_config, "quantization_config", None) or {}
    scheme: dict[str, Any] = quantization.get("kv_cache_scheme") or {}
    if scales and (len(scales[0]) > 1 or scheme.get("strategy") == "attn_head"):
        # A rank has only its own heads' scales. They come from the checkpoint, whose digest covers them all.
        return "per_head"
    return "" if all(scale == [1] for scale in scales) else ",".join(f"{scale[0]:.9g}" for scale in scales)
