"""The direct path's workers, with their assignments and rooms."""

from collections.abc import Collection, Iterable
from typing import Any

from ...events.tiers import Tier
from ...fsm.room.status import Status
from ...fsm.serving.worker_protocol import Endpoint, Finished, Producing, Task
from ...transports.memory import SizeOnlyPool
from ..engines.platform import Loop
from .coordinator import DirectCoordinator
from .network import NeedsProtocolError, Network, Waiter

_STALL_MARGIN_S = 1
"""Covers the latency, by which the coordinator's view of a worker lags."""


class DirectWorker:
    """Lists the changes of one engine's assignments, and runs its loop."""

    def __init__(self, endpoint: Endpoint, network: Network, coordinator: DirectCoordinator, stall_s: float) -> None:
        self.name, self.network, self.coordinator = endpoint.name, network, coordinator
        self.producing, self.finished = Producing(endpoint.role), Finished(endpoint.role)
        self._answers = endpoint.role in ("decode", "union")
        self._scheduler, self._waiter = network.scheduler, Waiter(network.scheduler, self._resume)
        self._changed: dict[DirectJob, None] = {}
        self._stall_s = stall_s - _STALL_MARGIN_S
        self._own_jobs = 0
        """How many unfinished assignments wait for this worker, and not for another. Only then can it stall."""
        self._progressed_at = 0.0
        coordinator.register(endpoint, self._assign)

    def start(self, loop: Loop) -> None:
        """Run an engine's loop up to its first wait, and from then on resume it after each."""
        self._send = loop.send
        self._waiter.wait(next(loop))

    def changes(self, timeout: float | None) -> "Collection[DirectJob]":
        """Return the changes without waiting. The engine's loop waits by yielding."""
        if changed := self._changed:
            self._changed = {}
            return changed
        return ()

    def progress(self) -> None:
        now = self._scheduler.now
        if self._own_jobs and now - self._progressed_at >= self._stall_s:
            raise NeedsProtocolError(f"{self.name} would go so long without a step that it might count as stalled")
        self._progressed_at = now

    def report_cache(self, *, stored: Iterable[int], evicted: Iterable[int], tier: Tier) -> None:
        self.network.send(self.coordinator.hear_cache, (self.name, tier, stored, evicted))

    def list_change(self, job: "DirectJob") -> None:
        self._changed[job] = None
        self._waiter.wake()

    def take_up(self, job: "DirectJob") -> None:
        """List an assignment that waits only for this worker from now on."""
        if not self._own_jobs:
            self._progressed_at = self._scheduler.now
        self._own_jobs += 1
        self.list_change(job)

    def end(self, job: "DirectJob") -> None:
        self.progress()
        self._own_jobs -= 1
        self._changed[job] = None

    def _resume(self, _: None) -> None:
        timeout = self._send(self.changes(0))
        while self._changed:
            timeout = self._send(self.changes(0))
        now = self._scheduler.now
        # Adding and subtracting `now` rounds the timeout as a node does, so that both paths get the same times.
        self._waiter.wait(timeout and now + timeout - now)

    def _assign(self, task: Task, before: Any) -> "DirectJob":
        job = DirectJob(self, task, before)
        self.network.send(self.take_up if self._answers and before is None else self.list_change, job)
        return job


class DirectJob:
    """One worker's part in a request."""

    __slots__ = (
        "active", "block_hashes", "image_tokens", "incoming", "outgoing", "output_tokens", "prompt_tokens",
        "receiver_args", "request", "worker",
    )  # fmt: skip

    attempt = resumed_tokens = 0

    def __init__(self, worker: DirectWorker, task: Task, before: "DirectJob | None") -> None:
        self.worker, self.request, self.block_hashes = worker, task.id, task.block_hashes
        self.prompt_tokens, self.output_tokens = task.prompt_tokens, task.output_tokens
        self.image_tokens = task.image_tokens
        self.active = True
        self.receiver_args = before
        """The assignment that sends to this one. Its worker was started earlier, so its sender opens first."""
        self.incoming: _Receiver | None = None
        self.outgoing: _Sender | None = None

    def sender(self, pool: SizeOnlyPool) -> None:
        self.outgoing = _Sender(self, pool.block_bytes)

    def receiver(self, pool: SizeOnlyPool, blocks: list[int] | None = None) -> None:
        assert self.receiver_args is not None and self.receiver_args.outgoing is not None
        self.incoming = _Receiver(self, self.receiver_args.outgoing)
        if blocks is not None:
            self.incoming.receive(blocks)

    def first_token(self) -> None:
        worker = self.worker
        worker.network.send(worker.coordinator.hear, (self.request, worker.producing))

    def finish(self) -> None:
        worker, self.active = self.worker, False
        worker.network.send(worker.coordinator.hear, (self.request, worker.finished))
        worker.end(self)

    def fail(self, reason: object, *, retry: bool = True) -> None:
        raise NeedsProtocolError(f"{self.worker.name} would fail request {self.request}: {reason}")


class _Room:
    """One side of a room. The methods that the scheduler calls are named after the messages that they stand for."""

    __slots__ = ("job", "releasable", "status")

    job: DirectJob
    status: Status
    releasable: bool

    def poll(self) -> Status:
        return self.status


class _Sender(_Room):
    __slots__ = ("_block_bytes", "_receiver")

    def __init__(self, job: DirectJob, block_bytes: int) -> None:
        self.job, self.status, self.releasable, self._block_bytes = job, Status.BOOTSTRAPPING, False, block_bytes

    def on_join(self, receiver: "_Receiver") -> None:
        self._receiver, self.status = receiver, Status.WAITING_FOR_INPUT
        self.job.worker.take_up(self.job)

    def send(self, blocks: list[int]) -> None:
        self.status, worker = Status.TRANSFERRING, self.job.worker
        if blocks:
            size = len(blocks) * self._block_bytes
            worker.network.links.enqueue(worker.name, self._receiver.job.worker.name, self._receiver.on_sent, size)
        else:
            worker.network.send(self._receiver.on_sent)

    def on_received(self, _: None) -> None:
        job, self.status, self.releasable = self.job, Status.SUCCESS, True
        del self.job, self._receiver  # Without cycles, a request is freed without the garbage collector.
        job.worker.list_change(job)


class _Receiver(_Room):
    __slots__ = ("_sender",)

    def __init__(self, job: DirectJob, sender: _Sender) -> None:
        self.job, self.status, self.releasable, self._sender = job, Status.BOOTSTRAPPING, False, sender

    def receive(self, blocks: list[int]) -> None:
        self.job.worker.network.send(self._sender.on_join, self)

    def on_sent(self, _: None) -> None:
        job, self.status, self.releasable = self.job, Status.SUCCESS, True
        del self.job
        job.worker.network.send(self._sender.on_received)
        if job.outgoing is None:
            job.worker.take_up(job)
        else:  # It was taken up when its own receiver joined.
            job.worker.list_change(job)
