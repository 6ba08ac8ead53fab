"""Computes and formats the means and percentiles that all results use."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

STATISTICS = ("mean", "p50", "p90", "p99")
_ALMOST_INFINITE = 1e300
"""Replaces infinity, because NumPy cannot interpolate a percentile between two infinite values."""


def is_statistic(name: str) -> bool:
    """Return whether the name is `mean` or a percentile such as `p99.9`."""
    return bool(re.fullmatch(r"mean|p(100|\d\d?(\.\d+)?)", name))


def statistic(name: str, values: NDArray[Any]) -> float | None:
    """Return the named statistic of the values, ignoring NaN.

    The result is None if there are no other values, or if it depends on an infinite one.
    """
    known = values[~np.isnan(values)].astype(float)
    if not len(known):
        return None
    figure = known.mean() if name == "mean" else np.percentile(np.minimum(known, _ALMOST_INFINITE), float(name[1:]))
    return round(float(figure), 3) if figure < 1e100 else None


def distribution(values: NDArray[Any]) -> dict[str, float | None]:
    """Return each of the `STATISTICS` of the values, by name."""
    return {name: statistic(name, values) for name in STATISTICS}


def figure_text(figure: object) -> str:
    """Format a value for a table: a number with thousands separators, or a dash for None."""
    if isinstance(figure, int | float):
        return f"{figure:,}" if isinstance(figure, int) else f"{figure:,.1f}"
    return "-" if figure is None else str(figure)
