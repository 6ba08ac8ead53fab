"""The objects that users hold: nodes, rooms, workers, routers, the coordinator, barriers, groups and caches.

- `node.py` assembles a node from the core and the services that `services.py` lists, with the settings in `options.py`.
- `node_calls/` has most of a node's public methods.
- `core/` runs the engine, the log and the messages, and knows no protocol. `handles/` has the base classes of handles.
- `rooms/`, `serving/` and `groups/` each have one protocol's service and handles. `cache/` is built on those.
- `user_machines.py` runs the work of users' own machines, and `entity_wait.py` waits for their entities.
- `follower.py` is the handle of a follower of the log, and `metrics.py` the collector for Prometheus.

It may import `fsm/`, `transports/` and `events/`.
"""

from ..fsm.engine import ConflictError
from ..fsm.group.protocol import RankFailure
from ..fsm.peer.liveness import Timeouts
from ..fsm.room.protocol import Deadlines
from ..fsm.room.status import Status
from ..fsm.serving.policies import Candidate, Demand, kv_affinity
from ..fsm.serving.unlogged_messages import WorkerInfo
from ..fsm.serving.worker_protocol import Device, Endpoint, Role
from .cache.cache_worker import CacheWorker
from .cache.hashing import block_hashes
from .cache.lease import Lease
from .cache.tiered_cache import TieredCache
from .follower import Follower
from .groups.barrier import BarrierError, BarrierLeader, BarrierMember
from .groups.group import WorkerGroup
from .groups.leader import WorkerError
from .groups.rank import serve_commands
from .metrics import Metrics
from .node import Node
from .rooms.agreement import Agreement
from .rooms.allocator import BlockAllocator
from .rooms.pool import Pool, QuarantineError
from .rooms.room import Receiver, Room, RoomExistsError, Sender, TransferError
from .rooms.shard import Shard
from .serving.assignment import Assignment
from .serving.attempt import Attempt
from .serving.coordinator import Coordinator
from .serving.receipt import Receipt
from .serving.request import Request, RequestError
from .serving.router import Router
from .serving.worker import Worker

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
    "ConflictError",
    "Coordinator",
    "Deadlines",
    "Demand",
    "Device",
    "Endpoint",
    "Follower",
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
    "Role",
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
