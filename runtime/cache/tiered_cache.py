"""A tiered cache's leader. Its ranks are a group, and each transfer is one of the group's commands."""

# pyright: reportPrivateUsage=false

import logging
from collections.abc import Iterable
from functools import partial

from ...events.event import Failure
from ...events.text import loggable
from ...fsm.cache.sizing import RankPool, Sizes
from ...fsm.cache.tiers import Tiers, Transfer
from ...fsm.group.protocol import CREATE
from ..groups.group import WorkerGroup, check_world_size
from ..groups.leader import TIMEOUT_S, GroupLeader, PendingCommand, WorkerError
from ..handles.closing import AsyncClosable
from ..handles.validation import check_seconds
from ..handles.values import pack, unpack
from ..node import Node, host_of
from .block_cache import BlockCache
from .lease import Lease
from .leased_blocks import LeasedBlocks

_OFFLOAD_BYTES = 256 * 2**20
"""On one rank, in one transfer. An onboarding waits behind at most one."""
_START = "the cache's start"

_logger = logging.getLogger("kvratchet")


class TieredCache(BlockCache, AsyncClosable):
    """Hands out the device blocks of its ranks' pools, and keeps computed ones in host memory and on disk.

    Each rank runs a `CacheWorker`. Sizes are for all ranks together, and a count wins over gigabytes.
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
        transfer_timeout: float = 30,
    ) -> None:
        super().__init__(host_of(node), 0)
        sizes = Sizes(host_gb, host_blocks, disk_gb, disk_blocks)
        size = node.world_size if world_size is None else check_world_size(world_size)
        self._transfer_s = check_seconds(transfer_timeout, "transfer_timeout")
        self._pools = node._desk.pools
        self._offload_blocks = 0
        self._started = False
        self._start_error: Exception | None = None
        self._overdue: set[PendingCommand] = set()
        """They have failed, and some rank may still be copying."""
        self._offload_error: WorkerError | None = None
        self._last_warning = ""
        with self._host.lock:
            # A copy is no collective, so after one rank's error the others are awaited to the deadline.
            self._commander = GroupLeader(node, name, generation, size, timeout, grace_s=float("inf"))
            self._commander.watcher = self
            self._group = WorkerGroup(node, self._commander, size)
            self._host.driver.run_in_background(partial(self._start, sizes, timeout))

    def ready(self) -> bool:
        """Whether every rank has allocated its tiers. Raises `WorkerError`, or `ValueError` for a size."""
        self._host.driver.note_poll()
        with self._host.lock:
            if self._start_error is not None:
                raise self._start_error
            if self._started:
                self._commander.check_alive("the cache")
            return self._started

    def wait(self, timeout: float | None = None) -> None:
        """Until it is ready. Raises as `ready` does, or `TimeoutError`, which changes nothing."""
        self._host.waits.until(self, self.ready, timeout)
        self._check_started(timeout)

    async def wait_async(self, timeout: float | None = None) -> None:
        await self._host.waits.until_async(self, self.ready, timeout)
        self._check_started(timeout)

    def flush(self, timeout: float | None = None) -> None:
        """Waits until nothing is left to offload. Raises `WorkerError` if an offload has failed since the last call."""
        self._flushed(self._host.waits.until(self, self._is_flushed, timeout), timeout)

    async def flush_async(self, timeout: float | None = None) -> None:
        self._flushed(await self._host.waits.until_async(self, self._is_flushed, timeout), timeout)

    def close(self, timeout: float | None = 5) -> None:
        """Dismisses the ranks, which drop their host and disk tiers."""
        self._group.close(timeout)

    async def aclose(self, timeout: float | None = 5) -> None:
        await self._group.aclose(timeout)

    # The start

    def _start(self, sizes: Sizes, timeout: float) -> None:
        host, group = self._host, self._group
        run = partial(group._set_up, what=_START, due_at=host.driver.now() + timeout)
        try:
            self._commander.wait_formed(_START)
            run(CREATE, {})
            pools: list[RankPool] = run("describe", {}, type=RankPool)
            plan = sizes.plan(pools)
            run("allocate", {"plan": plan})
            run("ready", {})
            tiers = Tiers(plan.blocks)
        except (RuntimeError, ValueError) as error:
            with host.lock:
                self._start_error = error
                self._commander.disband(getattr(error, "failure", None) or Failure("bad_size", loggable(error)))
                host.waits.wake(self)
            return
        with host.lock:
            self._tiers, self._started = tiers, True
            self._adopt_local_pools()
            self._offload_blocks = max(1, _OFFLOAD_BYTES // max(pool.block_bytes for pool in pools))
            host.waits.wake(self)

    def _check_started(self, timeout: float | None) -> None:
        if not self.ready():
            self._host.check_open()
            raise TimeoutError(f"after {timeout} s, the cache still waits for its ranks")

    def _check_usable(self) -> None:
        if not self.ready():
            raise RuntimeError("the cache is not ready: call wait() or ready() first")
        super()._check_usable()

    def _adopt_local_pools(self) -> None:
        """From here on, the rooms on this node take only the blocks that a lease lets them use."""
        if self._host.peer in self._commander._entity.data.peers:
            self._local_pools = [pool for pool in self._pools.values() if pool._cache_id == self._commander.barrier._id]
        for pool in self._local_pools:
            pool._owner = LeasedBlocks(self._tiers, self._queue.serve_after_step)
            pool._history, pool._receivers = self._history, {}

    # Transfers

    def _can_transfer(self) -> bool:
        host = self._host
        ending = host.closing or not host.is_running() or self._commander._has_ended()
        return not (ending or self._overdue or host.log_writer.error)

    def _onboard(self, transfer: Transfer, lease: Lease) -> None:
        lease._onboarding = True
        self._issue("onboard", transfer, lease)

    def _changed(self, cached: Iterable[int] = ()) -> None:
        super()._changed(cached)  # First, so that a caller that waits gets blocks before an offload takes them.
        self._offload()

    def _offload(self) -> None:
        offloading = any(lease is None for _, lease in self._under_way.values())
        if not offloading and self._can_transfer() and (transfer := self._tiers.next_offload(self._offload_blocks)):
            self._issue("offload", transfer, None)

    def _issue(self, command: str, transfer: Transfer, lease: Lease | None) -> None:
        copies = transfer.copies
        what = f"the transfer from {' and '.join(dict.fromkeys(c.source for c in copies))} to {copies[0].target}"
        pending = self._commander.issue(command, pack({"copies": copies}, "a transfer"), self._transfer_s, None, what)
        self._under_way[pending] = transfer, lease

    def _publish(self) -> None:
        if not self._started:
            return
        if self._commander._has_ended():
            self._queue.wake_all()
        onboarded: list[int] = []
        for pending, (transfer, lease) in list(self._under_way.items()):
            outcome, settled = pending.outcome, self._commander.is_settled(pending)
            if outcome is None:
                continue
            error = outcome if isinstance(outcome, WorkerError) else None
            if error is not None and pending not in self._overdue:
                self._overdue.add(pending)
                self._note_failure(error, lease)
            if settled:
                del self._under_way[pending]
                self._overdue.discard(pending)
                self._tiers.settle(transfer, None if isinstance(outcome, WorkerError) else _damaged(outcome))
            if lease is not None:
                lease._end_onboarding(None if settled else error)
                onboarded += transfer.hashes
        self._changed(onboarded)

    def _note_failure(self, error: WorkerError, lease: Lease | None) -> None:
        self._failed_transfers += 1
        if lease is None:
            self._offload_error = self._offload_error or error
        if error.failure.code != "closed" and error.failure.message != self._last_warning:
            self._last_warning = error.failure.message
            _logger.warning("%s failed: %s", error.args[0], error.failure.message)

    def _is_flushed(self) -> bool:
        self._check_usable()
        self._offload()  # if a failing log had held it up
        return not self._under_way or bool(self._overdue and self._offload_error)

    def _flushed(self, in_time: bool, timeout: float | None) -> None:
        with self._host.lock:
            error, self._offload_error = self._offload_error, None
        if error is not None:
            raise error
        if not in_time:
            raise TimeoutError(f"after {timeout} s, the cache is still offloading")
        self._host.check_usable()


def _damaged(results: list[bytes]) -> set[int]:
    return {block for result in results for block in unpack(result, list[int], "a rank's answer")}
