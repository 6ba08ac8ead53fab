"""Bookkeeping of which KV blocks are free, in use or cached, for live and simulated engines alike.

These are plain data structures, not machines, and nothing here is logged or copies bytes.

- `allocator.py`: hands out the block indices of one pool.
- `prefix.py`: one tier of a prefix cache, with least-recently-used eviction.
- `tiers.py`: the device, host and disk tiers together, and the copies between them.
- `sizing.py`: turns the sizes that a user asks for into a number of blocks for each tier.
- `index.py`: the coordinator's index of which workers have which blocks, for routing.

This package may import `events/`.
"""
