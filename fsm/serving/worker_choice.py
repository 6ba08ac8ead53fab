"""Chooses the roles that serve a request, and asks the routing policy for a worker of each."""

from collections.abc import Collection, Mapping, Sequence

from ..cache.index import NO_MATCH, Match, PrefixIndex
from .load_tracker import LoadTracker
from .policies import Candidate, Demand, Policy, routes_by_cache
from .reservation import OFFERED, Reservation, amounts_to_reserve
from .routes import Needs, Route, can_exchange_kv, needs_of, one_of_each_kind
from .worker_index import WorkerIndex
from .worker_protocol import Endpoint, Role, Task

LOCAL_PREFILL_TOKENS = 256
"""The default for the most uncached tokens that a decode worker computes itself. They cost about one decoding step."""

Options = Mapping[Role, Sequence[Candidate]]
"""For each role that is to serve a request, in order, the workers that can take it now, by rising score."""
Suspects = Sequence[Collection[str]]
"""For each failed attempt of a request, oldest first, the keys of the workers that may be at fault."""


class WorkerChooser:
    """Routes one request at a time. It only chooses: the attempt that begins with its choice reserves the load."""

    def __init__(
        self, policy: Policy, workers: WorkerIndex, loads: LoadTracker, prefixes: PrefixIndex, local_prefill_tokens: int
    ) -> None:
        self.turn = 0
        """The number of choices so far."""
        self._policy, self._routes_by_cache = policy, routes_by_cache(policy)
        self._workers = workers
        self._loads = loads
        self._prefixes = prefixes
        self._local_prefill_tokens = local_prefill_tokens

    def needs(self, task: Task) -> Needs:
        return needs_of(task, self._local_prefill_tokens)

    def routes(self, task: Task, *, is_retry: bool = False) -> Sequence[Route]:
        return self._workers.routes(self.needs(task), is_retry=is_retry)

    def options(self, task: Task, suspects: Suspects = ()) -> Options | None:
        """Return the free workers of the best route that has some for each role, or None if the request must wait.

        A retry waits for another worker rather than return to a suspect, because a worker that fails at once is always
        free.
        """
        if task.avoid:
            suspects = (self._workers.keys_named(task.avoid), *suspects)
        routes = self.routes(task, is_retry=bool(suspects))
        if suspects:
            routes = _avoiding(routes, set[str]().union(*suspects))
        free = self._workers.free()
        for route in routes:
            options: dict[Role, Sequence[Candidate]] = {
                role: self._able(free[role], role, keys, task) for role, keys in route.items()
            }
            if len(options) > 1 and self._workers.has_kinds_of_kv:
                kinds = one_of_each_kind([worker.endpoint for worker in options["decode"]])
                options["prefill"] = [
                    p for p in options["prefill"] if any(can_exchange_kv(p.endpoint, d) for d in kinds)
                ]
            if all(options.values()):
                return options
        return None

    def choose(
        self, task: Task, options: Options, suspects: Suspects = ()
    ) -> tuple[tuple[Reservation, ...], tuple[Endpoint, ...]]:
        """Return a reservation on a worker of each role, and those workers' endpoints.

        Raises:
            TypeError: The policy has returned something other than one of its candidates.
        """
        match = NO_MATCH
        if self._routes_by_cache and task.block_hashes:
            match = self._prefixes.match(
                task.block_hashes, task.prompt_tokens, reversed(self._loads.computing.values())
            )
        if len(options) == 2 and match is not NO_MATCH and (decode := self._has_most_cached(task, options, match)):
            options = {"decode": (decode,)}
        self.turn += 1
        reservations: list[Reservation] = []
        endpoints: list[Endpoint] = []
        source: Candidate | None = None
        for role, candidates in options.items():
            if role == "decode" and source and self._workers.has_kinds_of_kv:
                candidates = [each for each in candidates if can_exchange_kv(source.endpoint, each.endpoint)]
            demand = Demand(role, task, source, match)
            chosen = self._policy(_without_suspects(candidates, suspects) if suspects else tuple(candidates), demand)
            load = self._workers.choose(chosen, role, self.turn) if type(chosen) is Candidate else None
            if load is None:
                raise TypeError(f"a policy must return one of the workers that it is given, not {chosen!r}")
            tokens, kv = amounts_to_reserve(role, task, 0 if match is NO_MATCH else demand.cached(chosen))
            peer, room_source = load.worker.data.peer, source.endpoint.source if source and task.assign else None
            reservations.append(Reservation(role, chosen.key, peer, tokens, kv, True, OFFERED, room_source))
            endpoints.append(chosen.endpoint)
            self._prefixes.note_routed(chosen.key, task.block_hashes)
            source = chosen
        return tuple(reservations), tuple(endpoints)

    def _able(self, free: Sequence[Candidate], role: Role, keys: Collection[str], task: Task) -> Sequence[Candidate]:
        """Return those of a role's free workers that are on a route, and whose own queue has room for the task."""
        if len(keys) < len(self._workers.serving[role]):
            free = [worker for worker in free if worker.key in keys]
        if task.max_wait_s and (full := self._loads.with_full_queue):
            free = [worker for worker in free if worker.key not in full]
        return free

    def _has_most_cached(self, task: Task, options: Options, match: Match) -> Candidate | None:
        """Return the policy's choice of decode worker, if that has so much of the prompt that it computes the rest."""
        if task.disaggregate != "auto" or task.image_tokens or not self._local_prefill_tokens:
            return None
        demand = Demand("decode", task, None, match)
        chosen = self._policy(tuple(options["decode"]), demand)
        is_able = type(chosen) is Candidate and chosen.endpoint.can_prefill
        return chosen if is_able and task.prompt_tokens - demand.cached(chosen) <= self._local_prefill_tokens else None


def _avoiding(routes: Sequence[Route], suspects: set[str]) -> list[Route]:
    """Return the routes that can avoid all suspects, without them. If none can, each role avoids them if it can."""
    others: list[Route] = [{role: set(keys) - suspects for role, keys in route.items()} for route in routes]
    return [route for route in others if all(route.values())] or [
        {role: rest[role] or keys for role, keys in route.items()} for route, rest in zip(routes, others, strict=True)
    ]


def _without_suspects(candidates: Sequence[Candidate], suspects: Suspects) -> tuple[Candidate, ...]:
    """Return the candidates that are not suspects. If all are, prefer those that failed longest ago."""
    for workers in reversed(suspects):
        candidates = [candidate for candidate in candidates if candidate.key not in workers] or candidates
    return tuple(candidates)
