"""The choices that look beyond one entity: who gets a request, who waits, and who may leave."""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice

from ...events.event import Failure
from ..cache.index import NO_MATCH, PrefixIndex
from ..effects import Submit
from ..engine import Engine
from ..room.protocol import room_key
from ..table import Effect, Entity, Fail
from .attempt import ATTEMPT
from .failure_tracker import FailureTracker
from .load_tracker import LoadTracker, WorkerLoad
from .payloads import Payloads
from .policies import Candidate, Demand, Policy
from .request import QUEUED, REQUEST, Dispatched, RequestData, RetryPolicy, Route, Submitted
from .reservation import OFFERED, Reservation, demand_of
from .router import Admit
from .worker import DRAINING, WORKER, Idle
from .worker_index import WorkerIndex
from .worker_loss import WorkerLossHandler
from .worker_protocol import Endpoint, Role

Path = tuple[Role, ...]
Free = Mapping[Role, Sequence[Candidate]]

_RETRIES, _RETRIES_LOOKED_AT = 2, 32
_WITH_ENCODE: Path = ("encode", "prefill", "decode")
_SPLIT: Path = ("prefill", "decode")
_UNION: Path = ("union",)


class Review(Effect):
    """A queued request may now have somewhere to go, or a draining worker nothing left to do."""


