"""Keeps the workers that can take a request sorted by load, so that routing need not look at all of them."""

from bisect import bisect_left, insort
from hashlib import sha256

from .load_tracker import LoadTracker, WorkerLoad
from .policies import Candidate
from .routes import Needs, Route, routes_for
from .unlogged_messages import WorkerInfo
from .worker import NORMAL, REGISTERED
from .worker_protocol import ROLES, Endpoint, Role

_MAX_REMEMBERED_ROUTES = 1024


class WorkerIndex:
    """Knows which workers are serving, and keeps a sorted list of the candidates for each role.

    A *leader* is an endpoint that takes requests. A *follower* is a headless endpoint of the same instance.
    """

    def __init__(self, load_tracker: LoadTracker, seed: int) -> None:
        self.serving: dict[Role, set[str]] = {role: set() for role in ROLES}
        """For each role, the keys of the workers that get work, whether or not they are full."""
        self.has_kinds_of_kv = False
        """Whether any worker has ever named its models or its KV format, so that pairs need checking."""
        self.unconfirmed: set[str] = set()
        """The keys of the workers that were restored from the log, and have not answered since the take-over."""
        self.superseded: dict[WorkerLoad, str] = {}
        """For each worker whose name and role a newer one has taken, as after a restart, the newer one's peer id."""
        self._by_name: dict[tuple[str, Role], dict[WorkerLoad, None]] = {}
        """The workers of each name and role, in order of registration."""
        self._load_tracker = load_tracker
        self._seed = seed
        self._free: dict[Role, list[Candidate]] = {role: [] for role in ROLES}
        self._entries: dict[WorkerLoad, Candidate | None] = {}
        """For each serving worker, its entry in `_free`, or None if it is full or has yet to be listed."""
        self._routes: dict[tuple[Needs, bool], list[Route]] = {}
        self._turns: dict[WorkerLoad, int] = {}
        self._instances: dict[tuple[str, Role, bool], dict[WorkerLoad, None]] = {}
        """The workers by instance, role and whether they are headless."""

    def free(self) -> dict[Role, list[Candidate]]:
        """Return each role's workers that are serving and not full, by rising score.

        Only changed entries are re-sorted.
        """
        changed, entries = self._load_tracker.changed, self._entries
        for load in changed:
            if load in entries:
                endpoint = load.endpoint
                candidates, entry = self._free[endpoint.role], entries[load]
                if entry is not None:
                    del candidates[bisect_left(candidates, entry)]
                if endpoint.max_requests is None or len(load.attempts) < endpoint.max_requests:
                    entry = Candidate(
                        load.score(), self._turns[load], load.key,
                        load.tokens, load.kv, len(load.attempts), endpoint, load.incoming_tokens,
                    )  # fmt: skip
                    insort(candidates, entry)
                else:
                    entry = None
                entries[load] = entry
        changed.clear()
        return self._free

    def routes(self, needs: Needs, *, is_retry: bool) -> list[Route]:
        """Return the ways in which the serving workers can meet these needs, whether or not they are full."""
        if (routes := self._routes.get((needs, is_retry))) is None:
            if len(self._routes) >= _MAX_REMEMBERED_ROUTES:
                self._routes.clear()
            serving = {load.key: load.endpoint for load in self._entries}
            routes = self._routes[needs, is_retry] = routes_for(needs, serving, is_retry=is_retry)
        return routes

    def keys_named(self, name: str) -> list[str]:
        return [load.key for role in ROLES for load in self._by_name.get((name, role), ())]

    def is_registered_twice(self, load: WorkerLoad) -> bool:
        """Return whether all workers of this one's name and role describe the same engine's server."""
        endpoints = [other.endpoint for other in self._by_name[load.endpoint.name, load.endpoint.role]]
        return load.endpoint.port is not None and len({(e.host, e.port, e.replica) for e in endpoints}) == 1

    def choose(self, candidate: Candidate, role: Role, turn: int) -> WorkerLoad | None:
        """Record that a candidate was chosen in this turn, and return its load.

        Return None unless this very object is a current candidate for the role.
        """
        load = self._load_tracker.loads.get(candidate.key)
        if load is None or self._entries.get(load) is not candidate or load.endpoint.role != role:
            return None
        self._turns[load] = turn
        return load

    def worker_changed(self, load: WorkerLoad) -> None:
        """Update the index after any change in a worker's entity."""
        endpoint = load.endpoint
        instance = (endpoint.instance, endpoint.role, endpoint.headless)
        members = self._instances.setdefault(instance, {})
        if load.worker.state in REGISTERED:
            members[load] = None
            self._turns.setdefault(load, self._first_turn(endpoint))
        else:
            del members[load], self._turns[load]
            self._load_tracker.changed.pop(load, None)
            if not members:
                del self._instances[instance]
        for leader in self.leaders_of(endpoint) if endpoint.headless else self._update_superseded(load):
            is_ready = self._is_healthy(leader) and not self._missing_followers(leader.endpoint)
            self._set_serving(leader, is_ready and leader not in self.superseded)

    def leaders_of(self, endpoint: Endpoint) -> list[WorkerLoad]:
        return list(self._instances.get((endpoint.instance, endpoint.role, False), ()))

    def followers_of(self, endpoint: Endpoint) -> list[WorkerLoad]:
        return list(self._instances.get((endpoint.instance, endpoint.role, True), ()))

    def describe(self, load: WorkerLoad) -> WorkerInfo:
        endpoint, data = load.endpoint, load.worker.data
        reason = data.trouble()
        if reason is None and load.key in self.unconfirmed:
            reason = "it has not answered since this coordinator took over"
        elif reason is None and load in self.superseded:
            reason = f"a newer worker has the same name, on {self.superseded[load]}"
        elif reason is None and endpoint.headless:
            reason = "it is headless"
        elif reason is None and (missing := self._missing_followers(endpoint)):
            reason = f"{missing} of its {endpoint.followers} followers are missing or not normal"
        return WorkerInfo(
            endpoint.name, endpoint.role, load.worker.state, load in self._entries, reason,
            load.tokens, load.kv, len(load.attempts), load.score(), data.condition.devices, endpoint,
        )  # fmt: skip

    def _update_superseded(self, load: WorkerLoad) -> list[WorkerLoad]:
        """Update which workers of this name are superseded, and return all workers of the name."""
        same_name = self._by_name.setdefault(name := (load.endpoint.name, load.endpoint.role), {})
        same_name[load] = None
        workers, newest = list(same_name), None
        for worker in reversed(workers):
            self.superseded.pop(worker, None)
            if self._is_healthy(worker):
                newest = newest or worker.worker.data.peer
                if newest != worker.worker.data.peer:
                    self.superseded[worker] = newest
        if load.worker.state not in REGISTERED:
            del same_name[load]
            if not same_name:
                del self._by_name[name]
        return workers

    def _is_healthy(self, load: WorkerLoad) -> bool:
        """Return whether the worker is normal, and has answered since any take-over."""
        return load.worker.state == NORMAL and load.key not in self.unconfirmed

    def _missing_followers(self, endpoint: Endpoint) -> int:
        normal = {follower.endpoint.id for follower in self.followers_of(endpoint) if self._is_healthy(follower)}
        return max(0, endpoint.followers - len(normal))

    def _set_serving(self, load: WorkerLoad, serving: bool) -> None:
        role = load.endpoint.role
        if serving and load not in self._entries:
            self._entries[load] = self._load_tracker.changed[load] = None
            self.serving[role].add(load.key)
            self._routes.clear()
            self.has_kinds_of_kv |= bool(load.endpoint.models) or load.endpoint.kv_format is not None
        elif not serving and load in self._entries:
            if (entry := self._entries.pop(load)) is not None:
                del self._free[role][bisect_left(self._free[role], entry)]
            self.serving[role].remove(load.key)
            self._routes.clear()

    def _first_turn(self, endpoint: Endpoint) -> int:
        """Return a new worker's turn. It precedes all real turns, and depends on the seed and not on who came first."""
        return -1 - int.from_bytes(sha256(f"{self._seed}/{endpoint.name}".encode()).digest()[:6])
