"""A rank's side of a tiered cache: it holds the bytes, and copies them as its leader says."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import msgspec

from ...events.event import Failure
from ...events.tiers import Copy
from ...fsm.cache.sizing import Plan, RankPool
from ...fsm.group.barrier_protocol import barrier_id
from ...fsm.group.protocol import CLOSED_FAILURE
from ...transports.plugin import EVENT_POLL_S
from ..core import Waiting, awaitable, blocking
from ..groups.barrier import BarrierError
from ..groups.leader import TIMEOUT_S, WorkerError
from ..groups.rank import Commands, GroupRank, join_barrier
from ..handles import AsyncClosable, check_int, check_listens, host_of, impl_of
from ..node import Node
from ..rooms.pool import Pool, QuarantineError
from ..rooms.service import RoomService

_CHUNK_BYTES = 64 * 2**20
"""The most that one copy moves. This bounds the staging buffer of a CUDA pool, and how long closing waits."""
_CLOSED = Failure("closed", "its CacheWorker was closed")


class CacheWorker(AsyncClosable):
    """One rank's side of a `TieredCache`. It holds this rank's part of every block, and copies it between the tiers.

    It works in the background until it or the cache is closed. The constructor does not wait for the cache.

    Args:
        node: The node that has the pool.
        pool: The rank's device blocks. It must not also have a `BlockAllocator`.
        leader: The address of the cache's node, or its name if this node has discovery.
        directory: The folder for the disk tier, which is required if the cache has one. The tier's file has no name,
            and goes when the process ends.
        rank: This rank's number, by default the node's.
        world_size: The number of ranks, by default the node's.
        name: The same as the cache's.
        generation: The same as the cache's.
        timeout: The seconds for which it looks for the cache.

    Raises:
        ValueError: The pool already has an allocator or a cache.
    """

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
        """Why it has stopped. It is None while it runs, and after it or the cache was closed."""
        self._host = check_listens(host_of(node))
        self._is_ready = self._has_stopped = False
        rank = node.rank if rank is None else check_int(rank, "rank")
        world_size = node.world_size if world_size is None else check_int(world_size, "world_size")
        if not isinstance(pool, Pool):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"pool must be one pool that register() returned, not {pool!r}")
        with self._host.lock:
            self._pool = impl = impl_of(*self._host.service(RoomService).pools.check(pool))
            if impl.owner is not None or impl.stop_cache_worker is not None:
                raise ValueError(f"pool {pool.name!r} already has an allocator or a cache")
            assert impl.memory is not None
            if not (impl.memory.geometry.is_plain and impl.layers):
                raise ValueError(f"a cache needs layers whose blocks are contiguous, which pool {pool.name!r} lacks")
            self._block_bytes = impl.memory.geometry.whole_block_bytes
            self._store = self._host.driver.open_tiers(impl.memory, None if directory is None else os.fspath(directory))
            member = join_barrier(node, leader, name, generation, rank, world_size, timeout)
            self._rank = GroupRank(member, self._commands, rank, world_size, owns_process=False)
            impl.stop_cache_worker, impl.cache_id = partial(self._rank.leave, _CLOSED), barrier_id(name, generation)
            impl.memory.note_stream()
            self._host.driver.run_in_background(self._serve)

    def ready(self) -> bool:
        """Return whether every rank has allocated its tiers.

        Raises:
            WorkerError: The cache has failed, or it or this worker has been closed. If the cause is a bad size, or
                memory or disk that a rank could not get, the message names the setting.
        """
        self._host.driver.note_poll()
        with self._host.lock:
            if self._has_stopped:
                raise WorkerError("the cache", self.failure or CLOSED_FAILURE)
            return self._is_ready

    @blocking
    def wait(self, timeout: float | None = None) -> Waiting[None]:
        """Wait until the cache is `ready`, and raise what that raises.

        Args:
            timeout: The seconds to wait, or None for no limit.

        Raises:
            TimeoutError: The time ran out. The start goes on.
        """
        if not (yield self._host.until(self, self.ready, timeout)):
            self._host.check_open()
            raise TimeoutError(f"after {timeout} s, the cache's leader has not announced that it is ready")

    wait_async = awaitable(wait)
    """The awaitable twin of `wait`."""

    def close(self, timeout: float | None = 5) -> None:
        """Leave the cache, which ends it for all ranks. Once this has returned, no tier copy touches the pool.

        Args:
            timeout: The seconds to wait for a copy that is under way, or None for no limit.

        Raises:
            QuarantineError: A copy has not ended in time. Do not reuse the pool.
        """
        self._rank.leave(_CLOSED)
        if not self._host.waits.wait(self, lambda: self._has_stopped or self._host.is_forked_copy, timeout):
            raise QuarantineError(f"a tier copy of pool {self._pool.name!r} has not ended; do not reuse the pool")

    def _serve(self) -> None:
        failure = None
        try:
            self._rank.serve()
        except (BarrierError, WorkerError) as error:
            failure = None if error.failure == _CLOSED or self._host.is_closing else error.failure
        except RuntimeError:
            if self._host.is_running():
                raise
        finally:
            self._store.close()
            with self._host.lock:
                self.failure, self._has_stopped = failure, True
                self._pool.detach_cache()
                self._host.waits.wake(self)

    def _commands(self, rank: int, world_size: int) -> Commands:
        return {
            "describe": lambda: RankPool(self._pool.blocks, self._block_bytes),
            "allocate": self._allocate,
            "ready": self._become_ready,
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

    def _become_ready(self) -> None:
        with self._host.lock:
            self._is_ready = True
            self._host.waits.wake(self)

    def _copy(self, copies: Any) -> list[int]:
        """Carry out the copies, and return the source blocks that were found damaged."""
        damaged: list[int] = []
        self._wait_for_kernels()
        for copy in in_chunks(msgspec.convert(copies, list[Copy]), self._block_bytes):
            if self._rank.has_ended():
                raise RuntimeError("the cache has ended")
            damaged += self._store.copy(copy)
        return damaged

    def _wait_for_kernels(self) -> None:
        """Wait for the engine's queued kernels, which may still write a published block or use a returned one."""
        memory = self._pool.memory
        assert memory is not None
        for event in memory.record_events_on_noted_streams():
            while not (memory.is_event_done(event) or self._rank.has_ended()):
                self._host.driver.sleep(EVENT_POLL_S)


def in_chunks(copies: Iterable[Copy], block_bytes: int) -> Iterator[Copy]:
    """Split copies into the parts that a rank carries out one after another."""
    step = max(1, _CHUNK_BYTES // block_bytes)
    for copy in copies:
        for start in range(0, len(copy.sources), step):
            some = slice(start, start + step)
            yield Copy(copy.source, copy.target, copy.sources[some], copy.targets[some])
