"""Follows one entity on behalf of a user."""

from collections.abc import Callable
from typing import Generic

from ...events.event import Event, Failure
from ...fsm.machine import Machine
from ...fsm.table import D, Entity, Fail
from ..core import Host, Service

_NODE_CLOSED = Failure("closed", "its node was closed")


class EntityHandle(Generic[D]):
    """Keeps the latest state of one entity, wakes those who wait on it, and fails it when the node closes."""

    entity: Entity[D]

    def __init__(self, host: Host, service: Service, machine: Machine[D]) -> None:
        self.host = host
        self.machine = machine
        self.on_refresh: Callable[[], None] | None = None
        """Called, with the lock held, after each step that has changed the entity."""
        self.on_end: Callable[[], None] | None = None
        """Called once, with the lock held, when the entity has reached a final state."""
        self._open_handles = service.open_handles

    def begin(self, key: str, event: Event) -> None:
        """Open the entity with this event. The caller holds the lock."""
        self.key = key
        self.host.engine.watch(self.machine, self._entity_changed)
        self._open_handles[self] = self._end_with_node
        self.host.submit(self.machine, key, event)

    def has_ended(self) -> bool:
        return self.machine.states[self.entity.state].final

    def submit(self, event: Event) -> None:
        """Submit an event to the entity, unless the entity has ended or the node has stopped."""
        with self.host.lock:
            if self.host.is_running() and not self.has_ended():
                self.host.submit(self.machine, self.key, event)

    def fail(self, failure: Failure) -> None:
        self.submit(Fail(failure))

    def refresh(self) -> None:
        """React to the entity's new state, at the end of a step."""
        host = self.host
        if self.on_refresh is not None:
            self.on_refresh()
        host.waits.wake(self)
        if self.key not in host.engine.store(self.machine).open and self._open_handles.pop(self, None):
            host.engine.unwatch(self.machine, self._entity_changed)
            self.on_refresh = None  # It refers to the public handle, and the two must not keep each other alive.
        if self.on_end is not None and self.has_ended():
            on_end, self.on_end = self.on_end, None
            on_end()

    def _end_with_node(self) -> None:
        self.fail(_NODE_CLOSED)

    def _entity_changed(self, _: Entity[D], after: Entity[D]) -> None:
        if after.key == self.key:
            self.entity = after
            self.host.to_refresh[self.refresh] = None
