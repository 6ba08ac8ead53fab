"""The hold machine, which decides when one side of a room may reuse its blocks.

A room opens its hold with `Held`, and the blocks are releasable once the hold is `released`. If the room knows that
nothing can touch the blocks, as after a success, it sends `Release`. If it fails while a write is still possible, it
sends `Recall`, and the hold asks for proof until it has some. The transport determines which `Proof` counts.

A hold never fails, and may outlive its room. Time and silence prove nothing, since a slow writer can still write. So a
deadline never frees blocks: it only moves the hold on to `fencing` or `quarantined`.

States:
    held: The room is using the blocks.
    draining: The room has failed, and the hold is asking for proof.
    fencing: The writers did not drain within `drain_s`, so the local transport is cutting them off.
    quarantined: Proof is overdue, and `Node.quarantined` lists the blocks. Late proof still releases them.
    released: The blocks may be reused.
"""

from collections.abc import Iterator
from typing import Literal

from ...events.event import Event
from .. import NEW, NO_DEADLINE, STAY, Data, Effect, Entity, Expired, Send, State, edge, ignore, replace
from ..machine import BuiltInMachine, Machine
from ..peer.machine import PeerDied
from .protocol import Abort, CancelWrites, Drained, Fence, Revoke

HELD, DRAINING, FENCING, QUARANTINED, RELEASED = "held", "draining", "fencing", "quarantined", "released"

Proof = Literal["writes_ended", "fence", "drain", "drain_or_fence"]
"""The kind of proof that frees the blocks of a failed room.

- `writes_ended`, for a sender's blocks. The hold emits `CancelWrites`. Once the transport has reported the end of
  every write, the sender's room sends `Release`.
- `fence`, for a receiver whose own transport copies the bytes in. The hold emits `Revoke`, and the
  transport answers `Fenced`. Nothing else counts, since bytes may sit in a buffer after the writer has drained or died.
- `drain`, for a receiver whose memory the senders write directly. The hold re-sends `Abort` until each writer has
  answered `Drained` or has been declared dead (`PeerDied`).
- `drain_or_fence`, as `drain`, but after `drain_s` the hold emits `Fence`, and the local transport cuts off the
  remaining writers and answers `Fenced`. This is the last resort, because it disturbs those writers' other rooms.
"""


class Held(Event):
    """From the room: it has opened, so its blocks are in use from now on."""

    _skip_validation = True

    room: str
    """The room's key."""
    ticket: int
    """The ticket of this side of the room."""
    proof: Proof
    """What frees the blocks if the room fails."""
    drain_s: float
    """How many seconds the hold waits in `draining`, and again in `fencing`."""


class Release(Event):
    """From the room: nothing will touch the blocks again, so no further proof is needed."""

    _skip_validation = True

    because: str
    """The reason, for people who read the log."""


class Recall(Event, omit_defaults=True):
    """From the room: it has failed while a write could still touch its blocks."""

    writers: tuple[str, ...] = ()
    """The sending peers that may still write to the blocks. Empty on the sending side."""
    abort: Abort | None = None
    """The message to re-send to the writers until they drain."""


class Fenced(Event):
    """From the local transport: no more bytes can land under the hold's ticket."""


class CheckDeaths(Effect):
    """Asks the node to send the hold a `PeerDied` for each writer that was declared dead before the recall."""

    hold: str
    """The hold's key."""
    writers: tuple[str, ...]


