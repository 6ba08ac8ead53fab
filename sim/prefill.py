"""A modelled prefill engine: continuous batching, chunked prompts and a prefix cache, which may have tiers."""

# pyright: reportPrivateUsage=false

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import asdict

from ..events.tiers import Tier
from ..runtime import Assignment, CacheWorker, Lease, Node, Sender, Status, TieredCache, WorkerError
from ..runtime.block_cache import BlockCache
from .modelled import ModelledEngine, Setup

_POLL_CACHE_S = 0.001
_PATIENT_S = 1e9
"""A cache starts however long a fault holds it up."""


@dataclass(slots=True)
class _Prompt:
    room: Sender
    lease: Lease | None = None
    computed_tokens: int = 0


class PrefillEngine(ModelledEngine):
    role = "prefill"

    def __init__(self, node: Node, setup: Setup, note_cached: Callable[[Assignment, dict[Tier, int]], None]) -> None:
        super().__init__(node, setup)
        self._note_cached = note_cached
        self._freed = setup.freed
        self._prompts: dict[Assignment, _Prompt] = {}
        self._waiting: dict[Assignment, _Prompt] = {}
        self._onboarding: dict[Assignment, Lease] = {}
        self._begun: dict[Assignment, Lease] = {}
        self._lacks_blocks = False
        if setup.cache is None:
            self._cache = BlockCache(node._host, setup.pool.blocks)
        else:
            self._cache = TieredCache(node, **asdict(setup.cache.sizes()), timeout=_PATIENT_S)
            CacheWorker(node, self.kv, leader=node.address, timeout=_PATIENT_S)
            self._cache.wait()

    def run(self) -> None:
        timeout = None
        while True:
            for job in self.worker.changes(timeout):
                self._follow(job)
            timeout = 0 if self._step() else _POLL_CACHE_S if self._awaits_cache() else None

    def blocks_needed(self, job: Assignment) -> int:
        return self.blocks_for(job.prompt_tokens)

    def open_room(self, job: Assignment) -> None:
        self._prompts[job] = self._waiting[job] = _Prompt(job.sender(self.kv))

    def blocks_unaccounted(self) -> int:
        held = {b for p in self._prompts.values() if p.lease and not p.room.releasable for b in p.lease.blocks}
        return self.limits.blocks - self._cache.stats().available - len(held)

    def _follow(self, job: Assignment) -> None:
        if job.outgoing is None and job.active:
            self.admit(job)
        prompt = self._prompts.get(job)
        if prompt is None:
            return
        if prompt.room.poll() is Status.SUCCESS:
            job.finish()
        if not job.active:
            for stage in (self._waiting, self._onboarding, self._begun):
                stage.pop(job, None)
            if prompt.room.releasable:
                del self._prompts[job]
                if prompt.lease is not None:
                    self._freed(self.kv, prompt.lease.blocks[len(job.block_hashes) :])  # the others may be shared
                    prompt.lease.close()

    def _awaits_cache(self) -> bool:
        """A transfer's end is no change of an assignment, so it has to be looked for."""
        return bool(self._onboarding) or (self._lacks_blocks and self._cache.stats().transfers > 0)

    def _step(self) -> bool:
        """Computes one batch, if there is one: prompts that were begun first, then new ones in order."""
        budget, self._lacks_blocks = self.limits.max_batch_tokens, False
        for job in list(self._onboarding):
            self._begin(job)
        for job in self._begun:
            budget -= self._compute(job, budget)
        for job, prompt in list(self._waiting.items()):
            if not budget or len(self._begun) + len(self._onboarding) >= self.limits.max_sequences:
                break
            # Taking blocks before the receiver has its own could leave each side waiting for the other.
            if prompt.room.poll() is Status.WAITING_FOR_INPUT:
                if not self._acquire(job):
                    break
                if self._begin(job):
                    budget -= self._compute(job, budget)
        if not self._begun:
            return False
        tokens = self.limits.max_batch_tokens - budget
        self._cache.report_to(self.worker)
        self.worker.progress()
        self.node.sleep((self.timing.step_ms + tokens * self.timing.prefill_token_ms) / 1000)
        for job, lease in list(self._begun.items()):
            if (prompt := self._prompts[job]).computed_tokens == job.prompt_tokens:
                del self._begun[job]
                prompt.room.send(lease.blocks)
        return True

    def _acquire(self, job: Assignment) -> bool:
        # The last token is always computed, since its logits are not in the cache.
        reusable = job.block_hashes[: max(0, job.prompt_tokens - 1) // self.block_tokens]
        lease = self._cache.acquire(self.blocks_needed(job), reusable)
        self._lacks_blocks = lease is None
        if lease is not None:
            self._waiting.pop(job).lease = self._onboarding[job] = lease
        return lease is not None

    def _begin(self, job: Assignment) -> bool:
        try:
            if not self._onboarding[job].ready():
                return False
        except WorkerError as error:
            del self._onboarding[job]
            job.fail(str(error))
            return False
        lease = self._begun[job] = self._onboarding.pop(job)
        self._freed(self.kv, lease.blocks[lease.hits :])  # they are about to be written
        self._prompts[job].computed_tokens = lease.hits * self.block_tokens
        self._note_cached(job, {tier: hits * self.block_tokens for tier, hits in lease.hits_by_tier.items()})
        return True

    def _compute(self, job: Assignment, budget: int) -> int:
        prompt = self._prompts[job]
        tokens = min(budget, job.prompt_tokens - prompt.computed_tokens)
        prompt.computed_tokens += tokens
        # Published as the step begins: within a step, each layer's KV is written before it is read.
        self._begun[job].publish(job.block_hashes[: prompt.computed_tokens // self.block_tokens])
        return tokens
