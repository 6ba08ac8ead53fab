"""One rank's part of every cached block: in its pool, in host memory, and in a file."""

import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from xxhash import xxh3_64

from ..events.tiers import Copy, Tier
from .memory import Bytes, Memory

_MAX_PARTS_PER_CALL = os.sysconf("SC_IOV_MAX")


class TierStore(Protocol):
    def add(self, tier: Tier, blocks: int) -> None:
        """Takes all its space now, so that a lack of it shows at the start."""

    def copy(self, copy: Copy) -> list[int]:
        """Returns the source blocks that were damaged."""
        ...

    def close(self) -> None: ...


class _Host:
    def __init__(self, blocks: int, block_bytes: int) -> None:
        self.rows = np.empty((blocks, block_bytes), np.uint8)
        self.rows.fill(0)  # or the kernel would only promise the pages

    def write(self, block: int, parts: Sequence[Bytes]) -> None:
        np.concatenate(parts, out=self.rows[block])

    def read(self, block: int, parts: Sequence[Bytes]) -> bool:
        for part, stored in zip(parts, self.rows[block].reshape(len(parts), -1), strict=True):
            part[:] = stored
        return True


class _Disk:
    """The file has no name, so nothing is left of it however the process ends. Its checksums stay in memory."""

    def __init__(self, blocks: int, block_bytes: int, directory: str) -> None:
        self._block_bytes = block_bytes
        self._checksums = np.zeros(blocks, np.uint64)
        self.file = tempfile.TemporaryFile(prefix="kvratchet-", dir=directory, buffering=0)  # noqa: SIM115
        try:
            os.posix_fallocate(self.file.fileno(), 0, blocks * block_bytes)
        except OSError:
            self.file.close()
            raise

    def write(self, block: int, parts: Sequence[Bytes]) -> None:
        self._checksums[block] = _checksum(parts)
        self._move(os.pwritev, block, parts)

    def read(self, block: int, parts: Sequence[Bytes]) -> bool:
        try:
            self._move(os.preadv, block, parts)
        except OSError:
            return False
        return _checksum(parts) == int(self._checksums[block])

    def _move(self, call: Callable[..., int], block: int, parts: Sequence[Bytes]) -> None:
        """The parts are of one size."""
        done = 0
        while done < self._block_bytes:
            first, skip = divmod(done, len(parts[0]))
            rest = [parts[first][skip:], *parts[first + 1 : first + _MAX_PARTS_PER_CALL]]
            if not (moved := call(self.file.fileno(), rest, block * self._block_bytes + done)):
                raise OSError("the file has been cut short")
            done += moved


def _checksum(parts: Sequence[Bytes]) -> int:
    digest = xxh3_64()
    for part in parts:
        digest.update(part)  # pyright: ignore[reportArgumentType]
    return digest.intdigest()


class LocalTierStore:
    def __init__(self, pool: Memory, directory: str | None) -> None:
        self._pool = pool
        self._directory = directory
        self._tiers: dict[Tier, _Host | _Disk] = {}

    def add(self, tier: Tier, blocks: int) -> None:
        size = self._pool.geometry.whole_block_bytes
        if tier == "host":
            self._tiers[tier] = _Host(blocks, size)
        elif self._directory is None:
            raise ValueError("a disk tier needs directory= on each CacheWorker")
        else:
            self._tiers[tier] = _Disk(blocks, size, self._directory)

    def copy(self, copy: Copy) -> list[int]:
        if copy.target == "device":
            source = self._tiers[copy.source]
            with self._pool.writing(copy.targets) as blocks:
                return [at for at, parts in zip(copy.sources, blocks, strict=True) if not source.read(at, parts)]
        host = self._tiers.get(copy.source)
        blocks = [[host.rows[at]] for at in copy.sources] if isinstance(host, _Host) else self._pool.read(copy.sources)
        for at, parts in zip(copy.targets, blocks, strict=True):
            self._tiers[copy.target].write(at, parts)
        return []

    def disk_descriptor(self) -> int | None:
        disk = self._tiers.get("disk")
        return disk.file.fileno() if isinstance(disk, _Disk) else None

    def close(self) -> None:
        if isinstance(disk := self._tiers.get("disk"), _Disk):
            disk.file.close()
        self._tiers.clear()
