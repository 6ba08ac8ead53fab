"""The messages, shared events and transport effects of the room protocol, and what both sides of a room share."""

from typing import Annotated, Literal, TypeVar

from msgspec import Meta
from msgspec.structs import force_setattr, replace

from ...events.event import Event, Failure, Message, Value
from ...events.real_numbers import is_number
from ...events.window import Window
from ..effects import Send
from ..table import Data, Effect, Entity
from .sharding import SINGLE_RANK, PoolLayout, RankLayout, Share

Count = Annotated[int, Meta(ge=0)]
SourceGroup = int | Literal["by_id"] | None
"""A data-parallel group of the sending node. `"by_id"` means the room's id modulo the number of groups."""

BOOTSTRAPPING, BOOTSTRAPPED = "bootstrapping", "bootstrapped"
WAITING_FOR_INPUT, TRANSFERRING, SUCCESS = "waiting_for_input", "transferring", "success"

TOMBSTONE_S = 600
"""How long a closed room is remembered, so that late messages get the right answer."""
MAX_TOMBSTONES = 20_000
NOTIFY_FAILURE_S = 60
"""How long a failed room re-sends `Abort`. After that, the peer's own heartbeats or deadlines fail its side."""


def room_key(id: int | str, attempt: int) -> str:
    return f"{id}@{attempt}"


def split_room_key(key: str) -> tuple[str, int]:
    id, _, attempt = key.rpartition("@")
    return id, int(attempt)


def hold_key(room: str, ticket: int) -> str:
    return f"{room}#{ticket}"


class Deadlines(Value, kw_only=True):
    """How long a room may wait at each step, in seconds.

    A room that passes one of its deadlines fails with the code `deadline`, and the failure's message says what the room
    waited for. Only durations cross processes, so the clocks of the two sides need not agree.

    Raises:
        ValueError: A value is not a positive number.
    """

    meet: float = 120.0
    """How long to wait for the other side to open the room."""
    queued: float = 3600.0
    """How long to wait for an engine to name its blocks or to send its next chunk.

    Between chunks, a receiver allows this time plus `progress`.
    """
    progress: float = 30.0
    """How long to wait for any byte to reach the receiver while a chunk is outstanding.

    A link that is slow but moving therefore does not fail a room. The shorter of the two sides' values applies.
    """

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            if not (is_number(seconds := getattr(self, name)) and float(seconds) > 0):
                raise ValueError(f"every deadline must be a positive number of seconds: {self}")
            force_setattr(self, name, float(seconds))


class RoomConfig(Value):
    """The options with which one side opened the room."""

    layouts: tuple[PoolLayout, ...] = ()
    """The layout of each pool, sorted by the pool's name. Every other per-pool tuple follows this order."""
    transport: str = ""
    """The name of the data-plane transport."""
    place: RankLayout = SINGLE_RANK
    """This rank's position among its node's ranks."""
    request: str | None = None
    """The owner's label for the request. If both sides give one, the labels must match."""
    deadlines: Deadlines | None = None
    """The owner's deadlines, or None for the defaults."""


class RoomData(Data, omit_defaults=True):
    """What both sides of a room remember."""

    ticket: int = 0
    """This side's own ticket, or 0 until the owner opens the room."""
    terms: RoomConfig = RoomConfig()
    """The options with which the owner opened the room."""


R = TypeVar("R", bound=RoomData)


class BlockRange(Value, array_like=True):
    """The part of a request that a receiver wants of one pool."""

    start: Count
    """The position in the request of the first wanted block."""
    count: Count
    """How many blocks are wanted."""
    rows: tuple[Count, ...] | None = None
    """The length of each row range, if the receiver named its blocks as row ranges."""
    ends_request: bool = False
    """Whether the range must reach the end of the request, so that a sender with more blocks fails the room."""


class Destination(Value):
    """Which blocks a receiver wants, and where they are to be written."""

    wants: tuple[BlockRange, ...]
    """The wanted range of each pool."""
    grant: bytes
    """Opaque data from the receiver's transport that tells the sender's transport where to write."""


class Source(Value):
    """A sending rank that a receiver has to join."""

    peer: str
    """The sending rank's peer id."""
    ranks: tuple[int, ...] = (0,)
    """All the receiving ranks that join this sending rank."""


class RoomMessage(Message, omit_defaults=True):
    """A message about one opening of a room. `Drained` is not one, since the hold's key contains the ticket."""

    ticket: int
    """The ticket that the receiver picked when it opened the room.

    It distinguishes this opening from any other under the same room key.
    """


class Find(RoomMessage):
    """From a receiver to rank 0 of the sending node: asks which sending ranks to join."""

    place: RankLayout = SINGLE_RANK
    """The receiver's position among its node's ranks."""
    ranks: tuple[int, ...] = (0,)
    """All the receiving ranks of the room."""
    heads: tuple[Annotated[int, Meta(ge=1)], ...] = (1,)
    """The number of heads in each of the receiver's pools."""
    group: SourceGroup = None
    """The data-parallel group of the sending node that has the blocks."""


