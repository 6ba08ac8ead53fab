"""The service for rooms, which move blocks between pools. Their machines are in `fsm/room/`.

- `service.py` opens rooms, and follows their entities and their holds.
- `room.py` has the public handles. `room_impl.py` has the state behind them, and `RoomTable`, which lists them.
- `block_args.py` reads the blocks that users pass to a room.
- `pool.py` has a pool, `pool_registry.py` a node's pools, and `shard.py` how ranks divide one.
- `claims.py` keeps two rooms out of one block. `allocator.py` hands blocks out, as the lists of `allocation.py`.
- `transport_adapter.py` turns effects into calls of the transport plugin, and its reports into events.
- `agreement.py` is `Node.agree`, and `source_cache.py` saves a receiver one round trip.

It may import `runtime/core/`, `runtime/handles/`, `fsm/room/`, the allocator in `fsm/cache/`, and the layers below.
"""
