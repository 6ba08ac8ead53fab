"""The pools of one node."""

import threading
from collections.abc import Sequence
from typing import Any

from ...fsm.room.sharding import RankLayout
from ...transports.plugin import Transport
from ...transports.tensors import memory_of
from ..core import Host
from ..handles import check_id, impl_of
from .pool import Pool, PoolImpl
from .shard import Shard, layout_of

Pools = Pool | Sequence[Pool]


class PoolRegistry:
    """Registers memory with the transport, and checks the pools that users pass in."""

    def __init__(self, host: Host, layout: RankLayout, transport: Transport) -> None:
        self.by_name: dict[str, PoolImpl] = {}
        self.registering = threading.Lock()
        """Held while the transport pins memory, which takes too long for the node's lock. Take this one first."""
        self._host = host
        self._layout = layout
        self._transport = transport

    def register(self, name: str, layers: Any, shard: Shard | None, block_axes: int) -> Pool:
        host, memory = self._host, memory_of(check_id(name, "a pool's name"), layers, block_axes)
        layout = layout_of(memory.name, memory.geometry, shard, self._layout)
        pool = PoolImpl(host, self._transport, self.by_name, memory, layout)
        with host.lock:  # Check first, since `registering` may stay locked for ever in a forked child.
            host.check_open()
        with self.registering:
            with host.lock:
                host.check_open()
                if pool.name in self.by_name:
                    raise ValueError(f"there already is a pool named {name!r}")
            self._transport.register(memory)
            with host.lock:
                for other in self.by_name.values():
                    if not other.tensors.isdisjoint(pool.tensors):
                        other.overlapping.append(pool)
                        pool.overlapping.append(other)
                self.by_name[pool.name] = pool
        return Pool(pool)

    def check(self, given: Pools) -> tuple[Pool, ...]:
        """Return the pools in the order of their names. Raises `ValueError` unless each is open and of this node."""
        if type(given) is Pool and (impl := impl_of(given)).host is self._host and not impl.is_closing:
            return (given,)
        pools: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if not pools or not all(isinstance(pool, Pool) and impl_of(pool).host is self._host for pool in pools):
            raise ValueError("pool must be what this node's register() returned, or a list of such")
        for pool in pools:
            if impl_of(pool).is_closing:
                raise ValueError(f"pool {pool.name!r} is closed")
        return tuple(sorted(set(pools), key=lambda pool: pool.name))
