"""One-sided writes on reliable queue pairs: one for each peer incarnation and direction.

    writer                          receiver
    Hello(epoch) ----------------->             over the control channel, until it is answered
           <----------------------- Welcome     in place of that peer's earlier queue pair; says which grants hold
           ======================>              the writes of those grants

The receiver fences a writer by breaking its queue pair. The writer's next write then fails, and it says Hello
under a higher epoch. There it posts again whatever was unconfirmed, except under the grants that have ended.
"""

from .transport import RdmaTransport

__all__ = ["RdmaTransport"]
