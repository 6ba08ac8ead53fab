"""The messages between a router and its coordinator. An embedded router submits the same calls, with no `sender`."""

from typing import Literal

from ...events.event import Failure, Message
from .worker_protocol import Count, Endpoint, Role, Task

Outcome = Literal["applied", "repeat", "unknown"]
"""What a call did: it took effect, nothing was left for it to do, or its attempt or role is not known."""
RequestState = Literal["queued", "running", "backing_off", "streaming", "done", "failed"]


class Book(Message, omit_defaults=True):
    """From a remote router: submits a request."""

    request: str
    """The request's key, which no other router and no later use of its id shares."""
    task: Task
    """What the request asks for."""


class Withdraw(Message, omit_defaults=True):
    """From a remote router: cancels a request."""

    failure: Failure
    """The failure that the request is to end with."""


class Standing(Message, omit_defaults=True):
    """To a remote router: a request's current state. It is complete, so only the latest one has to arrive."""

    version: int
    """The sequence number of the request's latest change, which orders these messages."""
    state: RequestState
    """The request's state."""
    attempts: int = 0
    """The number of attempts so far."""
    attempt: str | None = None
    """The key of the attempt that is under way or that gave the result, if any."""
    endpoints: tuple[Endpoint, ...] = ()
    """The workers of that attempt, in the order in which they run."""
    failure: Failure | None = None
    """The cause, if the request has failed."""
    result: bytes = b""
    """The result, if the request is done."""


class StandingSeen(Message, omit_defaults=True):
    """From a remote router: acknowledges a `Standing`."""

    version: int
    """The version of that `Standing`."""


class Release(Message, omit_defaults=True):
    """From a router: frees one role's reservation, or a part of it."""

    _skip_validation = True
    role: Role
    """The role whose reservation is freed."""
    tokens: bool = True
    """Whether to free the tokens to compute."""
    kv: bool = True
    """Whether to free the KV."""


class Delivered(Message, omit_defaults=True):
    """From a router: output of this attempt has reached the client."""

    _skip_validation = True


class Complete(Message, omit_defaults=True):
    """From a router: the attempt has succeeded."""

    _skip_validation = True
    result: bytes = b""
    """The request's result."""
    output_tokens: Count | None = None
    """How many tokens the attempt has really generated, if the router knows."""


class Abandon(Message, omit_defaults=True):
    """From a router: the attempt has failed."""

    failure: Failure
    """The cause."""
    role: Role | None = None
    """The role at fault, if the router knows it."""
    retry: bool = True
    """Whether the request may be tried again."""


Call = Release | Delivered | Complete | Abandon
"""The messages that a router sends about an attempt."""


class Answer(Message, omit_defaults=True):
    """To a remote router: answers a call."""

    outcome: Outcome
    """What the call did."""


def call_id(attempt: str, call: Call) -> str:
    """Return the key of a call's `router_call` entity. It follows from the call's effect, so repeats share it."""
    if isinstance(call, Release):
        return f"{attempt}/release-{call.role}{'-tokens' * call.tokens}{'-kv' * call.kv}"
    return f"{attempt}/{type(call).__name__.lower()}"