class Dispatcher:
    def __init__(
        self,
        engine: Engine,
        policy: Policy,
        patience: RetryPolicy,
        index: PrefixIndex,
        payloads: Payloads,
        *,
        kv_weights: Mapping[Role, float],
        max_queue: int,
        seed: int,
    ) -> None:
        self.load_tracker = LoadTracker(engine, kv_weights)
        self.worker_index = WorkerIndex(self.load_tracker, seed)
        self._engine = engine
        self._policy = policy
        self._patience = patience
        self._index = index
        self._payloads = payloads
        self._max_queue = max_queue
        self._requests = engine.store(REQUEST)
        self._turn = 0
        self._queues = [OrderedDict[str, Entity[RequestData]]() for _ in range(3)]
        """Without images, with images, and retries: each waits for other workers, and must not hold up the rest."""
        self._draining: dict[WorkerLoad, None] = {}
        self._losses = WorkerLossHandler(engine, self.worker_index)
        self.load_tracker.on_worker += [self._worker_changed, self._losses.follow]
        self._failures = FailureTracker(engine, self.load_tracker, self.worker_index, retries=patience.retries > 0)
        engine.watch(REQUEST, self._request_changed)
        # Deferred, so that each choice sees the load of the one before it.
        engine.add_resolver(Route, self._route, deferred=True)
        engine.add_resolver(Review, self._review, deferred=True)
        engine.add_resolver(Admit, self._admit)

    def take_over(self) -> None:
        """The workers, the load and the queue that a coordinator had before its restart."""
        for request in sorted(self._requests.open.values(), key=lambda request: request.seq):
            if request.state == QUEUED and request.data.router:
                self._queues[_queue_of(request.data)][request.key] = request
        workers, attempts = self._engine.store(WORKER).open, self._engine.store(ATTEMPT).open
        self.worker_index.unconfirmed = set(workers)
        self.load_tracker.take_over(workers.values(), attempts.values())
        self._losses.take_over(self.load_tracker.loads.values())

    def confirm(self, account: WorkerLoad) -> None:
        """It is there. The queue is reviewed with the next event."""
        self.worker_index.unconfirmed.discard(account.key)
        self._worker_changed(account)

    # Routing

    def _route(self, route: Route) -> tuple[Effect, ...]:
        request = self._requests.open.get(route.request)
        if request is None or request.state != QUEUED:
            return ()
        data, free = request.data, self.worker_index.free()
        task, suspects = data.task, data.suspects
        path = self._path(data, free)
        if path is None:
            return self._enqueue(request)
        if task.payload_bytes:
            task = self._payloads.restored(REQUEST.name, request.key, task) or task
        match = self._index.match(task.block_hashes) if self._index.size else NO_MATCH
        self._turn += 1
        legs: list[Reservation] = []
        endpoints: list[Endpoint] = []
        source: Candidate | None = None
        for role in path:
            # A retry also avoids workers that fail other requests, or it could use up its attempts on those.
            avoided = (self._failures.failed_lately, *suspects)
            candidates = _unsuspected(free[role], avoided) if suspects else tuple(free[role])
            demand = Demand(role, task, source, match)
            chosen = self._policy(candidates, demand)
            if type(chosen) is not Candidate or chosen.endpoint.role != role or not self.worker_index.has(chosen):
                raise TypeError(f"a policy must return one of the workers that it is given, not {chosen!r}")
            peer = self.worker_index.choose(chosen, self._turn).worker.data.peer
            tokens, kv = demand_of(role, task, 0 if match is NO_MATCH else demand.cached(chosen))
            origin = source.endpoint.source if source and task.assign else None
            legs.append(Reservation(role, chosen.key, peer, tokens, kv, True, OFFERED, origin))
            endpoints.append(chosen.endpoint)
            source = chosen
        # The turn keeps two uses of one id apart, in the workers' tombstones too.
        attempt = room_key(f"{task.id}/{self._engine.node}.{self._turn}", data.attempts)
        return (Submit(REQUEST, request.key, Dispatched(attempt, tuple(legs), tuple(endpoints))),)

    def _path(self, request: RequestData, free: Free) -> Path | None:
        split = _WITH_ENCODE if request.task.image_tokens and self.worker_index.serving["encode"] else _SPLIT
        if request.suspects:
            return self._path_for_retry((split, _UNION), set[str]().union(*request.suspects), free)
        if free["prefill"] and free["decode"] and free[split[0]]:
            return split
        return _UNION if free["union"] else None

    def _path_for_retry(self, paths: Sequence[Path], suspects: set[str], free: Free) -> Path | None:
        """It waits for another worker rather than go back: one that fails at once is always free."""

        def has_others(role: Role) -> bool:
            return not self.worker_index.serving[role] <= suspects

        def is_open(role: Role) -> bool:
            return any(worker.key not in suspects for worker in free[role]) if has_others(role) else bool(free[role])

        untried = [path for path in paths if all(map(has_others, path))]
        return next((path for path in untried or paths if all(map(is_open, path))), None)

    # The queue

    def _admit(self, admit: Admit) -> tuple[Effect]:
        book = admit.book
        return (Submit(REQUEST, book.request, Submitted(book.task, self._patience, book.sender, admit.registration)),)

    def _enqueue(self, request: Entity[RequestData]) -> tuple[Effect, ...]:
        queue, waiting = self._queues[_queue_of(request.data)], sum(map(len, self._queues))
        # A retry was accepted once, so it is not refused now.
        if waiting >= self._max_queue and not request.data.attempts and request.key not in queue:
            why = f"no worker can take it, and the queue is full with {waiting:,} requests (max_queue)"
            return (Submit(REQUEST, request.key, Fail(Failure("queue_full", why))),)
        queue[request.key] = request
        self.load_tracker.on_release = self._review_later
        return ()

    def _request_changed(self, before: Entity[RequestData], after: Entity[RequestData]) -> None:
        if before.state == QUEUED != after.state:
            self._queues[_queue_of(before.data)].pop(before.key, None)
        if after.failure is not None:
            self._failures.forget(after.key)

    def _worker_changed(self, account: WorkerLoad) -> None:
        self.worker_index.follow(account)
        if account.worker.state == DRAINING and not account.worker.data.idle:
            self._draining[account] = None
        else:
            self._draining.pop(account, None)
        self._review_later(account)

    def _review_later(self, account: WorkerLoad) -> None:
        if any(self._queues) or self._draining:
            self._engine.defer(Review(), WORKER, account.key)
            self.load_tracker.on_release = self._review_later
        else:
            self.load_tracker.on_release = None

    def _review(self, review: Review) -> Iterator[Effect]:
        for account in self._draining:
            workers = self.worker_index.leaders_of(account.endpoint) if account.endpoint.headless else [account]
            if not any(worker.attempts for worker in workers):
                yield Submit(WORKER, account.key, Idle())
        free = self.worker_index.free()
        heads = (
            next((request for request in islice(queue.values(), depth) if self._path(request.data, free)), None)
            for queue, depth in zip(self._queues, (1, 1, _RETRIES_LOOKED_AT), strict=True)
        )
        if ready := [request for request in heads if request is not None]:
            oldest = min(ready, key=lambda request: request.seq).key
            self._engine.defer(Route(oldest), REQUEST, oldest)
            self._engine.defer(review, REQUEST, oldest)


def _unsuspected(candidates: Sequence[Candidate], suspects: Sequence[Collection[str]]) -> tuple[Candidate, ...]:
    """Those that failed the request longest ago, if all have."""
    for workers in reversed(suspects):
        candidates = [candidate for candidate in candidates if candidate.key not in workers] or candidates
    return tuple(candidates)


def _queue_of(request: RequestData) -> int:
    return _RETRIES if request.attempts else int(request.task.image_tokens > 0)
