"""Carries SGLang's metadata buffers, which hold a request's first token, its logprobs and a draft's hidden state."""

from collections.abc import Sequence
from typing import Any

import torch


class FirstTokens:
    """The buffers of one rank. Each has one row for each request that is being transferred.

    Args:
        buffers: SGLang's `MetadataBuffers`.
        addresses: The addresses of those of its tensors that have to move.
    """

    def __init__(self, buffers: Any, addresses: Sequence[int]) -> None:
        fields: dict[str, Any] = buffers.__dict__
        tensors = {each.data_ptr(): each for each in fields.values() if isinstance(each, torch.Tensor)}
        self._buffers = [tensors[address].view(torch.uint8) for address in addresses]
        self.sizes = [buffer.shape[1] for buffer in self._buffers]
        """The bytes in a row of each buffer, which must be equal on both servers."""

    def read(self, row: int) -> bytes:
        return torch.cat([buffer[row] for buffer in self._buffers]).cpu().numpy().tobytes()

    def write(self, row: int, data: bytes) -> None:
        whole: Any = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        for buffer, part in zip(self._buffers, whole.split(self.sizes), strict=True):
            buffer[row] = part
