"""Computes the results and warnings of a simulated run. None of them depends on the wall clock."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...events.tiers import TIERS
from ..estimates.steps import Estimate
from ..figures import STATISTICS, statistic
from ..traces.profile import trace_warnings
from ..traces.trace import Trace
from .runs import Run
from .scenario import Scenario
from .targets import Latencies, Targets, count_of_requests, gap_statistic, good_requests, latencies, misses

_ERRORS_ARE_OF_MEANS = (
    ". The percentages are errors of mean latencies; near saturation a p99 can be off by a multiple,"
    " so leave room in the rate, as with --rate 1.3"
)
_NOTABLE_SHARE = 0.01
"""Warn if at least this share of the requests is unusually long, because that many can set the p99."""
_MIN_LIFETIMES = 10
"""A trace should last at least this many times a request's mean latency."""
REQUEST_KEYS = (
    "id", "line", "state", "arrival_s", "input_tokens", "output_tokens", "cached_tokens", "attempts", "preemptions",
    "workers", "queued_ms", "ttft_ms", "tpot_ms", "e2e_ms", "failure",
)  # fmt: skip
"""The keys of each of `request_rows`, in order."""


def latencies_of(run: Run) -> Latencies:
    return latencies(run.served.ttft_s, run.served.e2e_s, run.trace.output_tokens)


def summarise(run: Run, targets: Targets | None = None) -> dict[str, Any]:
    """Return what `kvratchet sim --json` prints."""
    served, measured, targets = run.served, latencies_of(run), targets or {}
    completed, prompt_tokens = int((~np.isnan(served.e2e_s)).sum()), int(run.trace.prompt_tokens.sum())
    cached = {tier: int(served[tier].sum()) for tier in TIERS}
    duration_s = float(served.ended_at.max()) - run.started_at
    served_by = Counter(worker for route in served.workers if route for worker in route)
    is_done = ~np.isnan(served.e2e_s)
    tokens_per_s = int(run.trace.output_tokens[is_done].sum()) / duration_s if duration_s > 0 else 0
    gpus, cost = (sum(getattr(group, name) for group in run.scenario.groups()) for name in ("gpus", "cost"))
    statistics = dict.fromkeys([*STATISTICS, *(name for limits in targets.values() for name in limits)])
    has_hashes = run.trace.has_hashes and prompt_tokens
    return {
        "requests": len(served),
        "completed": completed,
        "failed": len(served) - completed,
        "retries": int(np.maximum(served.attempts - 1, 0).sum()),
        "preemptions": int(served.preemptions.sum()),
        "violations": len(run.violations),
        "duration_s": round(duration_s, 6),
        "goodput_per_s": round(int(good_requests(targets, measured).sum()) / duration_s, 6) if duration_s > 0 else 0,
        "output_tokens_per_gpu_s": round(tokens_per_s / gpus, 3),
        "cost_per_million_tokens": round(1e6 * cost / 3600 / tokens_per_s, 6) if tokens_per_s else None,
        "misses": misses(targets, measured, run.gaps, int(run.trace.output_tokens[~is_done].sum())),
        "cached_tokens": sum(cached.values()),
        "cached_tokens_by_tier": cached,
        "prefix_hit_ratio": round(sum(cached.values()) / prompt_tokens, 6) if has_hashes else None,
        **{latency: {name: statistic(name, values) for name in statistics} for latency, values in measured.items()},
        "itl_ms": {name: gap_statistic(name, run.gaps) for name in statistics},
        "failures": dict(sorted(Counter(failure.code for failure in served.failure if failure).items())),
        "served_by": {name: served_by[name] for name in run.scenario.workers()},
        "pools": [
            {"role": g.role, "workers": g.pool.workers, "blocks": g.pool.blocks, "timing": g.timing.terms()}
            for g in run.scenario.groups()
        ],
        "path": run.path,
        "why_full": run.why_full,
        "outcomes": run.outcomes,
        "digest": run.digest,
        "warnings": [
            *timing_warnings(run.scenario),
            *_length_warnings(run),
            *trace_warnings(run.trace),
            *_run_warnings(run),
        ],
    }


def timing_warnings(scenario: Scenario) -> list[str]:
    """Return warnings for the roles whose timings are guessed or estimated."""
    roles_by_text: dict[str, dict[str, None]] = {}
    for role, pool in scenario.groups():
        if pool.timing is None:
            text = "default timings, which are guesses: give a gpu or a timing table, or calibrate"
            roles_by_text.setdefault(text, {})[f"[{role}]"] = None
        elif isinstance(pool.timing, Estimate):
            errors, stop, rest = pool.timing.note.partition(". ")
            text = f"an estimate: {errors}{_ERRORS_ARE_OF_MEANS * ('%' in errors)}{stop}{rest}"
            roles_by_text.setdefault(text, {})[f"[{role}]"] = None
    return [f"{' and '.join(roles)} run{'s' * (len(roles) == 1)} on {text}" for text, roles in roles_by_text.items()]


