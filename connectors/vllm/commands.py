"""A request's `kv_transfer_params`, and the commands that the scheduler side sends to each rank's worker side.

In the commands, `request` is vLLM's request id.
"""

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


class Params(Struct, frozen=True, omit_defaults=True):
    """A request's `kv_transfer_params`. Unknown keys are ignored, since vLLM's own proxies add some."""

    do_remote_decode: bool = False
    """Whether this engine computes the prompt and sends its KV."""
    do_remote_prefill: bool = False
    """Whether this engine loads the prompt's KV from another engine."""
    room: RoomArgs | None = None
    """The room to use. A producer that is given none makes one up, and names it in its answer."""
    ready: bool = False
    """Whether the producer has already finished the request, so that the consumer may take blocks at once."""

    def __post_init__(self) -> None:
        if self.do_remote_prefill and not (self.room and self.room.source):
            raise ValueError("do_remote_prefill needs a room that has a source")


class RoomSpec(Struct, frozen=True):
    """All that a rank needs to open one side of a room."""

    room: RoomArgs
    label: str
    """Identifies the prompt, so that a room between two different prompts fails."""
    aliases: tuple[str, ...]
    """The ids by which `story` finds the room."""


class Offer(Struct, frozen=True):
    """Open a sender and send these blocks. Each rank reports the end of the transfer once."""

    request: str
    spec: RoomSpec
    blocks: list[int]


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
    blocks: list[int]
    start: int
    """The index in the prompt of the first block to load. The blocks before it are in the local prefix cache."""


class Cancel(Struct, frozen=True):
    """Abort a request's receiver, whether or not it has blocks yet."""

    request: str
    reason: str


Command = Offer | Refuse | Expect | Load | Cancel
