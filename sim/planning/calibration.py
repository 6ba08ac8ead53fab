"""Fits a scenario's timings to a measured run, by replaying that run on it."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import scipy.optimize  # pyright: ignore[reportMissingTypeStubs]
import tomlkit
from numpy.typing import NDArray
from tqdm import tqdm

from ...fsm.serving.policies import Candidate, Demand
from ..engines.timing import DEFAULT_TIMING, Timing
from ..estimates.steps import Estimate
from ..figures import statistic
from ..inputs import InputError
from ..traces.trace import Trace
from .capacity import check_capacity
from .paths import replay
from .scenario import Group, Scenario
from .scenario_file import pool_tables
from .summary import latencies_of
from .targets import Latencies, latencies

Vector = NDArray[np.float64]
_Routes = list[tuple[str, ...] | None]
"""The names of the workers that served each request, or None for a request that failed."""

MIN_MEASURED = 5
"""How many requests must have token times."""
_TERMS = ("step_ms", "prefill_token_ms", "sequence_ms", "context_token_ms")
"""The fields of `Timing` that are always written."""
_TERMS_OF = {"union": _TERMS, "prefill": _TERMS[:2], "decode": (_TERMS[0], *_TERMS[2:])}
"""The fields that are always fitted for each role."""
_LATENCY_OF = {"union": "e2e_ms", "prefill": "ttft_ms", "decode": "tpot_ms"}
"""The latency that says most about each role's speed."""
_LONG_PROMPT_TOKENS = 16_384
"""From this length on, attention takes enough of a prompt's time to be fitted."""
_PAIR_PER_TOKEN = 3e-5
"""The first guess at an attention pair's cost, relative to a token's. It is that of an 8B model."""
_RADII = (0.3, 0.3, 0.2, 0.2, 0.15, 0.1, 0.1, 0.05, 0.05)
"""How far from the current point each round samples, relative to each term.

Runs that are closer together differ mostly by noise: which request joins which step, or is preempted.
"""
_TRUST_RADII = 2.5
"""How far one round may move the point, in radii."""
_OUTLIER = 0.02
"""Relative errors above this count linearly instead of squared."""
_REGULARISATION = 0.05
"""The share by which the error has to fall to justify moving a term by its own size.

In a run whose KV is always full, little else separates the cost of a step from that of its context.
"""
_FLOOR = 0.05
"""The share of the mean latency that is added to both sides before a relative error is taken.

Errors are relative so that requests that did not queue count too. The floor keeps the fastest from dominating.
"""
_TTFT_FLOOR_STEPS = 20
"""The floor for a first token's error, in steps, because where in a step a request arrives is chance."""
_MIN_SIGNAL_TO_NOISE = 6
"""A term counts as determined if doubling it causes this many times the remaining error, whatever the others do."""
_POOR_FIT = 0.1
"""A mean that is still off by more than this share gets a warning."""


class _Replayed(NamedTuple):
    latencies: Latencies
    routes: _Routes


class _FirstGuess:
    """The timings from which a fit starts, for the pools that served a run."""

    def __init__(self, trace: Trace, scenario: Scenario) -> None:
        groups: dict[str, Group] = {group.role: group for group in scenario.groups()}
        self._terms: dict[str, dict[str, float]] = {}
        self.fitted: list[tuple[str, str]] = []
        """The role and the name of each term that is fitted."""
        for role in ("prefill", "decode") if "prefill" in groups else ("union",):
            group, names = groups[role], list(_TERMS_OF[role])
            terms = self._terms[role] = group.timing.terms()
            terms["image_token_ms"] *= group.pool.timing is not None or bool(trace.image_tokens.any())
            terms["request_ms"] *= not isinstance(group.timing, Estimate)  # The run may have been timed in the engine.
            terms |= {name: terms[name] or getattr(DEFAULT_TIMING, name) for name in names}
            if role != "decode" and trace.prompt_tokens.max() >= _LONG_PROMPT_TOKENS:
                terms["attention_pair_ms"] = terms["attention_pair_ms"] or terms["prefill_token_ms"] * _PAIR_PER_TOKEN
                names.append("attention_pair_ms")
            self.fitted += [(role, name) for name in names]

    def scaled(self, factors: Vector) -> dict[str, Timing]:
        """Return each role's timing, with the fitted terms multiplied by `factors`."""
        factor = dict(zip(self.fitted, factors, strict=True))
        # A decode worker computes prompts only after a preemption, and attention shows only in long prompts. Where
        # these costs are not fitted, they scale with the cost of a prompt token that is.
        prompt = next(value for (_, name), value in factor.items() if name == "prefill_token_ms")
        following = {"prefill_token_ms": prompt, "attention_pair_ms": prompt}
        return {
            role: Timing(
                **{n: float(f"{ms * factor.get((role, n), following.get(n, 1)):.5g}") for n, ms in terms.items()}
            )
            for role, terms in self._terms.items()
        }


