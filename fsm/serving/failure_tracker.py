"""Takes out a worker that fails one request after another, and lets it try again after a pause.

Such a worker looks idle, so it would otherwise get nearly all new requests. A request that also fails on a second
worker may itself be at fault. It then counts against neither worker, unless a third worker serves it. A request that
cannot be retried gets the same test when its client submits the same prompt again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...events.event import Failure
from .. import Effect, Entity, Submit
from ..engine import Engine
from .attempt import ATTEMPT, DISPATCHED, DONE, UNFINISHED, AttemptData
from .load_tracker import LoadTracker, WorkerLoad
from .routes import Needs
from .worker import ABNORMAL, LEFT, NORMAL, REGISTERED, WORKER, Failing, Reinstated
from .worker_index import WorkerIndex
from .worker_protocol import NOT_REGISTERED, WORKER_ERROR, Disaggregate, Task

FAILURES_IN_A_ROW = 3
FIRST_PAUSE_S, LONGEST_PAUSE_S = 5.0, 60.0
_MAX_REMEMBERED = 1000
"""The bound on the failed requests kept for each worker, and on the failed prompts kept in all."""
_WORKER_LOSS_CODES = ("peer_silent", "peer_retired", "peer_gone", "stalled", "replaced", NOT_REGISTERED, LEFT.code)
"""These failures already make a worker unavailable, so they are not counted here."""

_PromptKey = tuple[object, ...]
"""The parts of a task that stay the same when a request is submitted again under a new id."""


class ReviewWorker(Effect):
    """Takes a worker out or lets it back in, as its count of failures now requires."""

    worker: str
    failure: Failure | None = None
    """The failure that has just been counted against the worker, if that caused the review."""


@dataclass(slots=True)
class _FailureHistory:
    """One worker's failures since its last success."""

    requests: dict[str, _PromptKey | None] = field(default_factory=dict[str, _PromptKey | None])
    """The requests that count against the worker. Those that were not retried map to their prompt."""
    pause_s: float = FIRST_PAUSE_S
    """How long the worker will be taken out next time."""


