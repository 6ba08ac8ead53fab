"""Finds how much more traffic a deployment can take before it misses a target."""

from bisect import bisect_left

from ..planning.summary import is_too_short
from ..traces.trace import Trace
from .trials import Trial

_RATES = (1.05, 1.1, 1.15, 1.2, 1.25, 1.3, 1.4, 1.5, 1.6, 1.75, 2, 2.5, 3, 4, 5)
"""The multipliers to choose among. Bisecting 15 of them takes four runs."""


def headroom(trial: Trial, trace: Trace, seed: int, mean_e2e_ms: float) -> dict[str, float | None]:
    """Return a multiplier of the trace's rate at which the trial meets its targets, and the next, at which it misses.

    The trial must meet them at the trace's own rate. `misses_at` is None if no rate that was tried missed.
    """
    # A faster trace is shorter too, and on a short one an overloaded cluster meets its targets.
    rates = [rate for rate in _RATES if not is_too_short(trace, mean_e2e_ms, rate)]
    met = bisect_left(rates, True, key=lambda rate: bool(trial.run(trace.faster(rate), seed).missed))
    return {"meets_at": [1, *rates][met], "misses_at": [*rates, None][met]}
