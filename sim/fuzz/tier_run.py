"""Runs an engine on a tiered cache. The leader's loops stand in for the model, and write every rank's blocks."""

import random
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ...events.tiers import Tier
from ...runtime import CacheWorker, Lease, Node, Pool, TieredCache, WorkerError
from ...runtime.handles import host_of, impl_of
from ..nodes import start_loop
from ..world import World
from .cases import LEADER, Case
from .leader_cases import Prompt, TierSetup
from .runs import START_S, STARTS, LeaderFollowerRun
from .transfer_loop import BLOCK_BYTES

_QUEUES_S = 20
_PROBE = Prompt(0, (999,))

Memory = NDArray[np.uint8]
Engine = tuple[TieredCache, list[Memory]]
"""A cache, with the device blocks of each rank."""


class TierRun(LeaderFollowerRun[TierSetup, Prompt]):
    """A run of a tiered cache. It checks that hits hold the right bytes, and that leased blocks never change."""

    _kind = "stale_peer"

    def __init__(self, world: World, case: Case) -> None:
        super().__init__(world, case)
        self._engines: dict[Node, Engine] = {}
        self._pools: dict[str, tuple[Pool, Memory]] = {}
        self._chance = random.Random(f"{case.seed}/drafts")

    def check(self) -> None:
        if self._await_loops([LEADER]):
            self._simulation.drain()
            self._run_extra_loops(
                partial(self._probe_and_close, may_be_lost=not self._is_fault_free(LEADER, *self._setup.nodes))
            )
        if self._await_loops():
            self._run_extra_loops(self._probe_a_new_cache, self._serve)
            self._await_loops()

    def _lead(self, node: Node) -> None:
        if any(self._start(node) for _ in range(STARTS)):
            for prompt in self._workload:
                start_loop(node, partial(self._try_prompt, prompt))

    def _start(self, node: Node) -> bool:
        """Try to start a cache on the leader, and return whether it started."""
        setup = self._setup
        cache = TieredCache(
            node, world_size=len(setup.nodes), host_blocks=setup.host_blocks, disk_blocks=setup.disk_blocks,
            timeout=START_S, transfer_timeout=setup.transfer_timeout_s,
        )  # fmt: skip
        try:
            cache.wait()
        except WorkerError:
            cache.close()
            return False
        self._engines[node] = cache, [self._pools[name][1] for name in setup.nodes]
        return True

    def _follow(self, node: Node) -> None:
        # The ranks' pools differ in size, and the smallest counts.
        memory = np.zeros((self._setup.device_blocks + self._setup.nodes.index(node.name), BLOCK_BYTES), np.uint8)
        self._pools[node.name] = node.register("kv", memory), memory
        for _ in range(STARTS):
            self._serve(node)

    def _serve(self, node: Node) -> None:
        ranks = self._setup.nodes
        worker = CacheWorker(
            node, self._pools[node.name][0], leader=self._world.address(LEADER), directory=".",
            rank=ranks.index(node.name), world_size=len(ranks), timeout=START_S,
        )  # fmt: skip
        with suppress(WorkerError):  # `ready` raises this once the worker has stopped.
            host_of(node).waits.wait(worker, lambda: worker.ready() and False, None)

    def _try_prompt(self, prompt: Prompt, node: Node) -> None:
        node.sleep(prompt.at_s)
        with suppress(WorkerError, TimeoutError):
            self._prefill(prompt, node)

    def _prefill(self, prompt: Prompt, node: Node) -> dict[Tier, int]:
        """Lease, check, write and publish the blocks of a prompt. Return its hits by tier."""
        (cache, memories), hashes = self._engines[node], prompt.hashes
        lease = cache.acquire(len(hashes) + prompt.spare_blocks, hashes, timeout=_QUEUES_S)
        if lease is None:
            return {}
        with lease:
            hits = lease.wait(prompt.waits_s)
            if wrong := _ranks_that_differ(memories, lease.blocks[:hits], hashes[:hits]):
                why = f"the hits {lease.hits_by_tier} of {hashes} are wrong on ranks {wrong}"
                self._report(LEADER, "", why, "false_success")
                return {}
            # A block first holds random contents, which nothing may copy or overwrite, and then those of its hash.
            contents = [*hashes[:hits], *(self._random_contents() for _ in lease.blocks[hits:])]
            self._step(node, lease, contents, hits, prompt.step_s)
            for index in range(hits, len(hashes)):
                contents[index] = hashes[index]
                _write(memories, lease.blocks[index : index + 1], hashes[index : index + 1])
                lease.publish(hashes[: index + 1])
                self._step(node, lease, contents, len(contents), prompt.step_s)
            if prompt.grows and lease.grow():
                self._step(node, lease, [*contents, self._random_contents()], len(contents), prompt.step_s)
            return lease.hits_by_tier

    def _random_contents(self) -> int:
        """Return random contents for a block that is not yet computed."""
        return self._chance.getrandbits(48)

    def _step(self, node: Node, lease: Lease, contents: list[int], written: int, step_s: float) -> None:
        """Write the blocks after the first `written`, wait for a step, and check that no block has changed."""
        memories = self._engines[node][1]
        _write(memories, lease.blocks[written:], contents[written:])
        node.sleep(step_s)
        if wrong := _ranks_that_differ(memories, lease.blocks, contents):
            self._report(LEADER, "", f"blocks {lease.blocks} changed under their lease on ranks {wrong}", "reuse")

    def _probe_and_close(self, node: Node, may_be_lost: bool) -> None:
        """Check that the leader's cache still works, unless it may have lost a rank, and close it."""
        if node not in self._engines:
            return
        with self._engines[node][0] as cache:
            try:
                with suppress(WorkerError):  # This reports an offload that failed before the healing.
                    cache.flush()
                cache.flush()
                self._probe(node, cache)
            except WorkerError as error:
                if not (may_be_lost and error.failure.code == "rank_lost"):
                    self._report(LEADER, "", f"after all was healed, {error}")

    def _probe(self, node: Node, cache: TieredCache) -> None:
        """Check that no block has leaked, and that a block which leaves the device comes back from a slower tier."""
        for tier, blocks in impl_of(cache).tiers.caches.items():
            if lost := blocks.total - blocks.available:
                return self._report(LEADER, "", f"{lost} blocks of the {tier} tier never came back", "leak")
        self._prefill(_PROBE, node)
        cache.flush()
        self._prefill(Prompt(0, (), spare_blocks=self._setup.device_blocks), node)
        if (hits := self._prefill(_PROBE, node)) not in ({"host": 1}, {"disk": 1}):
            self._report(LEADER, "", f"after all was healed, a block that was offloaded has the hits {hits}")
        return None

    def _probe_a_new_cache(self, node: Node) -> None:
        if self._start(node):
            self._probe_and_close(node, may_be_lost=False)
        else:
            self._report(LEADER, "", "a new cache did not start after all was healed")


def _bytes_of(contents: Sequence[int], rank: int) -> Memory:
    numbers = b"".join((content << 8 | rank + 1).to_bytes(BLOCK_BYTES) for content in contents)
    return np.frombuffer(numbers, np.uint8).reshape(-1, BLOCK_BYTES)


def _write(memories: list[Memory], blocks: list[int], contents: Sequence[int]) -> None:
    for rank, memory in enumerate(memories):
        memory[blocks] = _bytes_of(contents, rank)


def _ranks_that_differ(memories: list[Memory], blocks: list[int], contents: Sequence[int]) -> list[int]:
    return [rank for rank, memory in enumerate(memories) if (memory[blocks] != _bytes_of(contents, rank)).any()]