class FailureTracker:
    """Watches attempts end, counts failures against workers, and submits `Failing` and `Reinstated`."""

    def __init__(self, engine: Engine, load_tracker: LoadTracker, worker_index: WorkerIndex, *, retries: bool) -> None:
        self.failed_lately: set[str] = set()
        """The workers that have failed any request since their last success, whoever was at fault."""
        self._retries = retries
        self._engine = engine
        self._loads = load_tracker.loads
        self._workers = worker_index
        self._histories: dict[str, _FailureHistory] = {}
        self._disaggregate: Disaggregate = True
        """What the latest failed request allowed. It says whether requests could do without any prefill worker."""
        self._taken_out: dict[str, None] = {}
        self._failed_on: dict[str, dict[str, Failure]] = {}
        """For each unfinished request, the workers that have failed it."""
        self._prompt_failed_on: dict[_PromptKey, set[str] | None] = {}
        """For each prompt of a request that was not retried, the workers that have failed it.

        The value is None once a worker has served the prompt.
        """
        engine.watch(ATTEMPT, self._attempt_changed)
        engine.add_resolver(ReviewWorker, self._review, deferred=True)
        load_tracker.on_worker.append(self._worker_changed)

    def forget(self, request: str) -> None:
        """Drop what is known about a request that has failed for good."""
        self._failed_on.pop(request, None)

    def _attempt_changed(self, before: Entity[AttemptData], after: Entity[AttemptData]) -> None:
        if before.state == after.state or before.state not in UNFINISHED:
            return
        if after.failure is not None:
            self._record_failure(before, after.data, after.failure)
            return
        if self.failed_lately or self._failed_on:
            self._record_success(after.data, after.state == DONE)
        if after.state == DONE and self._prompt_failed_on:
            prompt = _prompt_key(before.data.task)
            if prompt in self._prompt_failed_on:
                self._prompt_failed_on[prompt] = None

    def _record_failure(self, before: Entity[AttemptData], attempt: AttemptData, failure: Failure) -> None:
        """Count an attempt's failure against its suspects, if it is of a kind that a worker may have caused."""
        had_output = before.state != DISPATCHED
        may_be_workers_fault = failure.code == WORKER_ERROR if had_output else attempt.retry
        if not may_be_workers_fault or failure.code in _WORKER_LOSS_CODES:
            return
        suspects = (attempt.legs[-1].worker,) if had_output else attempt.suspects()
        self._disaggregate = before.data.task.disaggregate
        self.failed_lately.update(worker for worker in suspects if worker in self._loads)
        if self._retries and not had_output:
            self._record_retried_failure(attempt.request, suspects, failure)
        else:
            self._record_final_failure(attempt.request, _prompt_key(before.data.task), suspects, failure)

    def _record_success(self, attempt: AttemptData, is_done: bool) -> None:
        """Clear the history of the workers that did their part. Blame other workers that failed this request."""
        for reservation in attempt.legs if is_done else attempt.legs[:-1]:
            self.failed_lately.discard(reservation.worker)
            if self._histories.pop(reservation.worker, None) and reservation.worker in self._taken_out:
                self._review_later(reservation.worker)
        for worker, failure in self._failed_on.pop(attempt.request, {}).items():
            if all(reservation.worker != worker for reservation in attempt.legs):
                self._count_failure(worker, attempt.request, failure)

    def _record_retried_failure(self, request: str, suspects: Sequence[str], failure: Failure) -> None:
        """Count a request's first failure against the suspects. A failure elsewhere takes that back."""
        earlier = self._failed_on.setdefault(request, {})
        for worker in [worker for worker in earlier if worker not in suspects and worker in self._histories]:
            self._histories[worker].requests.pop(request, None)
            self._review_later(worker)
        is_first = not earlier
        for worker in self._likeliest(suspects):
            earlier[worker] = failure
            if is_first:
                self._count_failure(worker, request, failure)

    def _record_final_failure(
        self, request: str, prompt: _PromptKey, suspects: Sequence[str], failure: Failure
    ) -> None:
        """Count a failure that is not retried, unless other workers have failed the same prompt.

        In that case the prompt is probably at fault, so it no longer counts against those workers either.
        """
        earlier, likeliest = self._prompt_failed_on.setdefault(prompt, set()), self._likeliest(suspects)
        if len(self._prompt_failed_on) > _MAX_REMEMBERED:
            del self._prompt_failed_on[next(iter(self._prompt_failed_on))]
        others = [worker for worker in sorted(earlier or ()) if worker not in suspects]
        for worker in others:
            if history := self._histories.get(worker):
                history.requests = {id: failed for id, failed in history.requests.items() if failed != prompt}
                self._review_later(worker)
        if earlier is not None:
            earlier.update(likeliest)
        for worker in () if others else likeliest:
            self._count_failure(worker, request, failure, prompt)

    def _likeliest(self, suspects: Sequence[str]) -> list[str]:
        """Return the suspects with the most failures. When a room fails, either side may be at fault."""
        most = max(map(self._failure_count, suspects))
        return [worker for worker in suspects if self._failure_count(worker) == most]

    def _failure_count(self, worker: str) -> int:
        return len(self._histories[worker].requests) if worker in self._histories else 0

    def _count_failure(self, worker: str, request: str, failure: Failure, prompt: _PromptKey | None = None) -> None:
        if worker not in self._loads:
            return
        self.failed_lately.add(worker)
        requests = self._histories.setdefault(worker, _FailureHistory()).requests
        if request not in requests:
            requests[request] = prompt
            if len(requests) > _MAX_REMEMBERED:
                del requests[next(iter(requests))]
            self._review_later(worker, failure)

    def _worker_changed(self, load: WorkerLoad) -> None:
        if load.worker.state == ABNORMAL and load.worker.data.failing is not None:
            self._taken_out[load.key] = None
        else:
            self._taken_out.pop(load.key, None)
        if load.worker.state not in REGISTERED:
            self._histories.pop(load.key, None)
            self.failed_lately.discard(load.key)
        for worker in self._taken_out:
            if worker != load.key:  # That worker may now be the last one that can serve.
                self._review_later(worker)

    def _review_later(self, worker: str, failure: Failure | None = None) -> None:
        self._engine.defer(ReviewWorker(worker, failure), WORKER, worker)

    def _review(self, review: ReviewWorker) -> Iterator[Effect]:
        if (load := self._loads.get(worker := review.worker)) is None:
            return
        is_failing = self._failure_count(worker) >= FAILURES_IN_A_ROW and self._others_can_serve(load)
        if worker in self._taken_out and not is_failing:
            if worker in self._histories:
                self._histories[worker].pause_s = FIRST_PAUSE_S
            yield Submit(WORKER, worker, Reinstated())
        elif is_failing and review.failure is not None and load.worker.state == NORMAL:
            history = self._histories[worker]
            pause_s, history.pause_s = history.pause_s, min(2 * history.pause_s, LONGEST_PAUSE_S)
            why = f"it failed {len(history.requests)} requests in a row, the last with {review.failure}"
            yield Submit(WORKER, worker, Failing(why, pause_s))

    def _others_can_serve(self, load: WorkerLoad) -> bool:
        """Return whether requests could be served without this worker.

        The last worker that can serve is never taken out, so that requests fail with their real cause and do not queue.
        """
        if load.endpoint.role == "encode":
            return bool(self._workers.serving["encode"] - {load.key} or self._workers.serving["union"])
        model = next(iter(load.endpoint.models), "")
        needs = Needs(model, (), has_images=False, disaggregate=self._disaggregate, is_short=False)
        routes = self._workers.routes(needs, is_retry=True)
        return any(all(len(keys) > (load.key in keys) for keys in route.values()) for route in routes)


def _prompt_key(task: Task) -> _PromptKey:
    return task.prompt_tokens, task.image_tokens, task.payload_bytes or len(task.payload), task.block_hashes[-1:]
