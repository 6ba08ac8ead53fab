"""The machines that every node has."""

from typing import Any

from ..fsm.group.barrier_leader import BARRIER_LEADER
from ..fsm.group.barrier_member import BARRIER_MEMBER
from ..fsm.group.command import COMMAND
from ..fsm.group.group import GROUP
from ..fsm.group.rank import RANK
from ..fsm.machine import Machine
from ..fsm.peer.machine import PEER
from ..fsm.room.hold import HOLD
from ..fsm.room.receiver import RECEIVER
from ..fsm.room.sender import SENDER
from ..fsm.serving.assignment import ASSIGNMENT
from ..fsm.serving.attempt import ATTEMPT
from ..fsm.serving.coordinator import COORDINATOR
from ..fsm.serving.registration import REGISTRATION
from ..fsm.serving.request import REQUEST
from ..fsm.serving.router import ROUTER
from ..fsm.serving.router_call import ROUTER_CALL
from ..fsm.serving.router_request import ROUTER_REQUEST
from ..fsm.serving.worker import WORKER

BUILT_IN: tuple[Machine[Any], ...] = (
    SENDER,
    RECEIVER,
    HOLD,
    PEER,
    COORDINATOR,
    REQUEST,
    ATTEMPT,
    WORKER,
    REGISTRATION,
    ASSIGNMENT,
    ROUTER,
    ROUTER_REQUEST,
    ROUTER_CALL,
    BARRIER_LEADER,
    BARRIER_MEMBER,
    GROUP,
    COMMAND,
    RANK,
)
