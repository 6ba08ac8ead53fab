"""The vocabulary that every machine shares."""

from typing import ClassVar, dataclass_transform

from msgspec import Struct, field

TAG_FIELD = "@"


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Value(Struct, frozen=True, omit_defaults=True, gc=False):
    """An immutable struct that is stored by field name, so a log reads without its author's code."""


class Event(Value, tag=True, tag_field=TAG_FIELD):
    """Something that happened to one entity. Subclass it and annotate its fields.

    The class name is the tag under which it is stored; pass `tag="Old"` when renaming the class.
    """

    _skip_validation: ClassVar[bool] = False
    """Only our own code makes it, for a valid key and from values that are known to read back, so it is not checked."""


class Message(Event, kw_only=True):
    """An event that other nodes may send. No other event is accepted from the wire."""

    sender: str = ""
    """The peer that it came from. The receiving node fills this in."""


class Failure(Value):
    """Why an entity failed: a stable code, a sentence for people, and the peer involved, if any."""

    code: str
    message: str
    peer: str | None = None

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"
