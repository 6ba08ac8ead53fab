"""An all-gather of bytes over `torch.distributed`. Torch's own for objects would use pickle."""

from typing import Any

import torch
import torch.distributed

_USUAL_BYTES = 1024
_LENGTH_BYTES = 8


def all_gather(group: Any, data: bytes) -> list[bytes]:
    """One collective, and a second only when some rank has more to say than usual."""
    framed = len(data).to_bytes(_LENGTH_BYTES) + data
    rows = _gather(group, framed, _USUAL_BYTES)
    ends = [_LENGTH_BYTES + int.from_bytes(row[:_LENGTH_BYTES]) for row in rows]
    if max(ends) > _USUAL_BYTES:
        rows = _gather(group, framed, max(ends))
    return [row[_LENGTH_BYTES:end] for row, end in zip(rows, ends, strict=True)]


def _gather(group: Any, data: bytes, size: int) -> list[bytes]:
    distributed: Any = torch.distributed
    rows = torch.empty(distributed.get_world_size(group), size, dtype=torch.uint8, device="cpu")
    ours = torch.frombuffer(bytearray(data[:size].ljust(size, b"\0")), dtype=torch.uint8)
    distributed.all_gather(list(rows), ours, group)
    return [row.tobytes() for row in rows.numpy()]
