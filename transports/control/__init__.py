"""The control channel over ZMQ: one inbox, and a bounded outbox for each peer.

With a secret, connections use CURVE, with one key pair that every node derives from the secret.

- `inbox.py`: the listening socket, which authenticates peers and receives their messages.
- `outboxes.py`: sending. It keeps the limits that all peers share.
- `outbox.py`: one peer's queue (`backlog.py`) and its one connection (`dial.py`).
- `probes.py`: checks of whether a silent peer is only busy.
- `descriptors.py`: the budget of file descriptors.
- `connection.py`: the keys, socket options and monitors that the others share.

This package imports only `events` and `transports.address`.
"""
