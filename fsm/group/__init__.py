"""The protocols of barriers and of worker groups.

A barrier is where a leader and a named set of members meet. Data goes up from every member, and then down from the
leader::

    member                       leader
    Knock -------------------->  asks the leader's node for the barrier, by name and generation
          <--------------------  Opened, with the key of this opening, so that no earlier opening counts
    Report ------------------->  joins; sent again with the member's data when the member arrives
          <--------------------  Seated, which acknowledges a Report
          <--------------------  RollCall, once all have arrived, so that a member that has since died does not count
    Here --------------------->
          <--------------------  Released, with the leader's data; or Broken, at any time

Each member keeps the deadline on its own progress, while the leader watches the member's heartbeats. A slow member can
therefore be told from a dead one.

A worker group is a set of ranks that run a leader's commands in lockstep. The ranks first meet at a barrier, which
gives each of them the group's key::

    leader                       rank
    Run ---------------------->  re-sent until it is answered, even after the command has failed
          <--------------------  Running, only in answer to a repeated Run
          <--------------------  Ran
    Disband ------------------>
          <--------------------  Left, also sent unasked by a rank that fails

A command starts only when every rank has answered the one before. So it runs on all ranks or on none, and no rank can
get a collective ahead of another.

The files:

- `barrier_protocol.py`: a barrier's messages. `barrier_leader.py` and `barrier_member.py` are its two machines.
- `protocol.py`: a group's messages. `group.py` and `command.py` are the leader's machines, and `rank.py` a rank's.

This package may import `events/`, the top of `fsm/` and `fsm/peer/`.
"""
