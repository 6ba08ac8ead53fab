"""Simulates a trace on many clusters, to find the cheapest that meets the latency targets."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from itertools import islice, product
from math import prod
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from tqdm import tqdm

from ...fsm.serving.policies import Policy
from ...fsm.serving.worker_protocol import ROLES
from ..traces.reader import simulation_errors
from ..traces.trace import Trace
from .memory import check_memory, machine_bytes, needed_bytes
from .scenario import MAX_WORKERS, Group, Scenario
from .simulating import at_rate, check_types, simulate, with_policy
from .summary import short_trace_warnings
from .targets import ALL_LATENCIES, Targets, all_missed, check_targets

T = TypeVar("T")

MAX_CLUSTERS = 100_000
_MEMORY_ADDRESS = re.compile(" at 0x[0-9a-f]+")
_KEPT_KEYS = (
    "completed",
    "failed",
    "violations",
    "goodput_per_s",
    "prefix_hit_ratio",
    *ALL_LATENCIES,
    "output_tokens_per_gpu_s",
    "cost_per_million_tokens",
    "misses",
    "path",
    "why_full",
    "warnings",
)
"""The keys of a run's summary that a sweep keeps."""


class _Point(NamedTuple):
    """One combination that a sweep simulates."""

    rate: float
    counts: tuple[int, ...]
    """The number of workers in each of the scenario's groups."""
    policy: str | Policy


class _SweepInputs(NamedTuple):
    """The inputs that all runs of a sweep share."""

    trace: Trace
    scenario: Scenario
    targets: Targets
    concurrency: int | None
    seed: int

    def groups_at(self, point: _Point) -> list[Group]:
        """Return the scenario's groups with the point's worker counts, leaving out those that can serve nothing."""
        sized = zip(self.scenario.groups(), point.counts, strict=True)
        groups = [group.changed(workers=count) for group, count in sized if count]
        is_split = {"prefill", "decode"} <= {group.role for group in groups}
        return [group for group in groups if is_split or group.role == "union"]

    def without_idle_workers(self, counts: Sequence[int], *, one_down: bool) -> Iterator[tuple[int, ...]]:
        """Yield the clusters that these counts stand for, each with only the workers that can serve a request.

        Union workers beside prefill and decode serve only while a role has no worker. Unless one may fail, such
        counts therefore make two clusters.
        """
        roles = [group.role for group in self.scenario.groups()]
        present = {role for role, count in zip(roles, counts, strict=True) if count}
        is_split = {"prefill", "decode"} <= present
        if is_split and (one_down or self.scenario.has_faults()):
            yield tuple(counts)
            return
        if is_split:
            yield tuple(0 if role == "union" else count for role, count in zip(roles, counts, strict=True))
        if "union" in present:
            yield tuple(count if role == "union" else 0 for role, count in zip(roles, counts, strict=True))

    def measure(self, point: _Point) -> dict[str, Any]:
        """Simulate one point, and return the part of its summary that a sweep keeps."""
        summary = simulate(
            self.trace, self.scenario.with_groups(self.groups_at(point)), targets=self.targets,
            policy=point.policy, rate=point.rate, concurrency=self.concurrency, seed=self.seed,
        )  # fmt: skip
        return {name: summary[name] for name in _KEPT_KEYS}

    def with_one_worker_down(self, point: _Point) -> Iterator[tuple[str, _Point | None]]:
        """Yield each group's role, and the point with one worker fewer in that group.

        The point is None if the remaining workers could not serve any request.
        """
        for at, (role, _) in enumerate(self.scenario.groups()):
            if point.counts[at]:
                smaller = point._replace(counts=(*point.counts[:at], point.counts[at] - 1, *point.counts[at + 1 :]))
                yield role, smaller if self.groups_at(smaller) else None


