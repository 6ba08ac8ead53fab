"""The service through which the simulator watches a node."""

from functools import partial
from typing import cast

from ...runtime.core import Host, Service
from ...runtime.options import NodeOptions
from ...runtime.rooms.room_impl import Indices
from ...runtime.rooms.service import RoomService
from ..driver import SimDriver
from .room_observer import ObservedRoom
from .steps import StepChecker


class AuditService(Service):
    """Gives each room of a simulated node an observer, and has the node's steps checked. It changes no state."""

    def __init__(self, host: Host, options: NodeOptions) -> None:
        super().__init__()
        self._host = host
        self._driver = cast(SimDriver, host.driver)
        self._env = self._driver.env
        host.service(RoomService).make_observer = partial(
            ObservedRoom, on_grant=self._note_grant, on_status=self._env.checker.status_changed
        )

    def start(self) -> None:
        if self._env.checks_steps:  # The checks begin once the node has ended what did not survive its restart.
            self._host.to_refresh[StepChecker(self._env, self._host, self._driver.name).start] = None

    def step_down(self) -> None:
        self._driver.is_deposed = True
        if self._driver.on_deposed is not None:
            self._env.scheduler.at(self._env.scheduler.now, self._driver, self._driver.on_deposed, self._driver.name)

    def _note_grant(self, room: ObservedRoom, blocks: Indices) -> None:
        """Check that no other room still has these blocks, and let writes find the room."""
        for pool, some in zip(room.impl.pools, blocks, strict=True) if self._env.checks_steps else ():
            self._env.checker.check_freed(pool, some, f"given to {room.impl.key}")
        self._env.data_plane.destinations[self._host.peer, room.impl.ticket] = room
