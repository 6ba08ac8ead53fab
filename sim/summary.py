"""A run's figures. None of them depends on the wall clock."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..events.tiers import TIERS
from .cluster import Run, Served
from .scenario import Scenario
from .trace import Arrival, Trace


def summarise(run: Run, scenario: Scenario, trace: Trace) -> dict[str, Any]:
    rows = list(request_rows(run, trace))
    done = [row for row in rows if row["state"] == "done"]
    cached_tokens = sum(served.cached_tokens for served in run.served)
    prompt_tokens = sum(arrival.prompt_tokens for arrival in trace.arrivals)
    has_hashes = any(arrival.block_hashes for arrival in trace.arrivals)
    causes = Counter(served.failure.code for served in run.served if served.failure)
    served_by = Counter(worker for served in run.served for worker in served.workers)
    return {
        "requests": len(rows),
        "completed": len(done),
        "failed": len(rows) - len(done),
        "retries": sum(max(0, served.attempts - 1) for served in run.served),
        "violations": len(run.violations),
        "cached_tokens": cached_tokens,
        "cached_tokens_by_tier": {tier: sum(served.cached.get(tier, 0) for served in run.served) for tier in TIERS},
        "prefix_hit_ratio": round(cached_tokens / prompt_tokens, 6) if has_hashes and prompt_tokens else None,
        **{name: _distribution([row[name] for row in done]) for name in ("ttft_ms", "tpot_ms", "e2e_ms")},
        "failures": dict(sorted(causes.items())),
        "served_by": {name: served_by[name] for name in scenario.worker_names()},
        "outcomes": run.outcomes,
        "digest": run.digest,
        "warnings": [
            f"[{role}] runs on default timings, which are guesses: give it a timing table"
            for role, pool in scenario.pools().items()
            if pool.timing is None
        ],
    }


def request_rows(run: Run, trace: Trace) -> Iterator[dict[str, Any]]:
    for index, (arrival, served) in enumerate(zip(trace.arrivals, run.served, strict=True)):
        yield {
            "id": index,
            "state": "failed" if served.e2e_s is None else "done",
            "arrival_s": arrival.time_s,
            "input_tokens": arrival.prompt_tokens,
            "output_tokens": arrival.output_tokens,
            "cached_tokens": served.cached_tokens,
            "attempts": served.attempts,
            "workers": served.workers,
            "ttft_ms": _ms(served.ttft_s),
            "tpot_ms": _ms(_time_per_token_s(arrival, served)),
            "e2e_ms": _ms(served.e2e_s),
            "failure": served.failure and str(served.failure),
        }


def _time_per_token_s(arrival: Arrival, served: Served) -> float | None:
    if served.e2e_s is None or served.ttft_s is None or arrival.output_tokens < 2:
        return None
    return (served.e2e_s - served.ttft_s) / (arrival.output_tokens - 1)


def _ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 4)


def _distribution(values: list[float | None]) -> dict[str, float | None]:
    known = np.array([value for value in values if value is not None])
    figures = [known.mean(), *np.percentile(known, [50, 90, 99])] if len(known) else [None] * 4
    return {
        name: None if figure is None else round(float(figure), 3)
        for name, figure in zip(("mean", "p50", "p90", "p99"), figures, strict=True)
    }
