"""The simulated clients, which submit a trace to the coordinator and record each request's outcome."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from ...events import Failure, LogError
from ...events.tiers import TIERS, Tier
from ...fsm.serving.worker_protocol import Disaggregate, Task
from ...runtime.handles import MAX_BLOCK_HASHES
from ..direct.coordinator import Ending
from ..engines import EngineObserver, ModelledEngine, StepWork
from ..engines.decoding import Sequence
from ..engines.platform import Job
from ..traces.trace import Trace
from .arrivals import Arrivals
from .deployment import Deployment
from .targets import GAP_UNITS_PER_S, Gaps

Served = np.recarray[Any, Any]
"""The outcomes of a run: a row for each request of the trace, with the columns of `_INITIAL_ROW`."""

_PROGRESS_CALLS, _FEWEST_ROWS_BETWEEN_CALLS = 64, 8
"""A call may cost as much as simulating a few requests, so a short trace gets fewer."""
_INITIAL_ROW: dict[str, Any] = {
    "arrival_s": math.nan,
    "began_s": math.nan,  # This and the next two count from the request's arrival.
    "ttft_s": math.nan,
    "e2e_s": math.nan,
    "ended_at": 0.0,  # This is on the world's clock.
    "attempts": np.int32(),
    "preemptions": np.int32(),
    **dict.fromkeys(TIERS, np.int32()),  # The prompt tokens that were cached in each tier.
    "workers": None,
    "failure": None,
}


class Frontend(Protocol):
    """The coordinator, as the clients call it. Its times are on its own clock."""

    @property
    def now(self) -> Callable[[], float]: ...
    @property
    def sleep(self) -> Callable[[float], None]: ...
    def submit(self, task: Task) -> None: ...

    def take_endings(self, timeout: float | None) -> Iterable[Ending]:
        """Return the requests that have ended since the last call. First wait up to `timeout` for some change."""
        ...


class Clients(EngineObserver):
    """Submits every request of a trace, and fills in its row of `served` from the coordinator and the engines.

    A request that is too large for the cluster is refused here, and is never submitted.
    """

    def __init__(
        self, trace: Trace, deployment: Deployment, concurrency: int | None, clock: Callable[[], float]
    ) -> None:
        self._arrivals = Arrivals(trace, concurrency)
        columns = [(name, np.array(value).dtype) for name, value in _INITIAL_ROW.items()]
        rows = np.array([tuple(_INITIAL_ROW.values())], columns).repeat(len(trace))
        self.served: Served = rows.view(np.recarray)
        self.is_done = False
        self.started_at = math.inf
        self._columns = {name: rows[name] for name in _INITIAL_ROW}
        self._trace, self._deployment, self._clock = trace, deployment, clock
        self._block_tokens = deployment.scenario.model.block_tokens
        self._routing = deployment.scenario.routing
        self._disaggregate: Disaggregate = True if self._routing.local_prefill_tokens is None else "auto"
        self._answers: dict[str, tuple[ModelledEngine, Sequence]] = {}
        """For each answer that is under way and may be resumed, where it is being generated."""
        self.on_progress: Callable[[], None] = lambda: None
        """Called now and then while the requests are submitted. It may raise an error to end the run."""
        self.gaps: Gaps = defaultdict(int)
        self._routes: dict[tuple[str, ...], tuple[tuple[str, ...], float]] = {}
        """For each tuple of worker names, a copy for all its requests to share, and the time that those workers add."""

    def run(self, frontend: Frontend) -> None:
        """Submit all the requests, and return when they have ended."""
        self.started_at, start, arrivals = self._clock(), frontend.now(), self._arrivals
        between_calls = max(_FEWEST_ROWS_BETWEEN_CALLS, 1 + len(self._trace) // _PROGRESS_CALLS)
        while (upcoming := arrivals.next(frontend.now() - start)) or arrivals.in_progress:
            if upcoming is None:
                self._record(frontend.take_endings(None), start)
                continue
            time_s, row = upcoming
            if (early := start + time_s - frontend.now()) > 1e-9:
                if arrivals.depends_on_endings:
                    self._record(frontend.take_endings(early), start)
                    continue
                frontend.sleep(early)
                self._record(frontend.take_endings(0), start)
            self._columns["arrival_s"][row] = time_s
            arrivals.sent(row)
            try:
                frontend.submit(self._task_of(row))
            except (LogError, ValueError) as error:
                code = "log_failed" if isinstance(error, LogError) else "refused"
                self._columns["failure"][row], self._columns["ended_at"][row] = Failure(code, str(error)), self._clock()
                arrivals.ended(row, time_s)
            if row % between_calls == 0:
                self.on_progress()
        self.is_done = True

    def began(self, job: Job, cached_blocks: Mapping[Tier, int]) -> None:
        """Record when a prompt entered a batch, and how many of its tokens were cached. A retry overwrites both."""
        if job.request.isdecimal() and not job.resumed_tokens:
            row, columns = int(job.request), self._columns
            columns["began_s"][row] = self._clock() - self.started_at - columns["arrival_s"].item(row)
            for tier in TIERS if job.attempt else cached_blocks:
                columns[tier][row] = cached_blocks.get(tier, 0) * self._block_tokens

    def answering(self, engine: ModelledEngine, sequence: Sequence) -> None:
        if self._routing.resume:
            self._answers[sequence.job.request] = engine, sequence

    def delivered_tokens(self, request: str) -> int:
        """Return how many tokens the client of a request has, whose answer has been cut off. It lacks at least one."""
        engine, sequence = self._answers[request]
        return sequence.job.resumed_tokens + max(0, min(engine.output_so_far(sequence), sequence.job.output_tokens - 1))

    def preempted(self, job: Job) -> None:
        self._columns["preemptions"][int(job.request)] += 1

    def resumed(self, gap_s: float) -> None:
        self.gaps[round(gap_s * GAP_UNITS_PER_S)] += 1

    def stepped(self, engine: ModelledEngine, work: StepWork, steps: int, seconds: float, stopped_s: float) -> None:
        if sequences := engine.batch.decoding:
            if stopped_s:
                self.gaps[round((seconds / steps + stopped_s) * GAP_UNITS_PER_S)] += sequences
            self.gaps[round(seconds / steps * GAP_UNITS_PER_S)] += sequences * (steps - bool(stopped_s))

    def _task_of(self, row: int) -> Task:
        """Return what a row of the trace asks for. Raises `ValueError` if the request is too large."""
        trace = self._trace
        prompt, output = trace.prompt_tokens.item(row), trace.output_tokens.item(row)
        if prompt // self._block_tokens > MAX_BLOCK_HASHES and trace.hash_count[row]:
            raise ValueError(f"its prompt has over {MAX_BLOCK_HASHES:,} blocks with hashes: raise block_tokens")
        hashes = tuple(trace.hashes_for(row, self._block_tokens))
        task = Task(
            str(row),
            prompt,
            output,
            hashes,
            b"",
            trace.image_tokens.item(row),
            disaggregate=self._disaggregate,
            max_wait_s=self._routing.max_wait_s,
        )
        if refusal := self._deployment.refusal(task):
            raise ValueError(refusal)
        return task

    def _record(self, endings: Iterable[Ending], start: float) -> None:
        """Record the outcomes of requests that have ended. `start` is the run's start on the coordinator's clock."""
        columns = self._columns
        for ending in endings:
            self._arrivals.ended(row := int(ending.request), ending.at - start)
            self._answers.pop(ending.request, None)
            columns["attempts"][row], columns["ended_at"][row] = ending.attempts, ending.at - start + self.started_at
            if ending.failure is not None:
                columns["failure"][row] = ending.failure
            elif ending.first_token_at is not None:
                if (route := tuple([worker.name for worker in ending.workers])) not in self._routes:
                    self._routes[route] = route, sum(map(self._deployment.request_s.__getitem__, route))
                columns["workers"][row], outside_s = self._routes[route]
                arrived = start + columns["arrival_s"].item(row) - outside_s
                columns["ttft_s"][row], columns["e2e_s"][row] = ending.first_token_at - arrived, ending.at - arrived
