"""The `nixl` transport: one-sided writes by NIXL and its UCX backend.

- `transport.py`: the plugin that a node calls, and its thread.
- `paths.py`: which cards and sockets UCX may use.
- `agent.py`: the calls of NIXL.
- `peer.py`: the connection and the writes to one receiver.
- `protocol.py`: the grant, and the messages that set a connection up.

This package imports only `events` and the modules at the top of `transports`.
"""

from .transport import NixlTransport

__all__ = ["NixlTransport"]
