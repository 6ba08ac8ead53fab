"""How a node's life ends. Nothing here refers to the `Node`, so that one which its owner drops can be collected."""

import logging
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ..events.event import Message
from ..events.log.store import LogError
from ..events.peers import address_of
from ..fsm.entity_store import EntityStore
from ..fsm.table import NO_DEADLINE
from ..transports.discovery import Discovery, Listing
from .core.host import Host
from .core.messaging import Switchboard
from .core.waits import check_timeout
from .rooms.pool import Pool, QuarantineError
from .rooms.service import RoomDesk
from .services import BUILT_IN

CLOSE_TIMEOUT_S = 5
_CHECK_IDLE_S = 0.5

_logger = logging.getLogger("kvratchet")

_pinned: list[object] = []
"""Memory that a peer may still write to. Freeing it could corrupt whatever took its place."""


class Lifetime:
    def __init__(
        self, name: str, host: Host, desk: RoomDesk, switchboard: Switchboard, discovery: Discovery | None
    ) -> None:
        self.host = host
        self._name = name
        self._desk = desk
        self._switchboard = switchboard
        self._discovery = discovery

    def announce(self) -> None:
        driver = self.host.driver
        if self._discovery is not None and not self._desk.place.rank:
            self._discovery.publish(Listing(self._name, driver.incarnation, driver.address, self.host.epoch))

    def step_down(self) -> None:
        if self._discovery is not None:
            self._discovery.publish(None)
        if self.host.durable and self.host.is_running():
            self._close_roles()

    def close(self, timeout: float) -> None:
        host, desk = self.host, self._desk
        if host.is_inherited:
            return
        end = host.driver.now() + check_timeout(timeout)
        with host.lock:
            first, host.closing = not host.closing, True
            peers = list(host.liveness.watched())
        if not first:
            host.waits.until(host, lambda: host.closed, None)
            return
        try:
            try:
                self._wind_down(peers, end)
            finally:
                desk.close_transport()
        finally:
            try:
                host.stop(end - host.driver.now())
            finally:
                if self._discovery is not None:
                    self._discovery.close()
                self._pin(desk.release_after_stop())

    def close_unasked(self) -> None:
        """Closes a node that its owner has not closed. There is nobody to raise an error to, so it is logged."""
        try:
            self.close(CLOSE_TIMEOUT_S)
        except (LogError, QuarantineError) as error:
            _logger.error("%s was not closed by its owner, and closing it failed: %s", self._name, error)

    def note_dropped(self) -> None:
        """The garbage collector calls this, on any thread and under any lock, so it only queues a job."""
        if not self.host.closing:
            closer = threading.Thread(target=self._close_once_idle, name="kvratchet-close", daemon=True)
            self.host.driver.run_log_write(closer.start)

    def _close_once_idle(self) -> None:
        """Closes the node once its rooms and entities have ended and its roles are closed."""
        host, desk = self.host, self._desk

        def is_idle() -> bool:
            has_copier = any(pool._stop_copier for pool in desk.pools.values())  # pyright: ignore[reportPrivateUsage]
            is_in_use = desk.unclosed or desk.held or host.on_close or has_copier
            return not (host.is_running() and (is_in_use or any(map(_can_go_on, host.engine.stores.values()))))

        while not host.waits.until(self, is_idle, _CHECK_IDLE_S):
            pass
        self.close_unasked()

    def _wind_down(self, peers: Iterable[str], end: float) -> None:
        host, desk = self.host, self._desk
        with host.lock:
            if not host.is_running():
                return
            self._close_roles()
            aborts_end_at = host.engine.seq
        timeout = end - host.driver.now()
        host.waits.until(desk, desk.is_settled, timeout)
        if host.durable:  # so that what the aborts owe goes out ahead of the goodbye
            with suppress(LogError):
                host.wait_stored(aborts_end_at, timeout)
        with host.lock:
            for peer in peers:
                if address_of(peer) != host.driver.address:
                    self._switchboard.say_goodbye(peer)

    def _close_roles(self) -> None:
        for close_role in list(self.host.on_close.values()):
            close_role()
        self._desk.close_all()

    def _pin(self, unproven: list[Pool]) -> None:
        if unproven:
            _pinned.append(self._desk)
            pools = ", ".join(sorted(repr(pool.name) for pool in unproven))
            what = f"{len(self._desk.held)} room(s)" if self._desk.held else "the tier copies"
            raise QuarantineError(
                f"{what} of {self._name} closed without proof that their writes have stopped,"
                f" so pool {pools} stays allocated; do not reuse it"
            )


def _can_go_on(store: EntityStore[Any]) -> bool:
    """Whether one of the user's machines can still get an event from a peer, a deadline or an effect handler."""
    machine = store.machine
    if machine in BUILT_IN:
        return False
    if any(issubclass(event, Message) for by_event in machine.table.values() for event in by_event):
        return True
    states = (machine.states[entity.state] for entity in store.open.values())
    return any(state.owes or state.entered or state.deadline not in (None, NO_DEADLINE) for state in states)