def _length_warnings(run: Run) -> Iterator[str]:
    """Yield a warning if the timings are estimated, and many requests are longer than any measured one."""
    estimates = (pool.timing for _, pool in run.scenario.groups() if isinstance(pool.timing, Estimate))
    if longest := min((estimate.longest_tokens for estimate in estimates), default=0):
        share = (run.trace.prompt_tokens + run.trace.output_tokens > longest).mean()
        if share >= _NOTABLE_SHARE:
            yield (
                f"{share:.0%} of the requests have over {longest:,} tokens, which no measured run had, so expect the"
                " estimate's errors to be larger"
            )


def is_too_short(trace: Trace, mean_e2e_ms: float, rate: float) -> bool:
    """Return whether the trace, at that rate, may end before a growing queue shows in the latencies."""
    return trace.duration_s / rate < _MIN_LIFETIMES * mean_e2e_ms / 1000


def short_trace_warnings(trace: Trace, targets: Targets, mean_e2e_ms: float, rate: float = 1) -> Iterator[str]:
    """Yield warnings if the trace is too short to trust that a cluster meets its targets."""
    if is_too_short(trace, mean_e2e_ms, rate):
        yield (
            f"{f'at rate {rate:g} ' * (rate != 1)}the trace is shorter than {_MIN_LIFETIMES} times a request's mean"
            " latency, so a growing queue may not show: use a longer trace"
        )
    if targets.keys() & {"tpot_ms", "itl_ms"} and trace.output_tokens.max() < 2:
        yield "no answer has two tokens, so the targets for the time between tokens were not checked"
    for name in dict.fromkeys(name for limits in targets.values() for name in limits if name not in ("mean", "p100")):
        if round(len(trace) * (100 - float(name[1:])), 6) < 100:
            yield f"{len(trace):,} requests are too few for a {name}"


def request_rows(run: Run) -> Iterator[dict[str, Any]]:
    """Yield the row that `kvratchet sim --requests` writes for each request, in the order of the trace's file."""
    trace, measured = run.trace, latencies_of(run)
    for id in np.argsort(trace.line, kind="stable").tolist():
        served = dict[str, Any](zip(run.served.dtype.names or (), run.served.item(id), strict=True))
        yield {
            "id": id,
            "line": trace.line.item(id),
            "state": "failed" if math.isnan(served["e2e_s"]) else "done",
            "arrival_s": served["arrival_s"],
            "input_tokens": trace.prompt_tokens.item(id),
            "output_tokens": trace.output_tokens.item(id),
            "cached_tokens": sum(served[tier] for tier in TIERS),
            "attempts": served["attempts"],
            "preemptions": served["preemptions"],
            "workers": served["workers"] or (),
            "queued_ms": _rounded(1000 * served["began_s"]),
            **{name: _rounded(values.item(id)) for name, values in measured.items()},
            "failure": served["failure"] and str(served["failure"]),
        }


def _run_warnings(run: Run) -> Iterator[str]:
    """Yield warnings about failed requests, and about settings that had no effect or look like mistakes."""
    failed = [(id, failure) for id, failure in enumerate(run.served.failure) if failure]
    first_with = {failure.code: (id, failure) for id, failure in reversed(failed)}
    for code, count in Counter(failure.code for _, failure in failed).items():
        id, failure = first_with[code]
        where = f"{'for the first, ' * (count > 1)}on line {run.trace.line[id]}"
        yield f"{count_of_requests(count)} failed with {code}; {where}, {failure.message}"
    if not run.trace.has_hashes and (run.scenario.cache or run.scenario.routing.policy == "kv-affinity"):
        yield "the trace has no prefix data, so no cache hits, whatever the policy and the tiers"
    for role, timing in ((group.role, group.timing) for group in run.scenario.groups()):
        if role in ("decode", "union") and not (timing.step_ms or timing.sequence_ms or timing.context_token_ms):
            yield f"[{role}] decodes in no time: its timing has no step_ms, sequence_ms or context_token_ms"
    end_s = run.served.ended_at.max()
    if late := [fault.at_s for fault in run.scenario.faults if fault.at_s > end_s]:
        yield f"the last request ends at {end_s:,.0f} s, so the faults from {min(late):g} s on touch none"


def _rounded(ms: float) -> float | None:
    return None if math.isnan(ms) else round(ms, 4)
