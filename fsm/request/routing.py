"""Which workers get a request, and which attempts a lost worker takes with it."""

from collections.abc import Callable, Iterator, Sequence

from ..effects import Effect, Submit
from ..engine import Engine
from ..room.protocol import room_key
from ..table import Entity
from ..worker.protocol import ROLES, Role
from ..worker.worker import NORMAL, WORKER, Member, WorkerAvailable, WorkerUnavailable
from .attempt import ATTEMPT, ENDED, UNFINISHED, Leg, WorkerLost
from .ledger import Account, Ledger
from .request import QUEUED, REQUEST, Dispatched, Route

Policy = Callable[[Sequence[Account], int], Account]
"""Picks one of the candidates, given how many requests were routed before."""


def round_robin(candidates: Sequence[Account], turn: int) -> Account:
    return candidates[turn % len(candidates)]


def least_load(candidates: Sequence[Account], turn: int) -> Account:
    first = turn % len(candidates)  # so that ties take turns
    return min((*candidates[first:], *candidates[:first]), key=Account.score)


POLICIES: dict[str, Policy] = {"round-robin": round_robin, "least-load": least_load}


class Router:
    def __init__(self, engine: Engine, policy: Policy) -> None:
        self.ledger = Ledger(engine)
        self._engine = engine
        self._policy = policy
        self._requests = engine.population(REQUEST)
        self._turn = 0
        self._available: dict[Role, list[Account]] = {role: [] for role in ROLES}
        engine.watch(WORKER, self._worker_changed)
        # Deferred, so that each choice sees the load of the one before it.
        engine.advise(Route, self._route, deferred=True)
        engine.advise(WorkerAvailable, self._route_queued)
        engine.advise(WorkerUnavailable, self._abandon)

    def _worker_changed(self, _: Entity[Member], worker: Entity[Member]) -> None:
        role = worker.data.role
        normal = (a for a in self.ledger.accounts.values() if a.role == role and a.state == NORMAL)
        self._available[role] = sorted(normal, key=lambda account: account.worker)

    def _route(self, route: Route) -> Iterator[Effect]:
        request = self._requests.open.get(route.request)
        if request is None or request.state != QUEUED or not all(self._available.values()):
            return
        avoid = request.data.avoid
        legs: list[Leg] = []
        for role, candidates in self._available.items():
            if avoid:
                candidates = [account for account in candidates if account.peer not in avoid] or candidates
            chosen = self._policy(candidates, self._turn)
            legs.append(Leg(role, chosen.worker, chosen.peer))
        self._turn += 1
        # The turn keeps a reused request id apart from the workers' tombstones of its last use.
        room_id = f"{request.key}/{self._engine.node}.{self._turn}"
        yield Submit(REQUEST, request.key, Dispatched(room_key(room_id, request.data.attempts), tuple(legs)))

    def _route_queued(self, _: WorkerAvailable) -> Iterator[Effect]:
        for request in self._requests.open.values():
            if request.state == QUEUED:
                yield Route(request.key)

    def _abandon(self, lost: WorkerUnavailable) -> Iterator[Effect]:
        for attempt in self._engine.population(ATTEMPT).open.values():
            if attempt.state in UNFINISHED:
                for leg in attempt.data.legs:
                    if leg.worker == lost.worker and leg.stage != ENDED:
                        yield Submit(ATTEMPT, attempt.key, WorkerLost(leg.role, lost.failure))
