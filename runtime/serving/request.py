"""The handles that a router holds on its requests, whether its coordinator is embedded or remote."""

# pyright: reportPrivateUsage=false

from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from ...events.errors import KvratchetError
from ...events.event import Failure
from ...events.text import loggable
from ...fsm.serving import room_args
from ...fsm.serving.request import DONE, QUEUED, REQUEST, STREAMING, UNFINISHED, RequestView
from ...fsm.serving.router_protocol import Abandon, Complete, Delivered, Outcome, Release
from ...fsm.serving.router_request import ROUTER_REQUEST, UNANSWERED
from ...fsm.serving.worker_protocol import WORKER_ERROR, Endpoint, Role, Task
from ...fsm.table import FAILED, Entity
from ..core.host import Host
from ..handles.validation import check_bytes, check_role

if TYPE_CHECKING:
    from .submitter import Intake

_DELIVERED, _NO_TASK = Delivered(), Task()


class RequestError(KvratchetError):
    def __init__(self, request: str, failure: Failure) -> None:
        super().__init__(request, failure)
        self.failure = failure

    def __str__(self) -> str:
        return f"request {self.args[0]} failed: {self.failure}"


class Receipt:
    """What became of a call. An embedded coordinator answers at once; a remote one is asked until it does."""

    __slots__ = ("_host", "_outcome")

    def __init__(self, host: Host, outcome: Outcome | None = None) -> None:
        self._host = host
        self._outcome: Outcome | None = outcome

    @property
    def outcome(self) -> Outcome | None:
        """`applied`, `repeat` if there was nothing left for it to do, or `unknown`. None until the answer comes."""
        self._host.driver.note_poll()
        return self._outcome

    def wait(self, timeout: float | None = None) -> Outcome:
        self._host.waits.until(self, lambda: self._outcome, timeout)
        return self._answer(timeout)

    async def wait_async(self, timeout: float | None = None) -> Outcome:
        await self._host.waits.until_async(self, lambda: self._outcome, timeout)
        return self._answer(timeout)

    def __repr__(self) -> str:
        return f"<Receipt: {self._outcome or 'pending'}>"

    def _answer(self, timeout: float | None) -> Outcome:
        if self._outcome is None:
            raise TimeoutError(f"the coordinator has not answered after {timeout} s; it is still being asked")
        return self._outcome

    def _publish(self) -> None:
        self._host.waits.wake(self)


class Attempt:
    """One try at a request. Its calls never wait, and never touch another attempt."""

    __slots__ = ("_endpoints", "_intake", "_key", "_request", "number")

    def __init__(self, request: "Request", key: str, progress: RequestView) -> None:
        self.number = progress.attempts - 1
        self._request = request
        self._intake = request._intake
        self._key = key
        self._endpoints = progress.endpoints

    @property
    def workers(self) -> dict[Role, Endpoint]:
        """By role, in the order in which they work."""
        return {endpoint.role: endpoint for endpoint in self._endpoints}

    @property
    def active(self) -> bool:
        """False once it is known to have ended, as when one of its workers is lost."""
        return self._request.state in UNFINISHED and self._request._entity.data.attempt == self._key

    def sender_args(self, role: Role) -> dict[str, Any] | None:
        """For `Node.sender` on that role's worker, as plain JSON. None if it has nothing to send."""
        return room_args.sender_args(self._key, self._request.id, role) if check_role(role) in self.workers else None

    def receiver_args(self, role: Role) -> dict[str, Any] | None:
        pairs = zip(self._endpoints, self._endpoints[1:], strict=False)
        origin = next((earlier.source for earlier, later in pairs if later.role == role), None)
        return room_args.receiver_args(self._key, self._request.id, check_role(role), origin)

    def release(self, role: Role, *, tokens: bool = True, kv: bool = True) -> Receipt:
        """Frees that role's reservation, or one half of it. Whatever is left goes when the attempt ends."""
        if not (tokens or kv):
            raise ValueError("release needs tokens=True, kv=True or both")
        return self._intake._call(self._request, self._key, Release(check_role(role), bool(tokens), bool(kv)))

    def first_token(self) -> Receipt:
        """Say this before any output reaches the client. It ends retries, and frees all roles but the last."""
        return self._intake._deliver(self._request, self._key, _DELIVERED)

    def finish(self, result: bytes = b"") -> Receipt:
        complete = Complete(check_bytes(result, "result"))
        self._request._finished = True
        return self._intake._deliver(self._request, self._key, complete)

    def fail(self, reason: object, *, role: Role | None = None, retry: bool = True) -> Receipt:
        """The next attempt avoids the worker of `role` if it can, or without one, all of this attempt's."""
        failure = Failure(WORKER_ERROR if retry else "refused", loggable(reason))
        abandon = Abandon(failure, role and check_role(role), bool(retry) and not self._request._delivering)
        return self._intake._call(self._request, self._key, abandon)

    def __repr__(self) -> str:
        return f"<Attempt {self.number} of {self._request.id} on {', '.join(e.name for e in self._endpoints)}>"


