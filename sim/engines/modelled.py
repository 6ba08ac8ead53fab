"""The loop of every modelled engine. It skips over runs of steps in which the batch does not change."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

from msgspec.structs import asdict

from ...events.log.store import LogError
from ...events.tiers import Tier
from ...fsm.cache.sizing import Sizes
from ...fsm.serving.worker_protocol import Role, Task
from ...runtime import Assignment, CacheWorker, Lease, Node, TieredCache, Worker
from ...runtime.cache.block_cache import BlockCache
from ...runtime.handles import host_of, impl_of
from ...transports.memory import SizeOnlyPool
from ..driver import driver_of
from .batch import BatchScheduler, Limits, Sequence
from .timing import StepWork, Timing

_ROUNDING_S = 1e-9
_PROGRESS_EVERY_S = 20
_POLL_CACHE_S = 0.001
_CACHE_START_S = 1e9
"""The timeout for starting a tiered cache. It outlasts any fault."""


class EngineObserver:
    """Receives the facts about a request that only its engine knows. This base class ignores them."""

    def began(self, job: Assignment, cached_tokens: dict[Tier, int]) -> None:
        """Note that a prompt has entered a batch, with this many tokens found in each tier."""

    def preempted(self, job: Assignment) -> None:
        """Note that a request's sequence has lost its blocks."""


@dataclass(frozen=True)
class EngineConfig:
    """The settings of one modelled engine."""

    coordinator: str
    """The coordinator's address."""
    limits: Limits
    timing: Timing
    kv_bytes_per_token: int
    embeddings: SizeOnlyPool | None = None
    """If there are encode workers, a pool as large as the largest of theirs."""
    tiers: Sizes | None = None
    """The sizes of the host and disk tiers, if the cache has any."""
    observer: EngineObserver = EngineObserver()  # noqa: RUF009


class Gauges(NamedTuple):
    """How many sequences wait and run in an engine, and how many blocks they use."""

    waiting: int
    running: int
    used_blocks: int


