"""Events and envelopes to bytes and back, as MessagePack."""

from collections.abc import Iterable
from typing import Any, Union, cast

import msgspec
from msgspec import Raw, Struct

from .event import Event

PROTOCOL_VERSION = 2
MAX_MESSAGE_BYTES = 16 * 2**20

# Deep nesting surfaces as RecursionError, and a bad string as UnicodeDecodeError.
UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)

encode = msgspec.msgpack.Encoder().encode


class Envelope(Struct, frozen=True, array_like=True, gc=False):
    """One control message between nodes."""

    version: int
    sender: str
    to: str
    """A peer; or a bare address or a name, when any incarnation will do."""
    machine: str
    key: str
    event: Raw
    cause_seq: int = 0
    """The sender's record that led to this message; 0 for a heartbeat."""
    unheard: bool = False
    """The sender has not heard from us lately, so this message shows only half of a link."""
    stable_id: str = ""
    """The peer that the sender speaks as, if it does so as a durable coordinator."""
    epoch: int = 0
    """Of its lease on that office, where the log is shared."""


class Preamble(Struct, frozen=True, array_like=True):
    """How a message begins in every version of the protocol."""

    version: int
    sender: str
    to: str


class Refusal(Preamble, frozen=True):
    """The same in every version, and never answered. `to` is as in the message that is refused."""

    why: str


REFUSAL = 0
"""In place of a version."""

decode_envelope = msgspec.msgpack.Decoder(Envelope).decode
decode_preamble = msgspec.msgpack.Decoder(Preamble).decode
decode_refusal = msgspec.msgpack.Decoder(Refusal).decode


class EventCodec:
    """Reads one set of event types."""

    def __init__(self, types: Iterable[type[Event]]) -> None:
        union = cast(Any, Union)[*types]
        self.decode = msgspec.msgpack.Decoder[Event](union).decode

    def read_back(self, event: Event) -> Event:
        """The event as a replay would see it.

        Encoding checks no types, so this is what keeps an unreadable event out of a log. Working on
        the copy also means that live and replayed state cannot differ by a list for a tuple.
        """
        try:
            return self.decode(encode(event))
        except (*UNREADABLE, TypeError, OverflowError, UnicodeEncodeError) as error:
            raise ValueError(f"{type(event).__name__} could not be read back from a log: {error}") from None
