"""The rooms between an attempt's legs. Both ends work out the same arguments, for `sender` and `receiver` on a node."""

from typing import Any

from ..room.protocol import split_room_key
from .worker_protocol import Role, RoomSource

_SENDER_TO: dict[Role, Role] = {"prefill": "encode", "decode": "prefill"}


def sender_args(attempt: str, request: str, role: Role) -> dict[str, Any] | None:
    if role not in _SENDER_TO.values():
        return None
    room, number = split_room_key(attempt)
    return {"id": f"{room}/embeddings" if role == "encode" else room, "attempt": number, "request": request}


def receiver_args(attempt: str, request: str, role: Role, origin: RoomSource | None) -> dict[str, Any] | None:
    room = sender_args(attempt, request, _SENDER_TO[role]) if role in _SENDER_TO else None
    if room is None or origin is None:
        return None
    return room | {"source": origin.address, "source_group": origin.group}
