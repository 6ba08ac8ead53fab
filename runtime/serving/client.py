"""Being registered with a coordinator, which workers and remote routers have in common."""

# pyright: reportPrivateUsage=false

from abc import abstractmethod
from typing import Any

from ...events.event import Message
from ...fsm.machine import Machine
from ...fsm.serving.registration import (
    ACTIVE,
    REGISTERED,
    REGISTRATION,
    Enlist,
    RegistrationData,
    Stop,
    registration_key,
)
from ...fsm.serving.worker_protocol import Endpoint, WorkerStatus
from ...fsm.table import NEW, Entity
from ..core.host import Host
from ..handles.closing import Closable
from ..node import Node


class Member(Closable):
    _host: Host
    _registration: Entity[RegistrationData]

    @property
    def registered(self) -> bool:
        """Whether the coordinator knows of it, and of all that it has said about itself."""
        self._host.driver.note_poll()
        return self._is_registered()

    def wait_registered(self, timeout: float | None = None) -> None:
        """Raises `TimeoutError`, and goes on trying."""
        self._check_registered(self._host.waits.until(self, self._is_registered_or_over, timeout), timeout)

    async def wait_registered_async(self, timeout: float | None = None) -> None:
        self._check_registered(await self._host.waits.until_async(self, self._is_registered_or_over, timeout), timeout)

    def close(self) -> None:
        """Leaves the cluster at once."""
        with self._host.lock:
            if self._host.is_running() and self._registration.state in ACTIVE:
                self._host.submit(REGISTRATION, self._registration.key, Stop())

    def _enlist(
        self,
        node: Node,
        coordinator: str,
        endpoint: Endpoint | None,
        condition: WorkerStatus,
        watchers: dict[Machine[Any], Any],
    ) -> None:
        node._switchboard.finder.check(coordinator, "coordinator", several=True)
        host = self._host
        with host.lock:
            host.check_open()
            self._id = f"{host.engine.node}/{next(host.serials)}"
            self._switchboard = node._switchboard
            enlist = REGISTRATION.codec.read_back(Enlist(self._id, coordinator, endpoint, condition))
            self._switchboard.listeners[self._id] = self._hear
            host.on_close[self] = self.close
            self._watchers = {REGISTRATION: self._registration_changed, **watchers}
            for machine, watcher in self._watchers.items():
                host.engine.watch(machine, watcher)
            host.submit(REGISTRATION, registration_key(self._id, 0), enlist)

    @abstractmethod
    def _hear(self, hint: Message, now: float) -> None: ...

    def _is_registered(self) -> bool:
        registration = self._registration
        return registration.state == REGISTERED and registration.data.seen >= registration.data.condition.serial

    def _is_registered_or_over(self) -> bool:
        return self._is_registered() or self._registration.state not in ACTIVE

    def _check_registered(self, in_time: bool, timeout: float | None) -> None:
        if not in_time:
            raise TimeoutError(f"no coordinator has answered at {self._registration.data.address} after {timeout} s")
        if self._registration.state not in ACTIVE:
            raise RuntimeError(f"this {type(self).__name__.lower()} has left the cluster")

    def _registration_changed(self, before: Entity[RegistrationData], after: Entity[RegistrationData]) -> None:
        if after.data.member == self._id and (before.state == NEW or after.key == self._registration.key):
            self._registration = after
            self._host.stale[self] = None

    def _publish(self) -> None:
        host = self._host
        host.waits.wake(self)
        if self._registration.state not in ACTIVE and host.on_close.pop(self, None):
            host.each_beat.pop(self, None)
            for machine, watcher in self._watchers.items():
                host.engine.unwatch(machine, watcher)
            del self._switchboard.listeners[self._id]
