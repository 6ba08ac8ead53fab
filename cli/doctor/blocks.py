"""The blocks that `kvratchet doctor` moves, in host or GPU memory. No two of their words are equal."""

from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..output import UsageError

_WORD_BYTES = 8
_SPREAD = 0x5851F42D4C957F2D
"""An odd factor, which keeps the words distinct and spreads each over all its bytes."""
_BYTES_AT_ONCE = 2**24

Numbers = NDArray[np.int64]


def check_gpu(index: int) -> None:
    """Raise `UsageError` unless torch has a CUDA device of that index."""
    try:
        count = import_module("torch").cuda.device_count()
    except ImportError:
        raise UsageError("--gpu needs torch: run pip install 'kvratchet[torch]'") from None
    if index not in range(count):
        raise UsageError(f"--gpu {index}: torch sees {count} CUDA devices, which are numbered from 0")


class Blocks:
    """The tensor of a pool. Both hosts compute the same contents for a block's number."""

    def __init__(self, count: int, block_bytes: int, gpu: int | None) -> None:
        self.count, self.bytes = count, count * block_bytes
        self._words = block_bytes // _WORD_BYTES
        self._step = max(1, _BYTES_AT_ONCE // block_bytes)
        self._torch: Any = None if gpu is None else import_module("torch")
        shape, torch = (count, self._words), self._torch
        self.tensor: Any = torch.zeros(shape, dtype=torch.int64, device=gpu) if torch else np.zeros(shape, np.int64)

    def fill(self) -> None:
        """Give each block the contents of its own number."""
        for first in range(0, self.count, self._step):
            contents = self._contents(np.arange(first, min(first + self._step, self.count)))
            self.tensor[first : first + self._step] = self._torch.from_numpy(contents) if self._torch else contents

    def clear(self) -> None:
        self.tensor[:] = 0
        if self._torch:  # Otherwise the next room would be timed with this work.
            self._torch.cuda.synchronize(self.tensor.device)

    def count_wrong(self, sources: Numbers, targets: Numbers) -> int:
        """Return how many of the target blocks do not have the contents of their source."""
        source_of, wrong = sources[np.argsort(targets)], 0
        for first in range(0, self.count, self._step):
            some = self.tensor[first : first + self._step]
            differs = (some.cpu().numpy() if self._torch else some) != self._contents(source_of[first:][: self._step])
            wrong += int(differs.any(axis=1).sum())
        return wrong

    def shuffled(self, turn: int) -> tuple[Numbers, Numbers]:
        """Return the source and the target blocks of a room, each in an order that both hosts compute alike."""
        # Unlike NumPy's newer generators, this one gives the same numbers in every version.
        random = np.random.RandomState(turn)
        return random.permutation(self.count).astype(np.int64), random.permutation(self.count).astype(np.int64)

    def _contents(self, numbers: Numbers) -> Numbers:
        return (numbers[:, None] * self._words + np.arange(1, self._words + 1)) * _SPREAD
