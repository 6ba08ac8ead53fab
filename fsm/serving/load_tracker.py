"""Each worker's load, which is the sum of its open reservations and nothing else."""

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType

from ..engine import Engine
from ..table import NEW, Entity
from .attempt import ATTEMPT, DISPATCHED, DONE, UNFINISHED, AttemptData
from .reservation import ACCEPTED, Reservation
from .worker import REGISTERED, WORKER, WorkerData
from .worker_protocol import Endpoint, Role

KV_WEIGHTS: Mapping[Role, float] = MappingProxyType({"encode": 0.0, "prefill": 0.3, "decode": 0.0, "union": 0.15})

_NOTHING = Reservation("union", "", "", held=False)


class WorkerLoad:
    __slots__ = ("advances", "arriving", "attempts", "endpoint", "key", "kv", "kv_weight", "tokens", "worker")

    def __init__(self, worker: Entity[WorkerData], endpoint: Endpoint, kv_weight: float) -> None:
        self.key = worker.key
        self.worker = worker
        self.endpoint = endpoint
        self.kv_weight = kv_weight
        self.tokens = self.kv = 0
        self.attempts: dict[str, int] = {}
        """Those that hold a reservation on it, and the record by which each began."""
        self.arriving: dict[str, int] = {}
        """By prefill worker, the prompt tokens of the attempts that it is to decode and has not begun to."""
        self.advances = 0
        """Rises whenever one of its legs gets further, as opposed to being called off."""

    def score(self) -> float:
        return self.tokens + self.kv_weight * self.kv


class LoadTracker:
    """Follows the attempts. Nothing else can change it."""

    def __init__(self, engine: Engine, kv_weights: Mapping[Role, float]) -> None:
        self.loads: dict[str, WorkerLoad] = {}
        """One for each registered worker."""
        self.changed: dict[WorkerLoad, None] = {}
        """Those whose load has changed since this was last cleared."""
        self.on_worker: list[Callable[[WorkerLoad], None]] = []
        self.on_release: Callable[[WorkerLoad], None] | None = None
        """Set only while something waits for a worker to have less."""
        self._kv_weights = kv_weights
        engine.watch(WORKER, self._worker_changed)
        engine.watch(ATTEMPT, self._attempt_changed)

    def take_over(self, workers: Iterable[Entity[WorkerData]], attempts: Iterable[Entity[AttemptData]]) -> None:
        """Those that a coordinator had before its restart."""
        for worker in workers:
            self._worker_changed(worker, worker)
        for attempt in attempts:
            if attempt.state in UNFINISHED:
                self._reserve(attempt)

    def _worker_changed(self, _: Entity[WorkerData], worker: Entity[WorkerData]) -> None:
        account, endpoint = self.loads.get(worker.key), worker.data.endpoint
        if worker.state not in REGISTERED:
            self.loads.pop(worker.key, None)
        elif account is None and endpoint is not None:
            account = self.loads[worker.key] = WorkerLoad(worker, endpoint, self._kv_weights[endpoint.role])
        if account is not None:
            account.worker = worker
            for follow in self.on_worker:
                follow(account)

    def _attempt_changed(self, before: Entity[AttemptData], after: Entity[AttemptData]) -> None:
        legs, was, now = after.data.legs, before.state, after.state
        if was == NEW and now == DISPATCHED:
            self._reserve(after)
        elif was in UNFINISHED:
            for index, old in enumerate(before.data.legs):
                if old.held and now not in UNFINISHED:
                    self._release(after.key, old, _NOTHING, advanced=now == DONE)
                elif old.held and (new := legs[index]) is not old:
                    self._release(after.key, old, new, advanced=new.stage != ACCEPTED or old.stage == ACCEPTED)
            if was == DISPATCHED != now:
                self._post_arrival(legs, -after.data.task.prompt_tokens)

    def _reserve(self, attempt: Entity[AttemptData]) -> None:
        for leg in attempt.data.legs:
            if leg.held and (account := self.loads.get(leg.worker)):
                account.tokens += leg.tokens
                account.kv += leg.kv
                account.attempts[attempt.key] = attempt.seq
                self.changed[account] = None
        if attempt.state == DISPATCHED:
            self._post_arrival(attempt.data.legs, attempt.data.task.prompt_tokens)

    def _release(self, attempt: str, old: Reservation, new: Reservation, advanced: bool) -> None:
        if account := self.loads.get(old.worker):
            account.advances += advanced
            account.tokens -= old.tokens - new.tokens
            account.kv -= old.kv - new.kv
            self.changed[account] = None
            if not new.held:
                account.attempts.pop(attempt, None)
                if self.on_release is not None:
                    self.on_release(account)

    def _post_arrival(self, legs: tuple[Reservation, ...], tokens: int) -> None:
        if len(legs) > 1 and (account := self.loads.get(legs[-1].worker)):
            arriving, source = account.arriving, legs[-2].worker
            if left := arriving.pop(source, 0) + tokens:
                arriving[source] = left
