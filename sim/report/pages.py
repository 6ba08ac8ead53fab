"""Renders results as HTML pages. The templates escape every value that they insert."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ...analysis.story import build_story
from ...events.log.locations import open_log
from ...events.log.store import LogStore
from ..figures import figure_text
from ..inputs import File
from ..planning.cluster import Run
from ..planning.descriptions import (
    deployment_text,
    plan_conclusions,
    settings_of,
    sweep_conclusions,
    table_columns,
    workers_text,
)
from ..planning.scenario import Scenario
from ..planning.summary import latencies_of
from ..planning.targets import ALL_LATENCIES, Latencies, Targets, good_requests
from ..planning.timeline import Sample, Timeline
from ..traces.trace import Trace
from . import charts
from .charts import FaultMark, Series, Values
from .history import History

_STORIES, _FAILED_STORIES = 5, 3
MAX_BINS = 200
_REQUESTS_PER_BIN = 20

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
)
_TEMPLATES.filters.update(figure=figure_text, shape=workers_text, deployment=deployment_text)  # pyright: ignore[reportUnknownMemberType]


def run_page(run: Run, summary: Mapping[str, Any], targets: Targets, timeline: Timeline, log: File) -> str:
    """Return the report of a simulated run, whose records are in `log`."""
    measured, trace, end_s = latencies_of(run), run.trace, max(float(run.served.ended_at.max()), 0.001)
    source = f"{Path(trace.source).name} on {' + '.join(f'{g.pool.workers} {g.role}' for g in run.scenario.groups())}"
    panels = goodput_panel(run.started_at + run.served.arrival_s, measured, targets, end_s)
    panels |= _timeline_panels(timeline, end_s)
    marks = [FaultMark(f.at_s, f.for_s, f"{f.__struct_config__.tag} {', '.join(f.nodes)}") for f in run.scenario.faults]
    examples = {
        id: {"id": id, "line": trace.line[id], "failure": run.served.failure[id]}
        | {"tokens": (trace.prompt_tokens.item(id), trace.output_tokens.item(id))}
        for id in pick_examples(measured)
    }
    with closing(open_log(log, "read")) as store:
        history = History([store])
        summary = {**summary, "queued_ms": 1000 * float(np.nansum(run.served.began_s)) / len(trace)}
        summary["settings"] = list(settings_of(run.scenario))
        return render_run(source, summary, targets, measured, panels, marks, end_s, history, examples, [store])


def render_run(
    source: str,
    summary: Mapping[str, Any],
    targets: Targets,
    measured: Latencies,
    panels: Mapping[str, Series],
    faults: Sequence[FaultMark],
    end_s: float,
    history: History,
    examples: Mapping[int, dict[str, Any]],
    stores: Sequence[LogStore],
) -> str:
    """Render the report of a simulated or real run.

    `examples` describes the requests whose stories the report shows, keyed by their index in `measured`.
    """
    return _TEMPLATES.get_template("run.html").render(
        source=source,
        summary=summary,
        targets=targets,
        labels={name: label for name, label in ALL_LATENCIES.items() if name in summary},
        faults=faults,
        distributions=charts.distributions(measured, targets),
        over_time=charts.over_time(panels, faults, end_s),
        state_times=history.state_times(),
        requests=[
            request
            | {name: values.item(at) for name, values in measured.items()}
            | {"story": build_story(str(request["id"]), stores)}
            for at, request in examples.items()
        ],
    )


def pick_examples(measured: Latencies) -> list[int]:
    """Return the indexes of the requests whose stories a report shows: the slowest, and the first that failed."""
    slowest = [np.argsort(-measured[name], kind="stable")[:n] for name, n in (("ttft_ms", _STORIES), ("e2e_ms", 2))]
    failed = np.flatnonzero(np.isnan(measured["e2e_ms"]))[:_FAILED_STORIES]
    return list(dict.fromkeys(np.concatenate([*slowest, failed]).tolist()))


def goodput_panel(arrived_at: Values, measured: Latencies, targets: Targets, end_s: float) -> dict[str, Series]:
    """Return the panel with the rates of all, good and failed requests, by their time of arrival."""
    edges = np.linspace(0, end_s, 1 + int(np.clip(len(arrived_at) / _REQUESTS_PER_BIN, 10, MAX_BINS)))

    def rate(chosen: Values | slice) -> tuple[Values, Values]:
        return (edges[1:] + edges[:-1]) / 2, np.histogram(arrived_at[chosen], edges)[0] / edges[1]

    rates = {"arrived": rate(slice(None)), "good": rate(good_requests(targets, measured))}
    if (failed := np.isnan(measured["e2e_ms"])).any():
        rates["failed"] = rate(failed)
    return {"Goodput: requests a second, by when they arrived": rates}


def sweep_page(result: Mapping[str, Any], trace: Trace, scenario: Scenario) -> str:
    """Return the report of a sweep."""
    smallest = [each["cluster"] for each in result["smallest"] if each["cluster"]]
    return _TEMPLATES.get_template("sweep.html").render(
        source=Path(trace.source).name,
        summary={**result, "settings": list(settings_of(scenario))},
        targets=result["targets"],
        labels=ALL_LATENCIES,
        columns=table_columns(result["targets"]),
        conclusions=list(sweep_conclusions(result)),
        smallest=smallest,
        chart=charts.cost_against_goodput(result["clusters"], smallest),
    )


def plan_page(result: Mapping[str, Any], trace: Trace) -> str:
    """Return the report of a plan."""
    entries, columns = result["frontier"] or [*filter(None, [result["closest"]])], table_columns(result["targets"])
    return _TEMPLATES.get_template("plan.html").render(
        source=Path(trace.source).name,
        summary=result,
        targets=result["targets"],
        labels=ALL_LATENCIES,
        columns=columns,
        conclusions=list(plan_conclusions(result)),
        entries=entries,
        chart=charts.cost_against_latency(entries, columns, result["targets"]),
    )


def _timeline_panels(timeline: Timeline, end_s: float) -> dict[str, Series]:
    """Return the panels of queues, load and KV use, with a line for each role."""

    def by_role(value: Callable[[Sample], float], *, coordinator: bool = False) -> Series:
        return {
            role: _bin_means(np.array([s.time_s for s in samples]), np.array([value(s) for s in samples]), end_s)
            for role, samples in timeline.samples.items()
            if coordinator or role != "coordinator"
        }

    return {
        "Queues: requests that wait": by_role(lambda sample: sample.waiting, coordinator=True),
        "Load: sequences in a batch": by_role(lambda sample: sample.running),
        "KV: % of living workers' blocks in use": by_role(lambda s: 100 * s.used_blocks / max(1, s.blocks)),
    }


def _bin_means(times: Values, values: Values, end_s: float) -> tuple[Values, Values]:
    """Return the middle of each time bin that has samples, and the mean of those samples."""
    counts, edges = np.histogram(times, MAX_BINS, (0, end_s))
    sums, middles = np.histogram(times, edges, weights=values)[0], (edges[1:] + edges[:-1]) / 2
    return middles[counts > 0], sums[counts > 0] / counts[counts > 0]
