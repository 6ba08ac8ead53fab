"""What the two sides of a room, their holds and their transport say to each other.

Every message carries the ticket that the receiver minted when it opened.
"""

from ...events.event import Event, Failure, Message, Value
from ..effects import Effect

BOOTSTRAPPING, BOOTSTRAPPED = "bootstrapping", "bootstrapped"
WAITING_FOR_INPUT, TRANSFERRING, SUCCESS = "waiting_for_input", "transferring", "success"

TOMBSTONE_S = 600
MAX_TOMBSTONES = 20_000
TELL_FAILURE_S = 60
"""How long a failed room keeps telling a peer. Past that, the peer's own heartbeats or deadlines tell it."""


def room_key(id: int | str, attempt: int) -> str:
    return f"{id}@{attempt}"


def hold_key(room: str, ticket: int) -> str:
    return f"{room}#{ticket}"


class Deadlines(Value, kw_only=True):
    """How long a room may wait, in seconds."""

    meet: float = 120.0
    """For the other side to open."""
    queued: float = 3600.0
    """For an engine to name its blocks, or to send its next chunk."""
    progress: float = 30.0
    """For an outstanding write to land. The shorter of the two sides' values holds."""

    def __post_init__(self) -> None:
        if not (self.meet > 0 and self.queued > 0 and self.progress > 0):
            raise ValueError(f"every deadline must be a positive number of seconds: {self}")


class Layout(Value):
    """All that must be equal on both sides for bytes to mean the same."""

    pool: str = ""
    layers: int = 0
    dtype: str = ""
    block_shape: tuple[int, ...] = ()
    transport: str = ""


class Terms(Value):
    """How one side opened the room."""

    layout: Layout = Layout()
    request: str | None = None
    deadlines: Deadlines | None = None


class Destination(Value):
    """The receiver wants `count` blocks from the request's block `start` on."""

    start: int
    count: int
    grant: bytes
    """From the receiver's transport to the sender's: where the blocks go."""


class Find(Message):
    ticket: int


class Found(Message):
    ticket: int
    sources: tuple[str, ...]


class Join(Message):
    ticket: int
    terms: Terms
    destination: Destination | None = None
    rank: int = 0
    ranks: tuple[int, ...] = (0,)
    """All receiving ranks that join this sender."""


class Met(Message):
    ticket: int
    has_destination: bool


class Writing(Message):
    ticket: int


class Sent(Message):
    ticket: int
    metadata: bytes | None = None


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
    failure: Failure


class Closed(Event):
    pass


class Write(Effect):
    """Write `blocks` to the granted destination, starting at its `offset`th block."""

    ticket: int
    number: int
    peer: str
    grant: bytes
    offset: int
    blocks: tuple[int, ...]


class CancelWrites(Effect):
    ticket: int


class Revoke(Effect):
    """Take back a grant. A transport that can fence reports when nothing more can land under it."""

    ticket: int


def closed_early(_: object, closed: Closed) -> Failure:
    return Failure("aborted", "the room was closed before it finished")


def blame_sender(_: object, abort: Abort) -> Failure:
    return Failure(abort.failure.code, abort.failure.message, abort.sender)


_DEFAULT_DEADLINES = Deadlines()


def deadlines_of(terms: Terms) -> Deadlines:
    return terms.deadlines or _DEFAULT_DEADLINES
