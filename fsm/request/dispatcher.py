"""The choices that look beyond one entity: who gets a request, who waits, and who may leave."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence

from ...events.event import Failure
from ..cache.index import NO_MATCH, PrefixIndex
from ..effects import Effect, Submit
from ..engine import Engine
from ..room.protocol import room_key
from ..router.router import Admit
from ..table import Entity, Fail
from ..worker.protocol import Endpoint, Role, Task
from ..worker.worker import DRAINING, WORKER, Idle
from .ledger import Account, Ledger
from .lineup import Lineup
from .losses import Losses
from .policies import Candidate, Demand, Policy
from .request import QUEUED, REQUEST, Dispatched, Patience, Request, Route, Submitted
from .reservation import OFFERED, Leg, demand_of

Path = tuple[Role, ...]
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
        patience: Patience,
        index: PrefixIndex,
        *,
        kv_weights: Mapping[Role, float],
        max_queue: int,
        seed: int,
    ) -> None:
        self.ledger = Ledger(engine, kv_weights)
        self.lineup = Lineup(self.ledger, seed)
        self._engine = engine
        self._policy = policy
        self._patience = patience
        self._index = index
        self._max_queue = max_queue
        self._requests = engine.population(REQUEST)
        self._turn = 0
        self._queues = (OrderedDict[str, Entity[Request]](), OrderedDict[str, Entity[Request]]())
        """Without images, and with: a request that waits for an encode worker must not hold up the others."""
        self._draining: dict[Account, None] = {}
        self.ledger.on_worker += [self._worker_changed, Losses(engine, self.lineup).follow]
        engine.watch(REQUEST, self._request_changed)
        # Deferred, so that each choice sees the load of the one before it.
        engine.advise(Route, self._route, deferred=True)
        engine.advise(Review, self._review, deferred=True)
        engine.advise(Admit, self._admit)

    # Routing

    def _route(self, route: Route) -> tuple[Effect, ...]:
        request = self._requests.open.get(route.request)
        if request is None or request.state != QUEUED:
            return ()
        data, free = request.data, self.lineup.free()
        task, suspects = data.task, data.suspects
        path = self._path(task, free)
        if path is None:
            return self._enqueue(request)
        if suspects and _is_spent(path, free, suspects) and not _is_spent(_UNION, free, suspects):
            path = _UNION
        match = self._index.match(task.block_hashes) if self._index.size else NO_MATCH
        self._turn += 1
        legs: list[Leg] = []
        endpoints: list[Endpoint] = []
        source: Candidate | None = None
        for role in path:
            candidates = _unsuspected(free[role], suspects) if suspects else tuple(free[role])
            demand = Demand(role, task, source, match)
            chosen = self._policy(candidates, demand)
            if type(chosen) is not Candidate or chosen.endpoint.role != role or not self.lineup.has(chosen):
                raise TypeError(f"a policy must return one of the workers that it is given, not {chosen!r}")
            peer = self.lineup.choose(chosen, self._turn).worker.data.peer
            tokens, kv = demand_of(role, task, 0 if match is NO_MATCH else demand.cached(chosen))
            origin = source.endpoint.source if source and task.assign else None
            legs.append(Leg(role, chosen.key, peer, tokens, kv, True, OFFERED, origin))
            endpoints.append(chosen.endpoint)
            source = chosen
        # The turn keeps two uses of one id apart, in the workers' tombstones too.
        attempt = room_key(f"{task.id}/{self._engine.node}.{self._turn}", data.attempts)
        return (Submit(REQUEST, request.key, Dispatched(attempt, tuple(legs), tuple(endpoints))),)

    def _path(self, task: Task, free: Mapping[Role, Sequence[Candidate]]) -> Path | None:
        if free["prefill"] and free["decode"]:
            if not (task.image_tokens and self.lineup.serving["encode"]):
                return _SPLIT
            if free["encode"]:
                return _WITH_ENCODE
        return _UNION if free["union"] else None

    # The queue

    def _admit(self, admit: Admit) -> tuple[Effect]:
        book = admit.book
        return (Submit(REQUEST, book.request, Submitted(book.task, self._patience, book.sender, admit.registration)),)

    def _enqueue(self, request: Entity[Request]) -> tuple[Effect, ...]:
        queue, waiting = self._queues[request.data.task.image_tokens > 0], sum(map(len, self._queues))
        # A retry was accepted once, so it is not refused now.
        if waiting >= self._max_queue and not request.data.attempts and request.key not in queue:
            why = f"no worker can take it, and the queue is full with {waiting:,} requests (max_queue)"
            return (Submit(REQUEST, request.key, Fail(Failure("queue_full", why))),)
        queue[request.key] = request
        self.ledger.on_release = self._review_later
        return ()

    def _request_changed(self, before: Entity[Request], after: Entity[Request]) -> None:
        if before.state == QUEUED != after.state:
            self._queues[before.data.task.image_tokens > 0].pop(before.key, None)

    def _worker_changed(self, account: Account) -> None:
        self.lineup.follow(account)
        if account.worker.state == DRAINING and not account.worker.data.idle:
            self._draining[account] = None
        else:
            self._draining.pop(account, None)
        self._review_later(account)

    def _review_later(self, account: Account) -> None:
        if self._queues[0] or self._queues[1] or self._draining:
            self._engine.defer(Review(), WORKER, account.key)
            self.ledger.on_release = self._review_later
        else:
            self.ledger.on_release = None

    def _review(self, review: Review) -> Iterator[Effect]:
        for account in self._draining:
            workers = self.lineup.leaders_of(account.endpoint) if account.endpoint.headless else [account]
            if not any(worker.attempts for worker in workers):
                yield Submit(WORKER, account.key, Idle())
        free = self.lineup.free()
        heads = [next(iter(queue.values())) for queue in self._queues if queue]
        if ready := [request for request in heads if self._path(request.data.task, free)]:
            oldest = min(ready, key=lambda request: request.seq).key
            self._engine.defer(Route(oldest), REQUEST, oldest)
            self._engine.defer(review, REQUEST, oldest)


def _unsuspected(candidates: Sequence[Candidate], suspects: Sequence[Sequence[str]]) -> tuple[Candidate, ...]:
    """Those that failed the request longest ago, if all have."""
    for workers in reversed(suspects):
        candidates = [candidate for candidate in candidates if candidate.key not in workers] or candidates
    return tuple(candidates)


def _is_spent(path: Path, free: Mapping[Role, Sequence[Candidate]], suspects: Sequence[Sequence[str]]) -> bool:
    """Whether it has a role for which only suspects are left."""
    everyone = {worker for workers in suspects for worker in workers}
    return any(all(candidate.key in everyone for candidate in free[role]) for role in path)
