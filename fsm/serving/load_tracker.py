"""Tracks each worker's load, which is the sum of its open reservations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType

from ..table import NEW, Entity
from .attempt import DECODING, DISPATCHED, DONE, UNFINISHED, AttemptData
from .engine_queue import EngineQueue
from .reservation import ACCEPTED, Reservation
from .worker import REGISTERED, WorkerData
from .worker_protocol import Endpoint, Role

KV_WEIGHTS: Mapping[Role, float] = MappingProxyType({"encode": 0.0, "prefill": 0.3, "decode": 0.0, "union": 0.15})
"""For each role, the default weight of a token of KV in a worker's score."""

_RELEASED = Reservation("union", "", "", held=False)


class WorkerLoad:
    """One registered worker and the totals of its reservations."""

    __slots__ = (
        "advances", "attempts", "endpoint", "incoming_tokens", "key", "kv", "kv_weight", "queue", "tokens", "worker",
    )  # fmt: skip

    def __init__(self, worker: Entity[WorkerData], endpoint: Endpoint, kv_weight: float) -> None:
        self.key = worker.key
        self.worker = worker
        self.endpoint = endpoint
        self.kv_weight = kv_weight
        self.tokens = self.kv = 0
        self.attempts: dict[str, int] = {}
        """The attempts that hold a reservation on the worker, each with the sequence number at which it began."""
        self.incoming_tokens: dict[str, int] = {}
        """The prompt tokens that this worker is to decode and has not begun to, by the prefill worker's key."""
        self.queue = EngineQueue()
        self.advances = 0
        """A count that rises when the worker's part in an attempt makes progress. A cancellation does not count."""

    def score(self) -> float:
        return self.tokens + self.kv_weight * self.kv


class LoadTracker:
    """Derives the workers' loads from changes in the attempts. Nothing else can change a load."""

    def __init__(self, kv_weights: Mapping[Role, float]) -> None:
        self.loads: dict[str, WorkerLoad] = {}
        """The load of each registered worker, by its key."""
        self.changed: dict[WorkerLoad, None] = {}
        """The workers whose load has changed since `WorkerIndex` last cleared this."""
        self.on_worker: list[Callable[[WorkerLoad], None]] = []
        """Called after each change in a worker's entity."""
        self.on_release: Callable[[WorkerLoad], None] | None = None
        """Called when a worker may have room for another attempt. It is set only while something waits for that."""
        self.with_full_queue: set[str] = set()
        """The keys of the workers whose `queue` is at its limit."""
        self.computing: dict[str, tuple[str, Sequence[int]]] = {}
        """For each attempt that has block hashes and no output yet, the worker that computes its prompt, and those."""
        self._kv_weights = kv_weights

    def take_over(self, workers: Iterable[Entity[WorkerData]], attempts: Iterable[Entity[AttemptData]]) -> None:
        """Rebuild the loads from the entities that were restored after a restart."""
        for worker in workers:
            self.worker_changed(worker, worker)
        for attempt in attempts:
            if attempt.state in UNFINISHED:
                self._reserve(attempt)

    def worker_changed(self, _: Entity[WorkerData], worker: Entity[WorkerData]) -> None:
        """Follow one step of a `worker` entity."""
        load, endpoint = self.loads.get(worker.key), worker.data.endpoint
        if worker.state not in REGISTERED:
            self.loads.pop(worker.key, None)
            self.with_full_queue.discard(worker.key)
        elif load is None and endpoint is not None:
            load = self.loads[worker.key] = WorkerLoad(worker, endpoint, self._kv_weights[endpoint.role])
        if load is not None:
            load.worker = worker
            for listener in self.on_worker:
                listener(load)

    def attempt_changed(self, before: Entity[AttemptData], after: Entity[AttemptData]) -> None:
        """Follow one step of an `attempt` entity."""
        was, now = before.state, after.state
        if was not in UNFINISHED:
            if was == NEW and now == DISPATCHED:
                self._reserve(after)
            return
        if now in UNFINISHED:
            for index, new in enumerate(after.data.legs):
                if (old := before.data.legs[index]) is not new and old.held:
                    self._release(after.key, old, new, new.stage != ACCEPTED or old.stage == ACCEPTED)
        else:
            for old in before.data.legs:
                if old.held:
                    self._release(after.key, old, _RELEASED, now == DONE)
        if was == DISPATCHED and (max_wait_s := before.data.task.max_wait_s):
            self._follow_queues(before, after, max_wait_s)
        if was == DISPATCHED != now:
            self._add_incoming_tokens(after.data.legs, -after.data.task.prompt_tokens)
            self.computing.pop(after.key, None)

    def _reserve(self, attempt: Entity[AttemptData]) -> None:
        for reservation in attempt.data.legs:
            if reservation.held and (load := self.loads.get(reservation.worker)):
                load.tokens += reservation.tokens
                load.kv += reservation.kv
                load.attempts[attempt.key] = attempt.seq
                self.changed[load] = None
        if attempt.state == DISPATCHED:
            reservations, task = attempt.data.legs, attempt.data.task
            self._add_incoming_tokens(reservations, task.prompt_tokens)
            load = self.loads.get(reservations[-2:][0].worker) if task.block_hashes else None
            if load and load.endpoint.block_tokens:
                self.computing[attempt.key] = load.key, task.block_hashes
            if task.max_wait_s:
                self._change_queue(_waits_for(attempt), 1)

    def _follow_queues(self, before: Entity[AttemptData], after: Entity[AttemptData], max_wait_s: float) -> None:
        """Move an attempt that had no output to the queue of its next worker, or out of all queues."""
        if (left := _waits_for(before)) == (entered := _waits_for(after)):
            return
        self._change_queue(left, -1)
        self._change_queue(entered, 1)
        for reservation in before.data.legs if after.state in (DECODING, DONE) else ():
            if load := self.loads.get(reservation.worker):
                load.queue.adapt(after.since - before.since, max_wait_s)
                self._change_queue(load.key, 0)

    def _change_queue(self, worker: str, change: int) -> None:
        if (load := self.loads.get(worker)) is None:
            return
        load.queue.length += change
        if load.queue.length >= load.queue.limit:
            self.with_full_queue.add(worker)
        elif worker in self.with_full_queue:
            self.with_full_queue.remove(worker)
            if self.on_release is not None:
                self.on_release(load)

    def _release(self, attempt: str, old: Reservation, new: Reservation, advanced: bool) -> None:
        """Subtract the difference between a reservation's old and new values from its worker's load."""
        if load := self.loads.get(old.worker):
            load.advances += advanced
            load.tokens -= old.tokens - new.tokens
            load.kv -= old.kv - new.kv
            self.changed[load] = None
            if not new.held:
                load.attempts.pop(attempt, None)
                if self.on_release is not None:
                    self.on_release(load)

    def _add_incoming_tokens(self, reservations: tuple[Reservation, ...], tokens: int) -> None:
        """Add tokens, which may be negative, to what the last worker expects from the worker before it."""
        if len(reservations) > 1 and (load := self.loads.get(reservations[-1].worker)):
            incoming_tokens, source = load.incoming_tokens, reservations[-2].worker
            if left := incoming_tokens.pop(source, 0) + tokens:
                incoming_tokens[source] = left


def _waits_for(attempt: Entity[AttemptData]) -> str:
    """Return the key of the first worker that has yet to do its part before the attempt's first token, or ""."""
    reservations = attempt.data.legs if attempt.state == DISPATCHED else ()
    return next((each.worker for each in reservations if each.held), "")
