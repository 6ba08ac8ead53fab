"""A room's status as its owner sees it, and the machines' states that map to each status."""

from enum import IntEnum

from ..table import FAILED
from . import protocol, sender_data


class Status(IntEnum):
    """How far one side of a room has come.

    The status only rises or becomes `FAILED`, and a poll may skip some values. `FAILED` is the lowest value, so the
    minimum over several ranks is their joint status.
    """

    FAILED = 0
    """The room has failed for good, and its `failure` has the first cause. Reuse its blocks only once `releasable`."""
    BOOTSTRAPPING = 1
    """The room is open on this side."""
    BOOTSTRAPPED = 2
    """The room is open on both sides."""
    WAITING_FOR_INPUT = 3
    """The destination is known.

    If the sender takes its source blocks only from this point on, the two pools can never wait for each other.
    """
    TRANSFERRING = 4
    """Writing has begun, and the receiver has not yet declared success."""
    SUCCESS = 5
    """Every byte and the metadata have landed.

    Until the room is closed, its owner's `abort` or its ranks' agreement can still fail it; a peer or a deadline
    cannot. The receiver's status is the one that counts: a sender that loses contact at the last moment can fail
    although the receiver succeeded.
    """


STATUS_OF = {
    FAILED: Status.FAILED,
    protocol.BOOTSTRAPPING: Status.BOOTSTRAPPING,
    protocol.BOOTSTRAPPED: Status.BOOTSTRAPPED,
    protocol.WAITING_FOR_INPUT: Status.WAITING_FOR_INPUT,
    protocol.TRANSFERRING: Status.TRANSFERRING,
    sender_data.BETWEEN_CHUNKS: Status.TRANSFERRING,
    sender_data.SENT: Status.TRANSFERRING,
    protocol.SUCCESS: Status.SUCCESS,
}
"""The status for each state of the sender and receiver machines. A parked room has no owner, so it has none."""
SETTLED = (Status.FAILED, Status.SUCCESS)
"""The statuses of a room that has ended."""
