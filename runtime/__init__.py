"""What users hold: nodes and their rooms, workers, and the coordinator."""

from ..fsm.peer.liveness import Timeouts
from ..fsm.room.protocol import Deadlines
from ..transports.pool import Pool
from .coordinator import Coordinator, Request, RequestError
from .node import Node, QuarantineError
from .room import Receiver, Room, RoomExistsError, Sender, Status, TransferError
from .worker import Assignment, Worker

__all__ = [
    "Assignment",
    "Coordinator",
    "Deadlines",
    "Node",
    "Pool",
    "QuarantineError",
    "Receiver",
    "Request",
    "RequestError",
    "Room",
    "RoomExistsError",
    "Sender",
    "Status",
    "Timeouts",
    "TransferError",
    "Worker",
]
