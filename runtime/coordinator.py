"""Takes requests, picks their workers, retries them and keeps the ledger of load."""

# pyright: reportPrivateUsage=false

from collections.abc import Iterable
from operator import index

from ..events.event import Failure, Value
from ..events.peers import name_of
from ..events.record import APPLIED
from ..fsm.engine import loggable
from ..fsm.request import request as requests
from ..fsm.request.attempt import ATTEMPT, DECODING, Attempt
from ..fsm.request.request import REQUEST, Patience, Submitted
from ..fsm.request.routing import POLICIES, Router
from ..fsm.table import Entity, Fail
from ..fsm.worker.protocol import Role, Task
from ..fsm.worker.worker import WORKER
from .changes import Changes
from .checks import attached_bytes, id_text, whole_number
from .node import Node

MAX_BLOCK_HASHES = 500_000


class RequestError(Exception):
    def __init__(self, request: str, failure: Failure) -> None:
        super().__init__(request, failure)
        self.failure = failure

    def __str__(self) -> str:
        return f"request {self.args[0]} failed: {self.failure}"


class WorkerLoad(Value):
    name: str
    role: Role
    state: str
    tokens: int
    """Tokens still to compute, over its open reservations."""
    kv: int
    """Tokens of KV that those hold."""


class Request:
    """A submitted request. Its times are the node's, in seconds."""

    _entity: Entity[requests.Request]

    def __init__(self, coordinator: "Coordinator", id: str, now: float) -> None:
        self.id = id
        self.submitted_at = now
        self.first_token_at: float | None = None
        self.ended_at: float | None = None
        self._coordinator = coordinator
        self._host = coordinator._host

    @property
    def state(self) -> str:
        """`queued`, `running`, `backing_off`, `done` or `failed`."""
        self._host.driver.polled()
        return self._entity.state

    @property
    def attempts(self) -> int:
        return self._entity.data.attempts

    @property
    def failure(self) -> Failure | None:
        return self._entity.failure

    def wait(self, timeout: float | None = None) -> bytes:
        """The decode worker's result. Raises `RequestError`, or `TimeoutError`, which changes nothing."""
        return self._result(self._host.wait(self, lambda: self.ended_at is not None, timeout), timeout)

    async def wait_async(self, timeout: float | None = None) -> bytes:
        return self._result(await self._host.wait_async(self, lambda: self.ended_at is not None, timeout), timeout)

    def cancel(self, reason: str = "cancelled by the client") -> None:
        """Fails the request, stops its workers and frees its load. Does nothing once it has ended."""
        with self._host.lock:
            if self.ended_at is None and self._host.is_running():
                self._host.submit(REQUEST, self.id, Fail(Failure("cancelled", loggable(reason))))

    def __repr__(self) -> str:
        return f"<Request {self.id}: {self.state}>"

    def _result(self, ended: bool, timeout: float | None) -> bytes:
        if not ended:
            raise TimeoutError(f"request {self.id} is still {self.state} after {timeout} s")
        if self.failure is not None:
            raise RequestError(self.id, self.failure)
        return self._entity.data.result

    def _publish(self) -> None:
        self._coordinator._changes.add(self)
        self._host.wake(self)


class Coordinator:
    """Lives on `node` until that closes. Workers register at the node's address."""

    def __init__(
        self,
        node: Node,
        *,
        policy: str = "least-load",
        retries: int = 5,
        backoff: float = 0.2,
        queue_timeout: float = 120,
        attempt_timeout: float = 3600,
    ) -> None:
        if policy not in POLICIES:
            raise ValueError(f"policy is {' or '.join(POLICIES)}, not {policy!r}")
        if not (backoff >= 0 and queue_timeout > 0 and attempt_timeout > 0):
            raise ValueError("backoff, queue_timeout and attempt_timeout must be positive numbers of seconds")
        self._patience = Patience(whole_number(retries, "retries"), backoff, queue_timeout, attempt_timeout)
        self._host = host = node._host
        self._changes: Changes[Request] = Changes(host)
        self._requests: dict[str, Request] = {}
        with host.lock:
            host.check_open()
            if host.ledger is not None:
                raise ValueError(f"node {node.name} already has a coordinator")
            self._ledger = host.ledger = Router(host.engine, POLICIES[policy]).ledger
            host.engine.watch(REQUEST, self._request_changed)
            host.engine.watch(ATTEMPT, self._attempt_changed)
            host.on_close.append(self._cancel_all)
            node._switchboard.listening[WORKER.name] = host.engine.population(WORKER)

    def submit(
        self,
        id: int | str,
        *,
        prompt_tokens: int,
        output_tokens: int,
        block_hashes: Iterable[int] = (),
        payload: bytes = b"",
    ) -> Request:
        """Never waits. `block_hashes` and `payload` reach both workers as they are."""
        key, hashes = id_text(id, "a request's id"), tuple(map(index, block_hashes))
        if len(hashes) > MAX_BLOCK_HASHES:
            raise ValueError(f"block_hashes has {len(hashes):,} entries; the limit is {MAX_BLOCK_HASHES:,}")
        task = Task(
            whole_number(prompt_tokens, "prompt_tokens"),
            whole_number(output_tokens, "output_tokens"),
            hashes,
            attached_bytes(payload, "payload"),
        )
        host = self._host
        with host.lock:
            host.check_usable()
            if key not in self._requests:
                request = self._requests[key] = Request(self, key, host.now())
                accepted = False
                try:
                    accepted = host.submit(REQUEST, key, Submitted(task, self._patience)).verdict == APPLIED
                finally:
                    if not accepted:
                        del self._requests[key]
                if accepted:
                    return request
        raise ValueError(f"request {key!r} is under way or ended lately; use a new id")

    def changes(self, timeout: float | None = 0) -> list[Request]:
        """The requests that got their first token or ended since the last call, waiting for one if asked."""
        return self._changes.take(timeout)

    async def changes_async(self, timeout: float | None = 0) -> list[Request]:
        return await self._changes.take_async(timeout)

    def workers(self) -> list[WorkerLoad]:
        self._host.driver.polled()
        with self._host.lock:
            accounts = sorted(self._ledger.accounts.values(), key=lambda account: account.worker)
            return [WorkerLoad(name_of(a.peer), a.role, a.state, a.tokens, a.kv) for a in accounts]

    def _cancel_all(self) -> None:
        for request in list(self._requests.values()):
            request.cancel("the coordinator closed")

    def _request_changed(self, _: Entity[requests.Request], after: Entity[requests.Request]) -> None:
        if request := self._requests.get(after.key):
            request._entity = after
            if REQUEST.states[after.state].final:
                del self._requests[after.key]
                if after.failure is None and request.first_token_at is None:
                    request.first_token_at = after.since
                request.ended_at = after.since
                self._host.stale[request] = None

    def _attempt_changed(self, before: Entity[Attempt], after: Entity[Attempt]) -> None:
        if after.state == DECODING != before.state and (request := self._requests.get(after.data.request)):
            request.first_token_at = after.since
            self._host.stale[request] = None
