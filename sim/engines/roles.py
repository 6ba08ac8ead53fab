"""The engines that compute part of a request, and have rooms to the workers before and after them."""

from collections import deque

from ...fsm.serving.worker_protocol import Role, Task
from ...runtime import Assignment, BlockAllocator, Node, Status
from ...transports.memory import SizeOnlyPool
from .batch import Sequence
from .modelled import ModelledEngine, Setup


class _SendingEngine(ModelledEngine):
    """It waits until its receiver has blocks. Taking its own first could leave each waiting for the other."""

    def __init__(self, node: Node, setup: Setup) -> None:
        super().__init__(node, setup)
        self._unready: set[Sequence] = set()

    def _open(self, sequence: Sequence) -> None:
        sequence.last_token = sequence.tokens = self.tokens_held(sequence.job)
        self._unready.add(sequence)
        sequence.job.sender(self.pool)

    def _rooms_changed(self, sequence: Sequence) -> None:
        status = sequence.job.outgoing and sequence.job.outgoing.poll()
        if status is Status.SUCCESS:
            sequence.job.finish()
        elif status is Status.WAITING_FOR_INPUT and sequence in self._unready:
            self._unready.remove(sequence)
            self._receiver_is_ready(sequence)

    def _receiver_is_ready(self, sequence: Sequence) -> None:
        self.batch.enqueue(sequence)

    def _waits_here(self, sequence: Sequence) -> bool:
        return sequence not in self._unready and super()._waits_here(sequence)

    def _produced(self, sequence: Sequence) -> None:
        assert sequence.job.outgoing is not None and sequence.lease is not None
        self.batch.drop(sequence)
        sequence.job.outgoing.send(sequence.lease.blocks)

    def _is_releasable(self, job: Assignment) -> bool:
        return job.outgoing is None or job.outgoing.releasable

    def _release(self, sequence: Sequence) -> None:
        self._unready.discard(sequence)
        super()._release(sequence)


class EncodeEngine(_SendingEngine):
    """Its sequences are the tokens of the images."""

    role = "encode"
    caches_prompts = False

    @staticmethod
    def tokens_held(task: Task | Assignment) -> int:
        return task.image_tokens

    def _pool_to_register(self) -> tuple[str, SizeOnlyPool]:
        assert self._setup.embeddings is not None
        return "embeddings", self._setup.embeddings


class PrefillEngine(_SendingEngine):
    role = "prefill"

    def __init__(self, node: Node, setup: Setup) -> None:
        super().__init__(node, setup)
        self._needing_embeddings: deque[Sequence] = deque()
        self._embedding_blocks: dict[Sequence, list[int]] = {}
        self._embedding: set[Sequence] = set()
        """Those whose embeddings are on their way."""
        if setup.embeddings is not None:
            self._embeddings = node.register("embeddings", setup.embeddings)
            self._allocator = BlockAllocator(self._embeddings)

    @staticmethod
    def tokens_held(task: Task | Assignment) -> int:
        return task.prompt_tokens

    def _open(self, sequence: Sequence) -> None:
        super()._open(sequence)
        if sequence.job.receiver_args is not None:
            sequence.job.receiver(self._embeddings)

    def _receiver_is_ready(self, sequence: Sequence) -> None:
        if sequence.job.incoming is None:
            self.batch.enqueue(sequence)
        else:
            self._needing_embeddings.append(sequence)

    def _rooms_changed(self, sequence: Sequence) -> None:
        super()._rooms_changed(sequence)
        if sequence in self._embedding and sequence.job.incoming and sequence.job.incoming.poll() is Status.SUCCESS:
            self._embedding.remove(sequence)
            self.batch.enqueue(sequence)

    def _hand_out_blocks(self) -> None:
        while self._needing_embeddings:
            job = (sequence := self._needing_embeddings[0]).job
            if job.active and job.incoming is not None:
                if (blocks := self._allocator.allocate(self.limits.blocks_for(job.image_tokens))) is None:
                    return
                self._embedding_blocks[sequence] = blocks
                self._embedding.add(sequence)
                job.incoming.receive(blocks)
            self._needing_embeddings.popleft()

    def _release(self, sequence: Sequence) -> None:
        super()._release(sequence)
        self._embedding.discard(sequence)
        if blocks := self._embedding_blocks.pop(sequence, None):
            self._allocator.free(blocks)


class DecodeEngine(ModelledEngine):
    """It takes blocks for a prompt at once, even in mid-step, unless a preempted sequence waits for some."""

    role = "decode"
    caches_prompts = False

    def __init__(self, node: Node, setup: Setup) -> None:
        super().__init__(node, setup)
        self._needing_blocks: deque[Sequence] = deque()

    def _open(self, sequence: Sequence) -> None:
        is_leased = not self._needing_blocks and self._lease(sequence)
        sequence.job.receiver(self.pool, sequence.lease and sequence.lease.blocks)
        if not is_leased:
            self._needing_blocks.append(sequence)

    def _rooms_changed(self, sequence: Sequence) -> None:
        room = sequence.job.incoming
        if not (sequence.has_run or sequence.is_decoding) and room and room.poll() is Status.SUCCESS:
            sequence.is_decoding = True
            self.batch.placed[sequence] = None

    def _hand_out_blocks(self) -> None:
        while self._needing_blocks:
            job = (sequence := self._needing_blocks[0]).job
            if job.active and job.incoming is not None:
                if not self._lease(sequence) or sequence.lease is None:
                    return
                job.incoming.receive(sequence.lease.blocks)
            self._needing_blocks.popleft()

    def _lease(self, sequence: Sequence) -> bool:
        return self.batch.next_waiting() is None and self.batch.lease(sequence)

    def _is_releasable(self, job: Assignment) -> bool:
        return job.incoming is None or job.incoming.releasable


ENGINES: dict[Role, type[ModelledEngine]] = {
    engine.role: engine for engine in (EncodeEngine, PrefillEngine, DecodeEngine, ModelledEngine)
}