def sweep(
    trace: Trace,
    scenario: Scenario,
    *,
    targets: Targets | None = None,
    workers: Mapping[str, Iterable[int]] | None = None,
    policies: Iterable[str | Policy] = (),
    rates: Iterable[float] = (1,),
    one_down: bool = False,
    concurrency: int | None = None,
    seed: int = 0,
    executor: Executor | None = None,
) -> dict[str, Any]:
    """Simulate every combination of worker counts, policy and rate, and find the cheapest that meets the targets.

    A worker costs its number of GPUs, unless its pool has a `cost`. Among equal costs, the highest goodput wins. A
    fault on a worker that a cluster lacks is moved to another worker, of the same role if there is one.

    Args:
        trace: The requests, from `read_trace`.
        scenario: The kinds of worker and the faults, from `read_scenario`.
        targets: Latency limits, as for `simulate`.
        workers: The counts to try for each role, as in `{"decode": range(1, 5)}`. Such a role must have exactly one
            pool, and the other roles keep their size. A count may be 0. By default, every role with one pool goes from
            1 to twice its count, or to 4 if that is more. Union workers are tried apart from prefill and decode
            workers, unless there are faults or `one_down`, in which case they can stand in for those.
        policies: The routing policies to try, as names or functions. By default, the scenario's. A sweep on processes
            raises at the first run of a function that cannot be pickled.
        rates: The multipliers of the trace's rate to try.
        one_down: Whether the targets must also hold for the whole trace without any one worker.
        concurrency: As for `simulate`.
        seed: As for `simulate`.
        executor: Runs the simulations. By default, a pool with one process for each core. A process or thread pool is
            given only as many runs at once as fit in memory.

    Returns:
        What `kvratchet sweep --json` prints. `clusters` has an entry for each combination, with its `workers`,
        `policy`, `rate`, `cost`, `goodput_per_s`, `misses`, `path`, `why_full` and latencies. If there are targets,
        `smallest` has an entry for each `rate`, whose `cluster` is the cheapest that meets them, or None. The other
        keys are `targets`, `one_down`, `violations` and `warnings`.

    Raises:
        InputError: The trace cannot be simulated at one of the rates.
        ValueError: An option is invalid, there are over 100,000 combinations, or the largest cluster would not fit in
            memory.
        TypeError: `trace` or `scenario` has the wrong type, or a single value was given in place of a list.
    """
    check_types(trace, scenario)
    _check_lists(policies=policies, rates=rates, **(workers or {}))
    check_targets(targets := targets or {})
    inputs, rates = _SweepInputs(trace, scenario, targets, concurrency, seed), _distinct("rates", rates)
    policies = _distinct("policies", policies) or [scenario.routing.policy]
    counts = _counts_to_try(scenario, workers)
    if (total := len(rates) * len(policies) * prod(map(len, counts))) > MAX_CLUSTERS:
        raise ValueError(f"that makes {total:,} runs, and the limit is {MAX_CLUSTERS:,}")
    # Check the policies and rates before any run starts.
    for policy in policies:
        with_policy(scenario, policy)
    for error in (error for rate in rates for error in simulation_errors(at_rate(trace, rate, concurrency))):
        raise error
    sizes = dict.fromkeys(
        size for each in product(*counts) for size in inputs.without_idle_workers(each, one_down=one_down)
    )
    if not sizes:
        raise ValueError("none of those clusters has a union worker, or both a prefill and a decode worker")
    points = [_Point(*point) for point in product(rates, sorted(sizes, key=sum), policies)]
    with ExitStack() as stack:
        executor = executor or stack.enter_context(ProcessPoolExecutor())
        at_once = _runs_at_once(inputs, points, executor)
        results = _measure_all(inputs, points, executor, at_once)
        if one_down:
            fallbacks = (
                reduced
                for point in points
                if not results[point]["misses"]
                for _, reduced in inputs.with_one_worker_down(point)
                if reduced and reduced not in results
            )
            results |= _measure_all(inputs, list(fallbacks), executor, at_once)
    rows = [_row(inputs, point, results, one_down) for point in points]
    rows.sort(
        key=lambda row: (rates.index(row["rate"]), row["cost"], -row["goodput_per_s"], row["e2e_ms"]["mean"] or 0)
    )
    meeting = [row for row in rows if not row["misses"]]
    smallest = {rate: next((row for row in meeting if row["rate"] == rate), None) for rate in rates if targets}
    # Only the largest clusters' warnings are reported, because adding workers does not remove those.
    largest = [point for point in points if point.counts == points[-1].counts]
    warnings = [warning for point in largest for warning in results[point]["warnings"]]
    for rate, row in smallest.items():
        if row and concurrency is None:
            warnings += short_trace_warnings(trace, targets, row["e2e_ms"]["mean"] or 0, rate)
    return {
        "targets": {latency: dict(limits) for latency, limits in targets.items()},
        "one_down": one_down,
        "smallest": [{"rate": rate, "cluster": row} for rate, row in smallest.items()],
        "clusters": rows,
        "violations": sum(figures["violations"] for figures in results.values()),
        "warnings": list(dict.fromkeys(warnings)),
    }


