"""Fits the step model's constants to measured runs, and measures its error on runs that a fit has not seen.

Simulating every run for every trial of the constants would take days. So each run is simulated once, to learn which
steps its requests wait for. The constants are then fitted with those steps held fixed. Errors are always measured by
simulating again.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple, TypeVar, cast, get_args

import numpy as np
import scipy.optimize  # pyright: ignore[reportMissingTypeStubs]
from msgspec.structs import astuple
from numpy.typing import NDArray
from tqdm import tqdm

from ..direct import NeedsProtocolError
from ..engines import ModelledEngine, StepWork
from ..estimates.constants import Constants, Coverage, Engine, Errors, Fit, Kind, read_fit
from ..estimates.gpus import GPUS, Generation
from ..estimates.steps import Estimate, Loads, step_seconds
from .direct_cluster import DirectCluster
from .measured_runs import MeasuredRun
from .summary import latencies_of

T = TypeVar("T")
Vector = NDArray[Any]

PARTS = 5
_GROUPS = [(engine, generation) for engine in get_args(Engine) for generation in get_args(Generation)]
_START = np.array(astuple(Constants()), float)
_IS_SHARE = np.array([name.endswith("_share") for name in Constants.__struct_fields__])
_PULL_TO_START, _PULL_TOGETHER = 0.5, 1.5
"""How strongly the common constants stay near their defaults, and each group's near the common ones."""
_RUNS_FOR_FULL_PULL = 500
"""With fewer runs the pulls weaken, or a small table could not move the constants at all."""
_TTFT_WEIGHT, _OUTLIER = 0.4, 0.1
_NO_COVERAGE = Coverage([], [], [], 0, 0)


class _Profile(NamedTuple):
    """Which steps a run's requests waited for. Similar steps are merged."""

    loads: Vector
    """A row of `Loads` for each kind of step."""
    weights: Vector
    """For each kind, how many such steps there are in the mean time to a first token, and in that per token."""
    rest_s: Vector
    """The parts of those two times that were spent in no step."""


def fit_and_test(runs: Sequence[MeasuredRun], executor: Executor) -> Fit:
    """Return the constants that fit all the runs, with their errors on runs that were left out of a fit."""
    with tqdm(total=3 * len(runs), unit="run", leave=False, disable=None) as progress:

        def each(function: Callable[[MeasuredRun, Fit], T], fits: Iterable[Fit]) -> list[T]:
            results: list[T] = []
            for result in executor.map(function, runs, fits, chunksize=4):
                results.append(result)
                progress.update()
            return results

        start = _fit_of(np.tile(_START, (len(_GROUPS), 1)))
        profiles = each(_profile, [start] * len(runs))

        def errors_without(labels: Sequence[object]) -> Vector:
            """Predict each run from a fit to the runs that have another label."""
            fits = {left: _solve(runs, profiles, [label != left for label in labels]) for left in dict.fromkeys(labels)}
            return np.array(each(_errors, map(fits.__getitem__, labels)))

        by_deployment = errors_without(parts_of(runs))
        models = [run.row.model for run in runs]
        by_model = errors_without(models)
    kinds = np.array([run.kind for run in runs])
    errors: dict[Kind, Errors] = {
        kind: _summary(by_deployment[kinds == kind]) for kind in get_args(Kind) if kind in kinds
    }
    medians = [np.median(by_model[np.array(models) == model, 1]) for model in dict.fromkeys(models)]
    unseen = round(float(np.median(medians)), 3) if len(medians) > 1 else None
    constants = _solve(runs, profiles, [True] * len(runs)).constants
    for engine, generation in set(_GROUPS) - set(map(_group_of, runs)):
        constants[engine][generation] = read_fit(None).constants[engine][generation]
    return Fit(constants, errors, unseen, _coverage(runs))


def parts_of(runs: Sequence[MeasuredRun]) -> list[int]:
    """Return a part for each run, at random. All runs of one deployment are in the same part."""
    deployments = sorted({run.deployment for run in runs})
    random.Random(0).shuffle(deployments)
    part = {deployment: index % PARTS for index, deployment in enumerate(deployments)}
    return [part[run.deployment] for run in runs]


def _group_of(run: MeasuredRun) -> tuple[Engine, Generation]:
    return run.row.engine, GPUS[run.row.gpu].generation


def _cluster(run: MeasuredRun, fit: Fit) -> DirectCluster:
    return DirectCluster(run.scenario(fit), run.trace(), None, run.row.concurrency, 0)


