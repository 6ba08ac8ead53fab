"""A user's tensors, seen as numbered blocks of bytes."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray


@dataclass(frozen=True)
class Unbacked:
    """Stands in for tensors in a simulation: blocks that have a size and no bytes."""

    blocks: int
    block_bytes: int


@dataclass(frozen=True, eq=False)
class Pool:
    """Registered memory. Block `i` is row `i` of every layer."""

    name: str
    blocks: int
    layers: int
    dtype: str
    block_shape: tuple[int, ...]
    block_bytes: int
    """Over all layers."""
    _spans: tuple[tuple[memoryview, int], ...] = field(default=(), repr=False)
    """For each layer, all its bytes and the distance between blocks."""

    @property
    def is_backed(self) -> bool:
        return bool(self._spans)

    def views(self, blocks: Sequence[int]) -> list[memoryview]:
        """The bytes of these blocks, layer by layer, with neighbours merged."""
        size = self.block_bytes // self.layers
        runs: list[list[int]] = []
        for block in blocks:
            if runs and runs[-1][1] == block:
                runs[-1][1] += 1
            else:
                runs.append([block, block + 1])
        views: list[memoryview] = []
        for span, stride in self._spans:
            if stride == size:
                views += [span[first * size : end * size] for first, end in runs]
            else:
                views += [span[block * stride : block * stride + size] for block in blocks]
        return views


def make_pool(name: str, layers: Any) -> Pool:
    if isinstance(layers, Unbacked):
        return Pool(name, layers.blocks, 1, "uint8", (layers.block_bytes,), layers.block_bytes)
    tensors: list[Any] = [layers] if hasattr(layers, "shape") else list(layers)
    if not tensors:
        raise ValueError(f"pool {name!r} needs at least one layer")
    rows = [_as_byte_rows(tensor, f"pool {name!r}, layer {index}") for index, tensor in enumerate(tensors)]
    kinds = [(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)) for tensor in tensors]
    for index, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise ValueError(f"pool {name!r}: layer {index} is {kind} and layer 0 is {kinds[0]}; they must be alike")
    dtype, shape = kinds[0]
    return Pool(name, shape[0], len(rows), dtype, shape[1:], len(rows) * rows[0].shape[1], tuple(map(_span, rows)))


def _as_byte_rows(tensor: Any, what: str) -> NDArray[np.uint8]:
    # Whoever has a tensor has imported torch, so we never have to.
    is_torch = "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor)
    if not is_torch and type(tensor) not in (np.ndarray, np.memmap):
        raise TypeError(f"{what} must be a torch tensor or a NumPy array, not {type(tensor).__name__}")
    if tensor.ndim == 0 or 0 in tensor.shape:
        raise ValueError(f"{what} has shape {tuple(tensor.shape)}; axis 0 must count blocks that are not empty")
    if is_torch and tensor.device.type != "cpu":
        raise ValueError(f"{what} is on {tensor.device}; only CPU tensors can be registered")
    if not is_torch and (tensor.dtype.hasobject or not tensor.flags.writeable):
        raise ValueError(f"{what} must be a writable array of plain numbers")
    if not (tensor[:1].is_contiguous() if is_torch else tensor[:1].flags.c_contiguous):
        raise ValueError(f"{what}: each block must be contiguous in memory")
    # NumPy has no bfloat16 or float8, so a tensor becomes bytes while it is still a tensor.
    rows = (tensor.detach() if is_torch else tensor).reshape(len(tensor), -1)[..., None]
    as_bytes = rows.view(sys.modules["torch"].uint8).numpy() if is_torch else rows.view(np.uint8)
    result: NDArray[np.uint8] = as_bytes.reshape(len(tensor), -1)
    if len(result) > 1 and result.strides[0] < result.shape[1]:
        raise ValueError(f"{what}: its blocks overlap or run backward in memory")
    return result


def _span(rows: NDArray[np.uint8]) -> tuple[memoryview, int]:
    count, size = rows.shape
    stride = rows.strides[0] if count > 1 else size
    return as_strided(rows, ((count - 1) * stride + size,), (1,)).data, stride
