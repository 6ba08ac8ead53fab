"""What a lost worker or router takes with it."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..effects import Submit
from ..engine import Engine
from ..table import Effect
from .attempt import ATTEMPT, WorkerLost
from .load_tracker import WorkerLoad
from .request import REQUEST, RouterLost
from .router import RouterUnavailable
from .worker import NORMAL, WorkerUnavailable
from .worker_index import WorkerIndex


class _Need(NamedTuple):
    """A worker that attempts may depend on, and the record from which that has been so: at the earliest and latest."""

    account: WorkerLoad
    earliest: int
    latest: int


class WorkerLossHandler:
    def __init__(self, engine: Engine, lineup: WorkerIndex) -> None:
        self._engine = engine
        self._lineup = lineup
        self._needed: dict[str, _Need] = {}
        engine.add_resolver(WorkerUnavailable, self._abandon_attempts)
        engine.add_resolver(RouterUnavailable, self._abandon_requests)

    def take_over(self, accounts: Iterable[WorkerLoad]) -> None:
        """Those of before a restart, except the ones that were lost by then."""
        sound = (a for a in accounts if a.worker.data.silence is None and a.worker.data.stall is None)
        self._needed = {account.key: _Need(account, 0, account.worker.seq) for account in sound}

    def follow(self, account: WorkerLoad) -> None:
        if account.worker.state == NORMAL:
            self._needed.setdefault(account.key, _Need(account, self._engine.seq, self._engine.seq))

    def _abandon_attempts(self, lost: WorkerUnavailable) -> Iterator[Effect]:
        if lost.worker not in self._needed:
            return
        account, since, latest = self._needed.pop(lost.worker)
        leaders, until = [account], math.inf
        if account.endpoint.headless:
            leaders, until = self._lineup.leaders_of(account.endpoint), self._succeeded_at(account, latest)
        for leader in leaders:
            for attempt, began in leader.attempts.items():
                if since < began < until:
                    yield Submit(ATTEMPT, attempt, WorkerLost(account.endpoint.role, lost.failure))

    def _succeeded_at(self, follower: WorkerLoad, since: int) -> float:
        """A restarted follower may be back before it is missed. Attempts from then on are on the new one."""
        same = (a for a in self._lineup.followers_of(follower.endpoint) if a.endpoint.id == follower.endpoint.id)
        times = (self._needed[account.key].latest for account in same if account.key in self._needed)
        return min((time for time in times if time > since), default=math.inf)

    def _abandon_requests(self, lost: RouterUnavailable) -> Iterator[Effect]:
        for request in self._engine.store(REQUEST).open.values():
            if request.data.registration == lost.registration:
                yield Submit(REQUEST, request.key, RouterLost(lost.failure))
