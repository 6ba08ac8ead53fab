"""A node's lease on its stream of a shared log: waiting for it, keeping it, and losing it."""

import logging
from typing import TYPE_CHECKING

from ...events.log.new_names import RenamedError
from ...events.log.store import DamagedLogError, DeposedError, Leased, LogError
from ...events.peers import name_of
from .recovery import ReplayMismatchError

if TYPE_CHECKING:
    from .host import Host

_FOLLOW_EVERY_S = 0.2
_RENEWALS_PER_LEASE = 4

_logger = logging.getLogger("kvratchet")


class Tenure:
    """Its chores run on the thread that writes the log."""

    def __init__(self, host: "Host", log: Leased) -> None:
        self._host = host
        self._log = log
        self._stream = name_of(host.peer)
        self._lease_s = host.timeouts.lease
        self._trouble = ""

    @property
    def epoch(self) -> int:
        return self._log.epoch

    def claim(self) -> None:
        """For a node that is no standby. It outwaits a predecessor that was killed, but not one that lives."""
        self._host.log_writer.join_log(self._host.engine)
        left_s = self._acquire()
        while left_s:
            self._host.driver.sleep(min(left_s, _FOLLOW_EVERY_S))
            before, left_s = left_s, self._acquire()
            if left_s > before:
                raise LogError(
                    f"{self._host.log_writer.log.name}: a running node named {self._stream} already writes to it"
                )

    def keep(self) -> None:
        host = self._host
        with host.lock:
            if not host.is_running():
                return
        try:
            self._log.renew()
            host.store_later(self.keep, self._lease_s / _RENEWALS_PER_LEASE)
        except DeposedError as error:
            host.depose(error)
        except LogError:  # the next append reports it
            host.store_later(self.keep, min(_FOLLOW_EVERY_S, self._lease_s / _RENEWALS_PER_LEASE))

    def follow(self) -> None:
        host, left_s = self._host, _FOLLOW_EVERY_S
        if host.closing:
            return
        try:
            host.log_writer.catch_up(host.engine, host.lock)  # first, so that one that cannot read takes no lease
            if not (left_s := self._acquire()):
                host.log_writer.recover(host.engine, host.lock)  # all that the last leader will ever have written
                host.take_over()
                return
            self._trouble = ""
        except (ReplayMismatchError, RenamedError, DamagedLogError, DeposedError) as error:
            host.depose(error)
            return
        except LogError as error:
            if self._trouble != str(error):
                _logger.error("standby %s goes on trying: %s", host.engine.node, error)
            self._trouble, left_s = str(error), _FOLLOW_EVERY_S
        host.store_later(self.follow, min(left_s, _FOLLOW_EVERY_S))

    def _acquire(self) -> float:
        return self._log.acquire(self._stream, self._host.peer, self._lease_s)
