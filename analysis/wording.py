"""Phrases that the commands which read logs have in common."""

from datetime import UTC, datetime

from ..fsm.room.sender import SENDER
from ..fsm.room.sender_data import PARKED

_FIRST_LIVE_TIME = 1e9
"""Times from here on are shown as dates. Earlier ones come from a simulation, whose clock begins at 0."""


def time_text(time: float) -> str:
    """Return a record's time as a date in UTC, or as seconds if it comes from a simulation."""
    return datetime.fromtimestamp(time, UTC).strftime("%FT%T.%fZ") if time >= _FIRST_LIVE_TIME else f"{time:.6f}"


def wait_text(machine: str, state: str, node: str, waits_for: str | None, *, is_past: bool = False) -> str:
    """Return what an unfinished entity waits for, as the words that follow its state in a sentence."""
    if (machine, state) == (SENDER.name, PARKED):  # This names the node, which the state's own text cannot.
        has = "had" if is_past else "has"
        return f": a receiver {has} asked for the room, and node {node} {has} not opened it"
    return f", and {'waited' if is_past else 'waits'} for {waits_for or 'its next event'}"
