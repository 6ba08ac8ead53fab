"""Fails the attempts of a lost worker, and the requests of a lost router."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .. import Effect, Submit
from ..engine import Engine
from .attempt import ATTEMPT, WorkerLost
from .load_tracker import WorkerLoad
from .request import REQUEST, RouterLost
from .router import RouterUnavailable
from .worker import NORMAL, WorkerUnavailable
from .worker_index import WorkerIndex


class _Dependency(NamedTuple):
    """A worker that attempts may depend on, and since when.

    `earliest` and `latest` bound the sequence number at which the worker became normal. They differ only after a
    take-over, when the exact number is not known.
    """

    load: WorkerLoad
    earliest: int
    latest: int


class WorkerLossHandler:
    """Resolves the `WorkerUnavailable` and `RouterUnavailable` effects."""

    def __init__(self, engine: Engine, worker_index: WorkerIndex) -> None:
        self._engine = engine
        self._worker_index = worker_index
        self._dependencies: dict[str, _Dependency] = {}
        engine.add_resolver(WorkerUnavailable, self._abandon_attempts)
        engine.add_resolver(RouterUnavailable, self._abandon_requests)

    def take_over(self, loads: Iterable[WorkerLoad]) -> None:
        """Track the workers that were restored after a restart, except those that were already silent or stalled."""
        alive = (a for a in loads if a.worker.data.silence is None and a.worker.data.stall is None)
        self._dependencies = {load.key: _Dependency(load, 0, load.worker.seq) for load in alive}

    def worker_changed(self, load: WorkerLoad) -> None:
        if load.worker.state == NORMAL:
            self._dependencies.setdefault(load.key, _Dependency(load, self._engine.seq, self._engine.seq))

    def _abandon_attempts(self, lost: WorkerUnavailable) -> Iterator[Effect]:
        """Report the loss to the worker's attempts or, for a follower, to the attempts of its leaders."""
        if lost.worker not in self._dependencies:
            return
        load, since, latest = self._dependencies.pop(lost.worker)
        leaders, until = [load], math.inf
        if load.endpoint.headless:
            leaders, until = self._worker_index.leaders_of(load.endpoint), self._replaced_at(load, latest)
        for leader in leaders:
            for attempt, began in leader.attempts.items():
                if since < began < until:
                    yield Submit(ATTEMPT, attempt, WorkerLost(load.endpoint.role, lost.failure))

    def _replaced_at(self, follower: WorkerLoad, since: int) -> float:
        """Return the sequence number at which a restarted copy of a follower became normal, or infinity.

        A follower may be back before its loss is noticed. Attempts that began after that depend on the new copy.
        """
        same = (a for a in self._worker_index.followers_of(follower.endpoint) if a.endpoint.id == follower.endpoint.id)
        times = (self._dependencies[load.key].latest for load in same if load.key in self._dependencies)
        return min((time for time in times if time > since), default=math.inf)

    def _abandon_requests(self, lost: RouterUnavailable) -> Iterator[Effect]:
        for request in self._engine.store(REQUEST).open.values():
            if request.data.registration == lost.registration:
                yield Submit(REQUEST, request.key, RouterLost(lost.failure))
