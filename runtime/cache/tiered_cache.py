"""A tiered cache's leader. Its ranks are a group, and each transfer between tiers is one of the group's commands."""

import logging
import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from ...events.event import Failure
from ...events.text import loggable
from ...fsm.cache.sizing import RankPool, Sizes
from ...fsm.cache.tiers import Tiers, Transfer, blocks_per_offload
from ...fsm.group.barrier_protocol import barrier_id
from ...fsm.group.protocol import CREATE
from ..core import Waiting, awaitable, blocking
from ..groups.group import check_world_size
from ..groups.leader import TIMEOUT_S, GroupLeader, PendingCommand, WorkerError
from ..handles import AsyncClosable, check_seconds, host_of, pack, unpack
from ..node import Node
from ..rooms.service import RoomService
from .block_cache import BlockCache
from .lease import Onboarding
from .leased_blocks import LeasedBlocks

TRANSFER_TIMEOUT_S = 30
_START = "the cache's start"

_logger = logging.getLogger("kvratchet")


class TieredCache(BlockCache, AsyncClosable):
    """Hands out an engine's device blocks, and keeps computed ones on the device, in host memory and on disk.

    It lives with the engine's scheduler, and each rank runs a `CacheWorker`. The constructor does not wait for the
    ranks: call `wait`. Give at least one size. Sizes are for all ranks together, a gigabyte is 10^9 bytes, and a tier
    has 1 to 50,000,000 blocks. The device tier has as many blocks as the smallest of the ranks' pools, and a block's
    size is the sum of its parts on all ranks.

    Args:
        node: The node that the ranks connect to.
        world_size: The number of ranks, by default the node's.
        host_gb: The size of the host tier in gigabytes.
        host_blocks: The size of the host tier in blocks. It is used in place of `host_gb`.
        disk_gb: The size of the disk tier in gigabytes.
        disk_blocks: The size of the disk tier in blocks. It is used in place of `disk_gb`.
        name: The name of the barrier at which the ranks meet the cache.
        generation: The generation of that barrier.
        timeout: The seconds that the whole start may take.
        transfer_timeout: The seconds that one transfer may take, including its wait behind others.

    Raises:
        ValueError: No size is given, or a size is not positive.
    """

    def __init__(
        self,
        node: Node,
        *,
        world_size: int | None = None,
        host_gb: float | None = None,
        host_blocks: int | None = None,
        disk_gb: float | None = None,
        disk_blocks: int | None = None,
        name: str = "cache",
        generation: int = 0,
        timeout: float = TIMEOUT_S,
        transfer_timeout: float = TRANSFER_TIMEOUT_S,
    ) -> None:
        super().__init__(host_of(node), 0)
        sizes = Sizes(host_gb, host_blocks, disk_gb, disk_blocks)
        size = node.world_size if world_size is None else check_world_size(world_size)
        self._transfer_s = check_seconds(transfer_timeout, "transfer_timeout")
        self._offload_blocks = 0
        self._has_started = False
        self._start_error: Exception | None = None
        self._overdue: set[PendingCommand] = set()
        """The transfers that have failed while some rank may still be copying."""
        self._offload_error: WorkerError | None = None
        self._last_warning = ""
        with self._host.lock:
            # A copy is not a collective, so after one rank's error the others can be awaited until the deadline.
            self._leader = GroupLeader(node, name, generation, size, timeout, grace_s=math.inf)
            self._leader.on_change = self._finish_transfers
            self._host.driver.run_in_background(partial(self._start, barrier_id(name, generation), sizes))

    def ready(self) -> bool:
        """Return whether every rank has allocated its tiers.

        Raises:
            ValueError: A size comes to no blocks, or to too many. The message names the setting, and the ranks get it
                in a `WorkerError`.
            WorkerError: A rank did not join, a rank could not allocate its tiers, or the cache has ended.
        """
        self._host.driver.note_poll()
        with self._host.lock:
            if self._start_error is not None:
                raise self._start_error
            if self._has_started:
                self._leader.check_alive("the cache")
            return self._has_started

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
            raise TimeoutError(f"after {timeout} s, the cache still waits for its ranks")

    wait_async = awaitable(wait)
    """The awaitable twin of `wait`."""

    @blocking
    def flush(self, timeout: float | None = None) -> Waiting[None]:
        """Wait until no transfer between tiers is left, so that published blocks have had their turn to be offloaded.

        Args:
            timeout: The seconds to wait, or None for no limit.

        Raises:
            WorkerError: An offload has failed since the last call, or the cache has ended.
            LogError: The node's log cannot be written, which holds offloads back.
            RuntimeError: The cache is not yet ready.
            TimeoutError: The time ran out. The offloads go on.
        """
        in_time = yield self._host.until(self, self._is_flushed, timeout)
        with self._host.lock:
            error, self._offload_error = self._offload_error, None
        if error is not None:
            raise error
        if not in_time:
            raise TimeoutError(f"after {timeout} s, the cache is still offloading")
        self._host.check_usable()

    flush_async = awaitable(flush)
    """The awaitable twin of `flush`."""

    def close(self, timeout: float | None = 5) -> None:
        """End the cache. Its ranks drop their host and disk tiers.

        Args:
            timeout: The seconds to wait for the ranks to leave, or None for no limit.
        """
        self._leader.close(timeout)

    # The start

    def _start(self, cache_id: str, sizes: Sizes) -> None:
        """Learn the ranks' pools, size the tiers, and have each rank allocate its part. It runs on its own thread."""
        host = self._host

        def run(command: str, type: Any = Any, **arguments: object) -> list[Any]:
            return self._leader.run_at_start(command, pack(arguments, "arguments"), _START, type)

        try:
            self._leader.wait_formed(_START)
            run(CREATE)
            pools: list[RankPool] = run("describe", RankPool)
            plan = sizes.plan(pools)
            run("allocate", plan=plan)
            run("ready")
            tiers = Tiers(plan.blocks)
        except (RuntimeError, ValueError) as error:
            with host.lock:
                self._start_error = error
                self._leader.disband(getattr(error, "failure", None) or Failure("bad_size", loggable(error)))
                host.waits.wake(self)
            return
        with host.lock:
            self._impl.tiers, self._has_started = tiers, True
            self._adopt_local_pools(cache_id)
            self._offload_blocks = blocks_per_offload(max(pool.block_bytes for pool in pools))
            host.waits.wake(self)

    def _check_usable(self) -> None:
        if not self.ready():
            raise RuntimeError("the cache is not ready: call wait() or ready() first")
        super()._check_usable()

    def _adopt_local_pools(self, cache_id: str) -> None:
        """Make the rooms on this node take only those blocks that a lease lets them use."""
        cache = self._impl
        if self._host.peer in self._leader.entity.data.peers:
            pools = self._host.service(RoomService).pools.by_name.values()
            cache.local_pools = [pool for pool in pools if pool.cache_id == cache_id]
        for pool in cache.local_pools:
            pool.owner = LeasedBlocks(cache.tiers, self._queue.serve_after_step)
            pool.history, pool.receivers = cache.history, {}

    # Transfers

    def _can_transfer(self) -> bool:
        host = self._host
        is_ending = host.is_closing or not host.is_running() or self._leader.has_ended()
        return not (is_ending or self._overdue or host.log_writer.error)

    def _changed(self, cached: Iterable[int] = ()) -> None:
        super()._changed(cached)  # Callers that wait must get their blocks before an offload takes them.
        self._offload()

    def _offload(self) -> None:
        """Start the next offload, unless one is under way."""
        if self._can_transfer() and (transfer := self._impl.tiers.next_offload(self._offload_blocks)):
            self._issue(transfer, None)

    def _issue(self, transfer: Transfer, onboarding: Onboarding | None) -> None:
        copies, command = transfer.copies, "onboard" if onboarding else "offload"
        what = f"the transfer from {' and '.join(dict.fromkeys(c.source for c in copies))} to {copies[0].target}"
        pending = self._leader.issue(command, pack({"copies": copies}, "a transfer"), self._transfer_s, None, what)
        self._under_way[pending] = transfer, onboarding

    def _finish_transfers(self) -> None:
        """Apply the outcomes of the transfers that have ended. Blocks stay in use until all ranks have answered."""
        if not self._has_started:
            return
        if self._leader.has_ended():
            self._queue.wake_all()
        onboarded: list[int] = []
        for pending, (transfer, onboarding) in list(self._under_way.items()):
            outcome, is_settled = pending.outcome, self._leader.is_settled(pending)
            if outcome is None:
                continue
            error = outcome if isinstance(outcome, WorkerError) else None
            if error is not None and pending not in self._overdue:
                self._overdue.add(pending)
                self._note_failure(error, is_offload=onboarding is None)
            if is_settled:
                del self._under_way[pending]
                self._overdue.discard(pending)
                self._impl.tiers.settle(transfer, None if isinstance(outcome, WorkerError) else _damaged(outcome))
            if onboarding is not None:
                onboarded += transfer.hashes
                if onboarding.is_under_way:
                    onboarding.is_under_way, onboarding.error = False, None if is_settled else error
                    self._host.waits.wake(onboarding)
        self._changed(onboarded)

    def _note_failure(self, error: WorkerError, *, is_offload: bool) -> None:
        self._failed_transfers += 1
        if is_offload:
            self._offload_error = self._offload_error or error
        if error.failure.code != "closed" and error.failure.message != self._last_warning:
            self._last_warning = error.failure.message
            _logger.warning("%s failed: %s", error.args[0], error.failure.message)

    def _is_flushed(self) -> bool:
        self._check_usable()
        self._offload()  # A failing log may have held it up.
        return not self._under_way or bool(self._overdue and self._offload_error)


def _damaged(results: list[bytes]) -> set[int]:
    """Return the blocks that any rank has found damaged."""
    return {block for result in results for block in unpack(result, list[int], "a rank's answer")}
