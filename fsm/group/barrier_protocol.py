"""What a barrier's leader and its members say to each other."""

from typing import Annotated

from msgspec import Meta

from ...events.event import Event, Failure, Message

LEADER_MACHINE, MEMBER_MACHINE = "barrier_leader", "barrier_member"

Seconds = Annotated[float, Meta(gt=0)]


def barrier_id(name: str, generation: int) -> str:
    return f"{name}@{generation}"


class Knock(Message):
    """For the leader's node. It changes nothing there, so one from a process that has since died does no harm."""

    seat: str
    """The key of the member's entity."""


class Opened(Message):
    barrier: str
    patience_s: Seconds


class Report(Message):
    member: str
    seat: str
    data: bytes | None = None
    """From its arrival until the leader is known to have it."""


class Seated(Message):
    arrived: bool


class RollCall(Message):
    pass


class Here(Message):
    member: str
    seat: str


class Withdraw(Message):
    member: str
    seat: str
    failure: Failure


class Released(Message):
    data: bytes


class Broken(Message):
    """The barrier has failed, or has no place for this member."""

    failure: Failure
    missing: tuple[str, ...] = ()


class Progress(Event):
    """On either side: its user is slow, not stuck."""

    note: str = ""


FromMember = Report | Here | Withdraw
