"""What a report takes from a run's logs, in one pass."""

import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...events.event import TAG_FIELD
from ...events.log import DamagedLogError, LogStore
from ...events.peers import name_of
from ...events.reading import Stored, read_store
from ...events.record import APPLIED
from ...fsm.request.request import REQUEST
from ...fsm.room.hold import HOLD
from ...fsm.room.receiver import RECEIVER
from ...fsm.room.sender import SENDER
from ...fsm.table import NEW

_TOLD = (REQUEST, SENDER, RECEIVER)
_TIMED = {machine.name: machine for machine in (*_TOLD, HOLD)}


class Stay(NamedTuple):
    machine: str
    state: str
    total_s: float
    visits: int
    waits_for: str


class History:
    def __init__(self) -> None:
        self.first_at, self.last_at = math.inf, -math.inf
        self.damage: list[str] = []
        self._entered: dict[tuple[str, str, str], tuple[str, float]] = {}
        self._spans: defaultdict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))

    def read(self, stores: Sequence[LogStore]) -> None:
        for store in stores:
            try:
                for record in read_store(store):
                    self.first_at, self.last_at = min(self.first_at, record.time), max(self.last_at, record.time)
                    if record.verdict == APPLIED:
                        self._follow(record)
            except DamagedLogError as error:
                self.damage.append(str(error))
        for (_, machine, _), (state, since) in self._entered.items():
            self._spans[machine, state].extend((since, self.last_at))

    def spans(self, machine: str, *states: str) -> NDArray[np.float64]:
        """A row for each visit: when it began and ended."""
        return np.concatenate([self._spans[machine, state] for state in states]).reshape(-1, 2)

    def stays(self) -> list[Stay]:
        visits = ((m.name, state, self.spans(m.name, state.name)) for m in _TOLD for state in m.states.values())
        stays = (Stay(name, s.name, float(np.diff(spans).sum()), len(spans), s.waits_for) for name, s, spans in visits)
        return [stay for stay in stays if stay.total_s]

    def _follow(self, record: Stored) -> None:
        machine, is_restart = _TIMED.get(record.machine), record.event[TAG_FIELD] == "Restarted"
        if machine is not None and (record.before != record.after or is_restart):
            entity = (name_of(record.node), record.machine, record.key)
            if (entered := self._entered.pop(entity, None)) is not None and record.before != NEW:
                self._spans[record.machine, entered[0]].extend((entered[1], record.time))
            if not (is_restart or machine.states[record.after].final):
                self._entered[entity] = record.after, record.time
