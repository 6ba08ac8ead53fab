"""The loop of every modelled engine. It skips over runs of steps in which the batch does not change."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from math import ceil
from typing import NamedTuple

from ...events.log.store import LogError
from ...events.tiers import Tier
from ...fsm.cache.sizing import Sizes
from ...fsm.serving.worker_protocol import Role, Task
from ...transports.memory import SizeOnlyPool
from .batch import BatchScheduler, Limits
from .cache import ModelledCache
from .decoding import Sequence
from .platform import Cache, Job, Lease, Loop, Platform
from .timing import Pace, StepWork, Timing

_ROUNDING_S = 1e-9
_PROGRESS_EVERY_S = 20
_POLL_CACHE_S = 0.001


class EngineObserver:
    """Receives the facts about a request that only its engine knows. This base class ignores them."""

    def began(self, job: Job, cached_blocks: Mapping[Tier, int]) -> None:
        """Note that a prompt has entered a batch, with this many blocks found in each tier."""

    def answering(self, engine: "ModelledEngine", sequence: Sequence) -> None:
        """Note that a sequence has produced the first token of its answer."""

    def preempted(self, job: Job) -> None:
        """Note that a request's sequence has lost its blocks."""

    def resumed(self, gap_s: float) -> None:
        """Note that a preempted sequence has produced a token again, that long after the one before."""

    def stepped(self, engine: "ModelledEngine", work: StepWork, steps: int, seconds: float, stopped_s: float) -> None:
        """Note that a run of steps is ending. It took `seconds`, and the engine also stood still for `stopped_s`."""


@dataclass(frozen=True)
class EngineConfig:
    """The settings of one modelled engine."""

    limits: Limits
    timing: Timing
    kv_bytes_per_token: int
    embeddings: SizeOnlyPool | None = None
    """If there are encode workers, a pool as large as the largest of theirs."""
    tiers: Sizes | None = None
    """The sizes of the host and disk tiers, if the cache has any."""
    reports_cache: bool = True
    """Whether the coordinator routes by cache."""
    observer: EngineObserver = EngineObserver()  # noqa: RUF009
    can_prefill: bool = False
    """Whether a decode engine also takes requests without a prefill worker."""


class Gauges(NamedTuple):
    """How many sequences wait and run in an engine, and how many blocks they use."""

    waiting: int
    running: int
    used_blocks: int


