"""The direct path: what modelled engines and clients run on in place of nodes, when nothing can go wrong.

Routing, the ledger of load, the cache's directory and the links are the same objects as on the full path. Rooms,
assignments and messages are replaced by calls that the scheduler makes after the network's latency. Only the messages
of a successful request are kept, in the order in which the protocol sends them, so every request gets the same result.
Whatever else would happen, such as a deadline, raises `NeedsProtocolError`.

- `network.py`: the latency and the links, and a loop's way to wait.
- `coordinator.py`: routes requests, and follows their attempts.
- `workers.py`: a worker, its assignments and their rooms.
- `tiers.py`: a cache with host and disk tiers.
- `platform.py`: gives an engine all of these.

This package may import the top of `sim`, its `engines`, and the layers below `sim`.
"""

from .coordinator import DirectCoordinator
from .network import NeedsProtocolError, Network
from .platform import DirectPlatform

__all__ = ["DirectCoordinator", "DirectPlatform", "NeedsProtocolError", "Network"]
