"""Builds the report of a run that is known only from its logs."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...events.event import TAG_FIELD
from ...events.log.reading import StoredRecord
from ...events.log.store import LogStore
from ...events.peers import name_of
from ...fsm.peer.machine import PEER, SUSPECT
from ...fsm.room.hold import DRAINING, FENCING, HELD, HOLD, QUARANTINED
from ...fsm.serving.request import BACKING_OFF, DONE, QUEUED, REQUEST, RUNNING, STREAMING
from ...fsm.table import FAILED
from ..figures import distribution
from ..planning.targets import Targets, good_requests, latencies, misses
from ..traces.retention import requests_text
from .charts import FaultMark, Series, Values
from .history import History
from .pages import MAX_BINS, goodput_panel, pick_examples, render_run


@dataclass(slots=True)
class _Request:
    """The times and outcome of one request, as the log shows them."""

    id: str
    arrived_at: float
    tokens: tuple[int, int]
    """The lengths of the prompt and of the answer."""
    retries: int = -1
    """Starts at -1, because the first attempt is not a retry."""
    first_token_at: float = math.nan
    ended_at: float = math.nan
    failure: str | None = None


class _LiveHistory(History):
    """A history that also collects the finished requests, and the faults that the logs reveal."""

    def __init__(self, stores: Sequence[LogStore]) -> None:
        self.requests: list[_Request] = []
        self.marks: list[FaultMark] = []
        """The restarts of nodes, and the periods in which a peer was silent."""
        self.left_out = 0
        """How many requests were skipped because another coordinator's stream has dropped their period."""
        self._open: dict[tuple[str, str], _Request] = {}
        self._suspects: dict[tuple[str, str], int] = {}
        """For each node and peer that it suspects, the index of the unfinished entry in `marks`."""
        self._incarnations: dict[str, str] = {}
        """The latest incarnation of each node."""
        super().__init__(stores)  # This reads the logs, so it comes last.

    def _observe(self, record: StoredRecord) -> None:
        super()._observe(record)
        entity = (node := name_of(record.node)), record.key
        if self._incarnations.setdefault(node, record.node) != record.node:
            self._incarnations[node] = record.node
            self.marks.append(FaultMark(record.time, 0, f"{node} restarted"))
        if record.machine == PEER.name and record.after == SUSPECT != record.before:
            self._suspects[entity] = len(self.marks)
            self.marks.append(FaultMark(record.time - record.event["for_s"], math.inf, f"{name_of(record.key)} silent"))
        elif record.machine == PEER.name and record.after != SUSPECT and entity in self._suspects:
            mark = self.marks[at := self._suspects.pop(entity)]
            self.marks[at] = mark._replace(for_s=record.time - mark.at_s)
        elif record.machine == REQUEST.name and record.event[TAG_FIELD] == "Submitted":
            if record.time < self.requests_since:
                self.left_out += 1
                return
            task = record.event["task"]
            tokens = task.get("prompt_tokens", 0), task.get("output_tokens", 0)
            self._open[entity] = _Request(task.get("id", ""), record.time, tokens)
        elif record.machine == REQUEST.name and record.before != record.after and entity in self._open:
            self._advance(entity, record)

    def _advance(self, entity: tuple[str, str], record: StoredRecord) -> None:
        """Record an open request's change of state."""
        request = self._open[entity]
        request.retries += record.after == RUNNING
        if record.after in (STREAMING, DONE) and math.isnan(request.first_token_at):
            request.first_token_at = record.time
        if record.after == FAILED:
            request.failure = record.event.get("failure", {}).get("code", record.event[TAG_FIELD].lower())
        if record.after in (DONE, FAILED):
            request.ended_at = record.time
            self.requests.append(self._open.pop(entity))


