"""Ranks that run a leader's commands in lockstep. They meet at a barrier, which tells each the group's key.

    leader                      rank
    Run --------------------->              again until it is answered, even after the command has failed
          <------------------- Running      only in answer to a repeat
          <------------------- Ran
    Disband ----------------->
          <------------------- Left         also unasked

A command starts only when every rank has answered the one before. So it runs on all ranks or on none, and
no rank can be a collective ahead of another.
"""
