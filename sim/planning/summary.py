"""Computes the results and warnings of a simulated run. None of them depends on the wall clock."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import asdict

from ...events.tiers import TIERS
from ..figures import distribution
from ..traces.profile import trace_warnings
from .runs import Run
from .scenario import Estimate, Scenario
from .targets import Latencies, Targets, good_requests, latencies, misses


def latencies_of(run: Run) -> Latencies:
    return latencies(run.served.ttft_s, run.served.e2e_s, run.trace.output_tokens)


def summarise(run: Run, targets: Targets | None = None) -> dict[str, Any]:
    """Return what `kvratchet sim --json` prints."""
    served, measured, targets = run.served, latencies_of(run), targets or {}
    completed, prompt_tokens = int((~np.isnan(served.e2e_s)).sum()), int(run.trace.prompt_tokens.sum())
    cached = {tier: int(served[tier].sum()) for tier in TIERS}
    duration_s = float(served.ended_at.max()) - run.started_at
    served_by = Counter(worker for route in served.workers if route for worker in route)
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
        "misses": misses(targets, measured),
        "cached_tokens": sum(cached.values()),
        "cached_tokens_by_tier": cached,
        "prefix_hit_ratio": round(sum(cached.values()) / prompt_tokens, 6) if has_hashes else None,
        **{name: distribution(values) for name, values in measured.items()},
        "failures": dict(sorted(Counter(failure.code for failure in served.failure if failure).items())),
        "served_by": {name: served_by[name] for name in run.scenario.workers()},
        "pools": [
            {"role": g.role, "workers": g.pool.workers, "blocks": g.pool.blocks, "timing": asdict(g.timing)}
            for g in run.scenario.groups()
        ],
        "path": run.path,
        "why_full": run.why_full,
        "outcomes": run.outcomes,
        "digest": run.digest,
        "warnings": [*timing_warnings(run.scenario), *trace_warnings(run.trace), *_run_warnings(run)],
    }


def timing_warnings(scenario: Scenario) -> list[str]:
    """Return a warning for each role whose timings are guessed or estimated."""
    warnings = [
        f"[{role}] runs on default timings, which are guesses: give it a gpu or a timing table, or calibrate it"
        if pool.timing is None
        else f"[{role}] runs on a roofline estimate, which can be far off: calibrate it on a measured run"
        for role, pool in scenario.groups()
        if pool.timing is None or isinstance(pool.timing, Estimate)
    ]
    return list(dict.fromkeys(warnings))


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
        yield f"{count:,} requests failed with {code}; for the first, on line {run.trace.line[id]}, {failure.message}"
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
