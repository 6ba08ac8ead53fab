"""Fits a scenario's timings to a measured run, by replaying that run on it."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, cast

import numpy as np
import scipy.optimize  # pyright: ignore[reportMissingTypeStubs]
import tomlkit
from msgspec.structs import asdict
from numpy.typing import NDArray
from tqdm import tqdm

from ...fsm.serving.policies import Candidate, Demand
from ..engines.timing import DEFAULT_TIMING, Timing
from ..figures import statistic
from ..inputs import InputError
from ..traces.trace import Trace
from .capacity import check_capacity
from .cluster import Cluster
from .scenario import Scenario
from .scenario_file import pool_tables
from .summary import latencies_of
from .targets import Latencies, latencies

Vector = NDArray[np.float64]
_Teams = list[tuple[str, ...] | None]
"""The workers of each request."""

MIN_MEASURED = 5
_TERMS = ("step_ms", "prefill_token_ms", "sequence_ms", "context_token_ms")
_LONG_PROMPT_TOKENS = 16_384
"""From here on, attention takes enough of a prompt's time to be fitted."""
_PAIR_PER_TOKEN = 3e-5
"""For a start: the cost of an attention pair over that of a token, in an 8B model."""
_RADII = (0.3, 0.3, 0.2, 0.2, 0.15, 0.1, 0.1, 0.05, 0.05)
"""Each round fits a plane to runs this far around: nearer ones differ only in who joins which step or is preempted."""
_TRUST = 2.5
"""How far a plane is followed, in radii."""
_OUTLIER = 0.02
"""Errors above this share count in proportion, and not squared."""
_PULL = 0.05
"""To move a term by its own size, the error has to fall by this share. In a run whose KV is always full, little else
tells a step's cost from its context's."""
_FLOOR = 0.05
"""A request's error is relative, so that those that did not queue count too, down to this share of the mean."""
_LUCKY_STEPS = 20
"""Where in a step a request arrives is luck, so a first token's error is relative to no less than this many steps."""
_PINNED = 6
"""A term is known if doubling it, whatever the others do, makes this many times the error that is left."""
_POOR_FIT = 0.1


def calibrate(trace: Trace, scenario: Scenario, executor: Executor) -> dict[str, Any]:
    """One timing for every pool but encode, and how well the run then matches."""
    _check(trace, scenario)
    # What arrives after the last measured token changes none of them.
    trace = trace.part(slice(np.searchsorted(trace.time_s, np.nanmax(trace.time_s + trace.e2e_s), "right")))
    measured = latencies(trace.ttft_s.astype(float), trace.e2e_s.astype(float), trace.output_tokens)
    group = next(group for group in scenario.groups() if group.role != "encode")
    start = asdict(group.timing)
    guess = {term: start[term] or getattr(DEFAULT_TIMING, term) for term in _TERMS}
    if trace.prompt_tokens.max() >= _LONG_PROMPT_TOKENS:
        guess["attention_pair_ms"] = start["attention_pair_ms"] or guess["prefill_token_ms"] * _PAIR_PER_TOKEN
    start["image_token_ms"] *= group.pool.timing is not None or bool(trace.image_tokens.any())

    def timing_at(factors: Vector) -> Timing:
        factor = dict(zip(guess, factors, strict=True))
        fitted = {"attention_pair_ms": start["attention_pair_ms"] * factor["prefill_token_ms"]}  # unless it has its own
        fitted |= {term: ms * factor[term] for term, ms in guess.items()}
        return Timing(**start | {term: float(f"{ms:.5g}") for term, ms in fitted.items()})

    with tqdm(unit="run", leave=False, disable=None) as progress:

        def replay(points: list[Vector]) -> list[Latencies]:
            """All route as the first does, so that they differ by their timings and not by luck."""
            progress.update(len(points))
            first, teams = _replay(trace, scenario, None, timing_at(points[0]))
            others = executor.map(partial(_replay, trace, scenario, teams), map(timing_at, points[1:]))
            return [first, *(simulated for simulated, _ in others)]

        factors, is_loose = _fit(replay, measured, len(guess))
        [simulated] = replay([factors])
    timing = {term: ms for term, ms in asdict(timing_at(factors)).items() if ms or term in _TERMS}
    comparison = _comparison(measured, simulated)
    comparison["warnings"] += trace.warnings
    if loose := ", ".join(compress(guess, is_loose)):
        advice = "trust the timings for loads like its own, or measure batches of more varied sizes and lengths"
        comparison["warnings"].append(f"this run does not pin down {loose}: {advice}")
    return {"timing": timing, **comparison}


def with_timing(scenario_text: str, timing: dict[str, float], source: Path, target: Path) -> str:
    """The text of `source`, with its comments and order, to be saved as `target`."""
    document: Any = tomlkit.parse(scenario_text)
    if (config := document.get("model", {}).get("config")) and not Path(config).expanduser().is_absolute():
        document["model"]["config"] = os.path.relpath(source.parent / config, target.parent)
    for (role, *_), pool in list(pool_tables(document)):
        if role != "encode":
            table = pool.setdefault("timing", tomlkit.inline_table())
            table.update(dict.fromkeys(table, 0) | timing)
    return cast(str, document.as_string())


