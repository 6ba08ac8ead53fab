"""Latency targets, and the checks of a run against them. A failed request counts as infinitely slow."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..figures import is_statistic, statistic

LATENCIES = {"ttft_ms": "first token", "tpot_ms": "per token", "e2e_ms": "end to end"}
"""The label that tables and charts show for each latency that a request has."""
ALL_LATENCIES = LATENCIES | {"itl_ms": "between tokens"}
"""The same with the gaps between single tokens, of which a request has many. A target is for one of these."""
GAP_UNITS_PER_S = 100_000

Latencies = dict[str, NDArray[np.float64]]
"""For each latency, the milliseconds of each request. NaN if the request failed, or has no gap between tokens."""
Gaps = dict[int, int]
"""How many gaps between two tokens of an answer had each length. A length is in units of 10 µs."""
Targets = Mapping[str, Mapping[str, float]]
"""Limits in milliseconds, by latency and statistic, such as `{"ttft_ms": {"p99": 500}}`."""
Miss = dict[str, Any]
"""A target that was missed, as `--json` prints it."""


def latencies(ttft_s: NDArray[Any], e2e_s: NDArray[Any], output_tokens: NDArray[Any]) -> Latencies:
    """Compute the three latencies from each request's seconds to its first and last token."""
    gaps = np.where(output_tokens > 1, output_tokens - 1.0, math.nan)
    return {"ttft_ms": 1000.0 * ttft_s, "tpot_ms": 1000.0 * (e2e_s - ttft_s) / gaps, "e2e_ms": 1000.0 * e2e_s}


def gap_statistic(name: str, gaps: Gaps, endless: int = 0) -> float | None:
    """Return a statistic in milliseconds of the gaps, with that many endless ones added, or None if it is endless."""
    units, counts = np.array([*sorted(gaps.items()), (math.inf, endless)]).T
    units, counts = units[counts > 0], counts[counts > 0]
    if not len(units):
        return None
    figure = (
        np.average(units, weights=counts)
        if name == "mean"
        else units[min(len(units) - 1, counts.cumsum().searchsorted(float(name[1:]) / 100 * counts.sum()))]
    )
    return round(1000 * float(figure) / GAP_UNITS_PER_S, 3) if figure < math.inf else None


def check_targets(targets: Targets) -> None:
    """Raise `ValueError` or `TypeError` if the targets are malformed."""
    for latency, limits in targets.items():
        if latency not in ALL_LATENCIES:
            raise ValueError(f"a target is for {', '.join(ALL_LATENCIES)}, not {latency!r}")
        if not hasattr(limits, "items"):
            raise TypeError(f"a target names its statistic, as in {{{latency!r}: {{'p99': {limits!r}}}}}")
        for name, limit in limits.items():
            if not (is_statistic(name) and 0 < limit < math.inf):
                raise ValueError(
                    f"a target is mean or a percentile, and milliseconds, as in p99=500; not {name}={limit}"
                )


def misses(targets: Targets, measured: Latencies, gaps: Gaps | None = None, lost_tokens: int = 0) -> list[Miss]:
    """Return the targets that the measured latencies miss. `lost_tokens` are those of the requests that failed."""
    failed, found = np.isnan(measured["e2e_ms"]), list[Miss]()
    for latency, limits in targets.items():
        values = np.where(failed, math.inf, measured.get(latency, measured["tpot_ms"]))
        for name, limit in limits.items() if not np.isnan(values).all() else ():
            figure = statistic(name, values) if latency in measured else gap_statistic(name, gaps or {}, lost_tokens)
            if figure is None:
                cause = f"{count_of_requests(int(failed.sum()))} failed"
                message = f"{latency} {name} misses its target of {limit:g}, because {cause}"
                found.append(_miss(latency, name, None, limit, message))
            elif figure > limit:
                counting = f", counting {failed.sum():,} that failed" if failed.any() else ""
                message = f"{latency} {name} is {figure:,.1f}, over {limit:g}{counting}"
                found.append(_miss(latency, name, figure, limit, message))
    return found


def count_of_requests(count: int) -> str:
    """Return "1 request", "2 requests" and so on."""
    return f"{count:,} request{'s' * (count != 1)}"


def all_missed(targets: Targets) -> list[Miss]:
    """Return a miss for every target, for a cluster that can serve no request."""
    each = ((latency, *target) for latency, limits in targets.items() for target in limits.items())
    return [_miss(latency, name, None, limit, "nothing is served") for latency, name, limit in each]


def _miss(latency: str, name: str, value: float | None, limit: float, message: str) -> Miss:
    return {"latency": latency, "statistic": name, "value": value, "limit": limit, "down": None, "message": message}


def good_requests(targets: Targets, measured: Latencies) -> NDArray[np.bool_]:
    """Return a mask of the requests that completed and kept to the targets. A latency's highest limit counts."""
    good = ~np.isnan(measured["e2e_ms"])
    for latency, limits in targets.items():
        if latency in measured:
            good &= ~(measured[latency] > max(limits.values(), default=math.inf))
    return good