class Found(RoomMessage):
    """The answer to a valid `Find`. Exactly one of `sources` and `missing` is filled in."""

    sources: tuple[Source, ...] = ()
    """The sending ranks to join, lowest rank first."""
    missing: tuple[int, ...] = ()
    """The needed ranks that rank 0 has not heard from recently. The receiver keeps asking."""


class NotFound(RoomMessage):
    """The answer to a `Find` that can never succeed, such as one sent to the wrong rank."""

    failure: Failure
    """Why, which becomes the receiver's failure."""


class Join(RoomMessage):
    """From a receiver to a sender: the receiver has opened the room. Sent again once the destination is known."""

    terms: RoomConfig
    """The receiver's options."""
    destination: Destination | None = None
    """Where to write, or None if the receiver has not named its blocks yet."""
    ranks: tuple[int, ...] = (0,)
    """All the receiving ranks that join this sender."""

    def __post_init__(self) -> None:
        if self.destination is not None and len(self.destination.wants) != len(self.terms.layouts):
            raise ValueError("a destination names blocks for each pool")

    @property
    def rank(self) -> int:
        return self.terms.place.rank


class Met(RoomMessage):
    """From a sender to a receiver: the sender is open too, and has accepted the `Join`."""

    has_destination: bool
    """Whether the sender has the destination. Until it does, a receiver that has named its blocks re-sends `Join`."""


class Writing(RoomMessage):
    """From a sender to a receiver: bytes are moving. It restarts the receiver's deadline."""


class Sent(RoomMessage):
    """From a sender to a receiver: the last chunk has been given, and every write has landed."""

    metadata: bytes | None = None
    """The bytes that the sender's owner attached to the transfer."""
    shares: tuple[Share | None, ...] | None = None
    """The layers and heads that this sender wrote of each pool. None from a node of one rank, which writes them all."""


class Received(RoomMessage):
    """From a receiver to its senders: the room has succeeded."""


class Abort(RoomMessage):
    """From either side to the other: the room has failed. Re-sent until `AbortHeard` arrives."""

    failure: Failure
    """Why the room failed."""
    rank: int = 0
    """The rank of an aborting receiver. It identifies the receiver if its `Abort` arrives before its `Join`."""


class AbortHeard(RoomMessage):
    """Acknowledges an `Abort`. It says nothing about writes, so it frees no blocks."""


class Drained(Message, omit_defaults=True):
    """From a sender to a receiver's hold: no write under this ticket can still land, and none will follow."""


class OwnerAborted(Event):
    """The room's owner called `abort`, or its ranks agreed that the room has failed."""

    failure: Failure
    """The cause, which becomes the room's failure."""


class Closed(Event):
    """The owner has closed its handle. An unfinished room fails."""

    _skip_validation = True


class Write(Effect):
    """Asks the transport to write some of the sender's blocks to one receiver."""

    ticket: int
    """The sender's own ticket."""
    number: int
    """Identifies the write within its room, counting from 1."""
    peer: str
    """The receiver's peer id."""
    grant: bytes
    """The receiver's `Destination.grant`."""
    chunk: int
    """The chunk that the blocks came in, counting from 1."""
    pool: int
    """The pool's index in `RoomConfig.layouts`."""
    offset: int
    """The position, among the destination's blocks, at which the first block lands."""
    blocks: tuple[int, ...]
    """The blocks to read from the sender's pool."""
    source: Window
    """The layers and heads to read of each block."""
    target: Window
    """The layers and heads that they fill in the receiver's blocks."""


class Announce(Send):
    """Sends a room's first `Writing`, unless its only write has already left, so that `Sent` is about to follow.

    Leaving it out is safe, because any message may be lost.
    """

    ticket: int
    """The sender's own ticket."""


class CancelWrites(Effect):
    """Asks the sender's transport to stop the writes under a ticket. It still reports the end of each."""

    ticket: int


class Revoke(Effect):
    """Asks the receiver's transport to withdraw the grant under a ticket.

    A transport that copies the bytes in on the receiver answers `Fenced` once no more can land.
    """

    ticket: int


class Fence(Effect):
    """Asks the receiver's transport to withdraw a grant and cut off its direct writers. It answers `Fenced`."""

    ticket: int
    writers: tuple[str, ...]


def mark_closed(room: R, _: Closed) -> R:
    """Set `closed`, which both sides have, though at different places in their stored fields."""
    return replace(room, closed=True)


def failure_from_close(_: object, closed: Closed) -> Failure:
    """Return the failure of a room that its owner closed before it finished."""
    return Failure("aborted", "the room was closed before it finished")


def failure_from_peer(_: object, abort: Abort) -> Failure:
    """Return the failure that an `Abort` carries, attributed to the peer that sent the message."""
    return Failure(abort.failure.code, abort.failure.message, abort.sender)


_DEFAULT_DEADLINES = Deadlines()


def deadlines_of(config: RoomConfig) -> Deadlines:
    return config.deadlines or _DEFAULT_DEADLINES


def meet_timeout(room: Entity[R]) -> float:
    return deadlines_of(room.data.terms).meet


def queued_timeout(room: Entity[R]) -> float:
    return deadlines_of(room.data.terms).queued
