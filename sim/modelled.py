"""What the modelled engines share. They use only a node's public calls, and add batching and timing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..events.log import LogError
from ..fsm.worker.protocol import Role
from ..runtime import Assignment, Node, Pool, Worker
from ..transports.memory import Unbacked
from .scenario import DEFAULT_TIMING, Cache, Model, WorkerPool


@dataclass(frozen=True)
class Setup:
    model: Model
    pool: WorkerPool
    coordinator: str
    freed: Callable[[Pool, Sequence[int]], None]
    cache: Cache | None = None


class ModelledEngine:
    role: Role

    def __init__(self, node: Node, setup: Setup) -> None:
        self.node = node
        self.limits = setup.pool
        self.timing = setup.pool.timing or DEFAULT_TIMING
        self.block_tokens = setup.model.block_tokens
        self.kv = node.register("kv", Unbacked(setup.pool.blocks, setup.model.block_bytes))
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
