"""What a router and its coordinator say to each other. An embedded router makes the same calls, with no sender."""

from typing import Literal

from ...events.event import Failure, Message
from .worker_protocol import Endpoint, Role, Task

Outcome = Literal["applied", "repeat", "unknown"]
RequestState = Literal["queued", "running", "backing_off", "streaming", "done", "failed"]


class Book(Message):
    request: str
    """The request's key, which no other router and no later use of its id shares."""
    task: Task


class Withdraw(Message):
    failure: Failure


class Standing(Message):
    """All that a router has to know of a request, so that only the latest one has to arrive."""

    version: int
    state: RequestState
    attempts: int = 0
    attempt: str | None = None
    endpoints: tuple[Endpoint, ...] = ()
    failure: Failure | None = None
    result: bytes = b""


class StandingSeen(Message):
    version: int


class Release(Message):
    _skip_validation = True
    role: Role
    tokens: bool = True
    kv: bool = True


class Delivered(Message):
    """Output of this attempt has reached the client."""

    _skip_validation = True


class Complete(Message):
    _skip_validation = True
    result: bytes = b""


class Abandon(Message):
    failure: Failure
    role: Role | None = None
    """The one at fault, if the router knows."""
    retry: bool = True


Call = Release | Delivered | Complete | Abandon
"""What a router says about an attempt."""


class Answer(Message):
    outcome: Outcome


def call_id(attempt: str, call: Call) -> str:
    """Follows from what the call does, so every copy of it has the same one."""
    if isinstance(call, Release):
        return f"{attempt}/release-{call.role}{'-tokens' * call.tokens}{'-kv' * call.kv}"
    return f"{attempt}/{type(call).__name__.lower()}"