def _mean_seconds(run: MeasuredRun, cluster: DirectCluster) -> Vector:
    """Simulate a run, and return its mean time to a first token and per token. Raises `ValueError` on a failure."""
    latencies = latencies_of(result := cluster.run())
    if any(result.served.failure):
        raise ValueError("a request failed")
    shares = run.shares(len(result.served))
    return np.array([shares @ np.nan_to_num(latencies[name]) for name in ("ttft_ms", "tpot_ms")]) / 1000


def _measured_seconds(run: MeasuredRun) -> Vector:
    return np.array([run.row.ttft_ms, run.row.tpot_ms]) / 1000


def _errors(run: MeasuredRun, fit: Fit) -> Vector:
    """Return the relative errors of a run's two times. A run that cannot be predicted is off by 1,000 times."""
    try:
        return np.abs(_mean_seconds(run, _cluster(run, fit)) / _measured_seconds(run) - 1)
    except (ValueError, NeedsProtocolError):
        return np.full(2, 1000.0)


def _profile(run: MeasuredRun, fit: Fit) -> _Profile | None:
    """Simulate a run, and return which steps its requests waited for, or None if it cannot be simulated."""
    taken: defaultdict[ModelledEngine, list[tuple[float, ...]]] = defaultdict(list)

    def stepped(engine: ModelledEngine, work: StepWork, steps: int, seconds: float, stopped_s: float) -> None:
        context = work.context_tokens + work.sequences * (steps - 1) / 2
        amounts = (work.prompt_tokens, work.attention_pairs, 0, work.sequences, context, work.prompts)
        taken[engine].append((cluster.now(), seconds, steps, *amounts))

    try:
        (cluster := _cluster(run, fit)).clients.stepped = stepped
        simulated_s = _mean_seconds(run, cluster)
    except (ValueError, NeedsProtocolError):
        return None
    served, groups = cluster.clients.served, run.scenario(fit).workers()
    outside_s = sum(group.timing.request_ms for group in run.scenario(fit).groups()) / 1000
    arrived = cluster.clients.started_at + served.arrival_s
    first, last = arrived + served.ttft_s - outside_s, arrived + served.e2e_s - outside_s
    shares = run.shares(len(served))
    per_gap = shares / np.maximum(run.trace().output_tokens - 1, 1)
    by_role: defaultdict[str, list[Vector]] = defaultdict(list)
    for name, engine in cluster.engines.items():
        if rows := taken[engine]:
            table, own = np.array(rows), np.array([name in route for route in served.workers])
            waiting = _steps_waited(table, arrived[own], first[own], shares[own]) * (engine.role != "decode")
            streaming = _steps_waited(table, first[own], last[own], per_gap[own]) * (engine.role != "prefill")
            by_role[name.partition("-")[0]].append(np.column_stack([waiting, streaming, table[:, 3:]]))
    loads, weights = list[Loads](), list[Vector]()
    for role, tables in by_role.items():
        model = cast(Estimate, groups[f"{role}-0"].timing).steps
        for weight, work in _merged(np.concatenate(tables)):
            loads.append(model.loads.of(StepWork(*work)))
            weights.append(weight)
    in_steps_s = step_seconds(Loads(*np.array(loads).T), Constants()) @ np.array(weights)
    return _Profile(np.array(loads), np.array(weights), simulated_s - in_steps_s - [outside_s, 0])


def _steps_waited(table: Vector, starts: Vector, ends: Vector, weights: Vector) -> Vector:
    """Return, for each run of steps, the number of its steps times the mean weight of the spans that were open."""
    times = np.concatenate([starts, ends])
    order = times.argsort(kind="stable")
    open_spans = np.concatenate([weights, -weights])[order].cumsum()
    waited = np.concatenate([[0], (open_spans[:-1] * np.diff(times[order])).cumsum()])
    ended_at, seconds, count = table[:, :3].T
    before, after = np.interp(np.array([ended_at - seconds, ended_at]), times[order], waited)
    return (after - before) / seconds * count


def _merged(table: Vector) -> Iterable[tuple[Vector, list[Any]]]:
    """Merge steps whose prompts and batches are within a factor of two. Yield each kind's weights and mean work."""
    sizes = np.ceil(np.log2(1 + table[:, [2, 5, 7]])) @ [10_000, 100, 1]
    for size in np.unique(sizes):
        similar = table[sizes == size]
        for which in range(2):
            if (total := similar[:, which].sum()) > 1e-9:
                yield np.eye(2)[which] * total, np.average(similar[:, 2:], 0, similar[:, which]).tolist()


