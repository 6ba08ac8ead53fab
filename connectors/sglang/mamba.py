"""Views the state of recurrent layers, such as Mamba or linear attention, as parts that ranks can exchange.

A layer has the state of a convolution and that of the recurrence. The convolution's channels come in sections, and the
ranks divide each section separately.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ..common.facts import Facts
from ..common.pools import Part


def mamba_parts(buffers: list[Any], pool: Any, module: Any, ranks: int) -> list[list[Part]]:
    """Return the parts of each layer, given a `[slots, bytes]` view of each buffer of SGLang's `MambaPool`."""
    cache, layers = pool.mamba_cache, defaultdict[int, list[Part]](list)
    convs = {layer.data_ptr(): layer for conv in cache.conv for layer in conv}
    mixers = (each for each in module.modules() if "MambaMixer2" in (kind.__name__ for kind in type(each).__mro__))
    mixer = next(mixers, None)
    entries = zip(
        buffers, pool.get_state_layer_ids(), pool.get_state_slice_outer_counts(), pool.get_state_dim_per_tensor(),
        pool.get_state_conv_shard_groups(), strict=True,
    )  # fmt: skip
    for slots, layer, rows, channels, sections in entries:
        conv = convs.get(slots.data_ptr())
        facts = {"state_dtype": str((cache.temporal if conv is None else conv).dtype).removeprefix("torch.")}
        state = slots.view(len(slots), 1, rows, channels or 1, -1)
        if not channels:
            parts = [Part((state,), facts=facts)]
        elif conv is None:
            parts = [_divided(ranks, facts, state)]
        elif conv.is_contiguous() and sum(sections or ()) == channels * ranks:
            parts = [_divided(ranks, facts, each) for each in state.split([size // ranks for size in sections], -2)]
        elif conv.is_contiguous() and mixer is not None:
            x, b_and_c = state.tensor_split([mixer.intermediate_size // ranks], -2)
            b, c = b_and_c.chunk(2, -2)
            # With a single group, each rank has a copy of it. The mixer's own `n_groups` counts those copies.
            groups = Part((b, c), facts=facts) if mixer.norm.n_groups == 1 else _divided(ranks, facts, b, c)
            parts = [_divided(ranks, facts, x), groups]
        else:
            parts = [unsplittable([slots], ranks, facts)]
        layers[layer] += parts
    return [layers[layer] for layer in sorted(layers)]


def unsplittable(buffers: Iterable[Any], ranks: int, facts: Facts) -> Part:
    """Return a part of unknown layout. Each rank's bytes move whole, to the same rank of a server with as many."""
    views = tuple(pages.view(len(pages), 1, 1, -1) for pages in buffers)
    return Part(views, ranks, -2, {**facts, "unsplittable_state_ranks": str(ranks)})


def _divided(ranks: int, facts: Facts, *tensors: Any) -> Part:
    return Part(tensors, tensors[0].shape[-2] * ranks, -2, facts)
