"""The commands that an engine's scheduler sends to each of its ranks. In them, `request` is the engine's request id."""

from typing import Annotated

from msgspec import Meta, Struct

Id = Annotated[str, Meta(min_length=1, max_length=1024)] | int
Count = Annotated[int, Meta(ge=0, lt=2**53)]


class RoomArgs(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Names a room. The fields are those of an attempt's `sender_args` and `receiver_args`."""

    id: Id
    """The room's id. It must be new each time, since a used one loads nothing."""
    attempt: Count = 0
    """The attempt's number, which keeps retries under one id apart."""
    request: Id | None = None
    """A further id by which `story` finds the room."""
    source: str | None = None
    """The producer's address. Only the consumer needs it."""
    source_group: Count | None = None
    """The producer's data-parallel group, if its node has several."""


class RoomSpec(Struct, frozen=True):
    """All that a rank needs to open one side of a room."""

    room: RoomArgs
    label: str
    """Identifies the prompt, so that a room between two different prompts fails."""
    aliases: tuple[str, ...]
    """The ids by which `story` finds the room."""


class Span(Struct, frozen=True):
    """The tokens `start:end` of a request, in one of the engine's block tables. It starts where a block does."""

    blocks: list[int]
    """The engine's blocks that hold those tokens."""
    block_tokens: int
    first: int
    """The first token that the producer sends. It is above 0 where old tokens have left a sliding window."""
    start: int
    end: int


class Offer(Struct, frozen=True):
    """Open a sender and send a span of each block table."""

    request: str
    spec: RoomSpec
    spans: list[Span]
    is_computed: bool = True
    """If not, the step that carries this command computes the last tokens, and the send follows that step."""


class Release(Struct, frozen=True):
    """Report the end of an offered request's transfer, once. The engine has ended the request, and keeps its blocks."""

    request: str


class Withdraw(Struct, frozen=True):
    """Abort an offered request's sender, and never report it."""

    request: str
    reason: str


class Refuse(Struct, frozen=True):
    """Open a sender and abort it, so that the consumer stops waiting for KV that will not come."""

    spec: RoomSpec
    reason: str


class Expect(Struct, frozen=True):
    """Open a receiver without blocks, and report when the producer has opened its side or the room has failed."""

    request: str
    spec: RoomSpec


class Load(Struct, frozen=True):
    """Give an expected receiver its blocks. Each rank reports the end of the transfer once, even if it is cancelled."""

    request: str
    spans: list[Span]
    partial: bool = False
    """Whether the spans may end before the producer's."""


class Cancel(Struct, frozen=True):
    """Abort a request's room. Its end is still reported if it has blocks."""

    request: str
    reason: str


Command = Offer | Release | Withdraw | Refuse | Expect | Load | Cancel