def _check(trace: Trace, scenario: Scenario) -> None:
    if (count := int((trace.e2e_s >= trace.ttft_s).sum())) < MIN_MEASURED:
        formats = "a measured run, or what vllm bench serve --save-detailed writes"
        raise InputError(
            trace.source, None, f"{count} requests have token times, and {MIN_MEASURED} must: give {formats}"
        )
    roles = [group.role for group in scenario.groups()]
    if len(set(roles)) < len(roles):
        raise ValueError("one run cannot tell unlike workers apart: calibrate each kind on a run of its own")
    if scenario.faults:
        raise ValueError("a scenario to calibrate has no faults: add them afterwards")
    check_capacity(trace, scenario)


def _replay(trace: Trace, scenario: Scenario, teams: _Teams | None, timing: Timing) -> tuple[Latencies, _Teams]:
    def as_before(workers: Sequence[Candidate], demand: Demand) -> Candidate:
        team = teams and teams[int(demand.task.id)]
        return next((worker for worker in workers if worker.name in (team or ())), workers[0])

    groups = (group if group.role == "encode" else group.changed(timing=timing) for group in scenario.groups())
    run = Cluster(scenario.with_groups(groups), trace, policy=as_before if teams else None).run()
    for row in np.flatnonzero(np.isnan(run.served.e2e_s) & ~np.isnan(trace.e2e_s)):
        if run.served.failure[row].code == "refused":
            cause = f"it was measured, but in the scenario {run.served.failure[row].message}"
            raise InputError(trace.source, trace.line.item(row), cause)
    return latencies_of(run), run.served.workers.tolist()


def _fit(
    replay: Callable[[list[Vector]], list[Latencies]], measured: Latencies, terms: int
) -> tuple[Vector, list[bool]]:
    """The factor of each term, and whether it is loose. A common one comes first, for a roughly right schedule."""
    scale = np.ones(terms)
    for _ in range(5):
        ratio = np.nanmedian(measured["e2e_ms"] / replay([scale])[0]["e2e_ms"])
        scale *= np.clip(np.nan_to_num(ratio, nan=0.1), 0.01, 100) ** 0.6  # queues make more of a change
    point, planes = np.ones(terms), list[Vector]()
    for radius in _RADII:
        reach = np.diag(radius * np.maximum(point, 0.3))
        around = [point, *(point + reach), *np.maximum(point - reach, 0)]
        errors = np.array([_errors(measured, simulated) for simulated in replay([scale * near for near in around])])
        plane = np.linalg.lstsq(np.column_stack([np.ones(len(around)), around]), errors, rcond=None)[0].astype(float)
        point = _lowest_on(plane, point, _TRUST * reach.diagonal())
        planes.append(plane)
    slopes = np.average(planes, 0, np.square(_RADII))[1:] * np.maximum(point, 0.3)[:, None]
    noise = np.abs(_errors(measured, replay([scale * point])[0])).mean()
    return scale * point.round(5), [_own_effect(slopes, term) < _PINNED * noise for term in range(terms)]


def _own_effect(slopes: Vector, term: int) -> float:
    """What no change of the other terms can mimic."""
    others = np.delete(slopes, term, 0)
    return float(np.abs(slopes[term] - slopes[term] @ np.linalg.pinv(others) @ others).mean())


def _lowest_on(plane: Vector, point: Vector, reach: Vector) -> Vector:
    pull = _PULL * np.abs(plane[0] + point @ plane[1:]).sum()

    def errors(near: Vector) -> Vector:
        return np.append(plane[0] + near @ plane[1:], pull * (near - 1))

    bounds = np.maximum(point - reach, 0), point + reach
    return cast(Any, scipy.optimize).least_squares(errors, point, bounds=bounds, loss="soft_l1", f_scale=_OUTLIER).x


def _errors(measured: Latencies, simulated: Latencies) -> Vector:
    """Of each request; and of each rank in sorted order, which holds even if requests went to other workers."""
    errors: list[Vector] = []
    for name, all_theirs in measured.items():
        known = all_theirs > 0
        if known.any():
            theirs = all_theirs[known]
            ours = np.nan_to_num(simulated[name][known], nan=10 * theirs.max())
            least = _LUCKY_STEPS * (statistic("mean", measured["tpot_ms"]) or 0) if name == "ttft_ms" else 0
            floor, unit = max(least, _FLOOR * theirs.mean()), max(least, theirs.mean())
            errors += [np.log((ours + floor) / (theirs + floor)), (np.sort(ours) - np.sort(theirs)) / unit]
    return np.concatenate(errors)


def _comparison(measured: Latencies, simulated: Latencies) -> dict[str, Any]:
    means: dict[str, dict[str, float | None]] = {}
    for name, theirs in measured.items():
        real, ours = statistic("mean", theirs), statistic("mean", simulated[name][~np.isnan(theirs)])
        means[name] = {
            "measured": real,
            "simulated": ours,
            "error": round(ours / real - 1, 4) if real and ours else None,
        }
    poor = [name for name, mean in means.items() if abs(mean["error"] or 0) > _POOR_FIT]
    advice = "check the scenario's workers, blocks, max_batch_tokens and max_sequences against the run's"
    return {
        "measured_requests": int((~np.isnan(measured["e2e_ms"])).sum()),
        **means,
        "warnings": [f"the mean of {name} is still off by over {_POOR_FIT:.0%}: {advice}" for name in poor],
    }
