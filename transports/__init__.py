"""Everything that moves bytes: the control channel, the data-plane plugins, tier copies and discovery.

The exported names are for choosing a transport or writing one.

- `plugin.py`: the interface between a node and a data-plane plugin.
- `tcp/`, `rdma/`, `nixl/`, `mooncake.py`: the built-in plugins.
- `write_queue.py`, `pinning.py`: the order of writes and the registering of memory, which several plugins share.
- `devices.py`, `topology.py`, `traffic.py`: the host's RDMA ports, the one nearest a GPU, and what each has carried.
- `copying.py`, `direct.py`: helpers for plugins whose receiver copies, and for those that write one-sidedly.
- `tensors.py`, `memory.py`, `cuda_memory.py`, `plan.py`: registered pools, and the addresses of their blocks.
- `tiers.py`: the host and disk storage of a tiered cache.
- `control/`: the ZMQ channel for control messages. `address.py` parses addresses and the settings for listening.
- `discovery/`: finding nodes by name.
- `collective.py`: an all-gather over `torch.distributed`.

Of the rest of kvratchet, this package imports only `events`.
"""

from .address import Site
from .copying import land_write, pack_write
from .direct import describe_targets, plan_write
from .memory import Memory
from .mooncake import MooncakeTransport
from .plugin import REVOKED, Listener, Target, Transport, UnavailableError, WriteOrder
from .rdma import RdmaTransport
from .tcp import TcpTransport

__all__ = [
    "REVOKED",
    "Listener",
    "Memory",
    "MooncakeTransport",
    "RdmaTransport",
    "Site",
    "Target",
    "TcpTransport",
    "Transport",
    "UnavailableError",
    "WriteOrder",
    "describe_targets",
    "land_write",
    "pack_write",
    "plan_write",
]
