"""The coordinator's decisions that span entities: where a request goes, which requests wait, and who may leave."""

from collections.abc import Iterator, Mapping

from ...events.event import Failure
from .. import Effect, Entity, Fail, Submit
from ..cache.index import PrefixIndex
from ..engine import Engine
from ..room.protocol import room_key
from .attempt import ATTEMPT
from .failure_tracker import FailureTracker
from .load_tracker import LoadTracker, WorkerLoad
from .payloads import Payloads
from .policies import Policy
from .request import QUEUED, REQUEST, RUNNING, Dispatched, RequestData, RetryPolicy, Route, Submitted
from .request_queue import RequestQueue
from .router import Admit
from .worker import DRAINING, WORKER, Idle
from .worker_choice import WorkerChooser
from .worker_index import WorkerIndex
from .worker_loss import WorkerLossHandler
from .worker_protocol import Role, Task

_OVERLOADED = Failure("queue_full", "the workers are so busy that it would wait longer than its max_wait")
_UNSERVED = Failure("deadline", "no worker that could serve it came up within its max_wait")


class ReviewWaiting(Effect):
    """Checks whether a queued request can now be routed, or a draining worker has become idle."""


class Dispatcher:
    """Resolves the `Route` and `Admit` effects, and keeps the queue of requests that no worker can take yet."""

    def __init__(
        self,
        engine: Engine,
        policy: Policy,
        retry_policy: RetryPolicy,
        index: PrefixIndex,
        payloads: Payloads,
        *,
        kv_weights: Mapping[Role, float],
        max_queue: int,
        local_prefill_tokens: int,
        seed: int,
    ) -> None:
        self.load_tracker = LoadTracker(kv_weights)
        engine.watch(WORKER, self.load_tracker.worker_changed)
        engine.watch(ATTEMPT, self.load_tracker.attempt_changed)
        self.worker_index = WorkerIndex(self.load_tracker, seed)
        self._engine = engine
        self._chooser = WorkerChooser(policy, self.worker_index, self.load_tracker, index, local_prefill_tokens)
        self._retry_policy = retry_policy
        self._payloads = payloads
        self._max_queue = max_queue
        self._requests = engine.store(REQUEST)
        self._queue = RequestQueue(self._chooser.needs)
        self._policy_errors: dict[str, Exception] = {}
        """By request, what the policy raised before the request existed. It fails the request once that is queued."""
        self._draining: dict[WorkerLoad, None] = {}
        """The draining workers that are not yet known to be idle."""
        self._loss_handler = WorkerLossHandler(engine, self.worker_index)
        self.load_tracker.on_worker += [self._worker_changed, self._loss_handler.worker_changed]
        self._failures = FailureTracker(engine, self.load_tracker, self.worker_index, retries=retry_policy.retries > 0)
        engine.watch(REQUEST, self._request_changed)
        # These are deferred so that each choice sees the load that the previous choice reserved.
        engine.add_resolver(Route, self._route, deferred=True)
        engine.add_resolver(ReviewWaiting, self._review, deferred=True)
        engine.add_resolver(Admit, self._admit)

    def take_over(self) -> None:
        """Rebuild the queue, the workers and their load from the entities that were restored after a restart."""
        for request in sorted(self._requests.open.values(), key=lambda request: request.seq):
            if request.state == QUEUED and request.data.router:
                self._queue.add(request)
        workers, attempts = self._engine.store(WORKER).open, self._engine.store(ATTEMPT).open
        self.worker_index.unconfirmed = set(workers)
        self.load_tracker.take_over(workers.values(), attempts.values())
        self._loss_handler.take_over(self.load_tracker.loads.values())

    def confirm(self, load: WorkerLoad) -> None:
        """Let a worker that has answered since the take-over get work. The queue is reviewed with the next event."""
        self.worker_index.unconfirmed.discard(load.key)
        self._worker_changed(load)

    # Routing

    def submission(self, key: str, task: Task, router: str = "", registration: str = "") -> Submitted:
        """Return the event that opens a request. If workers are free, it also dispatches the request to them."""
        if self._requests.get(key) is None and (options := self._chooser.options(task)):
            try:
                reservations, endpoints = self._chooser.choose(task, options)
                attempt = self._attempt_key(task, 0)
                return Submitted(task, self._retry_policy, router, registration, attempt, reservations, endpoints)
            except Exception as error:
                self._policy_errors[key] = error
        return Submitted(task, self._retry_policy, router, registration)

    def _route(self, route: Route) -> tuple[Effect, ...]:
        """Choose a worker for each role and dispatch the request, or queue it if no path has free workers."""
        if self._policy_errors and (error := self._policy_errors.pop(route.request, None)):
            raise error
        request = self._requests.open.get(route.request)
        if request is None or request.state != QUEUED:
            return ()
        data, task = request.data, request.data.task
        if (options := self._chooser.options(task, data.suspects)) is None:
            return self._enqueue(request)
        if task.payload_bytes:
            task = self._payloads.restored(REQUEST.name, request.key, task) or task
        # A retry also avoids workers that fail other requests, or it could use up its attempts on those.
        avoided = data.suspects and (self._failures.failed_lately, *data.suspects)
        reservations, endpoints = self._chooser.choose(task, options, avoided)
        attempt = self._attempt_key(task, data.attempts)
        return (Submit(REQUEST, request.key, Dispatched(attempt, reservations, endpoints)),)

    def _attempt_key(self, task: Task, number: int) -> str:
        # The turn makes the key unique even if the request's id is reused while workers still have its tombstones.
        return room_key(f"{task.id}/{self._engine.node}.{self._chooser.turn}", number)

    # The queue

    def _admit(self, admit: Admit) -> tuple[Effect]:
        """Open a remote router's request with this coordinator's retry policy."""
        book = admit.book
        return (
            Submit(REQUEST, book.request, self.submission(book.request, book.task, book.sender, admit.registration)),
        )

    def refuse_excess(self, now: float) -> None:
        """Fail the queued requests that would not reach a worker within their `max_wait`, or have none to wait for."""
        for request in self._queue.excess(now, self._chooser.routes):
            self._engine.submit(REQUEST, request.key, Fail(_OVERLOADED), now)
        for request in self._queue.unserved(now, self._chooser.routes):
            self._engine.submit(REQUEST, request.key, Fail(_UNSERVED), now)

    def _enqueue(self, request: Entity[RequestData]) -> tuple[Effect, ...]:
        """Queue the request. If the queue is full, fail it, or one of a lower priority in its place."""
        self.load_tracker.on_release = self._review_later
        if request.key in self._queue:
            return ()
        self._queue.add(request)
        if request.data.is_retry():
            return ()
        refused = self._queue.excess(request.since, self._chooser.routes) if request.data.task.max_wait_s else []
        if not refused and (waiting := len(self._queue) - 1) >= self._max_queue:
            why = f"no worker can take it, and the queue is full with {waiting:,} requests (max_queue)"
            return (Submit(REQUEST, self._queue.last_beside(request).key, Fail(Failure("queue_full", why))),)
        return tuple([Submit(REQUEST, each.key, Fail(_OVERLOADED)) for each in refused])

    def _request_changed(self, before: Entity[RequestData], after: Entity[RequestData]) -> None:
        if before.state == QUEUED != after.state:
            self._queue.remove(before, is_dispatched=after.state == RUNNING)
        if after.failure is not None:
            self._failures.forget(after.key)

    def _worker_changed(self, load: WorkerLoad) -> None:
        self.worker_index.worker_changed(load)
        if load.worker.state == DRAINING and not load.worker.data.idle:
            self._draining[load] = None
        else:
            self._draining.pop(load, None)
        self._review_later(load)

    def _review_later(self, load: WorkerLoad) -> None:
        """Schedule a review if anything is waiting. Only then is a callback on each release worth its cost."""
        if self._queue or self._draining:
            self._engine.defer(ReviewWaiting(), WORKER, load.key)
            self.load_tracker.on_release = self._review_later
        else:
            self.load_tracker.on_release = None

    def _review(self, review: ReviewWaiting) -> Iterator[Effect]:
        """Report idle draining workers, and route the first request that can be routed. Repeat until none can."""
        for load in self._draining:
            workers = self.worker_index.leaders_of(load.endpoint) if load.endpoint.headless else [load]
            if not any(worker.attempts for worker in workers):
                yield Submit(WORKER, load.key, Idle())
        if first := self._queue.first(lambda request: self._chooser.options(request.data.task, request.data.suspects)):
            self._engine.defer(Route(first.key), REQUEST, first.key)
            self._engine.defer(review, REQUEST, first.key)
