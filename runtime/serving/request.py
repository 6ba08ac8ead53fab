"""The handles on a submitted request and its attempts. A coordinator and a remote router return the same ones."""

from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType
from typing import Any, NamedTuple

from ...events import Failure, KvratchetError
from ...events.text import loggable
from ...fsm.serving import room_args
from ...fsm.serving.request import QUEUED, REQUEST, UNFINISHED, RequestView
from ...fsm.serving.resumption import RESUMED, can_resume, continuation
from ...fsm.serving.router_protocol import Abandon, Call, Complete, Delivered, Outcome, Release
from ...fsm.serving.router_request import ROUTER_REQUEST, UNANSWERED
from ...fsm.serving.worker_protocol import WORKER_ERROR, Endpoint, Role, Task
from ...fsm.table import Entity
from ..core import Host, Waiting, awaitable, blocking
from ..handles import Changes, Handle, Scoped, check_bytes, check_int
from .service import check_role


class RequestError(KvratchetError):
    """A request has failed, and will not be tried again."""

    def __init__(self, request: str, failure: Failure) -> None:
        super().__init__(request, failure)
        self.failure = failure
        """The cause of the request's failure."""

    def __str__(self) -> str:
        return f"request {self.args[0]} failed: {self.failure}"


@dataclass(slots=True, eq=False)
class Answer:
    """The coordinator's answer to a call, once it has come."""

    outcome: Outcome | None = None


class Receipt:
    """The result of a call on an `Attempt`.

    For a request that was submitted to a `Coordinator`, the answer is there at once. A `Router` asks its coordinator
    again until it answers.
    """

    __slots__ = ("_answer", "_host")

    def __init__(self, host: Host, answer: Answer) -> None:
        self._host = host
        self._answer = answer

    @property
    def outcome(self) -> Outcome | None:
        """What the call did, or None until the coordinator has answered.

        - `"applied"`: it took effect.
        - `"repeat"`: nothing was left for it to do, because it had been done or the attempt is over. A call whose
          first answer was lost also gets this.
        - `"unknown"`: the attempt has no such role or is long forgotten, or the router's registration has ended.
        """
        self._host.driver.note_poll()
        return self._answer.outcome

    @blocking
    def wait(self, timeout: float | None = None) -> Waiting[Outcome]:
        """Wait for the coordinator's answer, and return the `outcome`.

        Args:
            timeout: The seconds to wait, or None for no limit.

        Raises:
            TimeoutError: The time ran out. The coordinator is still being asked.
        """
        yield self._host.until(self._answer, lambda: self._answer.outcome, timeout)
        if self._answer.outcome is None:
            raise TimeoutError(f"the coordinator has not answered after {timeout} s; it is still being asked")
        return self._answer.outcome

    wait_async = awaitable(wait)
    """The awaitable twin of `wait`."""

    def __repr__(self) -> str:
        return f"<Receipt: {self._answer.outcome or 'pending'}>"


class Backend(NamedTuple):
    """What a request needs from the coordinator or the router that it was submitted to."""

    host: Host
    changes: Changes["Request"]
    open: Callable[[Task], "Request"]
    call: Callable[["RequestImpl", str, Call], Receipt]
    deliver: Callable[["RequestImpl", str, Delivered | Complete], Receipt]
    fail: Callable[["RequestImpl", Failure], None]
    is_coordinator_silent: Callable[[], bool]


class RequestImpl:
    """The state of a `Request`, which its attempts and its submitter share."""

    entity: Entity[Any]
    """The entity of `REQUEST` on a coordinator, or of `ROUTER_REQUEST` on a remote router."""
    has_ended = False
    is_delivering = False
    """Whether the router has said that output has reached the client."""
    is_finishing = False
    """Whether the router has called `finish` on an attempt."""
    is_orphaned = False
    """Whether the entity's latest change was the end of its router's registration."""
    last_worker = ""
    """The name of the last worker of the latest attempt."""

    def __init__(self, backend: Backend, task: Task, key: str) -> None:
        self.backend = backend
        self.id = task.id
        self.key = key
        self.to_resume = task if task.resumable else None
        """The request's task, for as long as `resume` may be called."""


