"""One incarnation of a simulated node, as the simulated networks see it."""

from ..events.peers import peer_id
from ..fsm.room.sharding import RankLayout
from ..runtime.core.driver import DriverCallbacks
from .scheduler import Process


class NodeProcess(Process):
    """A simulated process that runs a node. `name` is what faults call it."""

    callbacks: DriverCallbacks
    """The node's side of the driver, from the moment that the node listens."""

    def __init__(self, name: str, stream: str, incarnation: int, address: str, layout: RankLayout) -> None:
        super().__init__(name)
        self.stream = stream
        """The name of its node and of its log. This differs from `name` only for a standby."""
        self.incarnation = incarnation
        self.address = address
        self.layout = layout
        self.peer = peer_id(stream, incarnation, address)
