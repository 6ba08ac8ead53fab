"""What the tests that open one log under several versions of a machine have in common."""

from kvratchet.fsm import NO_DEADLINE, State
from kvratchet.runtime import Node

OPEN = State("open", rank=0, deadline=NO_DEADLINE)


def opened(machine, path, **options):
    return Node("shop", listen=None, machines=[machine], log=path, **options)