class ModelledEngine:
    """A union engine, which computes whole requests. The engines of the other roles derive from it."""

    role: Role = "union"
    caches_prompts = True

    def __init__(self, node: Node, config: EngineConfig) -> None:
        self.node, self.limits, self._config = node, config.limits, config
        self.pool = node.register(*self._pool_to_register())
        self.worker = Worker(node, self.role, coordinator=config.coordinator, block_tokens=self.limits.block_tokens)
        sizes = config.tiers if self.caches_prompts else None
        self.cache = BlockCache(host_of(node), self.limits.blocks) if sizes is None else self._tiered_cache(sizes)
        self.batch = BatchScheduler(self.limits, self.cache, self._began, self._preempted)
        self.sequences: dict[Assignment, Sequence] = {}
        """The sequence of each assignment, until its blocks have been freed."""
        self._needing_blocks: deque[Sequence] = deque()
        """The sequences whose incoming room waits for blocks, oldest first."""
        self._serials = count()
        self._clock = driver_of(node).working_time
        self._check_freed = partial(driver_of(node).env.checker.check_freed, impl_of(self.pool))
        """Reports a violation if a room still has any of the given blocks."""

    @staticmethod
    def tokens_held(task: Task | Assignment) -> int:
        """Return the most tokens that a request holds in this role. The last token of an answer needs no KV."""
        return task.prompt_tokens + max(0, task.output_tokens - 1)

    def run(self) -> None:
        """Serve assignments for ever."""
        while True:
            self._follow(self.worker.changes(0))
            work = self.batch.plan()
            self._hand_out_blocks()
            if self.batch.running:
                self._run_steps(work, 1 if self._awaits_cache() else self.batch.repeats())
            else:
                self._follow(self.worker.changes(_POLL_CACHE_S if self._awaits_cache() else None))

    def gauges(self) -> Gauges:
        waiting = sum(self._waits_here(s) for s in self.sequences.values() if not s.is_dropped)
        return Gauges(waiting, len(self.batch.running), self.limits.blocks - impl_of(self.cache).tiers.device.available)

    def blocks_unaccounted(self) -> int:
        """Return how many blocks are neither free, nor cached, nor waiting for a room to become releasable."""
        leases = [s.lease for job, s in self.sequences.items() if s.lease and not self._is_releasable(job)]
        return self.gauges().used_blocks - len({block for lease in leases for block in lease.blocks})

    # The other roles override these methods.

    def _pool_to_register(self) -> tuple[str, SizeOnlyPool]:
        return "kv", SizeOnlyPool(self.limits.blocks, self.limits.block_tokens * self._config.kv_bytes_per_token)

    def _waits_here(self, sequence: Sequence) -> bool:
        """Return whether a sequence waits for blocks or for room in the batch, and not for another worker."""
        return sequence.lease is None or sequence in self.batch.placed

    def _open(self, sequence: Sequence) -> None:
        """Start on a new sequence: open its rooms, if the role has any, or else queue it."""
        self.batch.enqueue(sequence)

    def _rooms_changed(self, sequence: Sequence) -> None:
        """React to a change in the rooms of an active assignment."""

    def _take_incoming_blocks(self, sequence: Sequence) -> list[int] | None:
        """Take the blocks that a sequence's incoming room receives into, or return None if they do not fit."""

    def _produced(self, sequence: Sequence) -> None:
        """React to a sequence's first token or its last."""
        if not sequence.has_output:
            sequence.has_output = True
            sequence.job.first_token()
        if sequence.tokens >= sequence.last_token:
            sequence.job.finish()

    # Assignments

    def _follow(self, jobs: list[Assignment]) -> None:
        """React to the assignments that are new, have changed or have ended."""
        for job in jobs:
            sequence = self.sequences.get(job) or (self._admit(job) if job.active else None)
            if sequence is not None and job.active:
                self._rooms_changed(sequence)
            elif sequence is not None:
                self.batch.drop(sequence)
                if self._is_releasable(job):
                    self._release(self.sequences.pop(job))
        self._hand_out_blocks()

    def _hand_out_blocks(self) -> None:
        """Give blocks to the incoming rooms that wait for some, in order, until one does not fit."""
        while self._needing_blocks:
            job = self._needing_blocks[0].job
            if job.active and job.incoming is not None:
                if (blocks := self._take_incoming_blocks(self._needing_blocks[0])) is None:
                    return
                job.incoming.receive(blocks)
            self._needing_blocks.popleft()

    def _is_releasable(self, job: Assignment) -> bool:
        """Return whether the room that uses the sequence's lease, if there is one, is done with its blocks."""
        room = job.outgoing or job.incoming
        return room is None or room.releasable

    def _admit(self, job: Assignment) -> Sequence | None:
        """Make the sequence of a new assignment, or fail the assignment if it can never fit."""
        if (needed := self.limits.blocks_for(self.tokens_held(job))) > self.limits.blocks:
            job.fail(f"it needs {needed} blocks, and its {self.role} worker has {self.limits.blocks}", retry=False)
            return None
        prompt, hashes = job.prompt_tokens, job.block_hashes if self.caches_prompts else ()
        sequence = self.sequences[job] = Sequence(job, next(self._serials), prompt, prompt + job.output_tokens, hashes)
        try:
            self._open(sequence)
        except LogError as error:
            job.fail(str(error))
        return sequence

    def _release(self, sequence: Sequence) -> None:
        if sequence.lease is not None:
            self._check_freed(sequence.lease.blocks[len(sequence.hashes) :])  # Blocks with a hash may be shared.
            sequence.lease.close()

    def _began(self, sequence: Sequence, lease: Lease) -> None:
        if not sequence.is_decoding:
            self._check_freed(lease.blocks[lease.hits :])  # These are about to be written.
        if self.caches_prompts and not sequence.has_run:
            size = self.limits.block_tokens
            self._config.observer.began(sequence.job, {tier: hits * size for tier, hits in lease.hits_by_tier.items()})

    def _preempted(self, sequence: Sequence, lease: Lease) -> None:
        self._check_freed(lease.blocks[len(sequence.job.block_hashes) * self.caches_prompts :])
        self._config.observer.preempted(sequence.job)

    # Steps

    def _run_steps(self, work: StepWork, steps: int) -> None:
        """Let the time of that many steps pass. If an assignment changes, stop at the end of the step under way."""
        if work.prompt_tokens and self.caches_prompts:
            self.cache.report_to(self.worker)
        seconds, start = partial(self._config.timing.seconds, work), self._clock()
        end = start + seconds(steps)
        self.worker.progress()
        while (left := end - self._clock()) > _ROUNDING_S:
            if changed := self.worker.changes(min(left, _PROGRESS_EVERY_S)):
                if steps > 1:
                    done = bisect_left(range(1, steps), self._clock() - start - _ROUNDING_S, key=seconds)
                    self.batch.advance(done)
                    self.batch.make_room()
                    steps, end = 1, start + seconds(done + 1)
                self._follow(changed)
            self.worker.progress()
        if steps > 1:  # The last step takes its blocks before any sequence that it finishes gives some back.
            self.batch.advance(steps - 1)
            self.batch.make_room()
        for sequence in self.batch.advance(1):
            self._produced(sequence)

    def _awaits_cache(self) -> bool:
        """Return whether the loop must poll, because `Worker.changes` does not report the end of a tier's transfer."""
        batch = self.batch
        return isinstance(self.cache, TieredCache) and bool(
            batch.placed or ((batch.running or batch.next_waiting()) and self.cache.stats().transfers)
        )

    def _tiered_cache(self, sizes: Sizes) -> BlockCache:
        cache = TieredCache(self.node, **asdict(sizes), timeout=_CACHE_START_S)
        CacheWorker(self.node, self.pool, leader=self.node.address, timeout=_CACHE_START_S)
        cache.wait()
        return cache
