"""A modelled prefill engine: continuous batching, chunked prompts and a prefix cache."""

from collections.abc import Callable
from dataclasses import dataclass

from ..fsm.cache.prefix import Lease, PrefixCache
from ..runtime import Assignment, Node, Sender, Status
from .modelled import ModelledEngine, Setup


@dataclass(slots=True)
class _Prompt:
    room: Sender
    lease: Lease | None = None
    computed_tokens: int = 0


class PrefillEngine(ModelledEngine):
    role = "prefill"

    def __init__(self, node: Node, setup: Setup, note_cached_tokens: Callable[[Assignment, int], None]) -> None:
        super().__init__(node, setup)
        self._note_cached_tokens = note_cached_tokens
        self._cache = PrefixCache(self.allocator)
        self._prompts: dict[Assignment, _Prompt] = {}
        self._waiting: dict[Assignment, _Prompt] = {}
        self._begun: dict[Assignment, _Prompt] = {}

    def run(self) -> None:
        busy = False
        while True:
            for job in self.worker.changes(0 if busy else None):
                self._follow(job)
            busy = self._step()

    def blocks_needed(self, job: Assignment) -> int:
        return self.blocks_for(job.prompt_tokens)

    def open_room(self, job: Assignment) -> None:
        self._prompts[job] = self._waiting[job] = _Prompt(job.sender(self.kv))

    def blocks_unaccounted(self) -> int:
        held = {b for p in self._prompts.values() if p.lease and not p.room.releasable for b in p.lease.blocks}
        return self.limits.blocks - self._cache.available - len(held)

    def _follow(self, job: Assignment) -> None:
        if job.outgoing is None and job.active:
            self.admit(job)
        prompt = self._prompts.get(job)
        if prompt is None:
            return
        if prompt.room.poll() is Status.SUCCESS:
            job.finish()
        if not job.active:
            self._waiting.pop(job, None)
            self._begun.pop(job, None)
            if prompt.room.releasable:
                del self._prompts[job]
                if prompt.lease is not None:
                    self._cache.release(prompt.lease)

    def _step(self) -> bool:
        """Computes one batch, if there is one: prompts that were begun first, then new ones in order."""
        budget = self.limits.max_batch_tokens
        for job, prompt in self._begun.items():
            budget -= self._compute(job, prompt, budget)
        for job, prompt in list(self._waiting.items()):
            if not budget or len(self._begun) >= self.limits.max_sequences:
                break
            # Taking blocks before the receiver has its own could leave each side waiting for the other.
            if prompt.room.poll() is Status.WAITING_FOR_INPUT:
                if not self._begin(job, prompt):
                    break
                budget -= self._compute(job, prompt, budget)
        if not self._begun:
            return False
        tokens = self.limits.max_batch_tokens - budget
        stored, evicted = self._cache.take_news()
        self.worker.report_cache(stored=stored, evicted=evicted)
        self.worker.progress()
        self.node.sleep((self.timing.step_ms + tokens * self.timing.prefill_token_ms) / 1000)
        for job, prompt in list(self._begun.items()):
            if prompt.lease is not None and prompt.computed_tokens == job.prompt_tokens:
                del self._begun[job]
                prompt.room.send(prompt.lease.blocks)
        return True

    def _begin(self, job: Assignment, prompt: _Prompt) -> bool:
        # The last token is always computed, since its logits are not in the cache.
        max_hits = max(0, job.prompt_tokens - 1) // self.block_tokens
        prompt.lease = self._cache.acquire(self.blocks_needed(job), job.block_hashes, max_hits)
        if prompt.lease is None:
            return False
        prompt.computed_tokens = prompt.lease.hits * self.block_tokens
        self._note_cached_tokens(job, prompt.computed_tokens)
        self._begun[job] = self._waiting.pop(job)
        return True

    def _compute(self, job: Assignment, prompt: _Prompt, budget: int) -> int:
        assert prompt.lease is not None
        tokens = min(budget, job.prompt_tokens - prompt.computed_tokens)
        prompt.computed_tokens += tokens
        # Published as the step begins: within a step, each layer's KV is written before it is read.
        self._cache.publish(prompt.lease, prompt.computed_tokens // self.block_tokens)
        return tokens
