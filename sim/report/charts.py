"""Draws the charts of a report. Each is an SVG image in a data URL, so nothing in it can act on the page."""

# Matplotlib does not annotate its keyword arguments.
# pyright: reportUnknownMemberType=false

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from itertools import groupby
from typing import Any, NamedTuple, ParamSpec

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from numpy.typing import NDArray

from ..planning.targets import ALL_LATENCIES, LATENCIES, Latencies, Targets

P = ParamSpec("P")
Values = NDArray[Any]
Series = Mapping[str, tuple[Values, Values]]
"""The lines of one panel: for each label, the times and the values at those times."""

_RED, _GREY = "#c0392b", "#9aa3ad"
_COLOURS = {
    "prefill": "#2563eb",
    "decode": "#e08a00",
    "union": "#0f8a6b",
    "encode": "#8b5cf6",
    "coordinator": "#4b5563",
    "arrived": _GREY,
    "held": "#2563eb",
    "good": "#0f8a6b",
    "failed": _RED,
}
_NAMED_FAULTS = 12
"""How many faults get a label on a chart."""
_NAMED_CLUSTERS = 24
"""How many clusters of each rate get a label on a chart."""
_STYLE: dict[Any, Any] = {
    "svg.hashsalt": "kvratchet",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceff3",
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "figure.constrained_layout.use": True,
}


class FaultMark(NamedTuple):
    """A fault to shade on the time axis: when it begins, how long it lasts, and its label."""

    at_s: float
    for_s: float
    name: str


def _as_image(draw: Callable[P, Figure]) -> Callable[P, str]:
    """Wrap a function that draws a figure, so that it uses the report's style and returns a data URL."""

    @wraps(draw)
    def image(*arguments: P.args, **options: P.kwargs) -> str:
        with matplotlib.style.context(_STYLE, after_reset=True):
            draw(*arguments, **options).savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
        return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"

    return image


@_as_image
def distributions(measured: Latencies, targets: Targets) -> Figure:
    """Draw the cumulative distribution of each latency, with its targets."""
    figure, shares = Figure((11, 2.5)), np.linspace(0, 100, 501)
    for axes, (name, label) in zip(figure.subplots(1, 3, sharey=True), LATENCIES.items(), strict=True):
        axes.set(title=f"{label.capitalize()}, ms", ylim=(0, 102))
        axes.yaxis.set_major_formatter("{x:.0f}%")
        if len(values := measured[name][~np.isnan(measured[name])].round(3)):
            axes.plot(np.percentile(values, shares), shares, color=_COLOURS["prefill"])
            if values.max() > 30 * values.min() > 0:
                axes.set_xscale("log")
                axes.xaxis.set(
                    major_locator=LogLocator(subs=(1, 3) if values.max() < 300 * values.min() else (1,)),
                    minor_formatter=NullFormatter(),
                )
        for statistic, limit in targets.get(name, {}).items():
            axes.axvline(limit, color=_RED, linestyle=":", label=f"target, {statistic}")
            axes.legend(loc="lower right")
        axes.xaxis.set_major_formatter("{x:,.10g}")
    return figure


@_as_image
def over_time(panels: Mapping[str, Series], faults: Sequence[FaultMark], end_s: float) -> Figure:
    """Draw the panels, keyed by title, on one time axis, with the faults shaded."""
    figure = Figure((11, 0.4 + 1.35 * len(panels)))
    faults = sorted((fault for fault in faults if fault.at_s <= end_s), key=lambda fault: fault.at_s)
    rows = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, series) in zip(rows, panels.items(), strict=True):
        for label, (times, values) in series.items():
            axes.plot(times, values, label=label, color=_COLOURS[label])
        for fault in faults:
            axes.axvspan(fault.at_s, min(end_s, fault.at_s + fault.for_s), color=_RED, alpha=0.15)
        axes.set(title=title, xlim=(0, end_s), ylim=(0, None))
        axes.yaxis.set_major_formatter("{x:,.10g}")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    for at, fault in enumerate(faults[:_NAMED_FAULTS]):
        where = {"xycoords": ("data", "axes fraction"), "ha": "right" if fault.at_s > 0.8 * end_s else "left"}
        rows[0].annotate(f" {fault.name[:40]} ", (fault.at_s, 0.05 + at % 3 * 0.15), color=_RED, **where)
    rows[-1].set_xlabel("seconds")
    return figure


@_as_image
def cost_against_goodput(clusters: Sequence[Mapping[str, Any]], smallest: Sequence[Mapping[str, Any]]) -> Figure:
    """Draw each cluster of a sweep by cost and goodput, with a line through the best at each cost.

    Clusters that miss a target are hollow, and those in `smallest` are circled.
    """
    figure = Figure((11, 4.2))
    axes = figure.subplots()
    for at, (rate, group) in enumerate(groupby(clusters, lambda row: row["rate"])):
        rows, colour = list(group), f"C{at}"
        costs, goodputs = ([row[name] for row in rows] for name in ("cost", "goodput_per_s"))
        axes.scatter(
            costs, goodputs, facecolors=["none" if row["misses"] else colour for row in rows], edgecolors=colour
        )
        best = [next(same_cost) for _, same_cost in groupby(rows, lambda row: row["cost"])]
        axes.plot(*zip(*((r["cost"], r["goodput_per_s"]) for r in best), strict=True), colour, label=f"rate {rate:g}")
        for row in best[:: 1 + len(best) // _NAMED_CLUSTERS]:
            shape = " ".join(f"{count}{role[0].upper()}" for role, count in row["workers"].items())
            axes.annotate(shape, (row["cost"], row["goodput_per_s"]), (0, 10), textcoords="offset points", ha="center")
    if smallest:
        costs, goodputs = ([row[name] for row in smallest] for name in ("cost", "goodput_per_s"))
        axes.scatter(costs, goodputs, 220, facecolors="none", edgecolors=_RED, label="smallest that meets")
    axes.margins(0.05, 0.12)
    axes.set(xlabel="cost", ylabel="good requests a second", ylim=(0, None))
    axes.legend(loc="lower right")
    return figure


@_as_image
def cost_against_latency(
    entries: Sequence[Mapping[str, Any]], columns: Sequence[tuple[str, str]], targets: Targets
) -> Figure:
    """Draw a panel for each latency and statistic, with a point for each deployment of a plan."""
    figure = Figure((11, 3.2))
    for axes, (name, statistic) in zip(figure.subplots(1, len(columns), sharey=True), columns, strict=True):
        for kind, role in {"aggregated": "union", "disaggregated": "prefill"}.items():
            if points := [(entry[name][statistic] or 0, entry["cost"]) for entry in entries if entry["kind"] == kind]:
                axes.plot(*zip(*points, strict=True), "o", color=_COLOURS[role], label=kind)
        if limit := targets.get(name, {}).get(statistic):
            axes.axvline(limit, color=_RED, linestyle=":", label="target")
        axes.set(xlabel=f"{ALL_LATENCIES[name]} {statistic}, ms", xlim=(0, None))
        axes.xaxis.set_major_formatter("{x:,.10g}")
    figure.axes[0].set(ylabel="cost an hour", ylim=(0, None))
    if entries:
        figure.axes[0].legend(loc="lower left")
    return figure
