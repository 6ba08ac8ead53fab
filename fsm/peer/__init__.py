"""Tracks which peers are alive, and notifies the entities that depend on a peer when it is not.

- `liveness.py` counts heartbeats and decides when a peer is suspect. It also has `Timeouts`.
- `machine.py` is the machine of a peer that is in trouble, with the events that its dependants get.
- `index.py` finds the entities that depend on a peer.

It may import `events/` and the top of `fsm/`, but no protocol.
"""
