"""The room protocol. A room moves a list of blocks from sending ranks to receiving ranks.

    receiver                                   sender
    Find ------------------------------------> (rank 0 of the node, unless its one peer is known)
         <------------------------------------ Found, with the ranks to join
    Join, with destinations now or later ----> may come before the sender is open: it is parked
         <------------------------------------ Met, unless it can write at once
         <==================================== Writing, and the bytes
         <------------------------------------ Sent, once every write has landed
    Received --------------------------------> success

Either side ends it early with Abort. Destinations only ever go to a known incarnation, so the receiver
knows everyone who could write to its blocks. Its hold keeps them until each of those is ruled out.
"""
