"""What a request asks of the connector, and what the scheduler's half then tells each rank's."""

from typing import Annotated

from msgspec import Meta, Struct

Id = Annotated[str, Meta(min_length=1, max_length=1024)] | int
Count = Annotated[int, Meta(ge=0, lt=2**53)]


class RoomArgs(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What an attempt's `sender_args` and `receiver_args` give."""

    id: Id
    attempt: Count = 0
    request: Id | None = None
    source: str | None = None
    source_group: Count | None = None


class Params(Struct, frozen=True, omit_defaults=True):
    """A request's `kv_transfer_params`. vLLM's own proxies add other keys."""

    do_remote_decode: bool = False
    do_remote_prefill: bool = False
    room: RoomArgs | None = None
    ready: bool = False
    """The producer has finished the request, so there is no need to wait for that before taking blocks."""

    def __post_init__(self) -> None:
        if self.do_remote_prefill and not (self.room and self.room.source):
            raise ValueError("do_remote_prefill needs a room that has a source")


class Opening(Struct, frozen=True):
    room: RoomArgs
    label: str
    """Stands for the prompt, so that a room between two different ones fails."""
    aliases: tuple[str, ...]


class Offer(Struct, frozen=True):
    """Send these blocks. Each rank reports that once."""

    request: str
    opening: Opening
    blocks: list[int]


class Refuse(Struct, frozen=True):
    """Tell the consumer that it waits in vain."""

    opening: Opening
    reason: str


class Expect(Struct, frozen=True):
    """Open a receiver without blocks, and say when the producer has opened its side or the room has failed."""

    request: str
    opening: Opening


class Load(Struct, frozen=True):
    """Name an expected room's blocks. Each rank reports that once, even if it is called off."""

    request: str
    blocks: list[int]
    start: int


class CallOff(Struct, frozen=True):
    request: str
    reason: str


Order = Offer | Refuse | Expect | Load | CallOff
