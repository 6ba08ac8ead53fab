"""Continuous batching: which sequences a step computes, and which of them loses its blocks when those run out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from heapq import heappop, heappush

from ...runtime import WorkerError
from .decoding import DecodingSet, Sequence
from .platform import Cache, Lease
from .timing import StepWork


@dataclass(frozen=True)
class Limits:
    """The size of an engine's KV pool, and the limits on one step."""

    blocks: int
    block_tokens: int
    max_batch_tokens: int
    max_sequences: int
    state_tokens: float = 0
    """The size of a sequence's recurrent state, in tokens of KV."""
    window_tokens: int = 0
    window_share: float = 0
    """The size of a token's KV in the sliding layers, over that in the other layers."""

    @cached_property
    def has_extras(self) -> bool:
        return bool(self.state_tokens or self.window_tokens)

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
        cache: Cache,
        began: Callable[[Sequence, Lease], None],
        preempted: Callable[[Sequence, Lease], None],
    ) -> None:
        self.running: dict[Sequence, None] = {}
        """The sequences in the batch, oldest first."""
        self.placed: dict[Sequence, None] = {}
        """The sequences that have their blocks. Each joins once the batch has room and its lease is ready."""
        self._waiting: list[tuple[int, Sequence]] = []
        self._decoding = DecodingSet(limits.block_tokens)
        self._starting: list[Sequence] = []
        """The rest of the batch, which is its newest part: prompts, and sequences that are in their first step."""
        self._limits, self._cache, self._began, self._preempted = limits, cache, began, preempted
        self._budget = 0
        """The tokens that the step being planned may still compute."""
        self._may_repeat = False
        """Whether the planned step only decodes, and no sequence has been added, queued or removed since the last."""

    def enqueue(self, sequence: Sequence) -> None:
        heappush(self._waiting, (sequence.serial, sequence))
        self._may_repeat = False

    def place(self, sequence: Sequence) -> None:
        """Let a sequence that has its blocks join the batch."""
        self.placed[sequence] = None
        self._may_repeat = False

    def drop(self, sequence: Sequence) -> None:
        """Take a sequence out of the batch and the queue for good. It keeps its lease."""
        sequence.is_dropped, self._may_repeat = True, False
        if sequence in self.running:
            self._leave(sequence)
        else:
            self.placed.pop(sequence, None)

    def next_waiting(self) -> Sequence | None:
        while self._waiting and self._waiting[0][1].is_dropped:
            heappop(self._waiting)
        return self._waiting[0][1] if self._waiting else None

    def lease(self, sequence: Sequence) -> bool:
        """Lease blocks for all of a sequence's tokens, and return whether they fit.

        The last token is never taken from the cache, because its logits are not cached.
        """
        limits, hashes = self._limits, sequence.hashes
        sequence.blocks = limits.blocks_for(sequence.tokens + sequence.extra_tokens)
        reusable = hashes and hashes[: max(0, sequence.tokens - 1) // limits.block_tokens]
        sequence.lease = self._cache.acquire(sequence.blocks, reusable)
        return sequence.lease is not None

    def plan(self) -> StepWork:
        """Plan the next step: the running sequences, and then waiting ones in order, unless one was just preempted."""
        decoding = self._decoding
        self._may_repeat = has_room = decoding.steps < decoding.next_growth or self._make_room()
        work = StepWork(0, 0, 0, decoding.count, decoding.tokens)
        self._budget = self._limits.max_batch_tokens - decoding.count
        for sequence in self._starting:
            self._compute(sequence, work)
        for sequence in list(self.placed) if self.placed else ():
            self._join(sequence, work)
        while (
            self._waiting and (has_room or not self.running) and self._budget > 0 and (sequence := self.next_waiting())
        ):
            if len(self.running) + len(self.placed) >= self._limits.max_sequences or not self.lease(sequence):
                break
            self.placed[heappop(self._waiting)[1]] = None
            self._join(sequence, work)
        return work

    @property
    def decoding(self) -> int:
        """How many sequences got a token from the last step, and get one from the next."""
        return self._decoding.count

    @property
    def steps(self) -> int:
        """How many decoding steps have been added."""
        return self._decoding.steps

    def repeats(self) -> int:
        """Return how many steps in a row will be like the planned one, from that one on, unless a request arrives."""
        return self._decoding.steps_until_change(self._cache.device.available) if self._may_repeat else 1

    def skip(self, steps: int) -> None:
        """Add the tokens of steps in which no sequence ends, and take the blocks for them."""
        self._decoding.skip(steps)
        if self._decoding.steps >= self._decoding.next_growth:
            self._make_room()

    def end_step(self) -> list[Sequence]:
        """Add the tokens of one step, and return the sequences that have just begun to decode, or have ended.

        Those that have ended have left the batch, and keep their leases.
        """
        notable = self._decoding.step() if self._decoding.count else []
        for sequence in notable:
            del self.running[sequence]
        if starting := self._starting:
            self._starting = []
            for sequence in starting:
                if not (sequence.is_decoding or sequence.computed == sequence.tokens):
                    self._starting.append(sequence)
                    continue
                sequence.tokens += 1
                sequence.is_decoding = True
                if sequence.tokens >= sequence.last_token:
                    del self.running[sequence]
                else:
                    self._decoding.add(sequence)
                notable.append(sequence)
        return notable

    def _make_room(self) -> bool:
        """Take blocks for each sequence that has outgrown its own. Return False if that preempted any sequence."""
        has_room = True
        for _, sequence in self._decoding.take_outgrown():
            more = self._limits.blocks_for(sequence.tokens + sequence.extra_tokens) - sequence.blocks
            while sequence.lease is not None and not sequence.lease.grow(more):
                self._preempt(next(reversed(self.running)))
                has_room = False
            if sequence.lease is not None:
                sequence.blocks += more
                self._decoding.note_blocks(sequence)
        return has_room

    def _leave(self, sequence: Sequence) -> None:
        del self.running[sequence]
        if sequence.place:
            self._decoding.remove(sequence)
        else:
            self._starting.remove(sequence)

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
        self._starting.append(sequence)
        if not sequence.is_decoding:
            sequence.computed = lease.hits * self._limits.block_tokens
            if not sequence.has_run and sequence.job.incoming is None:
                work.image_tokens += sequence.job.image_tokens
        self._began(sequence, lease)
        sequence.has_run, self._may_repeat = True, False
        self._compute(sequence, work)

    def _compute(self, sequence: Sequence, work: StepWork) -> None:
        """Add the share of the step that one of `_starting` has to `work`."""
        if sequence.is_decoding:
            self._budget -= 1
            work.sequences += 1
            work.context_tokens += sequence.tokens
            return
        tokens = sequence.tokens - sequence.computed
        if tokens > self._budget:
            tokens = max(0, self._budget)
        self._budget -= tokens
        self._may_repeat = False
        work.prompts += 1
        work.prompt_tokens += tokens
        work.attention_pairs += tokens * (2 * sequence.computed + tokens - 1) // 2
        sequence.computed += tokens
        if sequence.hashes and sequence.lease is not None:
            # Publishing as the step begins is safe, because a step writes each layer's KV before it reads it.
            sequence.lease.publish(sequence.hashes[: sequence.computed // self._limits.block_tokens])

    def _preempt(self, sequence: Sequence) -> None:
        """Free a sequence's blocks and queue it again. They stay cached, so it recomputes only what gets evicted."""
        self._leave(sequence)
        lease, sequence.lease = sequence.lease, None
        assert lease is not None
        full = max(0, sequence.tokens - 1 if sequence.is_decoding else sequence.computed) // self._limits.block_tokens
        sequence.hashes += tuple(hash((-1, sequence.serial, at)) for at in range(len(sequence.hashes), full))
        lease.publish(sequence.hashes[: min(full, len(lease.blocks))])
        sequence.is_decoding = False
        self._preempted(sequence, lease)
        lease.close()
        self.enqueue(sequence)
