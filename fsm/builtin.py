"""The machines that every node has."""

from typing import Any

from .barrier.leader import BARRIER
from .barrier.member import ATTENDANCE
from .group.command import COMMAND
from .group.group import GROUP
from .group.rank import RANK
from .machine import Machine
from .peer.machine import PEER
from .request.attempt import ATTEMPT
from .request.office import OFFICE
from .request.request import REQUEST
from .room.hold import HOLD
from .room.receiver import RECEIVER
from .room.sender import SENDER
from .router.booking import BOOKING
from .router.call import CALL
from .router.router import ROUTER
from .worker.assignment import ASSIGNMENT
from .worker.registration import REGISTRATION
from .worker.worker import WORKER

BUILT_IN: tuple[Machine[Any], ...] = (
    SENDER,
    RECEIVER,
    HOLD,
    PEER,
    OFFICE,
    REQUEST,
    ATTEMPT,
    WORKER,
    REGISTRATION,
    ASSIGNMENT,
    ROUTER,
    BOOKING,
    CALL,
    BARRIER,
    ATTENDANCE,
    GROUP,
    COMMAND,
    RANK,
)

for _machine in BUILT_IN:
    _machine.freezes_data = False  # Their data is already immutable, so freezing it would only cost time.
