"""Views the state of a recurrent layer, such as Mamba or linear attention, as parts that ranks can exchange.

A page has the state of a convolution, that of the recurrence, or one after the other. The convolution's channels come
in sections, and the ranks divide each section separately.
"""

from collections.abc import Iterator
from math import prod
from typing import Any

from ..common.pools import Part


def state_parts(cache: Any, spec: Any, module: Any, *, ranks: int, is_conv_dim_first: bool) -> list[Part]:
    """Return the parts of a layer, given its tensor of bytes, its `MambaSpec` and its torch module."""
    states, kinds = list(_states(cache, spec)), {kind.__name__ for kind in type(module).__mro__}
    conv_axis, facts = -2 if is_conv_dim_first else -1, {"conv_state_layout": "DS" if is_conv_dim_first else "SD"}

    def divided(axis: int, *tensors: Any) -> Part:
        return Part(tensors, tensors[0].shape[axis] * ranks, axis, facts)

    match states:
        case _ if spec.tp_replicated:
            return [Part((state,), facts=facts) for state in states]
        case [conv, recurrent] if "MambaMixer2" in kinds:
            x, b_and_c = conv.tensor_split([prod(recurrent.shape[2:4])], conv_axis)
            b, c = b_and_c.chunk(2, conv_axis)
            # With a single group, each rank has a copy of it. The mixer's own `n_groups` counts those copies.
            groups = Part((b, c), facts=facts) if module.norm.n_groups == 1 else divided(conv_axis, b, c)
            return [divided(conv_axis, x), groups, divided(-3, recurrent)]
        case [conv, recurrent] if "GatedDeltaNetAttention" in kinds:
            q_and_k, v = conv.tensor_split([-prod(recurrent.shape[2:4])], conv_axis)
            return [divided(conv_axis, *q_and_k.chunk(2, conv_axis)), divided(conv_axis, v), divided(-3, recurrent)]
        case [conv] if "ShortConv" in kinds:
            return [divided(conv_axis, conv)]
        case [recurrent] if "LinearAttention" in kinds:
            return [divided(-3, recurrent)]
        case _:  # Nothing is known of its sections, so each rank's state moves whole, to the same rank.
            facts["unsplittable_state_ranks"] = str(ranks)
            return [Part((state.unsqueeze(2),), ranks, 1 - state.ndim, facts) for state in states]


def _states(cache: Any, spec: Any) -> Iterator[Any]:
    """Yield each state in the pages, as `[pages, 1, ...]`."""
    pages, offset, alignment = cache[:, 0], 0, getattr(spec, "state_alignment", 1)
    for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
        size = prod(shape) * dtype.itemsize
        yield pages[..., offset : offset + size].view(dtype).unflatten(-1, shape)
        offset += -(-size // alignment) * alignment
