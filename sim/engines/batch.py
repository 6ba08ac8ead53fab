"""Continuous batching: which sequences a step computes, and which of them loses its blocks when those run out."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush

from ...runtime import Assignment, Lease, WorkerError
from ...runtime.cache.block_cache import BlockCache
from ...runtime.handles import impl_of
from .timing import StepWork


@dataclass(slots=True, eq=False)
class Sequence:
    job: Assignment
    serial: int
    tokens: int
    """The prompt, and the output so far. The step that computes the last of them yields the next."""
    last_token: int
    """It leaves the batch once it has this many."""
    hashes: tuple[int, ...]
    lease: Lease | None = None
    blocks: int = 0
    computed: int = 0
    is_decoding: bool = False
    has_output: bool = False
    has_run: bool = False
    is_dropped: bool = False


@dataclass(frozen=True)
class Limits:
    blocks: int
    block_tokens: int
    max_batch_tokens: int
    max_sequences: int

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)


class Batch:
    def __init__(
        self,
        limits: Limits,
        cache: BlockCache,
        began: Callable[[Sequence, Lease], None],
        preempted: Callable[[Sequence, Lease], None],
    ) -> None:
        self.running: dict[Sequence, None] = {}
        """Oldest first."""
        self.placed: dict[Sequence, None] = {}
        """They have their blocks, and join once there is a seat and their lease is ready."""
        self._waiting: list[tuple[int, Sequence]] = []
        self._limits, self._cache, self._began, self._preempted = limits, cache, began, preempted
        self._budget = 0
        self._may_repeat = False

    def enqueue(self, sequence: Sequence) -> None:
        heappush(self._waiting, (sequence.serial, sequence))

    def drop(self, sequence: Sequence) -> None:
        sequence.is_dropped = True
        self.running.pop(sequence, None)
        self.placed.pop(sequence, None)

    def next_waiting(self) -> Sequence | None:
        while self._waiting and self._waiting[0][1].is_dropped:
            heappop(self._waiting)
        return self._waiting[0][1] if self._waiting else None

    def lease(self, sequence: Sequence) -> bool:
        """Blocks for all of its tokens, if they fit. The last is always computed: its logits are in no cache."""
        blocks, reusable = self._limits.blocks_for(sequence.tokens), max(0, sequence.tokens - 1)
        sequence.lease = self._cache.acquire(blocks, sequence.hashes[: reusable // self._limits.block_tokens])
        sequence.blocks = blocks
        return sequence.lease is not None

    def plan(self) -> StepWork:
        """The next step: those that are running, and then, unless one was preempted, others in order of arrival."""
        work, self._budget = StepWork(), self._limits.max_batch_tokens
        self._may_repeat = has_room = self.make_room()
        for sequence in self.running:
            self._compute(sequence, work)
        for sequence in list(self.placed):
            self._join(sequence, work)
        while (has_room or not self.running) and self._budget > 0 and (sequence := self.next_waiting()):
            if len(self.running) + len(self.placed) >= self._limits.max_sequences or not self.lease(sequence):
                break
            self.placed[heappop(self._waiting)[1]] = None
            self._join(sequence, work)
        return work

    def repeats(self) -> int:
        """How many steps in a row are like the one just planned, unless something arrives."""
        if not self._may_repeat:
            return 1
        steps = min([sequence.last_token - sequence.tokens for sequence in self.running])
        size, available = self._limits.block_tokens, impl_of(self._cache).tiers.device.available
        if len(self.running) * -(-steps // size) <= available:
            return steps
        spare = [sequence.blocks * size - sequence.tokens + 1 for sequence in self.running]
        return bisect_right(range(1, steps + 1), available, key=lambda k: sum([-((s - k) // size) for s in spare]))

    def advance(self, steps: int) -> list[Sequence]:
        """Returns those that got their first token or their last."""
        notable: list[Sequence] = []
        for sequence in self.running:
            if sequence.is_decoding or sequence.computed == sequence.tokens:
                sequence.tokens += steps
                sequence.is_decoding = True
                if not sequence.has_output or sequence.tokens >= sequence.last_token:
                    notable.append(sequence)
        return notable

    def make_room(self) -> bool:
        """For each sequence's newest token. False if that took the blocks of the newest sequences."""
        size, before = self._limits.block_tokens, len(self.running)
        for sequence in [sequence for sequence in self.running if sequence.tokens > sequence.blocks * size]:
            more = self._limits.blocks_for(sequence.tokens) - sequence.blocks
            while sequence.lease is not None and not sequence.lease.grow(more):
                self._preempt(self.running.popitem()[0])
            sequence.blocks += more
        return len(self.running) == before

    def _join(self, sequence: Sequence, work: StepWork) -> None:
        lease = sequence.lease
        if lease is None or self._budget <= 0 or len(self.running) >= self._limits.max_sequences:
            return
        try:
            if not lease.ready():
                return
        except WorkerError as error:
            self.drop(sequence)
            sequence.job.fail(str(error))
            return
        self.running[sequence] = self.placed.pop(sequence)
        if not sequence.is_decoding:
            sequence.computed = lease.hits * self._limits.block_tokens
            if not sequence.has_run and sequence.job.incoming is None:
                work.image_tokens += sequence.job.image_tokens
        self._began(sequence, lease)
        sequence.has_run, self._may_repeat = True, False
        self._compute(sequence, work)

    def _compute(self, sequence: Sequence, work: StepWork) -> None:
        if sequence.is_decoding:
            self._budget -= 1
            work.sequences += 1
            work.context_tokens += sequence.tokens
            return
        tokens = min(max(0, self._budget), sequence.tokens - sequence.computed)
        self._budget -= tokens
        self._may_repeat = False
        work.prompt_tokens += tokens
        work.attention_pairs += tokens * (2 * sequence.computed + tokens - 1) // 2
        sequence.computed += tokens
        if sequence.hashes and sequence.lease is not None:
            # As the step begins: within a step, each layer's KV is written before it is read.
            sequence.lease.publish(sequence.hashes[: sequence.computed // self._limits.block_tokens])

    def _preempt(self, sequence: Sequence) -> None:
        """Its blocks stay cached until they are needed, so it computes again only what was evicted meanwhile."""
        lease, sequence.lease = sequence.lease, None
        assert lease is not None
        full = max(0, sequence.tokens - 1 if sequence.is_decoding else sequence.computed) // self._limits.block_tokens
        sequence.hashes += tuple(hash((-1, sequence.serial, at)) for at in range(len(sequence.hashes), full))
        lease.publish(sequence.hashes[: min(full, len(lease.blocks))])
        sequence.is_decoding = False
        self._preempted(sequence, lease)
        lease.close()
        self.enqueue(sequence)
