"""Describes SGLang's KV buffers as layers that can be registered as pools.

SGLang's `KVArgs` lists every buffer that must move, by its address and the size of its pages. The classes of its KV
pools say what is in a page. A class or a kind of state that is not known here is refused.
"""

# SGLang is not a dependency, so its types are unknown here.
# pyright: basic, reportPrivateUsage=error, reportMissingImports=false

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sglang.srt.utils.device import tensor_from_pointer

from ..common.pools import Layer, Part
from .mamba import mamba_parts, unsplittable

TABLES = ("kv", "swa", "dsa", "mamba")
"""The lists of pages that a request has: its KV, and the state of each `StateType` that is supported."""

_WRAPPERS = ("SWAKVPool", "HybridLinearKVPool")
_WITHOUT_HEADS = ("MLATokenToKVPool", "DSATokenToKVPool")


class Model(NamedTuple):
    """A target model or a draft."""

    pool: Any
    """Its `KVCache`."""
    config: Any
    """Its `ModelConfig`."""


def read_layers(
    args: Any, target: Model, draft: Model | None, *, mamba_pool: Any, module: Any, stage: int, ranks: int
) -> list[Layer]:
    """Return each layer of this rank that has KV or a state. Raise `ValueError` if one is not supported.

    Args:
        args: SGLang's `KVArgs`.
        mamba_pool: Its `MambaPool`, if the model has one.
        module: The target's torch module.
        stage: This rank's pipeline stage.
        ranks: The number of tensor ranks that attention is split over.
    """
    split = len(args.kv_data_ptrs) - args.num_draft_entries
    own, drafts = (
        _pages(args.kv_data_ptrs[part], args.kv_data_lens[part], args.kv_item_lens[part], args.gpu_id)
        for part in (slice(split), slice(split, None))
    )
    groups = {"kv": _attention(own, _full_attention(target.pool), target.config.get_num_kv_heads(1), ranks)}
    if draft is not None and args.num_draft_entries:
        heads = draft.config.get_num_kv_heads(1)
        groups["draft"] = _attention(drafts, _full_attention(draft.pool), heads, ranks)
    for index, kind in enumerate(state.value for state in args.state_types):
        if kind not in TABLES or kind in groups:
            raise ValueError(f"kvratchet's transfer backend does not support this model's {kind!r} state")
        buffers = _pages(
            args.state_data_ptrs[index], args.state_data_lens[index], args.state_item_lens[index], args.gpu_id
        )
        if kind == "swa":
            groups[kind] = _attention(buffers, target.pool.swa_kv_pool, target.config.get_swa_num_kv_heads(1), ranks)
        elif kind == "mamba":
            groups[kind] = mamba_parts(buffers, mamba_pool, module, ranks)
        else:
            groups[kind] = [[Part((pages.unsqueeze(1),))] for pages in buffers]
    return [
        Layer(f"{name}.{stage}.{index}", TABLES.index("kv" if name == "draft" else name), parts)
        for name, layers in groups.items()
        for index, parts in enumerate(layers)
    ]


def _pages(addresses: Sequence[int], sizes: Sequence[int], page_sizes: Sequence[int], gpu: int) -> list[Any]:
    """Return a `[pages, bytes]` view of each buffer. SGLang keeps the memory for as long as the process lives.

    A layer that reads another's KV has an empty buffer, which is left out.
    """
    return [
        tensor_from_pointer(address, size, shape=(size // page_size, page_size), device_id=gpu)
        for address, size, page_size in zip(addresses, sizes, page_sizes, strict=True)
        if size
    ]


def _full_attention(pool: Any) -> Any:
    return pool.full_kv_pool if type(pool).__name__ in _WRAPPERS else pool


def _attention(buffers: list[Any], pool: Any, heads: int, ranks: int) -> list[list[Part]]:
    """Return the parts of each of a pool's layers. `heads` counts the KV heads on all ranks together."""
    kind, facts = type(pool).__name__, {"kv_cache_dtype": str(pool.dtype).removeprefix("torch.")}
    if kind in _WITHOUT_HEADS:
        return [[Part((pages.unsqueeze(1),), facts=facts)] for pages in buffers]
    if kind != "MHATokenToKVPool":
        raise ValueError(f"kvratchet's transfer backend does not support this model's KV cache, a {kind}")
    if pool.kv_cache_layout != "nhd":
        raise ValueError(f"kvratchet's transfer backend does not support the KV layout {pool.kv_cache_layout!r}")

    def parts_of(*tensors: Any) -> Iterator[Part]:
        for alike in [tensors] if tensors[0].shape == tensors[1].shape else zip(tensors):
            if pool.head_num == max(1, heads // ranks):
                views = tuple(pages.view(len(pages), 1, pool.page_size, pool.head_num, -1) for pages in alike)
                yield Part(views, heads, -2, facts)
            else:
                yield unsplittable(alike, ranks, facts)

    layers = len(buffers) // 2
    return [list(parts_of(keys, values)) for keys, values in zip(buffers[:layers], buffers[layers:], strict=True)]
