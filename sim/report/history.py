"""Reads a run's logs in one pass, and measures how long requests and rooms spent in each state."""

import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...events.event import TAG_FIELD
from ...events.log.reading import StoredRecord
from ...events.log.store import DamagedLogError, LogStore
from ...events.peers import name_of
from ...events.record import APPLIED
from ...fsm.room.hold import HOLD
from ...fsm.room.receiver import RECEIVER
from ...fsm.room.sender import SENDER
from ...fsm.serving.request import REQUEST
from ...fsm.table import NEW
from ..traces.retention import dropped_from, kept_records

_LISTED = (REQUEST, SENDER, RECEIVER)
"""The machines whose states the report's table lists. Holds are timed too, but only for a chart."""
_TIMED = {machine.name: machine for machine in (*_LISTED, HOLD)}


class StateTime(NamedTuple):
    """The total time that the entities of one machine spent in one state."""

    machine: str
    state: str
    total_s: float
    visits: int
    waits_for: str


class History:
    """The intervals that requests, rooms and holds spent in each state.

    Retention drops the start of each node's stream at a different time. Requests therefore count from the time when
    every coordinator's stream is kept, and rooms from the time when every stream is.
    """

    def __init__(self, stores: Sequence[LogStore]) -> None:
        """Read every kept record of the logs. A visit that is still open ends with the last record."""
        dropped = [dropped_from(store) for store in stores]
        self.dropped = [each for by_stream in dropped for each in by_stream.items()]
        """Each stream that has lost its start, with what it lost."""
        self.requests_since = max((each.until for _, each in self.dropped if each.requests), default=-math.inf)
        self.rooms_since = max((each.until for _, each in self.dropped), default=-math.inf)
        self.first_at, self.last_at = math.inf, -math.inf
        self.damage: list[str] = []
        """The error message of each log that is damaged."""
        self._requests = self._requests_with_rooms = 0
        self._tracked: set[tuple[str, str, str]] = set()
        """The node, machine and key of each open entity that began late enough to count."""
        self._entered: dict[tuple[str, str, str], tuple[str, float]] = {}
        """The current state of each tracked entity, and when the entity entered it."""
        self._spans: defaultdict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))
        """For each machine and state, the start and end times of all visits, in one flat array."""

        for store, by_stream in zip(stores, dropped, strict=True):
            try:
                for record in kept_records(store, by_stream):
                    self.first_at, self.last_at = min(self.first_at, record.time), max(self.last_at, record.time)
                    if record.verdict == APPLIED:
                        self._observe(record)
            except DamagedLogError as error:
                self.damage.append(str(error))
        self.first_at = max(self.first_at, self.requests_since)
        for (_, machine, _), (state, since) in self._entered.items():
            self._spans[machine, state].extend((since, self.last_at))

    def spans(self, machine: str, *states: str) -> NDArray[np.float64]:
        """Return the start and end time of each visit to those states, as an array with two columns."""
        return np.concatenate([self._spans[machine, state] for state in states]).reshape(-1, 2)

    def state_times(self) -> list[StateTime]:
        """Return the total time in each state of requests and rooms, leaving out states that took none."""
        visits = ((m.name, state, self.spans(m.name, state.name)) for m in _LISTED for state in m.states.values())
        totals = (
            StateTime(name, s.name, float(np.diff(spans).sum()), len(spans), s.waits_for) for name, s, spans in visits
        )
        # The report divides by all requests. Rooms may cover a shorter period, so their times are scaled up.
        scale = self._requests / self._requests_with_rooms if self._requests_with_rooms else 1
        scaled = (s if s.machine == REQUEST.name else s._replace(total_s=s.total_s * scale) for s in totals)
        return [total for total in scaled if total.total_s]

    def _observe(self, record: StoredRecord) -> None:
        """Update the visits from one applied record."""
        machine, is_restart = _TIMED.get(record.machine), record.event[TAG_FIELD] == "Restarted"
        if machine is not None and (record.before != record.after or is_restart):
            entity = (name_of(record.node), record.machine, record.key)
            if record.before == NEW:
                self._track(entity, record)
            if entity not in self._tracked:
                return
            if (entered := self._entered.pop(entity, None)) is not None and record.before != NEW:
                self._spans[record.machine, entered[0]].extend((entered[1], record.time))
            if machine.states[record.after].final:
                self._tracked.remove(entity)
            elif not is_restart:
                self._entered[entity] = record.after, record.time

    def _track(self, entity: tuple[str, str, str], record: StoredRecord) -> None:
        """Start to track a new entity, unless it began before the period that the logs cover in full."""
        is_request = record.machine == REQUEST.name
        if record.time >= (self.requests_since if is_request else self.rooms_since):
            self._tracked.add(entity)
            self._requests += is_request
            self._requests_with_rooms += is_request and record.time >= self.rooms_since
