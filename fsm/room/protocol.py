"""What the two sides of a room, their holds and their transport say to each other.

Every message carries the ticket that the receiver minted when it opened.
"""

from numbers import Real
from typing import Annotated

from msgspec import Meta
from msgspec.structs import force_setattr

from ...events.event import Event, Failure, Message, Value
from ...events.window import Window
from ..table import Effect
from .sharding import SINGLE_RANK, PoolLayout, RankLayout, Share

Count = Annotated[int, Meta(ge=0)]

BOOTSTRAPPING, BOOTSTRAPPED = "bootstrapping", "bootstrapped"
WAITING_FOR_INPUT, TRANSFERRING, SUCCESS = "waiting_for_input", "transferring", "success"

TOMBSTONE_S = 600
MAX_TOMBSTONES = 20_000
TELL_FAILURE_S = 60
"""How long a failed room keeps telling a peer. Past that, the peer's own heartbeats or deadlines tell it."""


def room_key(id: int | str, attempt: int) -> str:
    return f"{id}@{attempt}"


def split_room_key(key: str) -> tuple[str, int]:
    id, _, attempt = key.rpartition("@")
    return id, int(attempt)


def hold_key(room: str, ticket: int) -> str:
    return f"{room}#{ticket}"


class Deadlines(Value, kw_only=True):
    """How long a room may wait, in seconds."""

    meet: float = 120.0
    """For the other side to open."""
    queued: float = 3600.0
    """For an engine to name its blocks, or to send its next chunk."""
    progress: float = 30.0
    """For any byte of an outstanding write to move. The shorter of the two sides' values holds."""

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            if not (isinstance(seconds := getattr(self, name), Real) and float(seconds) > 0):
                raise ValueError(f"every deadline must be a positive number of seconds: {self}")
            force_setattr(self, name, float(seconds))


class RoomConfig(Value):
    """How one side opened the room."""

    layouts: tuple[PoolLayout, ...] = ()
    """By the pools' names. Whatever else comes once for each pool is in this order."""
    transport: str = ""
    place: RankLayout = SINGLE_RANK
    request: str | None = None
    deadlines: Deadlines | None = None


class BlockRange(Value, array_like=True):
    """Of one pool, the receiver wants `count` blocks from the request's block `start` on."""

    start: Count
    count: Count
    rows: tuple[Count, ...] | None = None
    """The length of each row range, if it named its blocks so."""
    ends_request: bool = False
    """Its last block is the request's last, so a sender that has more does not fit."""


class Destination(Value):
    wants: tuple[BlockRange, ...]
    grant: bytes
    """From the receiver's transport to the sender's: where the blocks go."""


class Source(Value):
    """A sending rank, as one of its receivers sees it."""

    peer: str
    ranks: tuple[int, ...] = (0,)
    """All receiving ranks that join it."""


class Find(Message):
    ticket: int
    place: RankLayout = SINGLE_RANK
    ranks: tuple[int, ...] = (0,)
    """All receiving ranks of the room."""
    heads: tuple[Annotated[int, Meta(ge=1)], ...] = (1,)
    group: int | None = None
    """The source's data-parallel group."""


class Found(Message):
    ticket: int
    sources: tuple[Source, ...] = ()
    """Lowest rank first."""
    missing: tuple[int, ...] = ()
    """In their place: the ranks that the leader has yet to hear from."""


class NotFound(Message):
    ticket: int
    failure: Failure


class Join(Message):
    ticket: int
    terms: RoomConfig
    destination: Destination | None = None
    ranks: tuple[int, ...] = (0,)
    """All receiving ranks that join this sender."""

    def __post_init__(self) -> None:
        if self.destination is not None and len(self.destination.wants) != len(self.terms.layouts):
            raise ValueError("a destination names blocks for each pool")

    @property
    def rank(self) -> int:
        return self.terms.place.rank


class Met(Message):
    ticket: int
    has_destination: bool


class Writing(Message):
    ticket: int


class Sent(Message):
    ticket: int
    metadata: bytes | None = None
    shares: tuple[Share | None, ...] | None = None
    """What it wrote of each pool. A node of one rank need not say: it has everything."""


class Received(Message):
    ticket: int


class Abort(Message):
    ticket: int
    failure: Failure
    rank: int = 0


class AbortHeard(Message):
    ticket: int


class Drained(Message):
    """Every write under this ticket completed without error, and none will follow."""


class OwnerAborted(Event):
    """By the owner's `abort`, or by its ranks' agreement."""

    failure: Failure


class Closed(Event):
    _skip_validation = True


class Write(Effect):
    """Write `blocks` of the room's `pool`th pool to the granted destination, from its `offset`th block on."""

    ticket: int
    number: int
    peer: str
    grant: bytes
    chunk: int
    pool: int
    offset: int
    blocks: tuple[int, ...]
    source: Window
    target: Window


class CancelWrites(Effect):
    ticket: int


class Revoke(Effect):
    """Take back a grant. A transport whose receiver copies reports when nothing more can land under it."""

    ticket: int


class Fence(Effect):
    """Take back a grant, and cut off those who write directly under it. The transport reports when it has."""

    ticket: int
    writers: tuple[str, ...]


def closed_early(_: object, closed: Closed) -> Failure:
    return Failure("aborted", "the room was closed before it finished")


def blame_sender(_: object, abort: Abort) -> Failure:
    return Failure(abort.failure.code, abort.failure.message, abort.sender)


_DEFAULT_DEADLINES = Deadlines()


def deadlines_of(terms: RoomConfig) -> Deadlines:
    return terms.deadlines or _DEFAULT_DEADLINES