def calibrate(trace: Trace, scenario: Scenario, executor: Executor) -> dict[str, Any]:
    """Fit a timing for each pool that served the run, except encode, and return what `kvratchet calibrate --json`
    prints.

    Raises:
        InputError: Too few requests have token times, or the scenario could not have served the run.
        ValueError: The scenario has faults, or several pools of one role.
    """
    _check_can_calibrate(trace, scenario)
    # Requests that arrive after the last measured token cannot affect any measurement.
    trace = trace.part(slice(np.searchsorted(trace.time_s, np.nanmax(trace.time_s + trace.e2e_s), "right")))
    measured = latencies(trace.ttft_s.astype(float), trace.e2e_s.astype(float), trace.output_tokens)
    guess = _FirstGuess(trace, scenario)
    with tqdm(unit="run", leave=False, disable=None) as progress:

        def replay_all(points: list[Vector]) -> list[Latencies]:
            """Simulate each point. All reuse the first one's routing, so that only their timings differ."""
            progress.update(len(points))
            first = _replay(trace, scenario, None, guess.scaled(points[0]))
            others = executor.map(partial(_replay, trace, scenario, first.routes), map(guess.scaled, points[1:]))
            return [run.latencies for run in (first, *others)]

        factors, is_undetermined = _fit(replay_all, measured, [role for role, _ in guess.fitted])
        [simulated] = replay_all([factors])
    timings = {
        role: {term: ms for term, ms in timing.terms().items() if ms or term in _TERMS}
        for role, timing in guess.scaled(factors).items()
    }
    names = [term if role == "union" else f"{role}'s {term}" for role, term in guess.fitted]
    comparison = _comparison(measured, simulated)
    comparison["warnings"] += trace.warnings
    if undetermined := ", ".join(compress(names, is_undetermined)):
        advice = "trust the timings for loads like its own, or measure batches of more varied sizes and lengths"
        comparison["warnings"].append(f"this run does not pin down {undetermined}: {advice}")
    return {"timing": timings.get("union") or timings["decode"], "timings": timings, **comparison}


def with_timing(scenario_text: str, timings: Mapping[str, dict[str, float]], source: Path, target: Path) -> str:
    """Return the scenario's text with each role's timing written into its pool, keeping comments and order.

    The text was read from `source` and will be saved as `target`, so relative paths in `[model]` are adjusted.
    """
    document: Any = tomlkit.parse(scenario_text)
    for key in ("config", "constants"):
        path = document.get("model", {}).get(key)
        if path and not Path(path).is_absolute() and (source.parent / path).exists():
            document["model"][key] = os.path.relpath(source.parent / path, target.parent)
    for (role, *_), pool in list(pool_tables(document)):
        if timing := timings.get(str(role)):
            table = pool.setdefault("timing", tomlkit.inline_table())
            table.update(dict.fromkeys(table, 0) | timing)
    return cast(str, document.as_string())


def _check_can_calibrate(trace: Trace, scenario: Scenario) -> None:
    """Raise an error if this run and scenario cannot be calibrated."""
    if (count := int((trace.e2e_s >= trace.ttft_s).sum())) < MIN_MEASURED:
        formats = "a measured run, aiperf's profile_export.jsonl, or what vllm bench serve --save-detailed writes"
        raise InputError(
            trace.source, None, f"{count} requests have token times, and {MIN_MEASURED} must: give {formats}"
        )
    roles = [group.role for group in scenario.groups()]
    if len(set(roles)) < len(roles):
        raise ValueError("one run cannot tell unlike workers apart: calibrate each kind on a run of its own")
    if scenario.faults:
        raise ValueError("a scenario with faults cannot be calibrated: remove its [[faults]], and add them back later")
    check_capacity(trace, scenario)


def _replay(trace: Trace, scenario: Scenario, routes: _Routes | None, timings: Mapping[str, Timing]) -> _Replayed:
    """Simulate the run with these timings. It follows `routes` if they are given."""

    def repeat_route(workers: Sequence[Candidate], demand: Demand) -> Candidate:
        route = routes and routes[int(demand.task.id)]
        return next((worker for worker in workers if worker.name in (route or ())), workers[0])

    groups = (group.changed(timing=timings.get(group.role, group.pool.timing)) for group in scenario.groups())
    run = replay(scenario.with_groups(groups), trace, repeat_route if routes else None)
    for row in np.flatnonzero(np.isnan(run.served.e2e_s) & ~np.isnan(trace.e2e_s)):
        if run.served.failure[row].code == "refused":
            cause = f"it was measured, but in the scenario {run.served.failure[row].message}"
            raise InputError(trace.source, trace.line.item(row), cause)
    return _Replayed(latencies_of(run), run.served.workers.tolist())


