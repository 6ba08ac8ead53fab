"""What a coordinator's workers and routers have in common: being welcomed, and being told that it is over."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from msgspec.structs import replace

from ...events.event import Event, Failure, Message
from ..effects import Send, Submit
from ..peer.machine import PeerGone, PeerSilent
from ..table import Data, Effect, Entity, Fail
from .worker_protocol import NOT_REGISTERED, Dismiss, Register, Welcome

STOPPED = "stopped"
TELL_DROPPED_S = 3600

_ENDED = Failure(NOT_REGISTERED, "its registration has ended")


class MembershipData(Data):
    peer: str = ""
    must_be_told: bool = False
    """It was dropped for silence, and may wake believing that it is still registered."""

    def dropped(self, event: PeerGone | PeerSilent) -> Self:
        return replace(self, must_be_told=event.failure.code in ("peer_retired", "peer_silent"))

    def told(self, _: Event) -> Self:
        return replace(self, must_be_told=False)


def welcome(member: Entity[Any], event: Register) -> Iterator[Effect]:
    yield Send(event.sender, "registration", member.key, Welcome())


def admit_to(machine: str) -> Callable[[Entity[Any], Register], Iterator[Effect]]:
    def admit(member: Entity[Any], event: Register) -> Iterator[Effect]:
        yield from welcome(member, event)
        if event.replaces is not None:
            yield Submit(machine, event.replaces, Fail(Failure("replaced", "it registered anew", event.sender)))

    return admit


def dismiss(member: Entity[Any], event: Message) -> Iterator[Effect]:
    yield Send(event.sender, "registration", member.key, Dismiss(member.failure or _ENDED))


def tell_dropped(member: Entity[Any]) -> Iterator[Effect]:
    if member.data.must_be_told and member.failure is not None:
        yield Send(member.data.peer, "registration", member.key, Dismiss(member.failure))