class Attempt:
    """One try at a request, with one worker for each role.

    If you submit a request with `assign=False`, you take each attempt to its workers yourself, and report how it goes
    with `release`, `first_token`, `finish` and `fail`. These never wait, and never affect another attempt. Each returns
    a `Receipt` for the coordinator's answer.
    """

    __slots__ = ("_endpoints", "_key", "_request", "number")

    def __init__(self, request: RequestImpl, view: Any) -> None:
        self.number: int = view.attempts - 1
        """The count of the request's earlier attempts."""
        self._request = request
        self._key: str = view.attempt
        self._endpoints: tuple[Endpoint, ...] = view.endpoints

    @property
    def workers(self) -> dict[Role, Endpoint]:
        """The attempt's workers by role, in the order in which they work."""
        return {endpoint.role: endpoint for endpoint in self._endpoints}

    @property
    def active(self) -> bool:
        """False once the attempt is known to have ended, for example because one of its workers was lost."""
        self._request.backend.host.driver.note_poll()
        entity = self._request.entity
        return entity.state in UNFINISHED and entity.data.attempt == self._key

    def sender_args(self, role: Role) -> dict[str, Any] | None:
        """Return the keyword arguments for `Node.sender` on the worker of that `role`, or None if it sends nothing.

        They are plain JSON values, so that you can pass them to the worker with the request.
        """
        return room_args.sender_args(self._key, self._request.id, role) if check_role(role) in self.workers else None

    def receiver_args(self, role: Role) -> dict[str, Any] | None:
        """Return the keyword arguments for `Node.receiver` on that `role`'s worker, or None if it receives nothing.

        They are plain JSON values, like those of `sender_args`.
        """
        pairs = zip(self._endpoints, self._endpoints[1:], strict=False)
        source = next((earlier.source for earlier, later in pairs if later.role == role), None)
        return room_args.receiver_args(self._key, self._request.id, check_role(role), source)

    def release(self, role: Role, *, tokens: bool = True, kv: bool = True) -> Receipt:
        """Free the load that the attempt has reserved on one worker. Whatever is left is freed when the attempt ends.

        Args:
            role: The worker's role.
            tokens: Whether to free the tokens that it had to compute.
            kv: Whether to free the KV that it had to hold.
        """
        if not (tokens or kv):
            raise ValueError("release needs tokens=True, kv=True or both")
        return self._request.backend.call(self._request, self._key, Release(check_role(role), bool(tokens), bool(kv)))

    def first_token(self) -> Receipt:
        """Report that output is about to reach the client. Call it before any does.

        The request is not retried from then on, and the load of every role but the last is freed.
        """
        return self._request.backend.deliver(self._request, self._key, Delivered())

    def finish(self, result: bytes = b"", *, output_tokens: int | None = None) -> Receipt:
        """End the request with success. After this, `cancel` and leaving the request's `with` block do nothing.

        Args:
            result: Up to 8 MiB, which `Request.wait` returns.
            output_tokens: How many tokens this attempt has generated. A simulation of the log then uses that number.
        """
        count = None if output_tokens is None else check_int(output_tokens, "output_tokens")
        complete = Complete(check_bytes(result, "result"), count)
        self._request.is_finishing = True
        return self._request.backend.deliver(self._request, self._key, complete)

    def fail(self, reason: object, *, role: Role | None = None, retry: bool = True) -> Receipt:
        """Fail the attempt. The request is tried again if it has retries left and has not begun to answer.

        Args:
            reason: What went wrong, such as an exception. It becomes the failure's message.
            role: The worker at fault, which the next attempt avoids if it can. Without it, the next attempt avoids
                all of this attempt's workers.
            retry: Pass False to fail the whole request, with the code `refused`.
        """
        failure = Failure(WORKER_ERROR if retry else "refused", loggable(reason))
        abandon = Abandon(failure, role and check_role(role), bool(retry) and not self._request.is_delivering)
        return self._request.backend.call(self._request, self._key, abandon)

    def __repr__(self) -> str:
        return f"<Attempt {self.number} of {self._request.id} on {', '.join(e.name for e in self._endpoints)}>"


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
