"""A router in another process than its coordinator."""

from ...events.event import Failure, Message
from ...fsm.serving.attempt import OutputBegan
from ...fsm.serving.registration import REGISTERED
from ...fsm.serving.router_call import PENDING, ROUTER_CALL, Make, RouterCallData
from ...fsm.serving.router_protocol import Call, Complete, Delivered, Outcome, call_id
from ...fsm.serving.router_request import ROUTER_REQUEST, UNANSWERED, Ask, RouterRequestData
from ...fsm.serving.unlogged_messages import ListWorkers, WorkerInfo, WorkerList
from ...fsm.serving.worker_protocol import Task, WorkerStatus
from ...fsm.table import Entity
from ..core import Waiting, awaitable, blocking
from ..handles import check_int, check_listens, check_seconds, host_of, impl_of
from ..node import Node
from .client import CoordinatorClient
from .receipt import Answer, Receipt
from .request import Request
from .request_impl import RequestImpl
from .submitter import RequestSubmitter

_SECOND_TIME: dict[Outcome, Outcome] = {"applied": "repeat", "repeat": "repeat", "unknown": "unknown"}
"""By the outcome of a call, the outcome of making the same call again."""


class Router(RequestSubmitter, CoordinatorClient):
    """Submits requests to a coordinator in another process. Several routers may use the same request ids.

    The router re-sends each request and each call until the coordinator has answered. If the router closes or falls
    silent, the coordinator fails its requests and frees their load.

    Args:
        node: The node to live on.
        coordinator: The coordinator's address, or its name if the node has discovery. Without discovery, list a
            leader and its standbys with commas between their addresses.
        connect_timeout: The seconds that a request may wait for a coordinator to take it.
        max_queue: How many requests may wait for that. One more fails at once with `queue_full`. A continuation
            is never refused.

    Raises:
        RuntimeError: The node is closed, or is a standby.
    """

    def __init__(self, node: Node, *, coordinator: str, connect_timeout: float = 30, max_queue: int = 10_000) -> None:
        super().__init__(check_listens(host_of(node)), ROUTER_REQUEST)
        self._connect_s = check_seconds(connect_timeout, "connect_timeout")
        self._max_queue = check_int(max_queue, "max_queue", 1)
        self._ids: set[str] = set()
        self._unanswered = 0
        """The number of requests that no coordinator has taken yet."""
        self._answers: dict[str, list[Answer]] = {}
        """By the key of a pending call, the answers that its receipts wait for."""
        self._worker_list = WorkerList(0, ())
        self._last_asked = 0
        watchers = {ROUTER_REQUEST: self._request_changed, ROUTER_CALL: self._call_changed}
        self._register(coordinator, None, WorkerStatus(), watchers)

    @blocking
    def workers(self, timeout: float | None = 10) -> Waiting[list[WorkerInfo]]:
        """Ask the coordinator for its registered workers, and return them in the order of their names.

        Args:
            timeout: The seconds to wait for the answer, or None for no limit.

        Raises:
            TimeoutError: The coordinator did not answer in time.
            RuntimeError: The router is closed.
        """
        host = self._host
        with host.lock:
            host.check_open()
            self._check_active()
            question = ListWorkers(self._id, next(host.serials))
            self._last_asked = question.serial
            self._service.on_heartbeat[self] = lambda: self._send_unlogged(question)
            self._send_unlogged(question)
            host.driver.flush_sends()
        in_time = yield host.until(
            self, lambda: self._worker_list.serial >= question.serial or self._has_left(), timeout
        )
        self._check_active()
        if not in_time:
            raise self._no_answer(timeout)
        return list(self._worker_list.workers)

    workers_async = awaitable(workers)
    """The awaitable twin of `workers`."""

    def close(self) -> None:
        """Cancel the router's requests, and leave the cluster."""
        with self._host.lock:
            self._fail_all("the router closed")
            super().close()

    def _open(self, task: Task) -> Request:
        host, registration = self._host, self._registration
        self._check_active()
        if task.id in self._ids:
            raise ValueError(f"request {task.id!r} is under way; use a new id")
        key = self._unique_key(task)
        request = self._requests[key] = Request(RequestImpl(self._backend, task, key), host.now())
        self._ids.add(task.id)
        is_full = self._unanswered >= self._max_queue and not task.resumptions
        is_attached = registration.state == REGISTERED and not is_full
        attachment = (registration.key, registration.data.coordinator or "") if is_attached else ("", "")
        host.submit(ROUTER_REQUEST, key, Ask(self._id, task, self._connect_s, *attachment))
        if is_full:
            why = f"the queue is full with {self._max_queue:,} requests that no coordinator has taken (max_queue)"
            self._fail(impl_of(request), Failure("queue_full", why))
        return request

    def _call(self, request: RequestImpl, attempt: str, call: Call) -> Receipt:
        host, key = self._host, call_id(attempt, call)
        with host.lock:
            registration = self._registration
            is_registered = host.is_running() and registration.state == REGISTERED
            if not is_registered or request.entity.data.registration != registration.key:
                return Receipt(host, Answer("unknown"))
            earlier = host.engine.get(ROUTER_CALL, key)
            if earlier is not None and earlier.state != PENDING:
                return Receipt(host, Answer(_SECOND_TIME[earlier.data.outcome]))
            self._answers.setdefault(key, []).append(answer := Answer())
            if earlier is None:
                make = Make(registration.key, registration.data.coordinator or "", attempt, call)
                host.submit(ROUTER_CALL, key, make)
            return Receipt(host, answer)

    def _deliver(self, request: RequestImpl, attempt: str, call: Delivered | Complete) -> Receipt:
        host = self._host
        with host.lock:
            request.is_delivering = True
            if not request.has_ended and request.entity.data.delivering != attempt and host.is_running():
                host.submit(ROUTER_REQUEST, request.key, OutputBegan(attempt))
            return self._call(request, attempt, call)

    def _is_coordinator_silent(self) -> bool:
        return self._host.liveness.is_unheard(self._registration.data.coordinator or "")

    def _request_changed(self, before: Entity[RouterRequestData], after: Entity[RouterRequestData]) -> None:
        if request := self._requests.get(after.key):
            impl_of(request).is_orphaned = bool(before.data.registration) and not after.data.registration
            self._unanswered += (after.state in UNANSWERED) - (before.state in UNANSWERED)
            super()._request_changed(before, after)
            if request.ended_at is not None:
                self._ids.remove(request.id)

    def _call_changed(self, _: Entity[RouterCallData], after: Entity[RouterCallData]) -> None:
        outcome = after.data.outcome
        for answer in self._answers.pop(after.key, ()) if after.state != PENDING else ():
            answer.outcome, outcome = outcome, _SECOND_TIME[outcome]
            self._host.waits.wake(answer)

    def _check_active(self) -> None:
        if self._has_left():
            raise RuntimeError("this router is closed")

    def _hear(self, message: Message, now: float) -> None:
        if isinstance(message, WorkerList) and message.serial > self._worker_list.serial:
            self._worker_list = message
            self._host.waits.wake(self)
            if message.serial >= self._last_asked:
                self._service.on_heartbeat.pop(self, None)
