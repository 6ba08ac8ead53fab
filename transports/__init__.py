"""What moves: the control channel and the data-plane plugins. What is exported is for choosing or writing a plugin."""

from .address import Site
from .copying import land_write, pack_write
from .direct import describe_targets, plan_write
from .memory import Memory
from .mooncake import MooncakeTransport
from .plugin import REVOKED, Listener, Target, Transport, UnavailableError, WriteOrder
from .rdma import RdmaTransport

__all__ = [
    "REVOKED",
    "Listener",
    "Memory",
    "MooncakeTransport",
    "RdmaTransport",
    "Site",
    "Target",
    "Transport",
    "UnavailableError",
    "WriteOrder",
    "describe_targets",
    "land_write",
    "pack_write",
    "plan_write",
]
