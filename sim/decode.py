"""A modelled decode engine. It skips over steps in which the batch does not change."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..fsm.cache.allocator import Allocator
from ..runtime import Assignment, Node, Pool, Receiver, Status
from .modelled import ModelledEngine, Setup

_ROUNDING_S = 1e-9
_PROGRESS_EVERY_S = 20


@dataclass(slots=True)
class _Sequence:
    room: Receiver
    blocks: list[int] | None = None
    has_kv: bool = False


class _ReportingAllocator(Allocator):
    def __init__(self, kv: Pool, freed: Callable[[Pool, Sequence[int]], None]) -> None:
        super().__init__(kv.blocks)
        self._kv, self._freed = kv, freed

    def free(self, blocks: Sequence[int]) -> None:
        self._freed(self._kv, blocks)
        super().free(blocks)


class DecodeEngine(ModelledEngine):
    role = "decode"

    def __init__(self, node: Node, setup: Setup) -> None:
        super().__init__(node, setup)
        self.allocator = _ReportingAllocator(self.kv, setup.freed)
        self._sequences: dict[Assignment, _Sequence] = {}
        self._needing_blocks: dict[Assignment, _Sequence] = {}
        self._ready: dict[Assignment, None] = {}
        self._batch: dict[Assignment, int] = {}
        """Each running sequence, and the step after which it ends."""
        self._steps_done = 0
        self._context_tokens = 0
        self._capacity = min(self.limits.max_sequences, self.limits.max_batch_tokens)
        self._batch_must_change = False

    def run(self) -> None:
        while True:
            self._follow(self.worker.changes(0 if self._batch or self._ready else None))
            joined = self._reform_batch()
            if self._batch:
                self._decode(1 if joined else min(self._batch.values()) - self._steps_done)
                for job in joined:
                    job.first_token()
                for job in [job for job, end in self._batch.items() if end == self._steps_done]:
                    self._leave_batch(job)
                    job.finish()

    def blocks_needed(self, job: Assignment) -> int:
        """For the whole answer at once, so that nothing has to be preempted."""
        return self.blocks_for(job.prompt_tokens + job.output_tokens)

    def open_room(self, job: Assignment) -> None:
        blocks = None if self._needing_blocks else self.allocator.allocate(self.blocks_needed(job))
        try:
            room = job.receiver(self.kv, None if blocks is None else blocks[: self.blocks_for(job.prompt_tokens)])
        except Exception:
            self.allocator.free(blocks or ())
            raise
        self._sequences[job] = _Sequence(room, blocks)
        if blocks is None:
            self._needing_blocks[job] = self._sequences[job]

    def blocks_unaccounted(self) -> int:
        held = sum(len(s.blocks or ()) for s in self._sequences.values() if not s.room.releasable)
        return self.limits.blocks - self.allocator.available - held

    def _follow(self, jobs: list[Assignment]) -> None:
        for job in jobs:
            if job.incoming is None and job.active:
                self.admit(job)
            sequence = self._sequences.get(job)
            if sequence is None:
                continue
            if not job.active:
                self._drop(job, sequence)
            elif not sequence.has_kv and sequence.room.poll() is Status.SUCCESS:
                sequence.has_kv = True
                self._ready[job] = None
                self._batch_must_change |= len(self._batch) < self._capacity
        while self._needing_blocks:
            job, sequence = next(iter(self._needing_blocks.items()))
            sequence.blocks = self.allocator.allocate(self.blocks_needed(job))
            if sequence.blocks is None:
                break
            del self._needing_blocks[job]
            sequence.room.receive(sequence.blocks[: self.blocks_for(job.prompt_tokens)])

    def _drop(self, job: Assignment, sequence: _Sequence) -> None:
        self._needing_blocks.pop(job, None)
        self._ready.pop(job, None)
        self._batch_must_change |= job in self._batch
        if sequence.room.releasable:
            del self._sequences[job]
            self.allocator.free(sequence.blocks or ())

    def _reform_batch(self) -> list[Assignment]:
        if self._batch_must_change:
            for job in [job for job in self._batch if not job.active]:
                self._leave_batch(job)
        self._batch_must_change = False
        joined = list(self._ready)[: self._capacity - len(self._batch)]
        for job in joined:
            del self._ready[job]
            self._batch[job] = self._steps_done + _steps_of(job)
            self._context_tokens += job.prompt_tokens
        return joined

    def _leave_batch(self, job: Assignment) -> None:
        steps_left = self._batch.pop(job) - self._steps_done
        self._context_tokens -= job.prompt_tokens + _steps_of(job) - steps_left

    def _decode(self, steps: int) -> None:
        """Runs that many steps, or only to the end of the current one if the batch has to change."""
        start = self.node.now()
        while (left := start + self._duration_s(steps) - self.node.now()) > _ROUNDING_S:
            self.worker.progress()
            if not (changed := self.worker.changes(min(left, _PROGRESS_EVERY_S))) and left <= _PROGRESS_EVERY_S:
                break
            self._follow(changed)
            if self._batch_must_change:
                elapsed = self.node.now() - start - _ROUNDING_S
                steps = bisect_left(range(steps), elapsed, key=self._duration_s)
                steps = max(steps, 1)
        self._steps_done += steps
        self._context_tokens += steps * len(self._batch)

    def _duration_s(self, steps: int) -> float:
        timing, sequences = self.timing, len(self._batch)
        context_tokens = steps * self._context_tokens + sequences * steps * (steps - 1) // 2
        step_ms = timing.step_ms + sequences * timing.sequence_ms
        return (steps * step_ms + context_tokens * timing.context_token_ms) / 1000


def _steps_of(job: Assignment) -> int:
    return max(1, job.output_tokens)
