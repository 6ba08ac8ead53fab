"""The handle on a submitted request. A coordinator and a remote router return the same kind."""

from collections.abc import Callable
from types import TracebackType

from ...events import Failure, KvratchetError
from ...events.text import loggable
from ...fsm.serving.request import QUEUED, REQUEST, RequestView
from ...fsm.serving.resumption import RESUMED, can_resume, continuation
from ...fsm.serving.router_request import ROUTER_REQUEST, UNANSWERED
from ...fsm.serving.worker_protocol import WORKER_ERROR
from ..core import Waiting, awaitable, blocking
from ..handles import Handle, Scoped, check_bytes, check_int
from .attempt import Attempt
from .request_impl import RequestImpl


class RequestError(KvratchetError):
    """A request has failed, and will not be tried again."""

    def __init__(self, request: str, failure: Failure) -> None:
        super().__init__(request, failure)
        self.failure = failure
        """The cause of the request's failure."""

    def __str__(self) -> str:
        return f"request {self.args[0]} failed: {self.failure}"


class Request(Handle[RequestImpl], Scoped):
    """A request that has been submitted. Leaving its `with` or `async with` block cancels it, unless it has ended."""

    first_token_at: float | None = None
    """When its first token was reported, on the node's clock, or None. If it succeeds without one, this is its end."""
    ended_at: float | None = None
    """When it succeeded or failed, on the node's clock, or None."""
    _last_returned: str | None = None
    """The attempt that `next_attempt` returned last."""

    def __init__(self, impl: RequestImpl, now: float) -> None:
        self.id = impl.id
        """The id that it was submitted with, as text."""
        self.submitted_at = now
        """When it was submitted, on the node's clock."""
        self._impl, self._host = impl, impl.backend.host

    @property
    def state(self) -> str:
        """One of `"queued"`, `"running"`, `"backing_off"`, `"streaming"`, `"done"` and `"failed"`."""
        self._host.driver.note_poll()
        state = self._impl.entity.state
        return QUEUED if state in UNANSWERED else state

    @property
    def attempts(self) -> int:
        """The number of attempts so far."""
        return self._impl.entity.data.attempts

    @property
    def attempt(self) -> Attempt | None:
        """The attempt that is under way or that gave the result, or None."""
        entity = self._impl.entity
        return None if entity.data.attempt is None or entity.failure is not None else Attempt(self._impl, entity.data)

    @property
    def failure(self) -> Failure | None:
        """The cause of the request's failure, or None if it has not failed."""
        return self._impl.entity.failure

    @property
    def orphaned(self) -> bool:
        """Whether it has failed only because its router lost the coordinator.

        With `assign=False` its workers know nothing of that, so an answer that is under way can go on.
        """
        return self._impl.is_orphaned and self._impl.has_ended

    @blocking
    def wait(self, timeout: float | None = None) -> Waiting[bytes]:
        """Wait until the request is done, and return the result of its last worker.

        Args:
            timeout: The seconds to wait, or None for no limit.

        Raises:
            RequestError: The request has failed.
            TimeoutError: The time ran out. The request goes on.
        """
        return (yield from self._wait_until(lambda: False, timeout)).result

    wait_async = awaitable(wait)
    """The awaitable twin of `wait`."""

    @blocking
    def wait_first_token(self, timeout: float | None = None) -> Waiting[Attempt]:
        """Wait until an attempt has begun to answer, and return it. This request has no attempt after that one.

        Tokens do not pass through the coordinator, so fetch them from the attempt's last worker. `timeout` and the
        errors are as for `wait`.
        """
        return Attempt(self._impl, (yield from self._wait_until(lambda: self.first_token_at is not None, timeout)))

    wait_first_token_async = awaitable(wait_first_token)
    """The awaitable twin of `wait_first_token`."""

    @blocking
    def next_attempt(self, timeout: float | None = None) -> Waiting[Attempt | None]:
        """Wait for an attempt that this call has not returned before, and return it, or None once the request is done.

        `timeout` and the errors are as for `wait`.
        """
        taken: list[Attempt] = []

        def take() -> bool:
            if self.ended_at is None and (key := self._impl.entity.data.attempt) not in (None, self._last_returned):
                self._last_returned = key
                taken.append(Attempt(self._impl, self._impl.entity.data))
            return bool(taken) or self.ended_at is not None

        in_time = yield self._host.until(self, take, timeout)
        if not taken:
            self._check(in_time, timeout)
        return taken[0] if taken else None

    next_attempt_async = awaitable(next_attempt)
    """The awaitable twin of `next_attempt`."""

    def resume(self, delivered_tokens: int, *, payload: bytes | None = None) -> "Request":
        """Continue an answer that was cut off, on other workers if there are any. This does not wait.

        This request fails with `resumed` if it has not ended yet. Pass on no more of its output.

        Args:
            delivered_tokens: How many tokens of the whole answer the client has.
            payload: Replaces the payload, for example with the prompt and those tokens.

        Returns:
            A new request with the same id. Its prompt is longer by those tokens, and its output is shorter. It is never
                refused for a full queue, and can be resumed in its turn.

        Raises:
            RequestError: The answer cannot go on. The request was cancelled or refused, passed a deadline, or used up
                its retries before a first token. Or it was resumed five times in a row without a new token.
            ValueError: The request was not submitted as `resumable`, or has been resumed already. Or `delivered_tokens`
                is less than when it was last resumed.
        """
        impl, backend = self._impl, self._impl.backend
        with self._host.lock:
            if (task := impl.to_resume) is None:
                raise ValueError(f"request {self.id} was not submitted with resumable=True, or was resumed already")
            tokens = check_int(delivered_tokens, "delivered_tokens", task.resumed_tokens)
            payload = task.payload if payload is None else check_bytes(payload, "payload")
            self._host.check_usable()
            was_cut_off = impl.is_delivering or self.first_token_at is not None or self.orphaned
            if not can_resume(task, tokens, self.failure, was_cut_off=was_cut_off):
                backend.fail(impl, gave_up := Failure(WORKER_ERROR, "it was resumed too often without a new token"))
                raise RequestError(self.id, self.failure or gave_up)
            backend.fail(impl, RESUMED)
            impl.to_resume = None
            return backend.open(continuation(task, tokens, payload, impl.last_worker))

    def cancel(self, reason: object = "cancelled by the client") -> None:
        """Fail the request with the code `cancelled`, stop its workers and free its load, unless it has ended.

        Args:
            reason: The message of the failure.
        """
        if self.ended_at is None and not self._impl.is_finishing:
            self._impl.backend.fail(self._impl, Failure("cancelled", loggable(reason)))

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.cancel("its router left it" if error is None else f"its router left it with {type(error).__name__}")

    def __repr__(self) -> str:
        return f"<Request {self.id}: {self.state}>"

    def _wait_until(self, ready: Callable[[], bool], timeout: float | None) -> Waiting[RequestView]:
        """Wait until `ready` holds or the request has ended, and raise if it has failed."""
        in_time = yield self._host.until(self, lambda: self.ended_at is not None or ready(), timeout)
        return self._check(in_time, timeout)

    def _check(self, in_time: bool, timeout: float | None) -> RequestView:
        """Raise if a wait ran out or the request has failed. Otherwise return the data that it has checked."""
        entity, backend = self._impl.entity, self._impl.backend
        if not in_time:
            waits_for = (ROUTER_REQUEST if entity.state in UNANSWERED else REQUEST).states[entity.state].waits_for
            waits_for += "; the coordinator is silent" * backend.is_coordinator_silent()
            raise TimeoutError(f"request {self.id} is still {self.state} after {timeout} s, and waits for {waits_for}")
        if self.ended_at is not None:
            backend.changes.mark_result_read(self, len(entity.data.result))
        if entity.failure is not None:
            raise RequestError(self.id, entity.failure)
        return entity.data
