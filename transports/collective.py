"""An all-gather of bytes over `torch.distributed`. Torch's `all_gather_object` is avoided because it uses pickle."""

from typing import Any

import torch
import torch.distributed

_FIRST_ROUND_BYTES = 1024
_LENGTH_BYTES = 8


def all_gather(group: Any, data: bytes) -> list[bytes]:
    """Return every rank's data, in rank order.

    This takes one collective call, and a second only if some rank's data does not fit in the first.
    """
    framed = len(data).to_bytes(_LENGTH_BYTES) + data
    rows = _gather(group, framed, _FIRST_ROUND_BYTES)
    ends = [_LENGTH_BYTES + int.from_bytes(row[:_LENGTH_BYTES]) for row in rows]
    if max(ends) > _FIRST_ROUND_BYTES:
        rows = _gather(group, framed, max(ends))
    return [row[_LENGTH_BYTES:end] for row, end in zip(rows, ends, strict=True)]


def _gather(group: Any, data: bytes, size: int) -> list[bytes]:
    """All-gather exactly `size` bytes from each rank, padding or truncating `data`."""
    distributed: Any = torch.distributed
    rows = torch.empty(distributed.get_world_size(group), size, dtype=torch.uint8, device="cpu")
    own_row = torch.frombuffer(bytearray(data[:size].ljust(size, b"\0")), dtype=torch.uint8)
    distributed.all_gather(list(rows), own_row, group)
    return [row.tobytes() for row in rows.numpy()]
