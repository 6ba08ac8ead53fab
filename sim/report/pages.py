"""From results to pages. The templates escape all that goes into them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ...events.reading import read_log
from ..figures import figure_text
from ..inputs import File
from ..planning.cluster import Run
from ..planning.summary import latencies_of
from ..planning.sweeping import shape_of, verdicts
from ..planning.targets import LATENCIES, Targets, good_requests
from ..planning.timeline import Sample, Timeline
from ..traces.trace import Trace
from . import charts
from .charts import Series, Values
from .history import read_history

_STORIES, _FAILED_STORIES = 5, 3
_MAX_BINS = 200
_REQUESTS_PER_BIN = 20

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
)
_TEMPLATES.filters.update(figure=figure_text, shape=shape_of, fault=charts.fault_name)  # pyright: ignore[reportUnknownMemberType]


def run_page(run: Run, summary: Mapping[str, Any], targets: Targets, timeline: Timeline, log: File) -> str:
    measured, failed = latencies_of(run), np.isnan(run.served.e2e_s)
    slowest = [
        np.argsort(-measured[name], kind="stable")[:count] for name, count in (("ttft_ms", _STORIES), ("e2e_ms", 2))
    ]
    told = dict.fromkeys(np.concatenate([*slowest, np.flatnonzero(failed)[:_FAILED_STORIES]]).tolist())
    stays, stories = read_history(read_log(log), map(str, told))
    end_s = max(float(run.served.ended_at.max()), 0.001)
    return _TEMPLATES.get_template("run.html").render(
        source=Path(run.trace.source).name,
        summary=summary,
        targets=targets,
        labels=LATENCIES,
        faults=run.scenario.faults,
        distributions=charts.distributions(measured, targets),
        over_time=charts.over_time(_panels(run, targets, timeline, end_s), run.scenario.faults, end_s),
        queued_ms=1000 * float(np.nansum(run.served.began_s)) / len(failed),
        stays=stays,
        requests=[
            {"id": id, "line": run.trace.line[id], "failure": run.served.failure[id], "story": stories[str(id)]}
            | {"tokens": (run.trace.prompt_tokens.item(id), run.trace.output_tokens.item(id))}
            | {name: values.item(id) for name, values in measured.items()}
            for id in told
        ],
    )


def sweep_page(result: Mapping[str, Any], trace: Trace) -> str:
    smallest = [each["cluster"] for each in result["smallest"] if each["cluster"]]
    return _TEMPLATES.get_template("sweep.html").render(
        source=Path(trace.source).name,
        summary=result,
        targets=result["targets"],
        labels=LATENCIES,
        verdicts=list(verdicts(result)),
        smallest=smallest,
        chart=charts.cost_against_goodput(result["clusters"], smallest),
    )


def _panels(run: Run, targets: Targets, timeline: Timeline, end_s: float) -> dict[str, Series]:
    served, measured = run.served, latencies_of(run)
    edges = np.linspace(0, end_s, 1 + int(np.clip(len(served) / _REQUESTS_PER_BIN, 10, _MAX_BINS)))
    arrived_at, middles = run.started_at + served.arrival_s, (edges[1:] + edges[:-1]) / 2

    def rate(chosen: Values | slice) -> tuple[Values, Values]:
        return middles, np.histogram(arrived_at[chosen], edges)[0] / edges[1]

    def by_role(value: Callable[[Sample], float], *, coordinator: bool = False) -> Series:
        return {
            role: _means(np.array([s.time_s for s in samples]), np.array([value(s) for s in samples]), end_s)
            for role, samples in timeline.samples.items()
            if coordinator or role != "coordinator"
        }

    rates = {"arrived": rate(slice(None)), "good": rate(good_requests(targets, measured))}
    if (failed := np.isnan(served.e2e_s)).any():
        rates["failed"] = rate(failed)
    return {
        "Goodput: requests a second, by when they arrived": rates,
        "Queues: requests that wait": by_role(lambda sample: sample.waiting, coordinator=True),
        "Load: sequences in a batch": by_role(lambda sample: sample.running),
        "KV: % of living workers' blocks in use": by_role(lambda s: 100 * s.used_blocks / max(1, s.blocks)),
    }


def _means(times: Values, values: Values, end_s: float) -> tuple[Values, Values]:
    counts, edges = np.histogram(times, _MAX_BINS, (0, end_s))
    sums, middles = np.histogram(times, edges, weights=values)[0], (edges[1:] + edges[:-1]) / 2
    return middles[counts > 0], sums[counts > 0] / counts[counts > 0]
