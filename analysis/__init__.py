"""Reads logs, of live and simulated nodes alike, and explains what happened in them.

This package may import `runtime`, `fsm`, `transports` and `events`.

- `story.py`: the records about one request, room or worker, across nodes and in causal order.
- `endings.py`: the sentences that end a story.
- `entity_status.py`: the state of a node's entities as of any record.
- `lost_nodes.py`: the signs that a node is gone, such as a later node of its name.
- `wording.py`: the phrases that several commands share.
- `replay.py`: the check of every record against its machine.
"""