def _fit(
    replay: Callable[[list[Vector]], list[Latencies]], measured: Latencies, roles: list[str]
) -> tuple[Vector, list[bool]]:
    """Return the factor that fits each term, and whether the run leaves that term undetermined.

    `roles` has the pool of each term. A factor common to a pool's terms is found first, so that the schedule is roughly
    right. Each round then simulates points around the current one, fits a linear model to their errors, and moves to
    that model's best nearby point.
    """
    scale = np.ones(terms := len(roles))
    for _ in range(5):
        [simulated] = replay([scale])
        ratio = np.array(
            [np.nanmedian(measured[name] / simulated[name]) for name in map(_LATENCY_OF.__getitem__, roles)]
        )
        scale *= np.clip(np.nan_to_num(ratio, nan=0.1), 0.01, 100) ** 0.6  # Damped, as queues amplify a change.
    point, planes = np.ones(terms), list[Vector]()
    for radius in _RADII:
        reach = np.diag(radius * np.maximum(point, 0.3))
        around = [point, *(point + reach), *np.maximum(point - reach, 0)]
        errors = np.array([_errors(measured, simulated) for simulated in replay([scale * near for near in around])])
        plane = np.linalg.lstsq(np.column_stack([np.ones(len(around)), around]), errors, rcond=None)[0].astype(float)
        point = _minimise_on_plane(plane, point, _TRUST_RADII * reach.diagonal())
        planes.append(plane)
    slopes = np.average(planes, 0, np.square(_RADII))[1:] * np.maximum(point, 0.3)[:, None]
    noise = np.abs(_errors(measured, replay([scale * point])[0])).mean()
    is_undetermined = [_independent_effect(slopes, term) < _MIN_SIGNAL_TO_NOISE * noise for term in range(terms)]
    return scale * point.round(5), is_undetermined


def _independent_effect(slopes: Vector, term: int) -> float:
    """Return the mean size of the part of a term's effect that no change to the other terms can imitate."""
    others = np.delete(slopes, term, 0)
    return float(np.abs(slopes[term] - slopes[term] @ np.linalg.pinv(others) @ others).mean())


def _minimise_on_plane(plane: Vector, point: Vector, reach: Vector) -> Vector:
    """Return the point within `reach` of `point` at which the linear model `plane` predicts the least error."""
    penalty = _REGULARISATION * np.abs(plane[0] + point @ plane[1:]).sum()

    def errors(near: Vector) -> Vector:
        return np.append(plane[0] + near @ plane[1:], penalty * (near - 1))

    bounds = np.maximum(point - reach, 0), point + reach
    return cast(Any, scipy.optimize).least_squares(errors, point, bounds=bounds, loss="soft_l1", f_scale=_OUTLIER).x


def _errors(measured: Latencies, simulated: Latencies) -> Vector:
    """Return the relative errors of a simulation's latencies.

    They are compared request by request, and again in sorted order. The second comparison holds even if requests went
    to other workers than in the measured run.
    """
    errors: list[Vector] = []
    for name, all_real_ms in measured.items():
        known = all_real_ms > 0
        if known.any():
            real_ms = all_real_ms[known]
            simulated_ms = np.nan_to_num(simulated[name][known], nan=10 * real_ms.max())
            least = _TTFT_FLOOR_STEPS * (statistic("mean", measured["tpot_ms"]) or 0) if name == "ttft_ms" else 0
            floor, unit = max(least, _FLOOR * real_ms.mean()), max(least, real_ms.mean())
            errors += [
                np.log((simulated_ms + floor) / (real_ms + floor)),
                (np.sort(simulated_ms) - np.sort(real_ms)) / unit,
            ]
    return np.concatenate(errors)


def _comparison(measured: Latencies, simulated: Latencies) -> dict[str, Any]:
    """Return the measured and simulated mean of each latency, with a warning for each that fits poorly."""
    means: dict[str, dict[str, float | None]] = {}
    for name, real_ms in measured.items():
        real, predicted = statistic("mean", real_ms), statistic("mean", simulated[name][~np.isnan(real_ms)])
        means[name] = {
            "measured": real,
            "simulated": predicted,
            "error": round(predicted / real - 1, 4) if real and predicted else None,
        }
    poor = [name for name, mean in means.items() if abs(mean["error"] or 0) > _POOR_FIT]
    advice = "check the scenario's workers, blocks, max_batch_tokens and max_sequences against the run's"
    return {
        "measured_requests": int((~np.isnan(measured["e2e_ms"])).sum()),
        **means,
        "warnings": [f"the mean of {name} is still off by over {_POOR_FIT:.0%}: {advice}" for name in poor],
    }
