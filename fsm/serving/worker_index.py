"""Which workers can take a request now, in order of load, kept sorted so that a choice need not look at them all."""

from bisect import bisect_left, insort
from hashlib import sha256

from .load_tracker import LoadTracker, WorkerLoad
from .policies import Candidate
from .unlogged_messages import WorkerInfo
from .worker import NORMAL, REGISTERED
from .worker_protocol import ROLES, Endpoint, Role


class WorkerIndex:
    def __init__(self, ledger: LoadTracker, seed: int) -> None:
        self.serving: dict[Role, set[str]] = {role: set() for role in ROLES}
        """The workers that get work, whether or not they have room for more."""
        self.unconfirmed: set[str] = set()
        """Those that the log tells of, and that have yet to answer a coordinator that took over."""
        self.superseded: dict[WorkerLoad, str] = {}
        """For each worker whose name and role a newer one has taken, the newer one's peer. Restarts cause that too."""
        self._namesakes: dict[tuple[str, Role], dict[WorkerLoad, None]] = {}
        """In order of registration."""
        self._ledger = ledger
        self._seed = seed
        self._free: dict[Role, list[Candidate]] = {role: [] for role in ROLES}
        self._listed: dict[WorkerLoad, Candidate | None] = {}
        """Each serving worker, and its entry unless it is full."""
        self._turns: dict[WorkerLoad, int] = {}
        self._instances: dict[tuple[str, Role, bool], dict[WorkerLoad, None]] = {}

    def free(self) -> dict[Role, list[Candidate]]:
        changed, listed = self._ledger.changed, self._listed
        for account in changed:
            if account in listed:
                endpoint = account.endpoint
                candidates, entry = self._free[endpoint.role], listed[account]
                if entry is not None:
                    del candidates[bisect_left(candidates, entry)]
                if endpoint.max_requests is None or len(account.attempts) < endpoint.max_requests:
                    entry = Candidate(
                        account.score(), self._turns[account], account.key,
                        account.tokens, account.kv, len(account.attempts), endpoint, account.arriving,
                    )  # fmt: skip
                    insort(candidates, entry)
                else:
                    entry = None
                listed[account] = entry
        changed.clear()
        return self._free

    def has(self, candidate: Candidate) -> bool:
        account = self._ledger.loads.get(candidate.key)
        return account is not None and self._listed.get(account) is candidate

    def choose(self, candidate: Candidate, turn: int) -> WorkerLoad:
        account = self._ledger.loads[candidate.key]
        self._turns[account] = turn
        return account

    def follow(self, account: WorkerLoad) -> None:
        """After any change in a worker's state."""
        endpoint = account.endpoint
        instance = (endpoint.instance, endpoint.role, endpoint.headless)
        members = self._instances.setdefault(instance, {})
        if account.worker.state in REGISTERED:
            members[account] = None
            self._turns.setdefault(account, self._first_turn(endpoint))
        else:
            del members[account], self._turns[account]
            self._ledger.changed.pop(account, None)
            if not members:
                del self._instances[instance]
        for leader in self.leaders_of(endpoint) if endpoint.headless else self._follow_name(account):
            is_ready = self._is_fit(leader) and not self._missing_followers(leader.endpoint)
            self._set_serving(leader, is_ready and leader not in self.superseded)

    def leaders_of(self, endpoint: Endpoint) -> list[WorkerLoad]:
        return list(self._instances.get((endpoint.instance, endpoint.role, False), ()))

    def followers_of(self, endpoint: Endpoint) -> list[WorkerLoad]:
        return list(self._instances.get((endpoint.instance, endpoint.role, True), ()))

    def describe(self, account: WorkerLoad) -> WorkerInfo:
        endpoint, data = account.endpoint, account.worker.data
        reason = data.trouble()
        if reason is None and account.key in self.unconfirmed:
            reason = "it has not answered since this coordinator took over"
        elif reason is None and account in self.superseded:
            reason = f"a newer worker has the same name, on {self.superseded[account]}"
        elif reason is None and endpoint.headless:
            reason = "it is headless"
        elif reason is None and (missing := self._missing_followers(endpoint)):
            reason = f"{missing} of its {endpoint.followers} followers are missing or not normal"
        return WorkerInfo(
            endpoint.name, endpoint.role, account.worker.state, account in self._listed, reason,
            account.tokens, account.kv, len(account.attempts), account.score(), data.condition.devices, endpoint,
        )  # fmt: skip

    def _follow_name(self, account: WorkerLoad) -> list[WorkerLoad]:
        """Updates which workers of this name are superseded, and returns all workers of the name."""
        namesakes = self._namesakes.setdefault(name := (account.endpoint.name, account.endpoint.role), {})
        namesakes[account] = None
        workers, newest = list(namesakes), None
        for worker in reversed(workers):
            self.superseded.pop(worker, None)
            if self._is_fit(worker):
                newest = newest or worker.worker.data.peer
                if newest != worker.worker.data.peer:
                    self.superseded[worker] = newest
        if account.worker.state not in REGISTERED:
            del namesakes[account]
            if not namesakes:
                del self._namesakes[name]
        return workers

    def _is_fit(self, account: WorkerLoad) -> bool:
        return account.worker.state == NORMAL and account.key not in self.unconfirmed

    def _missing_followers(self, endpoint: Endpoint) -> int:
        normal = {follower.endpoint.id for follower in self.followers_of(endpoint) if self._is_fit(follower)}
        return max(0, endpoint.followers - len(normal))

    def _set_serving(self, account: WorkerLoad, serving: bool) -> None:
        role = account.endpoint.role
        if serving and account not in self._listed:
            self._listed[account] = self._ledger.changed[account] = None
            self.serving[role].add(account.key)
        elif not serving and account in self._listed:
            if (entry := self._listed.pop(account)) is not None:
                del self._free[role][bisect_left(self._free[role], entry)]
            self.serving[role].remove(account.key)

    def _first_turn(self, endpoint: Endpoint) -> int:
        """Before every real turn, and in an order that depends on the seed, not on who registered first."""
        return -1 - int.from_bytes(sha256(f"{self._seed}/{endpoint.name}".encode()).digest()[:6])
