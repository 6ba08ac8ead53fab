"""The public methods of `Node`, in a base class for each subject. `node.py` joins them.

- `rooms.py`: pools and rooms.
- `machines.py`: the entities of users' own machines.
- `log.py`: reading the node's records as they are written.

It may import the rest of `runtime/`, except `node.py`.
"""
