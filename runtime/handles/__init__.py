"""The parts from which the services build their handles, which are the objects that users hold.

- `handle.py` has the base classes: hiding an implementation, closing, and `with` and `async with`.
- `entity_handle.py` follows one entity.
- `changes.py` collects the handles that `changes()` returns, and `block_queue.py` the callers that wait for blocks.
- `validation.py` checks users' arguments, and `values.py` encodes their data.

It may import `runtime/core/` and what that may import. It must not import any protocol.
"""

from .changes import Changes
from .entity_handle import EntityHandle
from .handle import AsyncClosable, Closable, Handle, Scoped, host_of, impl_of
from .validation import check_bytes, check_hashes, check_id, check_int, check_seconds

__all__ = [
    "AsyncClosable",
    "Changes",
    "Closable",
    "EntityHandle",
    "Handle",
    "Scoped",
    "check_bytes",
    "check_hashes",
    "check_id",
    "check_int",
    "check_seconds",
    "host_of",
    "impl_of",
]
