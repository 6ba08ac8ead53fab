"""Keeps requests' payloads out of the log and of the entities, which hold only their length.

A payload is logged only where a restart could resume from it: once, by a durable coordinator, for a request from a
remote router.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from .. import NEW, Effect, Entity, Machine, replace
from ..engine import Engine
from . import assignment
from .assignment import ASSIGNMENT
from .attempt import ATTEMPT, Begin
from .request import REQUEST, UNFINISHED, Submitted
from .router import ROUTER
from .router_protocol import Book
from .router_request import ROUTER_REQUEST, UNANSWERED, Ask
from .worker_protocol import Assign, SendTask, Task


class Payloads:
    """Holds the payloads of a node's open requests, router requests and assignments.

    It removes the payload from each event before the event is logged, and puts it back when the task is sent.
    """

    def __init__(self, engine: Engine, *, is_durable: bool) -> None:
        self._requests = engine.store(REQUEST)
        self._is_durable = is_durable
        self._kept: dict[tuple[str, str], bytes] = {}
        """The payloads, by machine name and entity key."""
        self._removed = b""
        """The payload of the event that is being stepped. It is kept if that event opens an entity."""
        self._requests.for_log[Submitted] = self._submitted_for_log
        for machine, event in ((ATTEMPT, Begin), (ROUTER, Book), (ROUTER_REQUEST, Ask), (ASSIGNMENT, Assign)):
            engine.store(machine.name).for_log[event] = self._without_payload
        for machine, states in (
            (REQUEST, UNFINISHED),
            (ROUTER_REQUEST, UNANSWERED),
            (ASSIGNMENT, assignment.UNFINISHED),
        ):
            holder: Machine[Any] = machine
            engine.watch(holder, partial(self._entity_changed, machine.name, states))
        engine.add_resolver(SendTask, self._send)

    def restored(self, machine: str, key: str, task: Task) -> Task | None:
        """Return an entity's task with its payload, or None if the payload did not survive a restart."""
        if not task.payload_bytes:
            return task
        payload = self._kept.get((machine, key))
        if payload is None and machine == REQUEST.name and (request := self._requests.open.get(key)):
            payload = request.data.task.payload
        return replace(task, payload=payload, payload_bytes=0) if payload else None

    def _without_payload(self, _: str, event: Any) -> Any:
        """Return the event with the payload's length in place of the payload."""
        task: Task = event.task
        self._removed = task.payload
        if not task.payload:
            return event
        return replace(event, task=replace(task, payload=b"", payload_bytes=len(task.payload)))

    def _submitted_for_log(self, key: str, event: Submitted) -> Submitted:
        """Return the event to log. It keeps its payload only if a restart could resume the request."""
        if self._is_durable and event.router and self._requests.get(key) is None:
            self._removed = b""
            return event
        return self._without_payload(key, event)

    def _entity_changed(self, machine: str, needed_in: Sequence[str], before: Entity[Any], after: Entity[Any]) -> None:
        """Keep the payload of an entity that has just opened, and drop it once the entity no longer needs it."""
        if after.state not in needed_in:
            if self._kept:
                self._kept.pop((machine, after.key), None)
        elif before.state == NEW and self._removed:
            self._kept[machine, after.key], self._removed = self._removed, b""

    def _send(self, effect: SendTask) -> Iterator[Effect]:
        message: Any = effect.send.message
        if (task := self.restored(effect.machine, effect.key, message.task)) is not None:
            yield replace(effect.send, message=replace(message, task=task))