def _check_lists(**lists: object) -> None:
    for name, given in lists.items():
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise TypeError(f"{name} takes a list of what to try, as in [{given!r}]")


def _counts_to_try(scenario: Scenario, wanted: Mapping[str, Iterable[int]] | None) -> list[list[int]]:
    """Return the worker counts to try for each of the scenario's groups, as `sweep` describes under `workers`."""
    groups = scenario.groups()
    roles: list[str] = [group.role for group in groups]
    wanted = wanted or {
        role: range(1, min(MAX_WORKERS, max(4, 2 * pool.workers)) + 1)
        for role, pool in groups
        if roles.count(role) == 1
    }
    counts = {role: sorted(_distinct(role, values)) for role, values in wanted.items()}
    for role, values in counts.items():
        if role not in roles:
            flags = " and ".join(f"--{each}" for each in dict.fromkeys(roles))
            raise ValueError(
                f"the scenario has no [{role}] to sweep: give counts for its workers with {flags}, or add that table"
            )
        if roles.count(role) != 1:
            raise ValueError(
                f"only a role with one pool can be swept, and the scenario has {roles.count(role)} [{role}]"
            )
        if not values or values[0] < 0 or values[-1] > MAX_WORKERS:
            raise ValueError(
                f"a pool has 0 to {MAX_WORKERS:,} workers, so {role} cannot have {values[:1] + values[1:][-1:]}"
            )
    return [counts.get(role, [pool.workers]) for role, pool in groups]


def _distinct(name: str, given: Iterable[T]) -> list[T]:
    """Return the values in order, as built-in types and without repeats.

    Raises:
        ValueError: There are more than `MAX_CLUSTERS`.
    """
    if len(values := list(islice(given, MAX_CLUSTERS + 1))) > MAX_CLUSTERS:
        raise ValueError(f"{name} has more to try than the limit of {MAX_CLUSTERS:,} runs")
    return list(dict.fromkeys(cast(T, each.item()) if isinstance(each, np.generic) else each for each in values))


def _runs_at_once(inputs: _SweepInputs, points: list[_Point], executor: Executor) -> int:
    """Return how many runs fit in memory together. Raises `ValueError` if the largest does not fit alone."""
    if not isinstance(executor, ProcessPoolExecutor | ThreadPoolExecutor):
        return MAX_CLUSTERS  # Another executor may run them on other machines, and each run checks its own.
    largest = inputs.scenario.with_groups(inputs.groups_at(points[-1]))
    check_memory(largest, len(inputs.trace))
    return machine_bytes() // needed_bytes(largest, len(inputs.trace))


def _measure_all(
    inputs: _SweepInputs, points: list[_Point], executor: Executor, at_once: int
) -> dict[_Point, dict[str, Any]]:
    """Simulate the points, at most `at_once` at a time, and return the results by point."""
    points, results = list(dict.fromkeys(points)), dict[_Point, dict[str, Any]]()
    with tqdm(total=len(points), unit="run", leave=False, disable=None) as progress:
        for start in range(0, len(points), at_once):
            futures = {executor.submit(inputs.measure, point): point for point in points[start : start + at_once]}
            try:
                for future in as_completed(futures):
                    results[futures[future]] = future.result()
                    progress.update()
            finally:
                for future in futures:
                    future.cancel()
    return results


def _row(
    inputs: _SweepInputs, point: _Point, results: Mapping[_Point, dict[str, Any]], one_down: bool
) -> dict[str, Any]:
    """Return a point's entry in `clusters`. With `one_down`, its misses include those with a worker down."""
    groups, misses = inputs.groups_at(point), list(results[point]["misses"])
    for role, reduced in inputs.with_one_worker_down(point) if one_down and not misses else ():
        for miss in results[reduced]["misses"] if reduced else all_missed(inputs.targets):
            misses.append(miss | {"down": role, "message": f"with one {role} down, {miss['message']}"})
    return {
        "workers": {r: count for r in ROLES if (count := sum(pool.workers for role, pool in groups if role == r))},
        "policy": getattr(point.policy, "__name__", _MEMORY_ADDRESS.sub("", str(point.policy))),
        "rate": point.rate,
        "cost": round(sum(group.cost for group in groups), 6),
        **results[point],
        "misses": misses,
    }
