"""The `rdma` transport: one-sided writes on reliable queue pairs, one for each peer incarnation and direction.

The two sides connect over the control channel::

    writer                    receiver
    Hello(epoch) ----------->             repeated until it is answered
           <----------------- Welcome     replaces the writer's earlier queue pair, and lists the open grants
           ================>              RDMA writes under those grants

The receiver fences a writer by breaking its queue pair. The writer's next write then fails, and it sends a Hello with a
higher epoch. On the new queue pair it posts all unconfirmed pieces again, except those of ended grants.

- `transport.py`: the plugin that a node calls.
- `inbound.py`, `outbound.py`: the receiving and the sending half.
- `protocol.py`: the grant and the handshake's messages.
- `loop.py`: the thread on which both halves run.
- `verbs.py`: all calls to pyverbs, which is imported only when the plugin starts.

This package imports only `events` and the modules at the top of `transports`.
"""

from .transport import RdmaTransport

__all__ = ["RdmaTransport"]