class Request:
    """A submitted request. Its times are the node's, in seconds. Leaving its `with` block cancels it, if need be."""

    _entity: Entity[Any]
    _returned: str | None = None
    """The attempt that `next_attempt` gave last."""
    _delivering = False
    _finished = False
    first_token_at: float | None = None
    ended_at: float | None = None

    def __init__(self, intake: "Intake", id: str, key: str, now: float) -> None:
        self.id = id
        self.submitted_at = now
        self._intake = intake
        self._host = intake._host
        self._key = key

    @property
    def state(self) -> str:
        """`queued`, `running`, `backing_off`, `streaming`, `done` or `failed`."""
        self._host.driver.note_poll()
        state = self._entity.state
        return QUEUED if state in UNANSWERED else state

    @property
    def attempts(self) -> int:
        return self._entity.data.attempts

    @property
    def attempt(self) -> Attempt | None:
        """The one under way, or that gave the result."""
        entity = self._entity
        key = entity.data.attempt
        return None if key is None or entity.failure is not None else Attempt(self, key, entity.data)

    @property
    def failure(self) -> Failure | None:
        return self._entity.failure

    def wait(self, timeout: float | None = None) -> bytes:
        """The result. Raises `RequestError`, or `TimeoutError`, which changes nothing."""
        return self._checked(self._host.waits.until(self, self._has_ended, timeout), timeout).result

    async def wait_async(self, timeout: float | None = None) -> bytes:
        return self._checked(await self._host.waits.until_async(self, self._has_ended, timeout), timeout).result

    def wait_first_token(self, timeout: float | None = None) -> Attempt:
        """The attempt that has begun to answer. No other will follow it."""
        return self._answering(self._checked(self._host.waits.until(self, self._has_output, timeout), timeout))

    async def wait_first_token_async(self, timeout: float | None = None) -> Attempt:
        return self._answering(
            self._checked(await self._host.waits.until_async(self, self._has_output, timeout), timeout)
        )

    def next_attempt(self, timeout: float | None = None) -> Attempt | None:
        """An attempt that this has not returned before, or None once the request is done. Raises as `wait` does."""
        with_news = self._host.waits.until(self, self._take_attempt(taken := list[Attempt]()), timeout)
        return self._next(taken, with_news, timeout)

    async def next_attempt_async(self, timeout: float | None = None) -> Attempt | None:
        with_news = await self._host.waits.until_async(self, self._take_attempt(taken := list[Attempt]()), timeout)
        return self._next(taken, with_news, timeout)

    def cancel(self, reason: object = "cancelled by the client") -> None:
        """Fails the request, stops its workers and frees its load. Does nothing once it has ended."""
        if self.ended_at is None and not self._finished:
            self._intake._fail(self, Failure("cancelled", loggable(reason)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.cancel("its router left it" if error is None else f"its router left it with {type(error).__name__}")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.__exit__(kind, error, traceback)  # it awaits nothing, so no cancellation can cut it short

    def __repr__(self) -> str:
        return f"<Request {self.id}: {self.state}>"

    def _has_ended(self) -> bool:
        return self.ended_at is not None

    def _has_output(self) -> bool:
        return self.first_token_at is not None or self.ended_at is not None

    def _take_attempt(self, taken: list[Attempt]) -> Callable[[], bool]:
        def take() -> bool:
            key = self._entity.data.attempt
            if self.ended_at is None and key not in (None, self._returned):
                self._returned = key
                taken.append(Attempt(self, key, self._entity.data))
            return bool(taken) or self.ended_at is not None

        return take

    def _next(self, taken: list[Attempt], in_time: bool, timeout: float | None) -> Attempt | None:
        if taken:
            return taken[0]
        self._checked(in_time, timeout)
        return None

    def _answering(self, progress: RequestView) -> Attempt:
        assert progress.attempt is not None
        return Attempt(self, progress.attempt, progress)

    def _checked(self, in_time: bool, timeout: float | None) -> RequestView:
        entity = self._entity
        if not in_time:
            machine = ROUTER_REQUEST if entity.state in UNANSWERED else REQUEST
            waits_for = f"{machine.states[entity.state].waits_for}{self._intake._silence()}"
            raise TimeoutError(f"request {self.id} is still {self.state} after {timeout} s, and waits for {waits_for}")
        if self.ended_at is not None:
            self._intake._changes.collected(self, len(entity.data.result))
        if entity.failure is not None:
            raise RequestError(self.id, entity.failure)
        return entity.data

    def _follow(self, before: Entity[Any], after: Entity[Any]) -> None:
        self._entity = after
        if after.state == STREAMING:
            if before.state == STREAMING:
                return
            self.first_token_at = after.since
        elif after.state in (DONE, FAILED):
            if after.failure is None and self.first_token_at is None:
                self.first_token_at = after.since
            if after.data.task.payload or after.data.task.block_hashes:  # the handle may be kept for long
                self._entity = replace(after, data=replace(after.data, task=_NO_TASK))
            self.ended_at = after.since
        elif after.data.attempt in (None, before.data.attempt):
            return
        elif after.data.task.assign:
            self._host.waits.wake(self)  # for `next_attempt`; it is no news for `changes`
            return
        self._host.stale[self] = None

    def _publish(self) -> None:
        self._intake._changes.add(self, len(self._entity.data.result))
        self._host.waits.wake(self)
