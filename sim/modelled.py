"""What the modelled engines share. They use only a node's public calls, and add batching and timing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..events.log import LogError
from ..fsm.cache.allocator import Allocator
from ..fsm.worker.protocol import Role
from ..runtime import Assignment, Node, Pool, Worker
from ..transports.memory import Unbacked
from .scenario import DEFAULT_TIMING, Model, WorkerPool


@dataclass(frozen=True)
class Setup:
    model: Model
    pool: WorkerPool
    coordinator: str
    freed: Callable[[Pool, Sequence[int]], None]


class _ReportingAllocator(Allocator):
    def __init__(self, kv: Pool, freed: Callable[[Pool, Sequence[int]], None]) -> None:
        super().__init__(kv.blocks)
        self._kv, self._freed = kv, freed

    def free(self, blocks: Sequence[int]) -> None:
        self._freed(self._kv, blocks)
        super().free(blocks)


class ModelledEngine:
    role: Role

    def __init__(self, node: Node, setup: Setup) -> None:
        self.node = node
        self.limits = setup.pool
        self.timing = setup.pool.timing or DEFAULT_TIMING
        self.block_tokens = setup.model.block_tokens
        self.kv = node.register("kv", Unbacked(setup.pool.blocks, self.block_tokens * setup.model.kv_bytes_per_token))
        self.allocator = _ReportingAllocator(self.kv, setup.freed)
        self.worker = Worker(node, self.role, coordinator=setup.coordinator, block_tokens=self.block_tokens)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def blocks_needed(self, job: Assignment) -> int:
        raise NotImplementedError

    def open_room(self, job: Assignment) -> None:
        raise NotImplementedError

    def blocks_unaccounted(self) -> int:
        """Neither free, nor cached, nor waiting for their room to become releasable."""
        raise NotImplementedError

    def admit(self, job: Assignment) -> None:
        needed = self.blocks_needed(job)
        if needed > self.limits.blocks:
            job.fail(f"it needs {needed} blocks, and a {self.role} worker has {self.limits.blocks}", retry=False)
            return
        try:
            self.open_room(job)
        except LogError as error:
            job.fail(str(error))
