"""`kvratchet stuck`: lists the entities that have waited too long or are quarantined."""

from argparse import Namespace
from typing import Any

from ..analysis.entity_status import EntityStatus, current_time, read_stream_state
from ..events.peers import name_of
from ..events.text import printable
from .logs import open_logs, report_damage, select_streams
from .output import UsageError, print_json


def run(arguments: Namespace) -> int:
    if not arguments.after >= 0:
        raise UsageError(f"--after is seconds, from 0 up, not {arguments.after}")
    rows: list[dict[str, Any]] = []
    with open_logs(arguments.logs) as stores:
        states = {
            (store, stream): read_stream_state(store, stream)
            for store, stream in select_streams(stores, arguments.node)
        }
        for (store, stream), state in states.items():
            now = current_time(store, stream, max(other.time for (of, _), other in states.items() if of is store))
            waiting = (
                e for e in state.entities if (e.should_end and now - e.since >= arguments.after) or e.is_quarantined
            )
            rows += [_row(entity, now) for entity in waiting]
    rows.sort(key=lambda row: -row["for_s"])
    if arguments.json:
        print_json({"stuck": rows})
    else:
        for row in rows:
            line = "{for_s:10,.1f} s  {machine} {key} on {node} is {state}, and waits for {waits_for}".format(**row)
            print(printable(line + "".join(f", from {name_of(peer)} ({peer})" for peer in row["writers"])))
        if not rows:
            print(f"Nothing has waited for {arguments.after:g} s, and nothing is quarantined.")
    return report_damage(state.damage for state in states.values())


def _row(entity: EntityStatus, now: float) -> dict[str, Any]:
    return {
        **{name: getattr(entity, name) for name in ("node", "machine", "key", "state", "since")},
        "for_s": round(now - entity.since, 3),
        "waits_for": entity.waits_for or "its next event",
        "writers": entity.data.writers if entity.is_quarantined else (),
    }
