"""Being registered with a coordinator, which workers and remote routers have in common."""

from abc import abstractmethod
from typing import Any

from ...events.event import Message
from ...fsm import NEW, Entity, Machine
from ...fsm.serving.registration import (
    ACTIVE,
    REGISTERED,
    REGISTRATION,
    Enlist,
    RegistrationData,
    Stop,
    registration_key,
)
from ...fsm.serving.unlogged_messages import COORDINATOR_KEY
from ...fsm.serving.worker_protocol import Endpoint, WorkerStatus
from ..core import Host, Waiting, awaitable, blocking
from ..handles import Changes, Closable
from .service import ServingService


class CoordinatorClient(Closable):
    """The calls that `Worker` and `Router` share."""

    _host: Host
    _changes: Changes[Any]
    _registration: Entity[RegistrationData]
    """The latest. When one fails, the next begins under a new key."""

    @property
    def registered(self) -> bool:
        """Whether the coordinator knows of it, and of all that it has reported about itself."""
        self._host.driver.note_poll()
        return self._is_registered()

    @blocking
    def wait_registered(self, timeout: float | None = None) -> Waiting[None]:
        """Wait until it is `registered`.

        Args:
            timeout: The seconds to wait, or None for no limit.

        Raises:
            TimeoutError: The time ran out. It goes on trying to register.
            RuntimeError: It has left the cluster.
        """
        if not (yield self._host.until(self, lambda: self._is_registered() or self._has_left(), timeout)):
            raise self._no_answer(timeout)
        if self._has_left():
            raise RuntimeError(f"this {type(self).__name__.lower()} has left the cluster")

    wait_registered_async = awaitable(wait_registered)
    """The awaitable twin of `wait_registered`."""

    def close(self) -> None:
        """Leave the cluster at once. The end of a `with` block does the same.

        A worker's unfinished attempts fail, and their requests are retried elsewhere unless they have begun to answer.
        """
        with self._host.lock:
            if self._host.is_running() and not self._has_left():
                self._host.submit(REGISTRATION, self._registration.key, Stop())

    def _register(
        self, coordinator: str, endpoint: Endpoint | None, status: WorkerStatus, watchers: dict[Machine[Any], Any]
    ) -> None:
        """Begin to register, and call `watchers` for their machines' events until the client has left."""
        host = self._host
        self._service = service = host.service(ServingService)
        service.messenger.names.check_target(coordinator, "coordinator", several=True)
        with host.lock:
            host.check_open()
            self._id = f"{host.engine.node}/{next(host.serials)}"
            opening = REGISTRATION.codec.read_back(Enlist(self._id, coordinator, endpoint, status))
            service.listeners[self._id] = self._hear
            service.open_handles[self] = self.close
            self._watchers = {REGISTRATION: self._registration_changed, **watchers}
            for machine, watcher in self._watchers.items():
                host.engine.watch(machine, watcher)
            host.submit(REGISTRATION, registration_key(self._id, 0), opening)

    @abstractmethod
    def _hear(self, message: Message, now: float) -> None:
        """Handle an unlogged message from the coordinator."""

    def _send_unlogged(self, message: Message) -> None:
        data = self._registration.data
        self._service.messenger.send_unlogged(data.coordinator or data.address, message, COORDINATOR_KEY)

    def _is_registered(self) -> bool:
        registration = self._registration
        return registration.state == REGISTERED and registration.data.seen >= registration.data.condition.serial

    def _has_left(self) -> bool:
        return self._registration.state not in ACTIVE

    def _no_answer(self, timeout: float | None) -> TimeoutError:
        return TimeoutError(f"no coordinator has answered at {self._registration.data.address} after {timeout} s")

    def _registration_changed(self, before: Entity[RegistrationData], after: Entity[RegistrationData]) -> None:
        if after.data.member == self._id and (before.state == NEW or after.key == self._registration.key):
            self._registration = after
            self._host.to_refresh[self._refresh] = None

    def _refresh(self) -> None:
        host, service = self._host, self._service
        host.waits.wake(self)
        if self._has_left() and service.open_handles.pop(self, None):
            service.on_heartbeat.pop(self, None)
            for machine, watcher in self._watchers.items():
                host.engine.unwatch(machine, watcher)
            del service.listeners[self._id]
            self._changes.interrupt()
