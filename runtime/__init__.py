"""What users hold: nodes and their rooms, workers, and the coordinator."""

from ..fsm.peer.liveness import Timeouts
from ..fsm.room.protocol import Deadlines
from ..fsm.room.status import Status
from .agreement import Agreement
from .allocator import BlockAllocator
from .coordinator import Coordinator, Request, RequestError
from .node import Node
from .pool import Pool, QuarantineError, Shard
from .room import Receiver, Room, RoomExistsError, Sender, TransferError
from .worker import Assignment, Worker

__all__ = [
    "Agreement",
    "Assignment",
    "BlockAllocator",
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
    "Shard",
    "Status",
    "Timeouts",
    "TransferError",
    "Worker",
]
