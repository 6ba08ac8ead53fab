"""The room protocol. A room is one transfer of a list of KV blocks from sending ranks to receiving ranks.

Each rank runs a `sender` or a `receiver` machine for the room, and a `hold` machine for the rank's own blocks. The
receiver picks a ticket when it opens: a number that its node never uses again, and that identifies this opening in
messages. A successful transfer goes like this::

    receiver                                   sender
    Find ------------------------------------> asks rank 0 which ranks to join; skipped if the sender is known
         <------------------------------------ Found
    Join, with the destination now or later -> if the sender is not open yet, the room is "parked" until it is
         <------------------------------------ Met, skipped if the sender can write at once
         <==================================== the bytes, and Writing unless they have all left at once
         <------------------------------------ Sent, once every write has landed
    Received --------------------------------> success

Either side can fail the room at any point, and then re-sends `Abort` until the other side answers `AbortHeard`.

A failed room does not free its blocks, because a write may still be reading or filling them. The room sends `Recall` to
its hold, which keeps the blocks until there is proof that no write can touch them; `hold.py` lists the proofs. The
receiver can name every possible writer, because it sends its destination only to peers whose exact incarnation it
knows. A `Join` that arrives after the blocks were reused starts no write: the sender's failed room refuses it, and once
the sender has forgotten the room, `join_filter.py` does.

The files:

- `protocol.py`: the messages, the events that both sides share, and the effects for the transport.
- `sender.py`, `receiver.py`: the two tables. `sender_data.py` and `receiver_data.py` have their data and events.
- `hold.py`: the machine that decides when blocks may be reused.
- `join_filter.py`: refuses stale and excess joins before they reach the sender's table.
- `matching.py`: checks that the two sides agree on pools and block counts.
- `sharding.py`: works out which rank sends which layers and heads to which.
- `rank_directory.py`: rank 0's list of its node's ranks, which answers `Find`.
- `status.py`, `status_merger.py`: the public `Status`, and how ranks agree on it.
- `pages.py`: an immutable sequence that is cheap to change.

This package may import `events/`, the top of `fsm/` and `fsm/peer/`.
"""
