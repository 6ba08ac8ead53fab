"""The services that every node has. A new protocol adds its own here."""

from typing import Any

from ..fsm.machine import Machine
from ..fsm.peer.machine import PEER
from .entity_wait import EntityWaits
from .groups.service import GroupService
from .rooms.service import RoomService
from .serving.service import ServingService
from .user_machines import UserMachineService

SERVICES = (RoomService, ServingService, GroupService, UserMachineService, EntityWaits)
"""Each may use those before it."""

BUILT_IN: tuple[Machine[Any], ...] = (*(machine for service in SERVICES for machine in service.machines), PEER)
"""Every machine of the library's own, for programs that read logs."""