def live_page(stores: Sequence[LogStore], targets: Targets) -> tuple[str, list[str], list[str]]:
    """Build the report of the requests that began and ended within the logs.

    Returns:
        The HTML, the messages about damaged logs, and the warnings about records that retention has dropped.

    Raises:
        ValueError: The logs hold no readable record.
    """
    history = _LiveHistory(stores)
    if history.first_at == math.inf:
        raise ValueError(history.damage[0] if history.damage else f"{stores[0].name}: it holds no records")
    requests, start, end_s = history.requests, history.first_at, max(0.001, history.last_at - history.first_at)
    times = np.array([(r.arrived_at, r.first_token_at, r.ended_at) for r in requests]).reshape(-1, 3) - start
    tokens = np.array([r.tokens for r in requests]).reshape(-1, 2)
    waited = np.where(np.array([r.failure is None for r in requests])[:, None], times - times[:, :1], math.nan)
    measured, failures = latencies(waited[:, 1], waited[:, 2], tokens[:, 1]), Counter(r.failure for r in requests)

    def open_count(machine: str, *states: str) -> tuple[Values, Values]:
        return _mean_over_time(spans := history.spans(machine, *states) - start, np.ones(len(spans)), end_s)

    panels: dict[str, Series] = {}
    if requests:
        panels |= goodput_panel(times[:, 0], measured, targets, end_s) | {
            "Queues: requests that wait": {"coordinator": open_count(REQUEST.name, QUEUED, BACKING_OFF)},
            "Load: requests before and after their first token": {
                "prefill": open_count(REQUEST.name, RUNNING),
                "decode": open_count(REQUEST.name, STREAMING),
            },
            "KV: tokens of the requests under way": {
                "coordinator": _mean_over_time(times[:, ::2], tokens.sum(1), end_s)
            },
        }
    panels["Rooms that hold blocks"] = {
        "held": open_count(HOLD.name, HELD),
        "failed": open_count(HOLD.name, DRAINING, FENCING, QUARANTINED),
    }
    summary = {
        "requests": len(requests),
        "completed": (completed := failures.pop(None, 0)),
        "failed": len(requests) - completed,
        "failures": failures,
        "retries": sum(max(0, request.retries) for request in requests),
        "goodput_per_s": good_requests(targets, measured).sum() / end_s,
        "misses": misses(targets, measured),
        "warnings": [
            *history.damage,
            *(losses := list(_retention_warnings(history))),
            *["no request began and ended in these logs: add the coordinator's"] * (not requests),
        ],
        **dict.fromkeys(("violations", "preemptions", "prefix_hit_ratio")),
        **{name: distribution(values) for name, values in measured.items()},
    }
    examples = {
        at: {"id": (r := requests[at]).id, "line": None, "failure": r.failure, "tokens": r.tokens}
        for at in pick_examples(measured)
    }
    marks = {
        (round(m.at_s), m.name): m._replace(at_s=max(0, m.at_s - start), for_s=m.for_s + min(0, m.at_s - start))
        for m in history.marks
        if m.at_s + m.for_s >= start
    }
    source = Path(stores[0].name).name + f" and {len(stores) - 1} more" * (len(stores) > 1)
    page = render_run(source, summary, targets, measured, panels, [*marks.values()], end_s, history, examples, stores)
    return page, history.damage, losses


def _retention_warnings(history: _LiveHistory) -> Iterator[str]:
    """Yield warnings about the records that retention has dropped."""
    counts = [dropped.requests for _, dropped in history.dropped]
    count = None if None in counts else sum(filter(None, counts)) + history.left_out
    if count != 0:
        yield f"the logs' retention has dropped {requests_text(count)}; the page covers only what came after"
    if history.rooms_since > history.first_at:
        stream = max(history.dropped, key=lambda each: each[1].until)[0]
        since_s = history.rooms_since - history.first_at
        yield f"retention has dropped early records of {stream}, so rooms count only from {since_s:,.1f} s on"


def _mean_over_time(spans: Values, weights: Values, end_s: float) -> tuple[Values, Values]:
    """Return the middle of each time bin, and the total weight of the open spans averaged over that bin."""
    edges = np.linspace(0, end_s, MAX_BINS + 1)

    def area_since(times: Values) -> Values:
        order = np.argsort(times)
        before = np.searchsorted(times[order], edges)
        total, moment = (np.append(0, np.cumsum(each[order]))[before] for each in (weights, weights * times))
        return edges * total - moment

    return (edges[1:] + edges[:-1]) / 2, np.diff(area_since(spans[:, 0]) - area_since(spans[:, 1])) / edges[1]
