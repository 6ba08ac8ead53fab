"""Reads how vLLM stores each layer's KV. Two layers of one shape and torch dtype may still differ in that."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

SLICE_TOKENS = 16
"""The tokens in a pool's block, where pages are sliced. The backends' block sizes are multiples of it."""
_BACKENDS_THAT_KEEP_TOKENS_APART = re.compile(
    r"(TRITON_)?(FLASH_ATTN|FLASHINFER)|TRITON_ATTN|(FLASH|TRITON)_ATTN_DIFFKV"
    r"|FLASHMLA|(FLASH_ATTN|FLASHINFER|TRITON|CUTLASS|TOKENSPEED)_MLA"
)
"""Others may mix the tokens of a page, whatever the tensor's shape says. The CPU's does."""


class Platform(NamedTuple):
    """What the bytes of a cache depend on, beside vLLM's configs."""

    is_fnuz: bool = False
    """The GPU has AMD's variant of the FP8 types."""
    generation: int | None = None
    """The major number of the GPU's compute capability."""
    is_conv_dim_first: bool = False
    """A convolution's state has its channels before its tokens."""


class Page(Enum):
    """How a page is divided, which decides what parts of it can move."""

    BY_TOKEN = auto()
    """It is what the tensor's shape says."""
    BY_HEAD = auto()
    """Each head is one run of the tensor's head axis."""
    K_THEN_V = auto()
    """The head axis has K and V, each of which has one head after another."""
    NVFP4 = auto()
    """It has all heads' K data, K scales, V data and V scales."""
    UNKNOWN = auto()


@dataclass(frozen=True)
class Format:
    """How one layer's KV is stored on this rank.

    Attributes:
        dtype: What the bytes mean. vLLM keeps most quantized types in uint8 tensors.
        backend: The attention backend, which decides the order within a page.
        local_heads: The KV heads on this rank.
        max_heads: An upper bound on the layer's KV heads across all ranks. Ranks beyond this number hold copies.
        is_replicated: Every rank holds the whole layer.
        page: How a page is divided.
        scales: The factors by which K and V were quantized, unless they are all 1.
    """

    dtype: str
    backend: str
    local_heads: int
    max_heads: int
    is_replicated: bool = False
    page: Page = Page.BY_HEAD
    scales: str = ""

    def can_slice(self, page_tokens: int) -> bool:
        return self.page is Page.BY_TOKEN and page_tokens % SLICE_TOKENS == 0


def read_format(config: Any, name: str, spec: Any, platform: Platform) -> Format:
    """Return the format of the attention layer with that name and spec. `config` is vLLM's `VllmConfig`."""
    module = config.compilation_config.static_forward_context.get(name)
    dtype, backend = _dtype(config, module, platform), _backend(config, module)
    return Format(
        dtype=dtype,
        backend=backend,
        local_heads=spec.num_kv_heads,
        max_heads=_max_heads(config, name, module),
        is_replicated=_is_replicated(name, spec),
        page=_page(spec, dtype, backend),
        scales=_scales(config, module),
    )


def _page(spec: Any, dtype: str, backend: str) -> Page:
    mode, slots = spec.kv_quant_mode.name, spec.num_head_slots
    if getattr(spec, "kv_head_major_slots", False):
        return Page.BY_HEAD
    if backend == "FLASHINFER" and mode == "NVFP4" and slots == 2 * spec.num_kv_heads:
        return Page.NVFP4
    if backend == "ROCM_ATTN" and slots == 2:
        return Page.K_THEN_V
    if slots is not None or mode in ("NVFP4", "CUSTOM") or dtype.startswith("nvfp4"):
        return Page.UNKNOWN
    keeps_tokens_apart = _BACKENDS_THAT_KEEP_TOKENS_APART.fullmatch(backend) and spec.tokens_per_state == 1
    return Page.BY_TOKEN if keeps_tokens_apart else Page.BY_HEAD


def _is_replicated(name: str, spec: Any) -> bool:
    """Return whether every rank holds the same latent vector or index key. Not every model sets `max_tp_shards`."""
    has_one_vector = "MLA" in type(spec).__name__ or ("index" in name and spec.head_size_v == 0)
    return spec.max_tp_shards == 1 or (has_one_vector and spec.num_kv_heads == 1)


def _dtype(config: Any, module: Any, platform: Platform) -> str:
    """Return the layer's KV type. A checkpoint or `--kv-cache-dtype-skip-layers` can override the engine's type."""
    dtype = getattr(module, "kv_cache_dtype", None) or config.cache_config.cache_dtype
    dtype = {"auto": config.model_config.dtype, "fp8": "fp8_e4m3"}.get(dtype, dtype)
    dtype = str(dtype).removeprefix("torch.")
    if dtype.startswith("nvfp4") and platform.generation == 10:  # These GPUs store the V scales in another order.
        return f"{dtype}_sm100"
    return f"{dtype}_fnuz" if platform.is_fnuz and "fp8" in dtype else dtype


def _backend(config: Any, module: Any) -> str:
    if module is None:
        return getattr(config.attention_config.backend, "name", "auto")
    name = module.get_attn_backend().get_name()
    # The CPU backend orders a page for the instruction set that it uses.
    return f"{name}:{module.isa}" if hasattr(module, "isa") else name


def _max_heads(config: Any, name: str, module: Any) -> int:
    """Return an upper bound on the KV heads of a layer, which may belong to the target or to a draft model."""
    target, draft = config.model_config, getattr(config.speculative_config, "draft_model_config", None)
    if draft is None:
        models = [target]
    elif any(map(_is_draft, config.compilation_config.static_forward_context.values())):
        models = [draft if _is_draft(module) else target]
    else:  # Not every model runner marks the draft's layers.
        models = [target, draft]
    return max(_heads_in(model, name, module) for model in models)


def _heads_in(model: Any, layer: str, module: Any) -> int:
    """Return the KV heads that a layer has if it belongs to this model. In Gemma 4 and MiMo-V2, layers differ."""
    if model.use_mla:
        return 1
    window_heads = getattr(model.hf_text_config, "swa_num_key_value_heads", None)
    if window_heads and getattr(module, "sliding_window", None):
        return window_heads
    architecture, number = model.model_arch_config, re.search(r"layers\.(\d+)", layer)
    if number and int(number[1]) < len(architecture.per_layer_overrides or ()):
        architecture = architecture[int(number[1])]
    return architecture.total_num_kv_heads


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
