"""Statistics, as every result gives them."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

STATISTICS = ("mean", "p50", "p90", "p99")
_NEVER = 1e300
"""Stands for infinity, between two of which NumPy cannot interpolate."""


def is_statistic(name: str) -> bool:
    return bool(re.fullmatch(r"mean|p(100|\d\d?(\.\d+)?)", name))


def statistic(name: str, values: NDArray[Any]) -> float | None:
    """Leaves out NaN. None if nothing is left, or if it depends on a value that is infinite."""
    known = values[~np.isnan(values)].astype(float)
    if not len(known):
        return None
    figure = known.mean() if name == "mean" else np.percentile(np.minimum(known, _NEVER), float(name[1:]))
    return round(float(figure), 3) if figure < 1e100 else None


def distribution(values: NDArray[Any]) -> dict[str, float | None]:
    return {name: statistic(name, values) for name in STATISTICS}


def figure_text(figure: object) -> str:
    if isinstance(figure, int | float):
        return f"{figure:,}" if isinstance(figure, int) else f"{figure:,.1f}"
    return "-" if figure is None else str(figure)
