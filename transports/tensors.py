"""Validates the tensors that a user registers as a pool, and wraps them in a `Memory`."""

import sys
from math import prod
from typing import Any

import numpy as np

from .memory import MAX_BLOCK_BYTES, Geometry, HostMemory, Memory, SizeOnlyPool


def memory_of(name: str, layers: Any, block_axes: int = 1) -> Memory:
    """Return the `Memory` for a pool. Raise `TypeError` or `ValueError` if its tensors cannot be used.

    `layers` is one tensor, or a list in which each layer is a tensor or a tuple of tensors, such as (K, V).
    """
    if isinstance(layers, SizeOnlyPool):
        return Memory(name, Geometry(layers.blocks, 1, 1, "uint8", (layers.block_bytes,), layers.block_bytes))
    if not (hasattr(layers, "__iter__") or hasattr(layers, "shape")) or hasattr(layers, "keys"):
        raise TypeError(f"pool {name!r} takes a tensor, or a list with one for each layer, not {type(layers).__name__}")
    if type(block_axes) is not int or block_axes not in (1, 2):
        raise ValueError(f"block_axes is 1 or 2, not {block_axes!r}")
    listed: list[Any] = [layers] if hasattr(layers, "shape") else list(layers)
    grouped: list[tuple[Any, ...]] = [layer if isinstance(layer, tuple) else (layer,) for layer in listed]
    if not grouped:
        return HostMemory(name, Geometry(0, 0, 1, "", (), 0), [])
    if not grouped[0]:
        raise ValueError(f"pool {name!r} needs at least one tensor in each layer")
    rows = [
        _as_bytes(tensor, block_axes, f"pool {name!r}, layer {index}")
        for index, layer in enumerate(grouped)
        for tensor in layer
    ]
    first = _signature(grouped[0][0])
    for index, layer in enumerate(grouped):
        if (signatures := [_signature(tensor) for tensor in layer]) != [first] * len(grouped[0]):
            raise ValueError(
                f"pool {name!r}: layer {index} is {signatures} and layer 0 has {len(grouped[0])} of {first};"
                " all must be alike, so register the others as another pool"
            )
    if len({_strides(tensor)[1:] for tensor in rows}) > 1:
        raise ValueError(f"pool {name!r}: its tensors may differ in the stride of their first axis, but in no other")
    if len({t.data_ptr() if _is_torch(t) else t.ctypes.data for t in rows}) < len(rows):
        raise ValueError(f"pool {name!r}: two of its tensors are the same memory; list a shared layer once")
    dtype, shape, device = first
    geometry = Geometry(
        blocks=prod(shape[:block_axes]),
        layers=len(grouped),
        tensors_per_layer=len(grouped[0]),
        dtype=dtype,
        block_shape=shape[block_axes:],
        block_bytes=prod(rows[0].shape[block_axes:]),
        strides=None if _is_contiguous(rows[0][(0,) * block_axes]) else _strides(rows[0])[block_axes:-1],
        second_axis=(shape[1], _strides(rows[0])[1]) if block_axes == 2 else (1, 0),
    )
    if (size := geometry.block_bytes * geometry.tensors_per_layer) > MAX_BLOCK_BYTES:
        raise ValueError(f"pool {name!r}: a block has {size:,} bytes in each layer; the limit is {MAX_BLOCK_BYTES:,}")
    if geometry.is_plain:
        rows = [tensor.reshape(len(tensor), -1) for tensor in rows]
    if device == "cpu":
        return HostMemory(name, geometry, rows)
    from .cuda_memory import CudaMemory

    return CudaMemory(name, geometry, rows)


def _is_torch(tensor: object) -> bool:
    # A caller that has a torch tensor has imported torch, so we need not import it.
    return "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor)


def _signature(tensor: Any) -> tuple[str, tuple[int, ...], str]:
    """Return the tensor's dtype, shape and device, which all tensors of a pool must share."""
    device = str(tensor.device) if _is_torch(tensor) else "cpu"
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), device


def _is_contiguous(tensor: Any) -> bool:
    return tensor.is_contiguous() if _is_torch(tensor) else tensor.flags.c_contiguous


def _strides(tensor: Any) -> tuple[int, ...]:
    """Return the strides of a tensor of bytes. An axis of length 1 may claim any stride, so it gets 0."""
    strides = tensor.stride() if _is_torch(tensor) else tensor.strides
    return tuple([stride if count > 1 else 0 for count, stride in zip(tensor.shape, strides, strict=True)])


def _as_bytes(tensor: Any, block_axes: int, label: str) -> Any:
    """Validate a tensor, and view it with a last axis over each item's bytes. `label` names it in errors."""
    is_torch = _is_torch(tensor)
    if not is_torch and type(tensor) not in (np.ndarray, np.memmap):
        raise TypeError(f"{label} must be a torch tensor or a NumPy array, not {type(tensor).__name__}")
    if tensor.ndim < block_axes or 0 in tensor.shape:
        raise ValueError(
            f"{label} has shape {tuple(tensor.shape)}; it needs {block_axes} or more axes, none of length 0"
        )
    if is_torch and tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{label} is on {tensor.device}; only CPU and CUDA tensors can be registered")
    if not is_torch and (tensor.dtype.hasobject or not tensor.flags.writeable):
        raise ValueError(f"{label} must be a writable array of plain numbers")
    if tensor.ndim > block_axes and not _is_contiguous(tensor[(0,) * (tensor.ndim - 1)]):
        raise ValueError(f"{label}: its last axis must be contiguous in memory")
    # NumPy has no bfloat16 or float8, so a torch tensor is viewed as bytes before NumPy sees it.
    view = tensor.detach()[..., None].view(sys.modules["torch"].uint8) if is_torch else tensor[..., None].view(np.uint8)
    extent = 1
    for stride, count in sorted(zip(_strides(view), view.shape, strict=True)):
        if count > 1 and stride < extent:
            raise ValueError(f"{label}: its blocks overlap or run backward in memory")
        extent += (count - 1) * stride
    return view
