"""A leader-worker barrier: data goes up from every member, and then down from the leader.

    member                      leader
    Knock ------------------->  (its node, by name and generation)
          <------------------- Opened       the key of this opening, so that nothing of an earlier one counts
    Report ------------------>              takes the seat; again with the data, on arrival
          <------------------- Seated
          <------------------- RollCall     once all have arrived, so that a dead member's arrival does not count
    Here -------------------->
          <------------------- Released, or Broken at any time

A member keeps the deadline on its own progress, and the leader watches its heartbeats. That tells slow from dead.

Ranks that run a leader's commands in lockstep. They meet at a barrier, which tells each the group's key.

    leader                      rank
    Run --------------------->              again until it is answered, even after the command has failed
          <------------------- Running      only in answer to a repeat
          <------------------- Ran
    Disband ----------------->
          <------------------- Left         also unasked

A command starts only when every rank has answered the one before. So it runs on all ranks or on none, and
no rank can be a collective ahead of another.
"""
