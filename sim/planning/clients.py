"""The simulated clients, which submit a trace to the real coordinator and record each request's outcome."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...events import Failure, LogError
from ...events.tiers import TIERS, Tier
from ...fsm.serving.reservation import PATCH_PIXELS
from ...runtime import Assignment, Coordinator, Node, Request
from ...runtime.handles import MAX_BLOCK_HASHES
from ..engines import EngineObserver
from ..traces.trace import Trace

Served = np.recarray[Any, Any]
"""The outcomes of a run: a row for each request of the trace, with the columns of `_INITIAL_ROW`."""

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


class Clients(EngineObserver):
    """Submits every request of a trace, and fills in its row of `served` from the coordinator and the engines."""

    def __init__(self, trace: Trace, block_tokens: int, concurrency: int | None, clock: Callable[[], float]) -> None:
        columns = [(name, np.array(value).dtype) for name, value in _INITIAL_ROW.items()]
        self._rows = np.array([tuple(_INITIAL_ROW.values())], columns).repeat(len(trace))
        self.served: Served = self._rows.view(np.recarray)
        self.is_done = False
        self.started_at = math.inf
        self.in_progress: set[Request] = set()
        self._trace, self._block_tokens, self._concurrency, self._clock = trace, block_tokens, concurrency, clock
        self._routes: dict[tuple[str, ...], tuple[str, ...]] = {}
        """Interns the tuples of worker names, so that requests with the same workers share one."""

    def run(self, node: Node, coordinator: Coordinator) -> None:
        """Submit all the requests, and return when they have ended.

        Each is submitted at its time in the trace or, with a concurrency, as soon as fewer than that are in progress.
        """
        self.started_at, start, arrivals = self._clock(), node.now(), self._rows["arrival_s"]
        for row in range(len(self._trace)):
            if self._concurrency is None:
                arrivals[row] = time_s = self._trace.time_s.item(row)
                if (early := start + time_s - node.now()) > 1e-9:
                    node.sleep(early)
                    self._collect(coordinator.changes(), start)
            else:
                while len(self.in_progress) >= self._concurrency:
                    self._collect(coordinator.changes(None), start)
                arrivals[row] = node.now() - start
            try:
                self.in_progress.add(self._submit(coordinator, row))
            except (LogError, ValueError) as error:
                code = "log_failed" if isinstance(error, LogError) else "refused"
                self.served.failure[row], self.served.ended_at[row] = Failure(code, str(error)), self._clock()
        while self.in_progress:
            self._collect(coordinator.changes(None), start)
        self.is_done = True

    def began(self, job: Assignment, cached_tokens: dict[Tier, int]) -> None:
        """Record when a prompt entered a batch, and how many of its tokens were cached. A retry overwrites both."""
        if job.request.isdecimal():
            row = self._rows[int(job.request)]
            row["began_s"] = self._clock() - self.started_at - row["arrival_s"]
            for tier in TIERS if job.attempt else cached_tokens:
                row[tier] = cached_tokens.get(tier, 0)

    def preempted(self, job: Assignment) -> None:
        self._rows["preemptions"][int(job.request)] += 1

    def _submit(self, coordinator: Coordinator, row: int) -> Request:
        trace, image_tokens = self._trace, self._trace.image_tokens.item(row)
        if trace.hash_count[row] and trace.prompt_tokens.item(row) // self._block_tokens > MAX_BLOCK_HASHES:
            # The coordinator would refuse this many hashes too, but checking here avoids computing them.
            raise ValueError(f"its prompt has over {MAX_BLOCK_HASHES:,} blocks with hashes: raise block_tokens")
        return coordinator.submit(
            row,
            prompt_tokens=trace.prompt_tokens.item(row),
            output_tokens=trace.output_tokens.item(row),
            block_hashes=trace.hashes_for(row, self._block_tokens),
            images=[(PATCH_PIXELS, PATCH_PIXELS * image_tokens)] if image_tokens else (),
        )

    def _collect(self, changed: list[Request], start: float) -> None:
        """Record the outcome of each changed request that has ended. `start` is the run's start on the node's clock."""
        for request in changed:
            if request.ended_at is not None and request in self.in_progress:
                self.in_progress.remove(request)
                row = self._rows[int(request.id)]
                row["attempts"], row["failure"] = request.attempts, request.failure
                row["ended_at"] = request.ended_at - start + self.started_at
                if (attempt := request.attempt) and request.first_token_at is not None and not request.failure:
                    route = tuple([endpoint.name for endpoint in attempt.workers.values()])
                    row["workers"], arrived = self._routes.setdefault(route, route), start + row["arrival_s"]
                    row["ttft_s"], row["e2e_s"] = request.first_token_at - arrived, request.ended_at - arrived
