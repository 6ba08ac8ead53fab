"""A node's lease on its stream of a shared log: waiting for it, renewing it, and losing it."""

import logging
from collections.abc import Sequence
from typing import Any

from ...events.log.new_names import RenamedError
from ...events.log.store import DamagedLogError, DeposedError, Leased, LogError
from ...events.peers import name_of
from ...fsm.machine import Machine
from .host import Host
from .recovery import ReplayMismatchError
from .service import Service

_POLL_EVERY_S = 0.2
_RENEWALS_PER_LEASE = 4

_logger = logging.getLogger("kvratchet")


class LogLease(Service):
    """Acquires and renews the lease. Its periodic jobs run on the thread that writes the log."""

    def __init__(self, host: Host, log: Leased) -> None:
        super().__init__()
        self._host = host
        self._log = log
        self._stream = name_of(host.peer)
        self._lease_s = host.timeouts.lease
        self._last_error = ""

    def start(self) -> None:
        self._host.epoch = self._log.epoch
        self._host.schedule_on_log_thread(self._renew, 0)

    def acquire(self) -> None:
        """Take the lease, for a node that is not a standby.

        It waits for the lease of a killed predecessor to run out, and raises `LogError` if the holder renews it.
        """
        self._host.log_writer.register_stream_once(self._host.engine)
        left_s = self._try_to_acquire()
        while left_s:
            self._host.driver.sleep(min(left_s, _POLL_EVERY_S))
            before, left_s = left_s, self._try_to_acquire()
            if left_s > before:
                raise LogError(
                    f"{self._host.log_writer.log.name}: a running node named {self._stream} already writes to it"
                )

    def poll_as_standby(self) -> None:
        """Replay the leader's new records, and take over if its lease has run out. This schedules itself again."""
        host, left_s = self._host, _POLL_EVERY_S
        if host.is_closing:
            return
        try:
            # Read first, so that a standby that cannot read the log never takes the lease.
            host.log_writer.catch_up(host.engine, host.lock)
            if not (left_s := self._try_to_acquire()):
                host.log_writer.recover(host.engine, host.lock)  # The old leader can write nothing more now.
                host.activate()
                return
            self._last_error = ""
        except (ReplayMismatchError, RenamedError, DamagedLogError, DeposedError) as error:
            host.depose(error)
            return
        except LogError as error:
            if self._last_error != str(error):
                _logger.error("standby %s goes on trying: %s", host.engine.node, error)
            self._last_error, left_s = str(error), _POLL_EVERY_S
        host.schedule_on_log_thread(self.poll_as_standby, min(left_s, _POLL_EVERY_S))

    def _renew(self) -> None:
        host = self._host
        with host.lock:
            if not host.is_running():
                return
        try:
            self._log.renew()
            host.schedule_on_log_thread(self._renew, self._lease_s / _RENEWALS_PER_LEASE)
        except DeposedError as error:
            host.depose(error)
        except LogError:  # The next append reports the error.
            host.schedule_on_log_thread(self._renew, min(_POLL_EVERY_S, self._lease_s / _RENEWALS_PER_LEASE))

    def _try_to_acquire(self) -> float:
        """Return 0 if the lease is now ours, and otherwise the seconds that its holder has left."""
        return self._log.acquire(self._stream, self._host.peer, self._lease_s)


def recover(host: Host, to_rebuild: Sequence[Machine[Any]]) -> None:
    """Restore a new node's state from its log, after taking the lease if the log is shared. A standby does so later."""
    if to_rebuild and host.is_standby:
        raise ValueError("a standby cannot rebuild; pass rebuild= to a node that opens the log by itself")
    if others := [m for m in to_rebuild if all(m is not store.machine for store in host.engine.user_stores)]:
        raise ValueError(f"rebuild= takes machines that are in machines=, and {others[0]!r} is not one")
    if isinstance(log := host.log_writer.log, Leased):
        host.add_service(lease := LogLease(host, log))
        if not host.is_standby:
            lease.acquire()
    elif host.is_standby:
        raise ValueError("standby=True needs a log that hosts can share: pass log='postgresql://...'")
    if not host.is_standby:
        host.log_writer.recover(host.engine, host.lock, to_rebuild)
