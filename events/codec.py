"""Encodes and decodes events and control messages, as MessagePack."""

from collections.abc import Iterable
from typing import Any, Union, cast

import msgspec
from msgspec import Raw, Struct

from .event import Event

PROTOCOL_VERSION = 2
MAX_MESSAGE_BYTES = 16 * 2**20

UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)
"""The errors that decoding bad bytes can raise. Deep nesting gives a `RecursionError`."""
UNFIT = (*UNREADABLE, TypeError, OverflowError, UnicodeEncodeError)
"""The errors that encoding a value and decoding it again can raise."""


def _plain_value(value: Any) -> object:
    """Return the built-in value that a NumPy scalar, or an instance of a subclass of a built-in type, stands for."""
    if isinstance(value, str):
        return str.__str__(value)
    for kind in (int, float, bytes):
        if isinstance(value, kind):
            return kind(cast(Any, value))
    if getattr(value, "shape", None) == ():
        return value.item()
    raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")


encode = msgspec.msgpack.Encoder().encode
encode_leniently = msgspec.msgpack.Encoder(enc_hook=_plain_value).encode
"""Like `encode`, but it also takes NumPy scalars and subclasses of built-in types.

It is for records and snapshots, because one record that could not be encoded would keep all later ones out of the log.
"""


class Envelope(Struct, frozen=True, array_like=True, gc=False):
    """One control message between nodes: an encoded event, with its sender and its destination."""

    version: int
    """The sender's `PROTOCOL_VERSION`."""
    sender: str
    """The peer id of the sending node."""
    to: str
    """The recipient's peer id. It is a bare address or a name if any incarnation may take the message."""
    machine: str
    key: str
    """The key of the entity of `machine` that the event is for."""
    event: Raw
    cause_seq: int = 0
    """The `seq` of the sender's record that led to this message, or 0 for a heartbeat."""
    unheard: bool = False
    """Whether the sender has not heard from the recipient lately, so that the link may work in one direction only."""
    stable_id: str = ""
    """The stable peer id that the sender speaks under. It is empty unless the sender is a durable coordinator."""
    epoch: int = 0
    """The epoch of the sender's lease on a shared log, or 0. Recipients use it to drop a deposed leader's messages."""


class Preamble(Struct, frozen=True, array_like=True):
    """The fields with which a message begins in every version of the protocol."""

    version: int
    sender: str
    to: str


class Refusal(Preamble, frozen=True):
    """The reply to a message that a node cannot accept, such as one of another protocol version.

    Its layout is the same in every version, and it is never answered. `to` is copied from the refused message.
    """

    why: str


REFUSAL = 0
"""The value of `version` that marks a message as a `Refusal`."""

decode_envelope = msgspec.msgpack.Decoder(Envelope).decode
decode_preamble = msgspec.msgpack.Decoder(Preamble).decode
decode_refusal = msgspec.msgpack.Decoder(Refusal).decode


def check_sendable(name: str, value: object, kind: type) -> None:
    """Raise `ValueError` unless `value` can be encoded and then decoded as the type `kind`. The error cites `name`."""
    try:
        decoder = msgspec.msgpack.Decoder[Any](kind)
    except (TypeError, NameError, AttributeError, NotImplementedError):
        return  # msgspec cannot use the annotations. Skip the check, since the recipient may use another class.
    try:
        decoder.decode(encode(value))
    except UNFIT as error:
        raise ValueError(f"{name} cannot be sent to another node: {error}") from None


class EventCodec:
    """Decodes the events of one set of types, such as those of one machine."""

    def __init__(self, types: Iterable[type[Event]]) -> None:
        union = cast(Any, Union)[*types]
        self.decode = msgspec.msgpack.Decoder[Event](union).decode

    def read_back(self, event: Event) -> Event:
        """Return the event as a replay would see it, by encoding and decoding it.

        Encoding checks no types, so this round trip is what keeps an unreadable event out of a log. Applying the copy
        also keeps live and replayed state equal, for example where a list was passed for a tuple.

        Raises:
            ValueError: The event does not match its field types, or cannot be encoded.
        """
        try:
            return self.decode(encode(event))
        except UNFIT as error:
            raise ValueError(f"{type(event).__name__} could not be read back from a log: {error}") from None
