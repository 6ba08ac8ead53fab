"""Users' own data as it travels: in barriers, and as commands' arguments and results."""

from typing import Any

import msgspec

from ...events.codec import UNREADABLE, encode
from .validation import check_bytes


def pack(value: object, what: str) -> bytes:
    try:
        return check_bytes(encode(value), what)
    except (TypeError, OverflowError, RecursionError, UnicodeEncodeError) as error:
        raise TypeError(f"{what} cannot be sent, since only plain data can: {error}") from None


def unpack(data: bytes, kind: Any, what: str) -> Any:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except UNREADABLE as error:
        raise ValueError(f"{what} is not of the expected type: {error}") from None


def check_type(kind: Any) -> Any:
    """Now, and not when the data has come."""
    try:
        msgspec.msgpack.Decoder(kind)
    except TypeError as error:
        raise TypeError(f"type= must be one that msgspec can decode: {error}") from None
    return kind
