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
    """One assignment's progress in an engine."""

    job: Assignment
    serial: int
    """Its place in the order of arrival."""
    tokens: int
    """The length of the prompt and the output so far. The step that computes the last token yields the next."""
    last_token: int
    """The length at which the sequence leaves the batch."""
    hashes: tuple[int, ...]
    lease: Lease | None = None
    blocks: int = 0
    computed: int = 0
    """How many tokens of the prompt have been computed or found in the cache."""
    is_decoding: bool = False
    has_output: bool = False
    has_run: bool = False
    is_dropped: bool = False
    waits_for_receiver: bool = False
    """Whether the receiver of its outgoing room has yet to name its blocks."""


@dataclass(frozen=True)
class Limits:
    """The size of an engine's KV pool, and the limits on one step."""

    blocks: int
    block_tokens: int
    max_batch_tokens: int
    max_sequences: int

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)


class BatchScheduler:
    """Chooses the sequences of each step, and takes their blocks from the cache.

    Args:
        began: Called when a sequence joins the batch.
        preempted: Called when a sequence is about to lose its blocks.
    """

    def __init__(
        self,
        limits: Limits,
        cache: BlockCache,
        began: Callable[[Sequence, Lease], None],
        preempted: Callable[[Sequence, Lease], None],
    ) -> None:
        self.running: dict[Sequence, None] = {}
        """The sequences in the batch, oldest first."""
        self.placed: dict[Sequence, None] = {}
        """The sequences that have their blocks. Each joins once the batch has room and its lease is ready."""
        self._waiting: list[tuple[int, Sequence]] = []
        self._limits, self._cache, self._began, self._preempted = limits, cache, began, preempted
        self._budget = 0
        """The tokens that the step being planned may still compute."""
        self._may_repeat = False
        """Whether the planned step only decodes, with no sequence added or preempted."""

    def enqueue(self, sequence: Sequence) -> None:
        heappush(self._waiting, (sequence.serial, sequence))

    def drop(self, sequence: Sequence) -> None:
        """Take a sequence out of the batch and the queue for good. It keeps its lease."""
        sequence.is_dropped = True
        self.running.pop(sequence, None)
        self.placed.pop(sequence, None)

    def next_waiting(self) -> Sequence | None:
        while self._waiting and self._waiting[0][1].is_dropped:
            heappop(self._waiting)
        return self._waiting[0][1] if self._waiting else None

    def lease(self, sequence: Sequence) -> bool:
        """Lease blocks for all of a sequence's tokens, and return whether they fit.

        The last token is never taken from the cache, because its logits are not cached.
        """
        blocks, reusable = self._limits.blocks_for(sequence.tokens), max(0, sequence.tokens - 1)
        sequence.lease = self._cache.acquire(blocks, sequence.hashes[: reusable // self._limits.block_tokens])
        sequence.blocks = blocks
        return sequence.lease is not None

    def plan(self) -> StepWork:
        """Plan the next step: the running sequences, and then waiting ones in order, unless one was just preempted."""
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
        """Return how many steps in a row will be like the one just planned, unless a request arrives."""
        if not self._may_repeat:
            return 1
        steps = min([sequence.last_token - sequence.tokens for sequence in self.running])
        size, available = self._limits.block_tokens, impl_of(self._cache).tiers.device.available
        if len(self.running) * -(-steps // size) <= available:
            return steps
        spare = [sequence.blocks * size - sequence.tokens + 1 for sequence in self.running]
        return bisect_right(range(1, steps + 1), available, key=lambda k: sum([-((s - k) // size) for s in spare]))

    def advance(self, steps: int) -> list[Sequence]:
        """Add the tokens of that many steps, and return the sequences that got their first token or their last."""
        notable: list[Sequence] = []
        for sequence in self.running:
            if sequence.is_decoding or sequence.computed == sequence.tokens:
                sequence.tokens += steps
                sequence.is_decoding = True
                if not sequence.has_output or sequence.tokens >= sequence.last_token:
                    notable.append(sequence)
        return notable

    def make_room(self) -> bool:
        """Take a block for each sequence that has outgrown its own. Return False if that preempted any sequence."""
        size, before = self._limits.block_tokens, len(self.running)
        for sequence in [sequence for sequence in self.running if sequence.tokens > sequence.blocks * size]:
            more = self._limits.blocks_for(sequence.tokens) - sequence.blocks
            while sequence.lease is not None and not sequence.lease.grow(more):
                self._preempt(self.running.popitem()[0])
            sequence.blocks += more
        return len(self.running) == before

    def _join(self, sequence: Sequence, work: StepWork) -> None:
        """Move a placed sequence into the batch, if the batch has room and the lease is ready."""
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
        """Add a sequence's share of the step to `work`."""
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
            # Publishing as the step begins is safe, because a step writes each layer's KV before it reads it.
            sequence.lease.publish(sequence.hashes[: sequence.computed // self._limits.block_tokens])

    def _preempt(self, sequence: Sequence) -> None:
        """Free a sequence's blocks and queue it again. They stay cached, so it recomputes only what gets evicted."""
        lease, sequence.lease = sequence.lease, None
        assert lease is not None
        full = max(0, sequence.tokens - 1 if sequence.is_decoding else sequence.computed) // self._limits.block_tokens
        sequence.hashes += tuple(hash((-1, sequence.serial, at)) for at in range(len(sequence.hashes), full))
        lease.publish(sequence.hashes[: min(full, len(lease.blocks))])
        sequence.is_decoding = False
        self._preempted(sequence, lease)
        lease.close()
        self.enqueue(sequence)
