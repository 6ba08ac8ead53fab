"""The parts from which the services build their handles, which are the objects that users hold.

- `handle.py` has the base classes: hiding an implementation, closing, and `with` and `async with`.
- `entity_handle.py` follows one entity.
- `changes.py` collects the handles that `changes()` returns, and `block_queue.py` the callers that wait for blocks.
- `validation.py` checks users' arguments, and `values.py` encodes their data.

It may import `runtime/core/` and what that may import. It must not import any protocol.
"""

from .block_queue import BlockQueue, Shortage
from .changes import Changes
from .entity_handle import EntityHandle
from .handle import AsyncClosable, Closable, Handle, Scoped, check_listens, host_of, impl_of
from .validation import (
    MAX_BLOCK_HASHES,
    block_indices,
    check_aliases,
    check_bytes,
    check_chained_hashes,
    check_hashes,
    check_id,
    check_ids,
    check_int,
    check_ints,
    check_length,
    check_seconds,
    check_sleep,
    layer_indices,
)
from .values import check_type, pack, unpack

__all__ = [
    "MAX_BLOCK_HASHES",
    "AsyncClosable",
    "BlockQueue",
    "Changes",
    "Closable",
    "EntityHandle",
    "Handle",
    "Scoped",
    "Shortage",
    "block_indices",
    "check_aliases",
    "check_bytes",
    "check_chained_hashes",
    "check_hashes",
    "check_id",
    "check_ids",
    "check_int",
    "check_ints",
    "check_length",
    "check_listens",
    "check_seconds",
    "check_sleep",
    "check_type",
    "host_of",
    "impl_of",
    "layer_indices",
    "pack",
    "unpack",
]
