"""What a report takes from a run's log, in one pass."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ...events.record import APPLIED
from ...fsm.request.request import REQUEST
from ...fsm.room.receiver import RECEIVER
from ...fsm.room.sender import SENDER
from ...fsm.table import NEW
from ..story import Stored, Story, tell

_MACHINES = {machine.name: machine for machine in (REQUEST, SENDER, RECEIVER)}


class Stay(NamedTuple):
    machine: str
    state: str
    total_s: float
    visits: int
    waits_for: str


def read_history(records: Iterable[Stored], requests: Iterable[str]) -> tuple[list[Stay], dict[str, Story]]:
    """Where the time of all requests and rooms went, and the stories of these requests."""
    theirs: dict[str, list[Stored]] = {id: [] for id in requests}
    entered_at: dict[tuple[str, str, str], float] = {}
    totals, visits = defaultdict[tuple[str, str], float](float), Counter[tuple[str, str]]()
    for record in records:
        if (own := theirs.get(record.key.partition("/")[0])) is not None:
            own.append(record)
        machine, entity = _MACHINES.get(record.machine), (record.node, record.machine, record.key)
        if machine is None or record.verdict != APPLIED or record.before == record.after:
            continue
        if (since := entered_at.pop(entity, None)) is not None and record.before != NEW:
            totals[record.machine, record.before] += record.time - since
            visits[record.machine, record.before] += 1
        if not machine.states[record.after].final:
            entered_at[entity] = record.time
    stays = [
        Stay(name, state.name, totals[name, state.name], visits[name, state.name], state.waits_for or "")
        for name, machine in _MACHINES.items()
        for state in machine.states.values()
        if totals[name, state.name]
    ]
    stories = {id: tell(id, own.__iter__) for id, own in theirs.items()}
    for story in stories.values():
        story.missing_logs.clear()  # only their own records were looked at
    return stays, stories
