"""The parts from which the services build their handles, which are the objects that users hold.

- `handle.py` has the base classes: hiding an implementation, closing, and `with` and `async with`.
- `entity_handle.py` follows one entity.
- `changes.py` collects the handles that `changes()` returns, and `block_queue.py` the callers that wait for blocks.
- `validation.py` checks users' arguments, and `values.py` encodes their data.

It may import `runtime/core/` and what that may import. It must not import any protocol.
"""
