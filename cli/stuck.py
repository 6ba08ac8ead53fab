"""`kvratchet stuck`: lists the entities that have waited too long or are quarantined."""

from argparse import Namespace
from typing import Any

from ..analysis.entity_status import EntityStatus, current_time, read_stream_state
from ..analysis.lost_nodes import LostNodes
from ..analysis.wording import wait_text
from ..events.peers import name_of
from ..events.text import printable
from .logs import open_logs, report_damage, select_streams
from .output import UsageError, print_json


def run(arguments: Namespace) -> int:
    if not arguments.after >= 0:
        raise UsageError(f"--after is seconds, from 0 up, not {arguments.after}")
    rows: list[tuple[dict[str, Any], str | None]] = []
    with open_logs(arguments.logs) as stores:
        states = {
            (store, stream): read_stream_state(store, stream)
            for store, stream in select_streams(stores, arguments.node)
        }
        lost = LostNodes(stores)
        for (store, stream), state in states.items():
            now = current_time(store, stream, max(other.time for (of, _), other in states.items() if of is store))
            waiting = (
                e for e in state.entities if (e.should_end and now - e.since >= arguments.after) or e.is_quarantined
            )
            rows += [(_row(entity, now), None if arguments.json else lost.note(store, stream)) for entity in waiting]
    rows.sort(key=lambda row: -row[0]["for_s"])
    if arguments.json:
        print_json({"stuck": [row for row, _ in rows]})
    else:
        for row, note in rows:
            print(printable(_line(row, note)))
        if not rows:
            print(f"Nothing has waited for {arguments.after:g} s, and nothing is quarantined.")
    return report_damage(state.damage for state in states.values())


def _line(row: dict[str, Any], note: str | None) -> str:
    """Format a row. `note` is the sentence that says why its node seems gone, if it does."""
    wait = wait_text(row["machine"], row["state"], row["node"], row["waits_for"], is_past=note is not None)
    wait += "".join(f", from {name_of(peer)} ({peer})" for peer in row["writers"])
    status = f"is {row['state']}{wait}" if note is None else f"was last {row['state']}{wait}. {note}"
    return f"{row['for_s']:10,.1f} s  {row['machine']} {row['key']} on {row['node']} {status}"


def _row(entity: EntityStatus, now: float) -> dict[str, Any]:
    return {
        **{name: getattr(entity, name) for name in ("node", "machine", "key", "state", "since")},
        "for_s": round(now - entity.since, 3),
        "waits_for": entity.waits_for or "its next event",
        "writers": entity.data.writers if entity.is_quarantined else (),
    }
