"""The hashes by which gateways and engines name a prompt's prefixes to a coordinator.

Engines have blocks of many sizes and hashes of their own, so all of them are hashed again in blocks of one size. These
hashes only guide routing. A collision costs a cache miss, and never gives wrong KV.
"""

from array import array
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

BLOCK_TOKENS = 16
TOKEN_BYTES = 4
BLOCK_BYTES = BLOCK_TOKENS * TOKEN_BYTES


def seed_of(salts: Sequence[str]) -> int:
    """Return the hash that comes before a prompt's first block. `salts` are its adapter and `cache_salt`, if any."""
    return xxh3_64_intdigest("\0".join(salts).encode(errors="replace"))


def packed(tokens: Sequence[int]) -> bytes:
    """Return token ids as bytes. Raise `OverflowError` or `TypeError` for one that is not a token id."""
    return array("I", tokens).tobytes()


def chained_hashes(data: bytes, previous: int) -> list[int]:
    """Return a hash of each full block of the data, which also stands for everything before that block."""
    starts = range(0, len(data) - BLOCK_BYTES + 1, BLOCK_BYTES)
    return [previous := xxh3_64_intdigest(data[start : start + BLOCK_BYTES], previous) for start in starts]