class HoldData(Data, omit_defaults=True):
    """What a hold remembers."""

    room: str = ""
    """The room's key."""
    ticket: int = 0
    """The ticket of this side of the room."""
    proof: Proof = "fence"
    """What frees the blocks if the room fails."""
    drain_s: float = 0.0
    """How many seconds the hold waits in `draining`, and again in `fencing`."""
    writers: tuple[str, ...] = ()
    """The peers that may still write to the blocks. Set by `Recall`."""
    drained: tuple[str, ...] = ()
    """The peers that have drained or died, including any that drained before the recall."""
    abort: Abort | None = None
    """The message to re-send to `writers`."""

    def open(self, event: Held) -> "HoldData":
        return HoldData(event.room, event.ticket, event.proof, event.drain_s)

    def recall(self, event: Recall) -> "HoldData":
        return replace(self, writers=tuple(w for w in event.writers if w not in self.drained), abort=event.abort)

    def remove_writer(self, event: Drained | PeerDied) -> "HoldData":
        peer = event.sender if isinstance(event, Drained) else event.peer
        drained = self.drained if peer in self.drained else (*self.drained, peer)
        return replace(self, writers=tuple(w for w in self.writers if w != peer), drained=drained)

    def needs_local_proof(self, _: object = None) -> bool:
        """Return whether only this node's transport can give proof, so that a peer's drain or death does not count."""
        return self.proof in ("writes_ended", "fence")

    def can_fence(self, _: Expired) -> bool:
        return self.proof == "drain_or_fence"

    def lacks_proof(self) -> bool:
        return self.needs_local_proof() or bool(self.writers)


def _ask_for_proof(hold: Entity[HoldData]) -> Iterator[Effect]:
    """Yield the effects that lead to this hold's kind of proof. They are repeated until the proof comes."""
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


def _revoke_grant(hold: Entity[HoldData]) -> tuple[Effect, ...]:
    """Let a receiver's transport forget the released destination. A sender has granted nothing."""
    return () if hold.data.proof == "writes_ended" else (Revoke(hold.data.ticket),)


def _state_after_recall(hold: HoldData) -> str:
    return DRAINING if hold.lacks_proof() else RELEASED


def _state_after_proof(hold: HoldData) -> str:
    return STAY if hold.lacks_proof() else RELEASED


def _drain_timeout(hold: Entity[HoldData]) -> float:
    return hold.data.drain_s


_RECALLED = (DRAINING, FENCING, QUARANTINED)
_PROOF = "proof that nothing can still touch its blocks"
_LOCAL_ONLY = "only our own transport can give proof"

HOLD: Machine[HoldData] = BuiltInMachine(
    "hold",
    data=HoldData,
    states=[
        State(HELD, rank=0, deadline=NO_DEADLINE, waits_for="its room to end"),
        State(DRAINING, rank=1, deadline=_drain_timeout, owes=_ask_for_proof, waits_for=_PROOF),
        State(FENCING, rank=2, deadline=_drain_timeout, owes=_ask_for_proof, waits_for="its writers to be cut off"),
        State(QUARANTINED, rank=3, deadline=NO_DEADLINE, owes=_ask_for_proof, waits_for=_PROOF),
        State(RELEASED, final=True, tombstone=False, entered=_revoke_grant),
    ],
    edges=[
        edge(NEW, Held, HELD, apply=HoldData.open),
        # Only a sender releases after a recall, and a sender's hold never fences.
        edge((HELD, DRAINING, QUARANTINED), Release, RELEASED),
        edge(
            HELD, Recall, (DRAINING, RELEASED), apply=HoldData.recall, choose=_state_after_recall, react=_check_deaths
        ),
        edge(DRAINING, Expired, FENCING, when=HoldData.can_fence),
        edge((DRAINING, FENCING), Expired, QUARANTINED),
        edge(_RECALLED, Fenced, RELEASED),
        ignore((HELD, *_RECALLED), Drained, _LOCAL_ONLY, when=HoldData.needs_local_proof),
        ignore(_RECALLED, PeerDied, _LOCAL_ONLY, when=HoldData.needs_local_proof),
        # A sender's `Drained` can overtake its `Abort`, and so arrive before the room here has failed.
        edge(HELD, Drained, STAY, apply=HoldData.remove_writer),
        edge(_RECALLED, Drained, (STAY, RELEASED), apply=HoldData.remove_writer, choose=_state_after_proof),
        edge(_RECALLED, PeerDied, (STAY, RELEASED), apply=HoldData.remove_writer, choose=_state_after_proof),
    ],
    can_fail=False,
    watched_peers=lambda hold: hold.data.writers,
    survives_restart=False,
)
