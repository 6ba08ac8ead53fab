"""The base classes of events and stored values, and `Failure`."""

from typing import ClassVar, dataclass_transform

from msgspec import Struct, field

TAG_FIELD = "@"
"""The key under which an encoded event holds the name of its type."""


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Value(Struct, frozen=True, omit_defaults=True, gc=False):
    """An immutable struct that is stored by field name, so a log can be read without the code that defined it."""


# Users may change a default, so their values are stored in full. The library's own subclasses omit defaults.
class Event(Value, tag=True, tag_field=TAG_FIELD, omit_defaults=False):
    """Something that happened to one entity. Subclass it and annotate its fields.

    An event is a frozen msgspec struct. It is stored by field name, with its class name as its tag. A machine gets
    it as the log would give it back, so a `datetime` with a time zone becomes one in UTC.

    To keep old events readable when the class changes:

    - To rename the class, keep its tag: `class Ordered(Event, tag="Placed")`.
    - To rename a field, keep its stored name: `cents: int = msgspec.field(name="price")`.
    - Give a new field a default.
    - A field may be removed. Its stored values are then ignored.
    - For any other change, give the machine an `Upgrade`.
    """

    _skip_validation: ClassVar[bool] = False
    """Whether to skip the checks of the key and of the codec round trip.

    Only built-in events set it, if they are always made for a valid key and from values that decode unchanged.
    """


class Message(Event, kw_only=True):
    """An event that other nodes may send, with the `Send` effect. No other event is accepted from the network.

    A message may be lost, repeated or late.
    """

    sender: str = ""
    """The peer id of the node that sent the message. The receiving node fills it in.

    A reply that is sent to this id reaches only that incarnation of the node.
    """


class Failure(Value):
    """The reason why an entity failed. `str(failure)` gives the code and the message on one line."""

    code: str
    """A short, stable name for the kind of failure, such as `"deadline"`. Programs may compare it."""
    message: str
    """A sentence for people that describes the failure."""
    peer: str | None = None
    """The id of the peer that was involved, or None."""

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"
