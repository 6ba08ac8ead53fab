"""Reads logs, of live and simulated nodes alike, and explains what happened in them.

This package may import `runtime`, `fsm`, `transports` and `events`.

- `story.py`: the records about one request, room or worker, across nodes and in causal order.
- `entity_status.py`: the state of a node's entities as of any record.
- `replay.py`: the check of every record against its machine.
"""
