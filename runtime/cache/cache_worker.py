"""A rank's side of a tiered cache: it holds the bytes, and copies them as its leader says."""

# pyright: reportPrivateUsage=false

import os
from functools import partial
from typing import Any

import msgspec

from ...events.event import Failure
from ...events.tiers import Copy
from ...fsm.cache.sizing import Plan, RankPool
from ...fsm.group.protocol import CLOSED_FAILURE
from ...transports.plugin import EVENT_POLL_S
from ..groups.barrier import BarrierError
from ..groups.leader import TIMEOUT_S, WorkerError
from ..groups.rank import Commands, GroupRank, take_seat
from ..handles.closing import AsyncClosable
from ..node import Node, host_of
from ..rooms.pool import Pool, QuarantineError

_CHUNK_BYTES = 64 * 2**20
"""It bounds the staging buffer of a CUDA pool, and how long closing waits."""
_CLOSED = Failure("closed", "its CacheWorker was closed")


class CacheWorker(AsyncClosable):
    """Gives `pool` to the `TieredCache` at `leader`, and serves it in the background until either is closed."""

    def __init__(
        self,
        node: Node,
        pool: Pool,
        *,
        leader: str,
        directory: str | os.PathLike[str] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        name: str = "cache",
        generation: int = 0,
        timeout: float = TIMEOUT_S,
    ) -> None:
        self.failure: Failure | None = None
        """Why it has stopped serving, unless that is because either side was closed."""
        self._host, self._pool = host_of(node), pool
        self._announced = self._stopped = False
        rank = node.rank if rank is None else rank
        world_size = node.world_size if world_size is None else world_size
        if not isinstance(pool, Pool):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"pool must be one pool that register() returned, not {pool!r}")
        with self._host.lock:
            [pool] = node._desk._own_pools([pool])
            if pool._owner is not None or pool._stop_copier is not None:
                raise ValueError(f"pool {pool.name!r} already has an allocator or a cache")
            assert pool._memory is not None
            self._block_bytes = pool._memory.geometry.whole_block_bytes
            self._store = self._host.driver.open_tiers(
                pool._memory, None if directory is None else os.fspath(directory)
            )
            seat = take_seat(node, leader, name, generation, rank, world_size, timeout)
            self._follower = GroupRank(seat, self._commands, rank, world_size, owns_process=False)
            pool._stop_copier, pool._cache_id = partial(self._follower.leave, _CLOSED), seat._id
            pool._memory.note_stream()
            self._host.driver.run_in_background(self._serve)

    def ready(self) -> bool:
        """Whether the leader has announced that every rank has its tiers. Raises `WorkerError` once it has ended."""
        self._host.driver.note_poll()
        with self._host.lock:
            if self._stopped:
                raise WorkerError("the cache", self.failure or CLOSED_FAILURE)
            return self._announced

    def wait(self, timeout: float | None = None) -> None:
        """Until it is ready. Raises as `ready` does, or `TimeoutError`, which changes nothing."""
        self._check_in_time(self._host.waits.until(self, self.ready, timeout), timeout)

    async def wait_async(self, timeout: float | None = None) -> None:
        self._check_in_time(await self._host.waits.until_async(self, self.ready, timeout), timeout)

    def close(self, timeout: float | None = 5) -> None:
        """Nothing touches the pool once this has returned. Raises `QuarantineError` if a copy will not end."""
        self._follower.leave(_CLOSED)
        if not self._host.waits.until(self, lambda: self._stopped or self._host.is_inherited, timeout):
            raise QuarantineError(f"a tier copy of pool {self._pool.name!r} has not ended; do not reuse the pool")

    async def aclose(self, timeout: float | None = 5) -> None:
        await self._host.driver.in_thread(partial(self.close, timeout))

    def _check_in_time(self, in_time: bool, timeout: float | None) -> None:
        if not in_time:
            self._host.check_open()
            raise TimeoutError(f"after {timeout} s, the cache's leader has not announced that it is ready")

    def _serve(self) -> None:
        failure = None
        try:
            self._follower.serve()
        except (BarrierError, WorkerError) as error:
            failure = None if error.failure == _CLOSED or self._host.closing else error.failure
        except RuntimeError:
            if self._host.is_running():
                raise
        finally:
            self._store.close()
            with self._host.lock:
                self.failure, self._stopped = failure, True
                self._pool._desk.copier_stopped(self._pool)
                self._host.waits.wake(self)

    def _commands(self, rank: int, world_size: int) -> Commands:
        return {
            "describe": lambda: RankPool(self._pool.blocks, self._block_bytes),
            "allocate": self._allocate,
            "ready": self._announce,
            "offload": self._copy,
            "onboard": self._copy,
        }

    def _allocate(self, plan: Any) -> None:
        checked = msgspec.convert(plan, Plan)
        for tier, setting in checked.settings.items():
            try:
                self._store.add(tier, checked.blocks[tier])
            except (MemoryError, OSError, OverflowError) as error:
                size = checked.blocks[tier] * self._block_bytes
                raise OSError(f"cannot allocate this rank's {size:,} bytes of {setting}: {error}") from None

    def _announce(self) -> None:
        with self._host.lock:
            self._announced = True
            self._host.waits.wake(self)

    def _copy(self, copies: Any) -> list[int]:
        damaged, step = list[int](), max(1, _CHUNK_BYTES // self._block_bytes)
        self._await_kernels()
        for copy in msgspec.convert(copies, list[Copy]):
            for start in range(0, len(copy.sources), step):
                if self._follower._has_ended():
                    raise RuntimeError("the cache has ended")
                some = slice(start, start + step)
                damaged += self._store.copy(Copy(copy.source, copy.target, copy.sources[some], copy.targets[some]))
        return damaged

    def _await_kernels(self) -> None:
        """Kernels that the engine has queued may still write a published block, or use one whose lease is closed."""
        memory = self._pool._memory
        assert memory is not None
        for event in memory.record_events_on_noted_streams():
            while not (memory.is_event_done(event) or self._follower._has_ended()):
                self._host.driver.sleep(EVENT_POLL_S)
