"""What users hold: nodes and their rooms, workers, routers and the coordinator."""

from ..fsm.peer.liveness import Timeouts
from ..fsm.request.policies import Candidate, Demand, kv_affinity
from ..fsm.room.protocol import Deadlines
from ..fsm.room.status import Status
from ..fsm.worker.hints import WorkerInfo
from ..fsm.worker.protocol import Device, Endpoint
from .agreement import Agreement
from .allocator import BlockAllocator
from .assignment import Assignment
from .coordinator import Coordinator
from .node import Node
from .pool import Pool, QuarantineError, Shard
from .request import Attempt, Receipt, Request, RequestError
from .room import Receiver, Room, RoomExistsError, Sender, TransferError
from .router import Router
from .worker import Worker

__all__ = [
    "Agreement",
    "Assignment",
    "Attempt",
    "BlockAllocator",
    "Candidate",
    "Coordinator",
    "Deadlines",
    "Demand",
    "Device",
    "Endpoint",
    "Node",
    "Pool",
    "QuarantineError",
    "Receipt",
    "Receiver",
    "Request",
    "RequestError",
    "Room",
    "RoomExistsError",
    "Router",
    "Sender",
    "Shard",
    "Status",
    "Timeouts",
    "TransferError",
    "Worker",
    "WorkerInfo",
    "kv_affinity",
]
