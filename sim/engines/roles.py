"""The engines that compute part of a request, and have rooms to the workers before and after them."""

from ...fsm.room.status import Status
from ...fsm.serving.worker_protocol import Role, Task
from ...transports.memory import SizeOnlyPool
from .batch import Limits
from .decoding import Sequence
from .modelled import EngineConfig, ModelledEngine
from .platform import Job, Platform


class _SendingEngine(ModelledEngine):
    """An engine that sends its result to the next worker.

    It takes blocks only once its receiver has some. Otherwise each of the two could wait for the other's blocks.
    """

    def _open(self, sequence: Sequence) -> None:
        sequence.last_token = sequence.tokens = self.tokens_held(sequence.job)
        sequence.waits_for_receiver = True
        sequence.job.sender(self.pool)

    def _rooms_changed(self, sequence: Sequence) -> None:
        status = sequence.job.outgoing and sequence.job.outgoing.poll()
        if status is Status.SUCCESS:
            sequence.job.finish()
        elif sequence.waits_for_receiver and status is Status.WAITING_FOR_INPUT:
            sequence.waits_for_receiver = False
            self._receiver_is_ready(sequence)

    def _receiver_is_ready(self, sequence: Sequence) -> None:
        self.batch.enqueue(sequence)

    def _waits_here(self, sequence: Sequence) -> bool:
        return not sequence.waits_for_receiver and super()._waits_here(sequence)

    def _produced(self, sequence: Sequence) -> None:
        assert sequence.job.outgoing is not None and sequence.lease is not None
        self.batch.drop(sequence)
        sequence.job.outgoing.send(sequence.lease.blocks)


class EncodeEngine(_SendingEngine):
    """An engine that encodes a request's images, and sends the embeddings. A sequence holds the image tokens."""

    role = "encode"
    caches_prompts = False

    @staticmethod
    def tokens_held(task: Task | Job) -> int:
        return task.image_tokens

    @staticmethod
    def extra_tokens(task: Task | Job, limits: Limits) -> int:
        return 0

    def _pool_to_register(self) -> tuple[str, SizeOnlyPool]:
        assert self._config.embeddings is not None
        return "embeddings", self._config.embeddings


class PrefillEngine(_SendingEngine):
    """An engine that computes a prompt and sends its KV. It first receives the embeddings, if there are any."""

    role = "prefill"

    def __init__(self, platform: Platform, config: EngineConfig) -> None:
        super().__init__(platform, config)
        self._embedding_blocks: dict[Sequence, list[int]] = {}
        self._receiving_embeddings: set[Sequence] = set()
        """The sequences whose embeddings are on their way."""
        if config.embeddings is not None:
            self._embeddings = platform.register("embeddings", config.embeddings)
            self._allocator = platform.allocator(self._embeddings)

    @staticmethod
    def tokens_held(task: Task | Job) -> int:
        return task.prompt_tokens

    def _open(self, sequence: Sequence) -> None:
        super()._open(sequence)
        if sequence.job.receiver_args is not None:
            sequence.job.receiver(self._embeddings)

    def _receiver_is_ready(self, sequence: Sequence) -> None:
        if sequence.job.incoming is None:
            self.batch.enqueue(sequence)
        else:
            self._needing_blocks.append(sequence)

    def _rooms_changed(self, sequence: Sequence) -> None:
        super()._rooms_changed(sequence)
        if (
            sequence in self._receiving_embeddings
            and sequence.job.incoming
            and sequence.job.incoming.poll() is Status.SUCCESS
        ):
            self._receiving_embeddings.remove(sequence)
            self.batch.enqueue(sequence)

    def _take_incoming_blocks(self, sequence: Sequence) -> list[int] | None:
        assert self._config.embeddings is not None
        needed = self.limits.blocks_for(sequence.job.image_tokens)
        # Images that fit no encode worker are about to be refused there.
        blocks = self._allocator.allocate(needed) if needed <= self._config.embeddings.blocks else None
        if blocks is not None:
            self._embedding_blocks[sequence] = blocks
            self._receiving_embeddings.add(sequence)
        return blocks

    def _release(self, sequence: Sequence) -> None:
        super()._release(sequence)
        self._receiving_embeddings.discard(sequence)
        if blocks := self._embedding_blocks.pop(sequence, None):
            self._allocator.free(blocks)


class DecodeEngine(ModelledEngine):
    """An engine that receives a prompt's KV, or computes it if nobody sends it, and generates the answer.

    It takes blocks for a prompt at once, even in the middle of a step, unless a preempted sequence waits for some.
    """

    role = "decode"
    caches_prompts = False

    def _open(self, sequence: Sequence) -> None:
        if sequence.job.receiver_args is None:
            self.batch.enqueue(sequence)
            return
        blocks = None if self._needing_blocks else self._take_incoming_blocks(sequence)
        sequence.job.receiver(self.pool, blocks)
        if blocks is None:
            self._needing_blocks.append(sequence)

    def _rooms_changed(self, sequence: Sequence) -> None:
        room = sequence.job.incoming
        if not (sequence.has_run or sequence.is_decoding) and room and room.poll() is Status.SUCCESS:
            sequence.is_decoding = True
            self.batch.place(sequence)

    def _take_incoming_blocks(self, sequence: Sequence) -> list[int] | None:
        is_leased = self.batch.next_waiting() is None and self.batch.lease(sequence)
        return sequence.lease.blocks if is_leased and sequence.lease else None


ENGINES: dict[Role, type[ModelledEngine]] = {
    engine.role: engine for engine in (EncodeEngine, PrefillEngine, DecodeEngine, ModelledEngine)
}
