"""The hold on one side's blocks. It never fails, outlives its room, and ends only on proof."""

from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from ...events.event import Event
from ..effects import Send
from ..machine import BuiltInMachine, Machine
from ..peer.machine import PeerDied
from ..table import NEW, NO_DEADLINE, STAY, Data, Effect, Entity, Expired, State, edge, ignore
from .protocol import Abort, CancelWrites, Drained, Fence, Revoke

HELD, DRAINING, FENCING, QUARANTINED, RELEASED = "held", "draining", "fencing", "quarantined", "released"

Proof = Literal["writes_ended", "fence", "drain", "drain_or_fence"]
"""What frees the blocks of a failed room.

- `writes_ended`: source blocks, once our own transport has reported every write.
- `fence`: destination blocks, once our own transport has revoked their ticket. Where the receiver
  copies, bytes may sit in a buffer after the writer has drained or died, so nothing else counts.
- `drain`: destination blocks that a peer writes directly, once each writer has drained or is dead.
- `drain_or_fence`: the same, or once our own transport has cut those writers off. That disturbs their other
  rooms, so it comes only after a drain has gone unanswered.
"""


class Held(Event):
    _skip_validation = True

    room: str
    ticket: int
    proof: Proof
    drain_s: float


class Release(Event):
    """The room itself knows that nothing will touch the blocks again."""

    _skip_validation = True

    because: str


class Recall(Event):
    """The room failed while its blocks could still be touched."""

    writers: tuple[str, ...] = ()
    abort: Abort | None = None
    """What to tell the writers until they drain."""


class Fenced(Event):
    pass


class CheckDeaths(Effect):
    """Tells this hold of the writers that were declared dead before it was recalled."""

    hold: str
    writers: tuple[str, ...]


class HoldData(Data):
    room: str = ""
    ticket: int = 0
    proof: Proof = "fence"
    drain_s: float = 0.0
    writers: tuple[str, ...] = ()
    """Those who may still write."""
    drained: tuple[str, ...] = ()
    abort: Abort | None = None

    def opened(self, event: Held) -> "HoldData":
        return HoldData(event.room, event.ticket, event.proof, event.drain_s)

    def recalled(self, event: Recall) -> "HoldData":
        return replace(self, writers=tuple(w for w in event.writers if w not in self.drained), abort=event.abort)

    def without_writer(self, event: Drained | PeerDied) -> "HoldData":
        peer = event.sender if isinstance(event, Drained) else event.peer
        drained = self.drained if peer in self.drained else (*self.drained, peer)
        return replace(self, writers=tuple(w for w in self.writers if w != peer), drained=drained)

    def needs_local_proof(self, _: object = None) -> bool:
        return self.proof in ("writes_ended", "fence")

    def can_cut_off(self, _: Expired) -> bool:
        return self.proof == "drain_or_fence"

    def lacks_proof(self) -> bool:
        return self.needs_local_proof() or bool(self.writers)


def _ask_for_proof(hold: Entity[HoldData]) -> Iterator[Effect]:
    data = hold.data
    if data.proof == "writes_ended":
        yield CancelWrites(data.ticket)
    elif data.proof == "fence":
        yield Revoke(data.ticket)
    elif data.proof == "drain_or_fence" and hold.state != DRAINING:
        yield Fence(data.ticket, data.writers)
    elif data.abort is not None:
        for writer in data.writers:
            yield Send(writer, "sender", data.room, data.abort)


def _check_deaths(hold: Entity[HoldData], _: Recall) -> Iterator[Effect]:
    if hold.data.writers and not hold.data.needs_local_proof():
        yield CheckDeaths(hold.key, hold.data.writers)


def _tidy_up(hold: Entity[HoldData]) -> tuple[Effect, ...]:
    return () if hold.data.proof == "writes_ended" else (Revoke(hold.data.ticket),)


def _after_recall(hold: HoldData) -> str:
    return DRAINING if hold.lacks_proof() else RELEASED


def _after_proof(hold: HoldData) -> str:
    return STAY if hold.lacks_proof() else RELEASED


def _patience(hold: Entity[HoldData]) -> float:
    return hold.data.drain_s


_RECALLED = (DRAINING, FENCING, QUARANTINED)
_PROOF = "proof that nothing can still touch its blocks"
_LOCAL_ONLY = "only our own transport can give proof"

HOLD: Machine[HoldData] = BuiltInMachine(
    "hold",
    data=HoldData,
    states=[
        State(HELD, rank=0, deadline=NO_DEADLINE, waits_for="its room to end"),
        State(DRAINING, rank=1, deadline=_patience, owes=_ask_for_proof, waits_for=_PROOF),
        State(FENCING, rank=2, deadline=_patience, owes=_ask_for_proof, waits_for="its writers to be cut off"),
        State(QUARANTINED, rank=3, deadline=NO_DEADLINE, owes=_ask_for_proof, waits_for=_PROOF),
        State(RELEASED, final=True, tombstone=False, entered=_tidy_up),
    ],
    edges=[
        edge(NEW, Held, HELD, apply=HoldData.opened),
        edge((HELD, *_RECALLED), Release, RELEASED),
        edge(HELD, Recall, (DRAINING, RELEASED), apply=HoldData.recalled, choose=_after_recall, react=_check_deaths),
        edge(DRAINING, Expired, FENCING, when=HoldData.can_cut_off),
        edge((DRAINING, FENCING), Expired, QUARANTINED),
        edge(_RECALLED, Fenced, RELEASED),
        ignore((HELD, *_RECALLED), Drained, _LOCAL_ONLY, when=HoldData.needs_local_proof),
        ignore(_RECALLED, PeerDied, _LOCAL_ONLY, when=HoldData.needs_local_proof),
        # A drain can overtake the abort that it follows.
        edge(HELD, Drained, STAY, apply=HoldData.without_writer),
        edge(_RECALLED, Drained, (STAY, RELEASED), apply=HoldData.without_writer, choose=_after_proof),
        edge(_RECALLED, PeerDied, (STAY, RELEASED), apply=HoldData.without_writer, choose=_after_proof),
    ],
    can_fail=False,
    watched_peers=lambda hold: hold.data.writers,
    survives_restart=False,
)
