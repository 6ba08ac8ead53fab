"""The storage of a tiered cache on one rank, and the copies between its pool, host memory and a file."""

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
    """The host and disk tiers that hold one rank's part of each cached block."""

    def add(self, tier: Tier, blocks: int) -> None:
        """Create a tier. All its space is allocated now, so that a shortage shows at startup."""

    def copy(self, copy: Copy) -> list[int]:
        """Copy blocks between two tiers. Return the source blocks that were found damaged."""
        ...

    def close(self) -> None:
        """Free the tiers' memory and files."""


class _HostTier:
    """Blocks in host memory. Each is read and written as equal-sized parts, one for each tensor of the pool."""

    def __init__(self, blocks: int, block_bytes: int) -> None:
        self.rows = np.empty((blocks, block_bytes), np.uint8)
        self.rows.fill(0)  # Touch every page, or the kernel would allocate them lazily.

    def write(self, block: int, parts: Sequence[Bytes]) -> None:
        np.concatenate(parts, out=self.rows[block])

    def read(self, block: int, parts: Sequence[Bytes]) -> bool:
        """Fill `parts` from the block. Return whether the block is intact, which in memory it always is."""
        for part, stored in zip(parts, self.rows[block].reshape(len(parts), -1), strict=True):
            part[:] = stored
        return True


class _DiskTier:
    """Blocks in a file, with their checksums in memory. The file has no name, so it never outlives the process."""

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
        self._transfer(os.pwritev, block, parts)

    def read(self, block: int, parts: Sequence[Bytes]) -> bool:
        """Fill `parts` from the block. Return whether the block could be read and matches its checksum."""
        try:
            self._transfer(os.preadv, block, parts)
        except OSError:
            return False
        return _checksum(parts) == int(self._checksums[block])

    def _transfer(self, call: Callable[..., int], block: int, parts: Sequence[Bytes]) -> None:
        """Repeat `os.preadv` or `os.pwritev` until the whole block has moved. The parts must be of equal size."""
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
    """The `TierStore` of a live node, in this process's memory and a file in `directory`."""

    def __init__(self, pool: Memory, directory: str | None) -> None:
        self._pool = pool
        self._directory = directory
        self._tiers: dict[Tier, _HostTier | _DiskTier] = {}

    def add(self, tier: Tier, blocks: int) -> None:
        size = self._pool.geometry.whole_block_bytes
        if tier == "host":
            self._tiers[tier] = _HostTier(blocks, size)
        elif self._directory is None:
            raise ValueError("a disk tier needs directory= on each CacheWorker")
        else:
            self._tiers[tier] = _DiskTier(blocks, size, self._directory)

    def copy(self, copy: Copy) -> list[int]:
        if copy.target == "device":
            source = self._tiers[copy.source]
            with self._pool.writing(copy.targets) as blocks:
                return [
                    block for block, parts in zip(copy.sources, blocks, strict=True) if not source.read(block, parts)
                ]
        host = self._tiers.get(copy.source)
        blocks = (
            [[host.rows[block]] for block in copy.sources]
            if isinstance(host, _HostTier)
            else self._pool.read(copy.sources)
        )
        for block, parts in zip(copy.targets, blocks, strict=True):
            self._tiers[copy.target].write(block, parts)
        return []

    def disk_descriptor(self) -> int | None:
        """Return the descriptor of the disk tier's file, if there is one, so that tests can damage it."""
        disk = self._tiers.get("disk")
        return disk.file.fileno() if isinstance(disk, _DiskTier) else None

    def close(self) -> None:
        if isinstance(disk := self._tiers.get("disk"), _DiskTier):
            disk.file.close()
        self._tiers.clear()
