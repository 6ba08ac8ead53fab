"""Takes out a worker that fails one request after another, and lets it try again after a pause.

Such a worker looks idle, so it would otherwise get nearly all new requests. A request that also fails on another
worker may itself be at fault, so it counts against neither, unless a third worker then serves it. A
request that cannot be retried gets the same test when its client submits it again.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ...events.event import Failure
from ..effects import Submit
from ..engine import Engine
from ..table import FAILED, Effect, Entity
from .attempt import ATTEMPT, DISPATCHED, DONE, UNFINISHED, AttemptData
from .load_tracker import LoadTracker, WorkerLoad
from .worker import ABNORMAL, LEFT, NORMAL, REGISTERED, WORKER, Failing, Reinstated
from .worker_index import WorkerIndex
from .worker_protocol import NOT_REGISTERED, WORKER_ERROR, Task

FAILURES_IN_A_ROW = 3
FIRST_PAUSE_S, LONGEST_PAUSE_S = 5.0, 60.0
_MAX_REMEMBERED = 1000
"""Failed requests for each worker, and failed prompts."""
_LOSSES = ("peer_silent", "peer_retired", "peer_gone", "stalled", "replaced", NOT_REGISTERED, LEFT.code)
"""These failures already make a worker unavailable, so they are not counted here."""

_Prompt = tuple[object, ...]
"""What stays the same when a request is submitted again under a new id."""


class ReviewWorker(Effect):
    """Takes the worker out or lets it back in, as its failures now require."""

    worker: str
    failure: Failure | None = None
    """The one that has just been counted against it."""


@dataclass(slots=True)
class _Record:
    requests: dict[str, _Prompt | None] = field(default_factory=dict[str, _Prompt | None])
    """The requests that it has failed since its last success. Those that were not retried have their prompt."""
    pause_s: float = FIRST_PAUSE_S


class FailureTracker:
    def __init__(self, engine: Engine, ledger: LoadTracker, lineup: WorkerIndex, *, retries: bool) -> None:
        self.failed_lately: set[str] = set()
        """The workers that have failed any request since their last success, whoever was at fault."""
        self._retries = retries
        self._engine = engine
        self._accounts = ledger.loads
        self._serving = lineup.serving
        self._records: dict[str, _Record] = {}
        self._taken_out: dict[str, None] = {}
        self._failed_on: dict[str, dict[str, Failure]] = {}
        """By unfinished request, the workers that have failed it."""
        self._prompt_failed_on: dict[_Prompt, set[str] | None] = {}
        """The same by prompt, for requests that were not retried. It is None once a worker has served the prompt."""
        engine.watch(ATTEMPT, self._attempt_changed)
        engine.add_resolver(ReviewWorker, self._review, deferred=True)
        ledger.on_worker.append(self._worker_changed)

    def forget(self, request: str) -> None:
        """The request has failed for good."""
        self._failed_on.pop(request, None)

    def _attempt_changed(self, before: Entity[AttemptData], after: Entity[AttemptData]) -> None:
        if before.state == after.state or before.state not in UNFINISHED:
            return
        data = after.data
        if after.state != FAILED:
            if self.failed_lately or self._failed_on:
                self._note_success(data, after.state == DONE)
            if after.state == DONE and self._prompt_failed_on and _prompt(before.data.task) in self._prompt_failed_on:
                self._prompt_failed_on[_prompt(before.data.task)] = None
        elif (failure := after.failure) is not None and failure.code not in _LOSSES:
            if before.state == DISPATCHED and data.retry:
                suspects = [leg.worker for leg in data.legs if data.at_fault in (None, leg.role)]
            elif before.state != DISPATCHED and failure.code == WORKER_ERROR:
                suspects = [data.legs[-1].worker]
            else:
                return
            self.failed_lately.update(worker for worker in suspects if worker in self._accounts)
            if before.state == DISPATCHED and self._retries:
                self._note_failure(data.request, suspects, failure)
            else:
                self._note_last_failure(data.request, _prompt(before.data.task), suspects, failure)

    def _note_success(self, attempt: AttemptData, is_done: bool) -> None:
        for leg in attempt.legs if is_done else attempt.legs[:-1]:
            self.failed_lately.discard(leg.worker)
            if self._records.pop(leg.worker, None) and leg.worker in self._taken_out:
                self._review_later(leg.worker)
        for worker, failure in self._failed_on.pop(attempt.request, {}).items():
            if all(leg.worker != worker for leg in attempt.legs):
                self._count(worker, attempt.request, failure)

    def _note_failure(self, request: str, suspects: list[str], failure: Failure) -> None:
        earlier = self._failed_on.setdefault(request, {})
        for worker in [worker for worker in earlier if worker not in suspects and worker in self._records]:
            self._records[worker].requests.pop(request, None)
            self._review_later(worker)
        is_first = not earlier
        for worker in self._likeliest(suspects):
            earlier[worker] = failure
            if is_first:
                self._count(worker, request, failure)

    def _note_last_failure(self, request: str, prompt: _Prompt, suspects: list[str], failure: Failure) -> None:
        earlier, likeliest = self._prompt_failed_on.setdefault(prompt, set()), self._likeliest(suspects)
        if len(self._prompt_failed_on) > _MAX_REMEMBERED:
            del self._prompt_failed_on[next(iter(self._prompt_failed_on))]
        others = [worker for worker in sorted(earlier or ()) if worker not in suspects]
        for worker in others:
            if record := self._records.get(worker):
                record.requests = {id: failed for id, failed in record.requests.items() if failed != prompt}
                self._review_later(worker)
        if earlier is not None:
            earlier.update(likeliest)
        for worker in () if others else likeliest:
            self._count(worker, request, failure, prompt)

    def _likeliest(self, suspects: list[str]) -> list[str]:
        """Where a room failed, either side may be at fault. The one that has failed more is the likelier."""
        most = max(map(self._failures_of, suspects))
        return [worker for worker in suspects if self._failures_of(worker) == most]

    def _failures_of(self, worker: str) -> int:
        return len(self._records[worker].requests) if worker in self._records else 0

    def _count(self, worker: str, request: str, failure: Failure, prompt: _Prompt | None = None) -> None:
        if worker not in self._accounts:
            return
        self.failed_lately.add(worker)
        requests = self._records.setdefault(worker, _Record()).requests
        if request not in requests:
            requests[request] = prompt
            if len(requests) > _MAX_REMEMBERED:
                del requests[next(iter(requests))]
            self._review_later(worker, failure)

    def _worker_changed(self, account: WorkerLoad) -> None:
        if account.worker.state == ABNORMAL and account.worker.data.failing is not None:
            self._taken_out[account.key] = None
        else:
            self._taken_out.pop(account.key, None)
        if account.worker.state not in REGISTERED:
            self._records.pop(account.key, None)
            self.failed_lately.discard(account.key)
        for worker in self._taken_out:
            if worker != account.key:  # It may have become the last one that could serve.
                self._review_later(worker)

    def _review_later(self, worker: str, failure: Failure | None = None) -> None:
        self._engine.defer(ReviewWorker(worker, failure), WORKER, worker)

    def _review(self, review: ReviewWorker) -> Iterator[Effect]:
        if (account := self._accounts.get(worker := review.worker)) is None:
            return
        is_failing = self._failures_of(worker) >= FAILURES_IN_A_ROW and self._others_can_serve(account)
        if worker in self._taken_out and not is_failing:
            if worker in self._records:
                self._records[worker].pause_s = FIRST_PAUSE_S
            yield Submit(WORKER, worker, Reinstated())
        elif is_failing and review.failure is not None and account.worker.state == NORMAL:
            record = self._records[worker]
            pause_s, record.pause_s = record.pause_s, min(2 * record.pause_s, LONGEST_PAUSE_S)
            why = f"it failed {len(record.requests)} requests in a row, the last with {review.failure}"
            yield Submit(WORKER, worker, Failing(why, pause_s))

    def _others_can_serve(self, account: WorkerLoad) -> bool:
        """The last worker that can serve stays in, so that requests fail with their real cause and do not queue."""
        serving, role = self._serving, account.endpoint.role
        if len(serving[role]) > (account.key in serving[role]):
            return True
        return bool(serving["prefill"] and serving["decode"]) if role == "union" else bool(serving["union"])


def _prompt(task: Task) -> _Prompt:
    return task.prompt_tokens, task.image_tokens, task.payload_bytes or len(task.payload), task.block_hashes[-1:]
