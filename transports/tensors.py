"""Checks what a user registers, and makes memory of it."""

import sys
from typing import Any

import numpy as np

from .memory import MAX_BLOCK_BYTES, Geometry, HostMemory, Memory, SizeOnlyPool


def memory_of(name: str, layers: Any) -> Memory:
    """`layers` is one tensor, or a list in which each layer is a tensor or a tuple of them, such as (K, V)."""
    if isinstance(layers, SizeOnlyPool):
        return Memory(name, Geometry(layers.blocks, 1, 1, "uint8", (layers.block_bytes,), layers.block_bytes))
    if not (hasattr(layers, "__iter__") or hasattr(layers, "shape")) or hasattr(layers, "keys"):
        raise TypeError(f"pool {name!r} takes a tensor, or a list with one for each layer, not {type(layers).__name__}")
    listed: list[Any] = [layers] if hasattr(layers, "shape") else list(layers)
    grouped: list[tuple[Any, ...]] = [layer if isinstance(layer, tuple) else (layer,) for layer in listed]
    if not (grouped and grouped[0]):
        raise ValueError(f"pool {name!r} needs at least one layer")
    rows = [_byte_rows(t, f"pool {name!r}, layer {index}") for index, layer in enumerate(grouped) for t in layer]
    first = _kind(grouped[0][0])
    for index, layer in enumerate(grouped):
        if (kinds := [_kind(tensor) for tensor in layer]) != [first] * len(grouped[0]):
            raise ValueError(
                f"pool {name!r}: layer {index} is {kinds} and layer 0 has {len(grouped[0])} of {first};"
                " all must be alike, so register the others as another pool"
            )
    if len({t.data_ptr() if _is_torch(t) else t.ctypes.data for t in rows}) < len(rows):
        raise ValueError(f"pool {name!r}: two of its tensors are the same memory; list a shared layer once")
    dtype, shape, device = first
    geometry = Geometry(shape[0], len(grouped), len(grouped[0]), dtype, shape[1:], rows[0].shape[1])
    if (size := geometry.block_bytes * geometry.tensors_per_layer) > MAX_BLOCK_BYTES:
        raise ValueError(f"pool {name!r}: a block has {size:,} bytes in each layer; the limit is {MAX_BLOCK_BYTES:,}")
    return _memory_on(device, name, geometry, rows)


def _memory_on(device: str, name: str, geometry: Geometry, rows: list[Any]) -> Memory:
    if device == "cpu":
        return HostMemory(name, geometry, rows)
    from .cuda_memory import CudaMemory

    return CudaMemory(name, geometry, rows)


def _is_torch(tensor: object) -> bool:
    # Whoever has a tensor has imported torch, so we never have to.
    return "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor)


def _kind(tensor: Any) -> tuple[str, tuple[int, ...], str]:
    device = str(tensor.device) if _is_torch(tensor) else "cpu"
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), device


def _byte_rows(tensor: Any, what: str) -> Any:
    """The same memory, as one row of bytes for each block."""
    is_torch = _is_torch(tensor)
    if not is_torch and type(tensor) not in (np.ndarray, np.memmap):
        raise TypeError(f"{what} must be a torch tensor or a NumPy array, not {type(tensor).__name__}")
    if tensor.ndim == 0 or 0 in tensor.shape:
        raise ValueError(f"{what} has shape {tuple(tensor.shape)}; axis 0 must count blocks that are not empty")
    if is_torch and tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{what} is on {tensor.device}; only CPU and CUDA tensors can be registered")
    if not is_torch and (tensor.dtype.hasobject or not tensor.flags.writeable):
        raise ValueError(f"{what} must be a writable array of plain numbers")
    if not (tensor[:1].is_contiguous() if is_torch else tensor[:1].flags.c_contiguous):
        raise ValueError(f"{what}: each block must be contiguous in memory; if K and V lie apart, pass them as a tuple")
    # NumPy has no bfloat16 or float8, so a tensor becomes bytes while it is still a tensor.
    flat = (tensor.detach() if is_torch else tensor).reshape(len(tensor), -1)[..., None]
    rows = flat.view(sys.modules["torch"].uint8 if is_torch else np.uint8).reshape(len(tensor), -1)
    if len(rows) > 1 and (rows.stride(0) if is_torch else rows.strides[0]) < rows.shape[1]:
        raise ValueError(f"{what}: its blocks overlap or run backward in memory")
    return rows
