"""What the coordinator's `worker` and `router` machines share: accepting a registration, and ending it.

A *member* is a worker or a remote router.
"""

from collections.abc import Callable, Iterator
from typing import Any, Self

from ...events.event import Event, Failure, Message
from .. import Data, Effect, Entity, Fail, Send, Submit, replace
from ..peer.machine import PeerGone, PeerSilent
from .worker_protocol import NOT_REGISTERED, Dismiss, Register, Welcome

STOPPED = "stopped"
NOTIFY_DROPPED_S = 3600
"""How long the coordinator keeps notifying a silent member that it was dropped."""

_ENDED = Failure(NOT_REGISTERED, "its registration has ended")


class MembershipData(Data, omit_defaults=True):
    """The data of a `router` entity, and the base of a `worker` entity's data."""

    peer: str = ""
    """The peer id of the member's node."""
    must_be_told: bool = False
    """Whether `Dismiss` is still owed. A member that was dropped for silence may wake without knowing that."""

    def dropped(self, event: PeerGone | PeerSilent) -> Self:
        return replace(self, must_be_told=event.failure.code in ("peer_retired", "peer_silent"))

    def stop_notifying(self, _: Event) -> Self:
        return replace(self, must_be_told=False)


def welcome(member: Entity[Any], event: Register) -> Iterator[Effect]:
    """Confirm a registration."""
    yield Send(event.sender, "registration", member.key, Welcome())


def accept_registration(machine: str) -> Callable[[Entity[Any], Register], Iterator[Effect]]:
    """Return the reaction to a new `Register`: confirm it, and fail the registration that it replaces."""

    def accept(member: Entity[Any], event: Register) -> Iterator[Effect]:
        yield from welcome(member, event)
        if event.replaces is not None:
            yield Submit(machine, event.replaces, Fail(Failure("replaced", "it registered anew", event.sender)))

    return accept


def dismiss(member: Entity[Any], event: Message) -> Iterator[Effect]:
    """Reply to a message that its sender's registration has ended."""
    yield Send(event.sender, "registration", member.key, Dismiss(member.failure or _ENDED))


def notify_dropped(member: Entity[Any]) -> Iterator[Effect]:
    """Send `Dismiss` to a member that was dropped for silence."""
    if member.data.must_be_told and member.failure is not None:
        yield Send(member.data.peer, "registration", member.key, Dismiss(member.failure))
