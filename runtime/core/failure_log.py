"""Tells standard logging of each entity that fails and each hold that is quarantined."""

import logging
import math
from functools import partial
from typing import Any

from ...events.peers import name_of
from ...fsm.room.hold import HOLD, QUARANTINED, HoldData
from ...fsm.table import Entity
from .host import Host

_LINES_PER_S = 20
"""A dead peer fails thousands of rooms at once."""
_ROUTINE = ("cancelled", "aborted")

_logger = logging.getLogger("kvratchet.failures")
_logger.addHandler(logging.NullHandler())  # their owners hear of them anyway, so they are not printed unasked


class FailureLog:
    def __init__(self, host: Host) -> None:
        self._host, self._node = host, name_of(host.peer)
        self._second_began, self._lines, self._left_out = -math.inf, 0, 0
        host.engine.watch(HOLD, self._hold_changed)
        for name, store in host.engine.stores.items():
            store.on_fail = partial(self._failed, name)

    def _failed(self, machine: str, entity: Entity[Any]) -> None:
        assert entity.failure is not None
        level = logging.INFO if entity.failure.code in _ROUTINE else logging.WARNING
        self._tell(level, machine, entity, entity.failure.code, entity.failure.message)

    def _hold_changed(self, before: Entity[HoldData], after: Entity[HoldData]) -> None:
        if after.state == QUARANTINED != before.state:
            writers = ", ".join(after.data.writers) or "our own transport"
            self._tell(logging.WARNING, HOLD.name, after, QUARANTINED, f"its blocks lack proof from {writers}")

    def _tell(self, level: int, machine: str, entity: Entity[Any], code: str, why: str) -> None:
        is_heard = len(_logger.handlers) > 1 or logging.getLogger("kvratchet").hasHandlers()
        if not (is_heard and _logger.isEnabledFor(level)):  # then it is not worth a thread
            return
        if entity.since >= self._second_began + 1:
            self._second_began, self._lines = entity.since, 0
        self._lines += 1
        if self._lines > _LINES_PER_S:
            self._left_out += 1
            return
        more, self._left_out = f" (and {self._left_out:,} before it, not shown)" * bool(self._left_out), 0
        fields = {"node": self._node, "machine": machine, "key": entity.key, "code": code}
        # A handler may be slow, so it does not run under the node's lock.
        line = partial(_logger.log, level, "%s: %s %r: %r%s", self._node, machine, entity.key, f"{code}: {why}", more)
        self._host.driver.run_subscriber(partial(line, extra={"kvratchet": fields}))
