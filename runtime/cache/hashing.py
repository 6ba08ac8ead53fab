"""Hashes of a prompt's blocks, by which caches and routing recognize a shared prefix."""

from hashlib import blake2b
from typing import Any

import numpy as np

from ..handles import check_int

MAX_TOKENS = 20_000_000


def block_hashes(tokens: Any, block_tokens: int, *, salt: str = "") -> list[int]:
    """Return a 64-bit hash for each full block of a prompt.

    The hashes are chained with BLAKE2b, so each stands for all tokens up to the end of its block. They are the same in
    every process and every release.

    Args:
        tokens: The prompt's token ids, up to 20,000,000, as a list, an array or a tensor.
        block_tokens: The tokens in one block.
        salt: Whatever else changes the KV, such as an adapter or an image. Give each tenant a secret one.
    """
    size = check_int(block_tokens, "block_tokens", 1)
    if not isinstance(salt, str):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise TypeError(f"salt is a str, not {type(salt).__name__}")
    if hasattr(tokens, "__len__") and len(tokens) > MAX_TOKENS:
        raise ValueError(f"tokens has {len(tokens):,} entries; the limit is {MAX_TOKENS:,}")
    ids = np.asarray(tokens.tolist() if hasattr(tokens, "tolist") else tokens)
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise TypeError(f"tokens is one prompt's token ids, as a flat sequence of whole numbers, not {tokens!r:.60}")
    chain, hashes = blake2b(salt.encode(), digest_size=32, person=b"salt").digest(), list[int]()
    for block in ids[: len(ids) - len(ids) % size].astype("<i8").reshape(-1, size):
        chain = blake2b(chain + block.tobytes(), digest_size=32).digest()
        hashes.append(int.from_bytes(chain[:8], "little"))
    return hashes
