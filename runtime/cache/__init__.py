"""The tiered cache. Its bookkeeping is in `fsm/cache/`.

It has no machines, and so needs no service of its own: its ranks are a worker group, and each transfer is a command.

- `block_cache.py` hands out device blocks as the leases of `lease.py`. `hashing.py` hashes a prompt's blocks.
- `tiered_cache.py` adds the host and disk tiers, and `cache_worker.py` copies blocks between them on each rank.
- `leased_blocks.py` says which blocks a room may use.

It may import the other services, `fsm/cache/` and the layers below.
"""
