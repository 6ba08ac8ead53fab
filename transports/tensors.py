"""Validates the tensors that a user registers as a pool, and wraps them in a `Memory`."""

import sys
from typing import Any

import numpy as np

from .memory import MAX_BLOCK_BYTES, Geometry, HostMemory, Memory, SizeOnlyPool


def memory_of(name: str, layers: Any) -> Memory:
    """Return the `Memory` for a pool. Raise `TypeError` or `ValueError` if its tensors cannot be used.

    `layers` is one tensor, or a list in which each layer is a tensor or a tuple of tensors, such as (K, V).
    """
    if isinstance(layers, SizeOnlyPool):
        return Memory(name, Geometry(layers.blocks, 1, 1, "uint8", (layers.block_bytes,), layers.block_bytes))
    if not (hasattr(layers, "__iter__") or hasattr(layers, "shape")) or hasattr(layers, "keys"):
        raise TypeError(f"pool {name!r} takes a tensor, or a list with one for each layer, not {type(layers).__name__}")
    listed: list[Any] = [layers] if hasattr(layers, "shape") else list(layers)
    grouped: list[tuple[Any, ...]] = [layer if isinstance(layer, tuple) else (layer,) for layer in listed]
    if not (grouped and grouped[0]):
        raise ValueError(f"pool {name!r} needs at least one layer")
    rows = [_byte_rows(t, f"pool {name!r}, layer {index}") for index, layer in enumerate(grouped) for t in layer]
    first = _signature(grouped[0][0])
    for index, layer in enumerate(grouped):
        if (signatures := [_signature(tensor) for tensor in layer]) != [first] * len(grouped[0]):
            raise ValueError(
                f"pool {name!r}: layer {index} is {signatures} and layer 0 has {len(grouped[0])} of {first};"
                " all must be alike, so register the others as another pool"
            )
    if len({t.data_ptr() if _is_torch(t) else t.ctypes.data for t in rows}) < len(rows):
        raise ValueError(f"pool {name!r}: two of its tensors are the same memory; list a shared layer once")
    dtype, shape, device = first
    geometry = Geometry(shape[0], len(grouped), len(grouped[0]), dtype, shape[1:], rows[0].shape[1])
    if (size := geometry.block_bytes * geometry.tensors_per_layer) > MAX_BLOCK_BYTES:
        raise ValueError(f"pool {name!r}: a block has {size:,} bytes in each layer; the limit is {MAX_BLOCK_BYTES:,}")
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


def _byte_rows(tensor: Any, label: str) -> Any:
    """Validate a tensor, and return a view of it with one row of bytes for each block. `label` names it in errors."""
    is_torch = _is_torch(tensor)
    if not is_torch and type(tensor) not in (np.ndarray, np.memmap):
        raise TypeError(f"{label} must be a torch tensor or a NumPy array, not {type(tensor).__name__}")
    if tensor.ndim == 0 or 0 in tensor.shape:
        raise ValueError(f"{label} has shape {tuple(tensor.shape)}; axis 0 must count blocks that are not empty")
    if is_torch and tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{label} is on {tensor.device}; only CPU and CUDA tensors can be registered")
    if not is_torch and (tensor.dtype.hasobject or not tensor.flags.writeable):
        raise ValueError(f"{label} must be a writable array of plain numbers")
    if not (tensor[:1].is_contiguous() if is_torch else tensor[:1].flags.c_contiguous):
        raise ValueError(
            f"{label}: each block must be contiguous in memory; if K and V lie apart, pass them as a tuple"
        )
    # NumPy has no bfloat16 or float8, so a torch tensor is viewed as bytes before NumPy sees it.
    flat = (tensor.detach() if is_torch else tensor).reshape(len(tensor), -1)[..., None]
    rows = flat.view(sys.modules["torch"].uint8 if is_torch else np.uint8).reshape(len(tensor), -1)
    if len(rows) > 1 and (rows.stride(0) if is_torch else rows.strides[0]) < rows.shape[1]:
        raise ValueError(f"{label}: its blocks overlap or run backward in memory")
    return rows