def _solve(runs: Sequence[MeasuredRun], profiles: Sequence[_Profile | None], chosen: Sequence[bool]) -> Fit:
    """Return the constants that best fit the chosen runs."""
    pairs = [(run, p) for run, p, is_chosen in zip(runs, profiles, chosen, strict=True) if is_chosen and p is not None]
    if not pairs:
        return _fit_of(np.tile(_START, (len(_GROUPS), 1)))
    group = np.array([_GROUPS.index(_group_of(run)) for run, _ in pairs])
    owner = np.repeat(np.arange(len(pairs)), [len(profile.loads) for _, profile in pairs])
    loads, weights = (np.concatenate([profile[field] for _, profile in pairs]) for field in range(2))
    columns, rest_s = Loads(*loads.T.copy()), np.array([profile.rest_s for _, profile in pairs])
    measured_s = np.array([_measured_seconds(run) for run, _ in pairs])
    is_split = np.array([run.kind == "disaggregated" for run, _ in pairs])

    def misfits(table: Vector) -> Vector:
        """Return each run's two logarithmic errors, given the logarithms of each group's constants."""
        by_run = np.exp(table).T[:, group]
        step_s, own = step_seconds(columns, Constants(*by_run[:, owner])), Constants(*by_run)
        predicted_s = np.column_stack([np.bincount(owner, step_s * weights[:, which]) for which in range(2)]) + rest_s
        predicted_s[:, 0] += (own.request_ms + is_split * own.handover_ms) / 1000
        return (np.log(np.maximum(predicted_s, 1e-6) / measured_s) * [_TTFT_WEIGHT, 1]).ravel()

    shape = len(_GROUPS), len(_START)
    mean = np.kron(np.full((shape[0], shape[0]), 1 / shape[0]), np.eye(shape[1]))
    pull = np.vstack([_PULL_TO_START * mean, _PULL_TOGETHER * (np.eye(len(mean)) - mean)])
    pull *= min(1, len(pairs) / _RUNS_FOR_FULL_PULL) ** 0.5
    origin = np.log(np.tile(_START, shape[0]))

    def residuals(point: Vector) -> Vector:
        return np.concatenate([misfits(point.reshape(shape)), pull @ (point - origin)])

    def slopes(point: Vector) -> Vector:
        # A run depends only on its own group, so one trial gives a constant's slope for all groups.
        table, found = point.reshape(shape), np.zeros((2 * len(pairs), *shape))
        base = misfits(table)
        for constant, change in enumerate(np.eye(shape[1]) * 1e-5):
            found[np.arange(len(base)), group.repeat(2), constant] = (misfits(table + change) - base) / 1e-5
        return np.vstack([found.reshape(len(base), -1), pull])

    solution = cast(Any, scipy.optimize).least_squares(
        residuals, origin, slopes, bounds=(origin - 5, np.where(np.tile(_IS_SHARE, shape[0]), 0, origin + 5)),
        loss="soft_l1", f_scale=_OUTLIER, ftol=1e-4,
    )  # fmt: skip
    return _fit_of(np.exp(solution.x).reshape(shape))


def _fit_of(table: Vector) -> Fit:
    constants: dict[Engine, dict[Generation, Constants]] = defaultdict(dict)
    for (engine, generation), values in zip(_GROUPS, table, strict=True):
        constants[engine][generation] = Constants(*(float(f"{value:.3g}") for value in values))
    return Fit(dict(constants), {}, None, _NO_COVERAGE)


def _summary(errors: Vector) -> Errors:
    ttft, tpot = errors.T
    return Errors(
        len(errors), *(round(float(x), 3) for x in (np.median(tpot), np.percentile(tpot, 90), np.median(ttft)))
    )


def _coverage(runs: Sequence[MeasuredRun]) -> Coverage:
    return Coverage(
        sorted({f"{run.kind} {run.row.engine} {run.row.gpu}" for run in runs}),
        sorted({run.checkpoint.architecture.model_type for run in runs}),
        sorted({run.row.weights for run in runs}),
        max(pool.gpus for run in runs for _, pool in run.groups),
        max(run.row.input_tokens + run.row.output_tokens for run in runs),
    )
