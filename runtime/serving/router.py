"""A router in another process than its coordinator."""

# pyright: reportPrivateUsage=false

from functools import partial

from ...events.event import Failure, Message
from ...fsm.serving.attempt import OutputBegan
from ...fsm.serving.registration import ACTIVE, REGISTERED
from ...fsm.serving.router_call import PENDING, ROUTER_CALL, Make, RouterCallData
from ...fsm.serving.router_protocol import Call, Complete, Delivered, Outcome, call_id
from ...fsm.serving.router_request import ROUTER_REQUEST, UNANSWERED, Ask, Attach, RouterRequestData
from ...fsm.serving.unlogged_messages import COORDINATOR_KEY, ListWorkers, WorkerInfo, WorkerList
from ...fsm.serving.worker_protocol import Task, WorkerStatus
from ...fsm.table import Entity
from ..handles.validation import check_int, check_seconds
from ..node import Node, host_of
from .client import Member
from .request import Receipt, Request
from .submitter import Intake

_AGAIN: dict[Outcome, Outcome] = {"applied": "repeat", "repeat": "repeat", "unknown": "unknown"}
"""What a call comes to when it is made a second time."""


class Router(Intake, Member):
    """Submits requests to the coordinator at that address. They end if this router falls silent or closes."""

    def __init__(self, node: Node, *, coordinator: str, connect_timeout: float = 30, max_queue: int = 10_000) -> None:
        Intake.__init__(self, host_of(node), ROUTER_REQUEST)
        self._connect_s = check_seconds(connect_timeout, "connect_timeout")
        self._max_queue = check_int(max_queue, "max_queue", 1)
        self._ids: set[str] = set()
        self._unanswered = 0
        self._receipts: dict[str, list[Receipt]] = {}
        self._listed = WorkerList(0, ())
        self._asked = 0
        self._enlist(
            node,
            coordinator,
            None,
            WorkerStatus(),
            {ROUTER_REQUEST: self._booking_changed, ROUTER_CALL: self._call_changed},
        )

    def workers(self, timeout: float | None = 10) -> list[WorkerInfo]:
        """Asks the coordinator. Raises `TimeoutError` if it does not answer."""
        asked = self._ask_for_workers()
        return self._workers(self._host.waits.until(self, partial(self._has_answer, asked), timeout), timeout)

    async def workers_async(self, timeout: float | None = 10) -> list[WorkerInfo]:
        asked = self._ask_for_workers()
        return self._workers(
            await self._host.waits.until_async(self, partial(self._has_answer, asked), timeout), timeout
        )

    def close(self) -> None:
        """Cancels its requests, and leaves the cluster."""
        with self._host.lock:
            self._fail_all("the router closed")
            super().close()

    def _open(self, task: Task) -> Request:
        host, registration = self._host, self._registration
        self._check_active()
        if task.id in self._ids:
            raise ValueError(f"request {task.id!r} is under way; use a new id")
        key = f"{task.id}/{host.engine.node}.{next(host.serials)}"
        request = self._requests[key] = Request(self, task.id, key, host.now())
        self._ids.add(task.id)
        host.submit(ROUTER_REQUEST, key, Ask(self._id, task, self._connect_s))
        if self._unanswered > self._max_queue:
            why = f"the queue is full with {self._max_queue:,} requests that no coordinator has taken (max_queue)"
            self._fail(request, Failure("queue_full", why))
        elif registration.state == REGISTERED:
            host.submit(ROUTER_REQUEST, key, Attach(registration.key, registration.data.coordinator or ""))
        return request

    def _call(self, request: Request, attempt: str, call: Call) -> Receipt:
        host, key = self._host, call_id(attempt, call)
        with host.lock:
            registration = self._registration
            if not (host.is_running() and registration.state == REGISTERED):
                return Receipt(host, "unknown")
            if request._entity.data.registration != registration.key:
                return Receipt(host, "unknown")
            earlier = host.engine.get(ROUTER_CALL, key)
            if earlier is not None and earlier.state != PENDING:
                return Receipt(host, _AGAIN[earlier.data.outcome])
            self._receipts.setdefault(key, []).append(receipt := Receipt(host))
            if earlier is None:
                host.submit(
                    ROUTER_CALL, key, Make(registration.key, registration.data.coordinator or "", attempt, call)
                )
            return receipt

    def _deliver(self, request: Request, attempt: str, call: Delivered | Complete) -> Receipt:
        host = self._host
        with host.lock:
            request._delivering = True
            if request.ended_at is None and request._entity.data.delivering != attempt and host.is_running():
                host.submit(ROUTER_REQUEST, request._key, OutputBegan(attempt))
            return self._call(request, attempt, call)

    def _silence(self) -> str:
        coordinator = self._registration.data.coordinator
        return "; the coordinator is silent" if coordinator and self._host.liveness.is_unheard(coordinator) else ""

    def _booking_changed(self, before: Entity[RouterRequestData], after: Entity[RouterRequestData]) -> None:
        if request := self._requests.get(after.key):
            self._unanswered += (after.state in UNANSWERED) - (before.state in UNANSWERED)
            self._request_changed(before, after)
            if request.ended_at is not None:
                self._ids.remove(request.id)

    def _call_changed(self, _: Entity[RouterCallData], after: Entity[RouterCallData]) -> None:
        outcome = after.data.outcome
        for receipt in self._receipts.pop(after.key, ()) if after.state != PENDING else ():
            receipt._outcome, outcome = outcome, _AGAIN[outcome]
            self._host.stale[receipt] = None

    def _check_active(self) -> None:
        if self._registration.state not in ACTIVE:
            raise RuntimeError("this router is closed")

    def _ask_for_workers(self) -> int:
        host = self._host
        with host.lock:
            host.check_open()
            self._check_active()
            question = ListWorkers(self._id, next(host.serials))

            def ask() -> None:
                data = self._registration.data
                self._switchboard.hint(data.coordinator or data.address, COORDINATOR_KEY, question)

            self._asked = question.serial
            host.each_beat[self] = ask
            ask()
            host.settle(host.now())
            return question.serial

    def _hear(self, hint: Message, now: float) -> None:
        if isinstance(hint, WorkerList) and hint.serial > self._listed.serial:
            self._listed = hint
            self._host.waits.wake(self)
            if hint.serial >= self._asked:
                self._host.each_beat.pop(self, None)

    def _publish(self) -> None:
        super()._publish()
        if self._registration.state not in ACTIVE:
            self._changes.interrupt()

    def _has_answer(self, asked: int) -> bool:
        return self._listed.serial >= asked or self._registration.state not in ACTIVE

    def _workers(self, answered: bool, timeout: float | None) -> list[WorkerInfo]:
        self._check_active()
        if not answered:
            raise TimeoutError(f"no coordinator has answered at {self._registration.data.address} after {timeout} s")
        return list(self._listed.workers)
