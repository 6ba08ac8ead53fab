"""Encodes and decodes users' own data: that of barriers, and the arguments and results of commands."""

from typing import Any

import msgspec

from ...events.codec import UNREADABLE, encode
from .validation import check_bytes


def pack(value: object, what: str) -> bytes:
    """Encode plain data. Raises `TypeError` for anything else, and `ValueError` if the result is too large."""
    try:
        return check_bytes(encode(value), what)
    except (TypeError, OverflowError, RecursionError, UnicodeEncodeError) as error:
        raise TypeError(f"{what} cannot be sent, since only plain data can: {error}") from None


def unpack(data: bytes, kind: Any, what: str) -> Any:
    """Decode data as the type `kind`. Raises `ValueError` if it is not of that type."""
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except UNREADABLE as error:
        raise ValueError(f"{what} is not of the expected type: {error}") from None


def check_type(kind: Any) -> Any:
    """Return `kind` if msgspec can decode it. This raises `TypeError` at the call, and not later when data arrives."""
    try:
        msgspec.msgpack.Decoder(kind)
    except TypeError as error:
        raise TypeError(f"type= must be one that msgspec can decode: {error}") from None
    return kind
