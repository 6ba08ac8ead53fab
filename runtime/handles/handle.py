"""What follows one entity on behalf of a user."""

from typing import Generic

from ...events.event import Event, Failure
from ...fsm.machine import Machine
from ...fsm.table import D, Entity, Fail
from ..core.host import Host

_NODE_CLOSED = Failure("closed", "its node was closed")


class Handle(Generic[D]):
    _entity: Entity[D]

    def __init__(self, host: Host, machine: Machine[D]) -> None:
        self._host = host
        self._machine = machine

    def _begin(self, key: str, event: Event) -> None:
        """With the lock held."""
        self._key = key
        self._host.engine.watch(self._machine, self._changed)
        self._host.on_close[self] = lambda: self._fail(_NODE_CLOSED)
        self._host.submit(self._machine, key, event)

    def _has_ended(self) -> bool:
        return self._machine.states[self._entity.state].final

    def _submit(self, event: Event) -> None:
        """Unless it has ended."""
        with self._host.lock:
            if self._host.is_running() and not self._has_ended():
                self._host.submit(self._machine, self._key, event)

    def _fail(self, failure: Failure) -> None:
        self._submit(Fail(failure))

    def _changed(self, _: Entity[D], after: Entity[D]) -> None:
        if after.key == self._key:
            self._entity = after
            self._host.stale[self] = None

    def _publish(self) -> None:
        host = self._host
        host.waits.wake(self)
        if self._key not in host.engine.store(self._machine).open and host.on_close.pop(self, None):
            host.engine.unwatch(self._machine, self._changed)
