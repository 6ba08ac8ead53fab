"""The messages between a barrier's leader and its members."""

from typing import Annotated

from msgspec import Meta

from ...events.event import Event, Failure, Message

LEADER_MACHINE, MEMBER_MACHINE = "barrier_leader", "barrier_member"

Seconds = Annotated[float, Meta(gt=0)]


def barrier_id(name: str, generation: int) -> str:
    return f"{name}@{generation}"


class Knock(Message, omit_defaults=True):
    """From a member to the leader's node: asks for the current opening of a barrier.

    It changes no entity, so a `Knock` from a process that has since died does no harm.
    """

    seat: str
    """The key of the member's entity, to which the answer goes."""


class Opened(Message, omit_defaults=True):
    """From the leader's node to a member: the barrier is open."""

    barrier: str
    """The key of the leader's entity for this opening."""
    patience_s: Seconds
    """The leader's timeout, which from now on is how long the member may go without progress."""


class FromMember(Message, omit_defaults=True):
    """A message from a member to the leader's entity."""

    member: str
    """The member's name."""
    seat: str
    """The key of the member's entity."""


class Report(FromMember):
    """From a member to the leader: the member joins, or has arrived. A repeat also asks for the outcome."""

    data: bytes | None = None
    """The member's data, from its arrival until the leader acknowledges the data. Otherwise None."""


class Seated(Message, omit_defaults=True):
    """From the leader to a member: acknowledges a `Report`."""

    arrived: bool
    """Whether that `Report` carried the member's data."""


class RollCall(Message, omit_defaults=True):
    """From the leader to a member: all members have arrived, so confirm that you are still alive."""


class Here(FromMember):
    """From a member to the leader: the answer to `RollCall`."""


class Withdraw(FromMember):
    """From a member to the leader: the member has failed, which fails the barrier."""

    failure: Failure
    """Why the member failed."""


class Released(Message, omit_defaults=True):
    """From the leader to a member: the barrier has been passed."""

    data: bytes
    """The leader's data."""


class Broken(Message, omit_defaults=True):
    """From the leader to a member: the barrier has failed, or has refused this member."""

    failure: Failure
    """The cause."""
    missing: tuple[str, ...] = ()
    """The members that were lost or had not arrived."""


class Progress(Event, omit_defaults=True):
    """From the user, on either side: it is still making progress, so its deadline starts again."""

    note: str = ""
    """What the user is doing. A member quotes it if its deadline passes later."""