class ModelledEngine:
    """A union engine, which computes whole requests. The engines of the other roles derive from it."""

    role: Role = "union"
    caches_prompts = True

    def __init__(self, platform: Platform, config: EngineConfig) -> None:
        self.limits, self._config = config.limits, config
        self.pool = platform.register(*self._pool_to_register())
        self.worker = platform.worker(self.role, self.limits.block_tokens, config.can_prefill and self.role == "decode")
        sizes = config.tiers if self.caches_prompts else None
        self._has_tiers = sizes is not None
        self.cache: Cache = (
            platform.tiered_cache(self.pool, sizes) if sizes else ModelledCache({"device": self.limits.blocks})
        )
        self.batch = BatchScheduler(self.limits, self.cache, self._began, self._preempted)
        self.sequences: dict[Job, Sequence] = {}
        """The sequence of each assignment, until its blocks have been freed."""
        self._needing_blocks: deque[Sequence] = deque()
        """The sequences whose incoming room waits for blocks, oldest first."""
        self._serials = count()
        self._platform, self._clock = platform, platform.clock
        self._stopped_s = 0.0
        """For how long the engine's process had been paused or hung, in all, by the end of its last step."""
        self._latest_run = 0.0, Pace(0, 0), 0, 0
        """The start and the pace of the latest run of steps, the count of steps before it, and the most that it has."""
        self._check_freed = platform.reuse_check(self.pool)
        self._reports_cache = config.reports_cache and self.caches_prompts

    @staticmethod
    def tokens_held(task: Task | Job) -> int:
        """Return the most tokens that a request holds in this role. The last token of an answer needs no KV."""
        return task.prompt_tokens + max(0, task.output_tokens - 1)

    @staticmethod
    def extra_tokens(task: Task | Job, limits: Limits) -> int:
        """Return how many tokens' worth of KV a request holds for its sliding windows and its recurrent state."""
        window = min(task.prompt_tokens + task.output_tokens, limits.window_tokens)
        return ceil(limits.state_tokens + window * limits.window_share)

    @classmethod
    def refusal(cls, task: Task | Job, limits: Limits) -> str | None:
        """Return why an engine with these limits could never serve a request, or None if it could."""
        if (needed := limits.blocks_for(cls.tokens_held(task) + cls.extra_tokens(task, limits))) > limits.blocks:
            return f"it needs {needed} blocks, and its {cls.role} worker has {limits.blocks}"
        return None

    def run(self) -> None:
        """Serve assignments for ever."""
        timeout = next(loop := self.loop())
        while True:
            timeout = loop.send(self.worker.changes(timeout))

    def loop(self) -> Loop:
        """Serve assignments for ever, and leave all waiting to the caller."""
        batch, changes = self.batch, self.worker.changes
        while True:
            if changed := changes(0):
                self._follow(changed)
            work = batch.plan()
            if self._needing_blocks:
                self._hand_out_blocks()
            polls = self._has_tiers and self._awaits_cache()
            if batch.running:
                yield from self._run_steps(work, 1 if polls else batch.repeats())
            else:
                self._follow((yield _POLL_CACHE_S if polls else None))

    def gauges(self) -> Gauges:
        waiting = sum(self._waits_here(s) for s in self.sequences.values() if not s.is_dropped)
        return Gauges(waiting, len(self.batch.running), self.limits.blocks - self.cache.device.available)

    def output_so_far(self, sequence: Sequence) -> int:
        """Return how many tokens a sequence has produced, with those of the run of steps that is under way."""
        tokens, (start, pace, steps_before, most) = sequence.tokens, self._latest_run
        if sequence.place:
            steps = min(most - 1, pace.steps_before(self._clock() - start)) if pace.first_s else 0
            tokens = sequence.offset + max(self.batch.steps, steps_before + steps)
        return tokens - sequence.job.prompt_tokens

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
        """React to a sequence's token, if that may be its first or its last."""
        if not sequence.has_output:
            sequence.has_output = True
            self._config.observer.answering(self, sequence)
            sequence.job.first_token()
        if sequence.tokens >= sequence.last_token:
            sequence.job.finish()

    # Assignments

    def _follow(self, jobs: Iterable[Job]) -> None:
        """React to the assignments that are new, have changed or have ended."""
        for job in jobs:
            sequence = self.sequences.get(job) or (self._admit(job) if job.active else None)
            if sequence is not None and job.active:
                self._rooms_changed(sequence)
            elif sequence is not None:
                self.batch.drop(sequence)
                if self._is_releasable(job):
                    self._release(self.sequences.pop(job))
        if self._needing_blocks:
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

    def _is_releasable(self, job: Job) -> bool:
        """Return whether the room that uses the sequence's lease, if there is one, is done with its blocks."""
        room = job.outgoing or job.incoming
        return room is None or room.releasable

    def _admit(self, job: Job) -> Sequence | None:
        """Make the sequence of a new assignment, or fail the assignment if it can never fit."""
        if refusal := self.refusal(job, self.limits):
            job.fail(refusal, retry=False)
            return None
        prompt, hashes = job.prompt_tokens, job.block_hashes if self.caches_prompts else ()
        sequence = self.sequences[job] = Sequence(job, next(self._serials), prompt, prompt + job.output_tokens, hashes)
        if self.limits.has_extras:
            sequence.extra_tokens = self.extra_tokens(job, self.limits)
        try:
            self._open(sequence)
        except LogError as error:
            job.fail(str(error))
        return sequence

    def _release(self, sequence: Sequence) -> None:
        if sequence.lease is not None:
            if self._check_freed:
                self._check_freed(sequence.lease.blocks[len(sequence.hashes) :])  # Blocks with a hash may be shared.
            sequence.lease.close()

    def _began(self, sequence: Sequence, lease: Lease) -> None:
        if self._check_freed and not sequence.is_decoding:
            self._check_freed(lease.blocks[lease.hits :])  # These are about to be written.
        if not sequence.has_run and (self.caches_prompts or (self.role == "decode" and not sequence.is_decoding)):
            self._config.observer.began(sequence.job, lease.hits_by_tier)

    def _preempted(self, sequence: Sequence, lease: Lease) -> None:
        if self._check_freed:
            self._check_freed(lease.blocks[len(sequence.job.block_hashes) * self.caches_prompts :])
        if sequence.has_output and sequence.preempted_at is None:
            sequence.preempted_at = self._clock() + self._stopped_s
        self._config.observer.preempted(sequence.job)

    # Steps

    def _run_steps(self, work: StepWork, steps: int) -> Loop:
        """Let the time of that many steps pass. If the batch must change, stop at the end of the step under way."""
        worker, batch, clock, pace = self.worker, self.batch, self._clock, self._config.timing.pace(work, steps)
        if work.prompt_tokens and self._reports_cache:
            self.cache.report_to(worker)
        now = start = clock()
        end, done = start + pace.seconds(steps), 0
        self._latest_run = start, pace, batch.steps, steps
        while (left := end - now) > _ROUNDING_S:
            changed = yield left if left < _PROGRESS_EVERY_S else _PROGRESS_EVERY_S
            now = clock()
            if changed and steps > done + 1:
                ended = min(pace.steps_before(now - start - _ROUNDING_S), steps - 1)
                batch.skip(ended - done)
                self._follow(changed)
                done, steps = ended, min(steps, ended + batch.repeats())
                end = start + pace.seconds(steps)
            elif changed:
                self._follow(changed)
            worker.progress()
        if steps > done + 1:  # The last step takes its blocks before any sequence that it finishes gives some back.
            batch.skip(steps - done - 1)
        stopped_s, self._stopped_s = self._stopped_s, self._platform.stopped_s()
        self._config.observer.stepped(self, work, steps, now - start, self._stopped_s - stopped_s)
        for sequence in batch.end_step():
            if sequence.preempted_at is not None:
                self._config.observer.resumed(now + self._stopped_s - sequence.preempted_at)
                sequence.preempted_at = None
            self._produced(sequence)

    def _awaits_cache(self) -> bool:
        """Return whether the loop must poll, because `Worker.changes` does not report the end of a tier's transfer."""
        batch = self.batch
        return bool(batch.placed or ((batch.running or batch.next_waiting()) and self.cache.is_transferring()))
