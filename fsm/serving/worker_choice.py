"""Chooses the roles that serve a request, and asks the routing policy for a worker of each."""

from collections.abc import Collection, Mapping, Sequence

from ..cache.index import NO_MATCH, PrefixIndex
from .policies import Candidate, Demand, Policy
from .reservation import OFFERED, Reservation, amounts_to_reserve
from .worker_index import WorkerIndex
from .worker_protocol import Endpoint, Role, Task

Path = tuple[Role, ...]
"""The roles that serve a request, in order."""
FreeWorkers = Mapping[Role, Sequence[Candidate]]
"""For each role, the workers that have capacity for another request, by rising score."""
Suspects = Sequence[Collection[str]]
"""For each failed attempt of a request, oldest first, the keys of the workers that may be at fault."""

WITH_ENCODE: Path = ("encode", "prefill", "decode")
SPLIT: Path = ("prefill", "decode")
UNION: Path = ("union",)


class WorkerChooser:
    """Routes one request at a time. It only chooses: the attempt that begins with its choice reserves the load."""

    def __init__(self, policy: Policy, workers: WorkerIndex, prefixes: PrefixIndex) -> None:
        self.turn = 0
        """The number of choices so far."""
        self._policy = policy
        self._workers = workers
        self._prefixes = prefixes

    def path(self, task: Task, suspects: Suspects, free: FreeWorkers) -> Path | None:
        """Return the roles that can serve a request now, or None if it must wait."""
        split = WITH_ENCODE if task.image_tokens and self._workers.serving["encode"] else SPLIT
        if suspects:
            return self._path_for_retry((split, UNION), set[str]().union(*suspects), free)
        if free["prefill"] and free["decode"] and free[split[0]]:
            return split
        return UNION if free["union"] else None

    def choose(
        self, task: Task, path: Path, suspects: Suspects, free: FreeWorkers
    ) -> tuple[tuple[Reservation, ...], tuple[Endpoint, ...]]:
        """Return a reservation on a worker of each role, and those workers' endpoints.

        Raises:
            TypeError: The policy has returned something other than one of its candidates.
        """
        workers = self._workers
        match = self._prefixes.match(task.block_hashes) if self._prefixes.size else NO_MATCH
        self.turn += 1
        reservations: list[Reservation] = []
        endpoints: list[Endpoint] = []
        source: Candidate | None = None
        for role in path:
            candidates = _without_suspects(free[role], suspects) if suspects else tuple(free[role])
            demand = Demand(role, task, source, match)
            chosen = self._policy(candidates, demand)
            load = workers.choose(chosen, role, self.turn) if type(chosen) is Candidate else None
            if load is None:
                raise TypeError(f"a policy must return one of the workers that it is given, not {chosen!r}")
            tokens, kv = amounts_to_reserve(role, task, 0 if match is NO_MATCH else demand.cached(chosen))
            peer, room_source = load.worker.data.peer, source.endpoint.source if source and task.assign else None
            reservations.append(Reservation(role, chosen.key, peer, tokens, kv, True, OFFERED, room_source))
            endpoints.append(chosen.endpoint)
            source = chosen
        return tuple(reservations), tuple(endpoints)

    def _path_for_retry(self, paths: Sequence[Path], suspects: set[str], free: FreeWorkers) -> Path | None:
        """Return the first path that has free workers, preferring paths that can avoid all suspects.

        A retry waits for another worker rather than return to a suspect, because a worker that fails at once is always
        free.
        """

        def has_others(role: Role) -> bool:
            return not self._workers.serving[role] <= suspects

        def has_free_worker(role: Role) -> bool:
            return any(worker.key not in suspects for worker in free[role]) if has_others(role) else bool(free[role])

        untried = [path for path in paths if all(map(has_others, path))]
        return next((path for path in untried or paths if all(map(has_free_worker, path))), None)


def _without_suspects(candidates: Sequence[Candidate], suspects: Suspects) -> tuple[Candidate, ...]:
    """Return the candidates that are not suspects. If all are, prefer those that failed longest ago."""
    for workers in reversed(suspects):
        candidates = [candidate for candidate in candidates if candidate.key not in workers] or candidates
    return tuple(candidates)
