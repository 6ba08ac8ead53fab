"""The arguments of `Node.sender` and `Node.receiver` for the rooms between an attempt's workers.

Both sides derive the room's id from the attempt's key, so they need not exchange it.
"""

from typing import Any

from ..room.protocol import split_room_key
from .worker_protocol import Role, RoomSource

_SENDER_TO: dict[Role, Role] = {"prefill": "encode", "decode": "prefill"}
"""For each role that receives, the role that sends to it."""


def sender_args(attempt: str, request: str, role: Role) -> dict[str, Any] | None:
    """Return the arguments for the room that this role sends into, or None if the role sends nothing."""
    if role not in _SENDER_TO.values():
        return None
    room, number = split_room_key(attempt)
    return {"id": f"{room}/embeddings" if role == "encode" else room, "attempt": number, "request": request}


def receiver_args(attempt: str, request: str, role: Role, source: RoomSource | None) -> dict[str, Any] | None:
    """Return the arguments for the room that this role receives from, or None if it receives nothing."""
    room = sender_args(attempt, request, _SENDER_TO[role]) if role in _SENDER_TO else None
    if room is None or source is None:
        return None
    return room | {"source": source.address, "source_group": source.group}
