"""Reports each entity that fails to standard logging, at a limited rate."""

import logging
import math
from functools import partial
from typing import Any

from ...events.peers import name_of
from ...events.text import failure_from
from ...fsm.table import Entity
from .host import Host

_LINES_PER_S = 20
"""The most lines that are logged in a second. A dead peer fails thousands of rooms at once."""
_ROUTINE_CODES = ("cancelled", "aborted")

_bug_logger = logging.getLogger("kvratchet")
_logger = logging.getLogger("kvratchet.failures")
_logger.addHandler(logging.NullHandler())  # Owners hear of failures anyway, so they are printed only on request.


class FailureLog:
    """Writes to the logger `kvratchet.failures` for one live node."""

    def __init__(self, host: Host) -> None:
        self._host, self._node = host, name_of(host.peer)
        self._second_began, self._lines, self._left_out = -math.inf, 0, 0
        for name, store in host.engine.stores.items():
            store.on_fail = partial(self._failed, name)

    def report(self, level: int, machine: str, entity: Entity[Any], code: str, why: str) -> None:
        """Log one line about an entity, unless there have been too many in this second."""
        has_reader = len(_logger.handlers) > 1 or logging.getLogger("kvratchet").hasHandlers()
        if not (has_reader and _logger.isEnabledFor(level)):  # Do not start a thread for a line that goes nowhere.
            return
        if not self._may_write(entity):
            self._left_out += 1
            return
        more, self._left_out = f" (and {self._left_out:,} before it, not shown)" * bool(self._left_out), 0
        fields = {"node": self._node, "machine": machine, "key": entity.key, "code": code}
        # A logging handler may be slow, so it does not run under the node's lock.
        line = partial(_logger.log, level, "%s: %s %r: %r%s", self._node, machine, entity.key, f"{code}: {why}", more)
        self._host.driver.run_logging(partial(line, extra={"kvratchet": fields}))

    def _failed(self, machine: str, entity: Entity[Any]) -> None:
        assert entity.failure is not None
        level = logging.INFO if entity.failure.code in _ROUTINE_CODES else logging.WARNING
        self.report(level, machine, entity, entity.failure.code, entity.failure.message)
        engine = self._host.engine
        error, engine.last_error = engine.last_error, None
        # A bug in users' code is shown even where logging has not been set up.
        if error and failure_from(error) == entity.failure and self._may_write(entity):
            line = partial(_bug_logger.error, "%s: %s %r has failed", self._node, machine, entity.key, exc_info=error)
            self._host.driver.run_logging(line)

    def _may_write(self, entity: Entity[Any]) -> bool:
        """Count a line, and return whether it is within the limit for this second."""
        if entity.since >= self._second_began + 1:
            self._second_began, self._lines = entity.since, 0
        self._lines += 1
        return self._lines <= _LINES_PER_S
