"""What users hold: nodes and their rooms, workers, routers, the coordinator, barriers, groups and caches."""

from ..fsm.group.protocol import RankFailure
from ..fsm.peer.liveness import Timeouts
from ..fsm.request.policies import Candidate, Demand, kv_affinity
from ..fsm.room.protocol import Deadlines
from ..fsm.room.status import Status
from ..fsm.worker.hints import WorkerInfo
from ..fsm.worker.protocol import Device, Endpoint
from .agreement import Agreement
from .allocator import BlockAllocator
from .assignment import Assignment
from .barrier import BarrierError, BarrierLeader, BarrierMember
from .cache_worker import CacheWorker
from .commander import WorkerError
from .coordinator import Coordinator
from .group import WorkerGroup
from .hashing import block_hashes
from .lease import Lease
from .metrics import Metrics
from .node import Node
from .pool import Pool, QuarantineError, Shard
from .rank import serve_commands
from .request import Attempt, Receipt, Request, RequestError
from .room import Receiver, Room, RoomExistsError, Sender, TransferError
from .router import Router
from .tiered_cache import TieredCache
from .worker import Worker

__all__ = [
    "Agreement",
    "Assignment",
    "Attempt",
    "BarrierError",
    "BarrierLeader",
    "BarrierMember",
    "BlockAllocator",
    "CacheWorker",
    "Candidate",
    "Coordinator",
    "Deadlines",
    "Demand",
    "Device",
    "Endpoint",
    "Lease",
    "Metrics",
    "Node",
    "Pool",
    "QuarantineError",
    "RankFailure",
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
    "TieredCache",
    "Timeouts",
    "TransferError",
    "Worker",
    "WorkerError",
    "WorkerGroup",
    "WorkerInfo",
    "block_hashes",
    "kv_affinity",
    "serve_commands",
]
