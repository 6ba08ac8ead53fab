"""Views an attention layer's pages as parts that ranks can exchange by head."""

from dataclasses import replace
from typing import Any

from ..common.facts import Facts
from ..common.pools import Part
from .formats import Format, Page

_NVFP4_DATA_NINTHS = 8
"""For each 8 bytes of NVFP4 data, a page has one byte of scales."""


def page_parts(cache: Any, format: Format, facts: Facts, *, layout: str, ranks: int, slices: int) -> list[Part]:
    """Return the parts of a layer.

    Args:
        cache: The layer's tensor, as `[pages, head axis, tokens, width]`.
        facts: What the other engine's layer must share, beside its format.
        layout: vLLM's name for the order of those axes in memory.
        ranks: The number of tensor ranks.
        slices: Into how many of the pool's blocks the tokens of a page are divided.
    """
    heads, is_heads_first = _heads(format, ranks), "NH" not in layout
    facts = {"kv_cache_dtype": format.dtype, "attention_backend": format.backend, **facts}
    if format.is_replicated and cache.shape[1] == 1:
        is_heads_first = True
    else:
        facts["kv_layout"] = "heads_first" if is_heads_first else "tokens_first"

    # Ordering the axes as in memory gives the longest runs of bytes.
    sliced = cache.unflatten(2, (slices, -1)).transpose(1, 2)
    pages, axis = (sliced, -3) if is_heads_first else (sliced.transpose(2, 3), -2)
    if format.is_replicated:
        return [Part((pages,), facts=facts)]
    part = Part((pages,), heads, axis, facts)
    match format.page:
        case Page.BY_TOKEN | Page.BY_HEAD:
            return [part]
        case Page.K_THEN_V:
            halves = (
                _flat(half, 1, format, layout).unflatten(-1, (format.local_heads, -1)) for half in cache.unbind(1)
            )
            return [Part(tuple(half.unsqueeze(1) for half in halves), heads, -2, facts)]
        case Page.NVFP4:
            halves = _flat(pages, 2, format, layout).unflatten(-1, (2, -1))
            shape = (format.local_heads, cache.shape[2]) if is_heads_first else (cache.shape[2], format.local_heads)
            sections = halves.tensor_split([halves.shape[-1] // 9 * _NVFP4_DATA_NINTHS], -1)
            return [replace(part, tensors=section.unflatten(-1, (*shape, -1)).unbind(2)) for section in sections]
        case Page.UNKNOWN:
            # A rank's page moves whole, as if it were one head, and only to a rank that holds the same heads.
            facts["unsplittable_heads_per_rank"] = str(format.local_heads)
            return [Part((pages.unsqueeze(2),), heads // format.local_heads, -4, facts)]


def _flat(tensor: Any, block_axes: int, format: Format, layout: str) -> Any:
    """Return a view with one axis for each block. Raise `ValueError` if its blocks are not contiguous."""
    if not tensor[(0,) * block_axes].is_contiguous():
        raise ValueError(
            f"kvratchet's connector cannot find the heads of {format.dtype} KV under {format.backend} in the layout"
            f" {layout}; set VLLM_KV_CACHE_LAYOUT=LBHNC"
        )
    return tensor.flatten(block_axes)


def _heads(format: Format, ranks: int) -> int:
    """Return the whole layer's KV heads. Ranks hold copies of a head only once each is down to a single one."""
    return format.local_heads * ranks if format.local_heads > 1 else min(format.max_heads, ranks)
