"""A room's state, as its owner sees it."""

from enum import IntEnum

from ..table import FAILED
from . import protocol, sender_data


class Status(IntEnum):
    """`FAILED` is lowest, so that the minimum over ranks is the group's status."""

    FAILED = 0
    BOOTSTRAPPING = 1
    BOOTSTRAPPED = 2
    WAITING_FOR_INPUT = 3
    TRANSFERRING = 4
    SUCCESS = 5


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
SETTLED = (Status.FAILED, Status.SUCCESS)
