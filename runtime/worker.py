"""An engine's side of the cluster: it registers, takes assignments and reports on them."""

# pyright: reportPrivateUsage=false

from types import TracebackType
from typing import Self, TypeVar

from ..events.event import Event, Failure
from ..fsm.engine import loggable
from ..fsm.room.protocol import Deadlines
from ..fsm.room.status import SETTLED, Status
from ..fsm.table import NEW, Entity
from ..fsm.worker.assignment import ASSIGNMENT, UNFINISHED, Duty, Finish, FirstToken, GiveUp
from ..fsm.worker.protocol import ROLES, Assign, Role
from ..fsm.worker.registration import REGISTERED, REGISTRATION, Enlist, Registration, Stop, registration_key
from .changes import Changes
from .checks import attached_bytes, check_address
from .node import Node
from .room import Blocks, Pools, Receiver, Room, Sender, Starts

R = TypeVar("R", bound=Room)


class Assignment:
    """This worker's part in one attempt at a request.

    Its room is tied to it: if either fails, so does the other, and the room is closed for you.
    """

    def __init__(self, worker: "Worker", entity: Entity[Duty], assign: Assign) -> None:
        self.request = assign.request
        self.prompt_tokens = assign.task.prompt_tokens
        self.output_tokens = assign.task.output_tokens
        self.block_hashes = assign.task.block_hashes
        self.payload = assign.task.payload
        self._room_id, _, attempt = assign.attempt.rpartition("@")
        self.attempt = int(attempt)
        self.room: Room | None = None
        self._worker = worker
        self._host = worker._host
        self._entity = entity
        self._source = assign.source

    @property
    def active(self) -> bool:
        """False once it has finished, failed or been cancelled."""
        return self._entity.state in UNFINISHED

    @property
    def failure(self) -> Failure | None:
        return self._entity.failure

    def sender(self, pool: Pools, *, deadlines: Deadlines | None = None) -> Sender:
        """Opens the sending side of this attempt's room."""
        self._check_role("prefill", "sender")
        with self._host.lock:
            return self._adopt(self._worker._desk.sender(self._room_id, pool, self.attempt, self.request, deadlines))

    def receiver(
        self,
        pool: Pools,
        blocks: Blocks | None = None,
        *,
        start: Starts = 0,
        deadlines: Deadlines | None = None,
    ) -> Receiver:
        """Opens the receiving side of this attempt's room."""
        self._check_role("decode", "receiver")
        desk, source = self._worker._desk, self._source
        with self._host.lock:
            return self._adopt(
                desk.receiver(self._room_id, pool, blocks, source, start, self.attempt, self.request, deadlines)
            )

    def first_token(self) -> None:
        """From prefill, this frees the prompt's share of its load. From decode, it also ends retries."""
        self._report(FirstToken())

    def finish(self, result: bytes = b"") -> None:
        """Decode's `result` becomes the request's. A room that is still transferring is left to finish."""
        self._report(Finish(attached_bytes(result, "result")))

    def fail(self, reason: str, *, retry: bool = True) -> None:
        """Pass `retry=False` if no other worker would do better."""
        self._report(GiveUp(Failure("worker_error" if retry else "refused", loggable(reason)), bool(retry)))

    def __repr__(self) -> str:
        return f"<Assignment {self.request}, attempt {self.attempt}: {self._entity.state}>"

    def _check_role(self, role: Role, side: str) -> None:
        if self._worker.role != role:
            raise ValueError(f"only a {role} worker opens the {side}, and this one's role is {self._worker.role}")

    def _report(self, event: Event) -> None:
        with self._host.lock:
            if self.active and self._host.is_running():
                self._host.submit(ASSIGNMENT, self._entity.key, event)

    def _adopt(self, room: R) -> R:
        self.room = room
        room._on_change = self._room_changed
        if self.active:
            self._room_changed(room)
        else:
            self._publish()
        return room

    def _room_changed(self, room: Room) -> None:
        if room._status in SETTLED or (room._status is Status.WAITING_FOR_INPUT and isinstance(room, Sender)):
            self._publish()

    def _publish(self) -> None:
        self._worker._changes.add(self)
        room = self.room
        if room is None:
            return
        if self.active:
            if room._status is Status.FAILED and room.failure is not None:
                self._report(GiveUp(room.failure))
        elif self.failure is not None:
            if room._status not in SETTLED:
                room.abort(self.failure.message)
            room.close()
        elif room._status in SETTLED:
            room.close()


class Worker:
    """Registers with the coordinator at that address, and again by itself whenever that is needed."""

    def __init__(self, node: Node, role: Role, *, coordinator: str) -> None:
        if role not in ROLES:
            raise ValueError(f"a worker's role is {' or '.join(ROLES)}, not {role!r}")
        check_address(coordinator, "coordinator")
        self.role = role
        self._host = host = node._host
        self._desk = node._desk
        self._changes: Changes[Assignment] = Changes(host)
        self._assignments: dict[str, Assignment] = {}
        with host.lock:
            host.check_open()
            self._id = f"{host.engine.node}/{next(host.serials)}"
            host.engine.watch(REGISTRATION, self._registration_changed)
            host.engine.watch(ASSIGNMENT, self._assignment_changed)
            host.on_close.append(self.close)
            host.submit(REGISTRATION, registration_key(self._id, 0), Enlist(self._id, coordinator, role))

    @property
    def registered(self) -> bool:
        self._host.driver.polled()
        return self._registration.state == REGISTERED

    def changes(self, timeout: float | None = 0) -> list[Assignment]:
        """The assignments that need attention, waiting for one if asked.

        One is listed when it is new or has ended, and when its room can be sent into, has ended, or has
        become releasable after that.
        """
        return self._changes.take(timeout)

    async def changes_async(self, timeout: float | None = 0) -> list[Assignment]:
        return await self._changes.take_async(timeout)

    def close(self) -> None:
        """Leaves the cluster. Unfinished assignments fail, and are retried elsewhere."""
        with self._host.lock:
            if self._host.is_running():
                self._host.submit(REGISTRATION, self._registration.key, Stop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _registration_changed(self, _: Entity[Registration], after: Entity[Registration]) -> None:
        if after.data.worker == self._id:
            self._registration = after

    def _assignment_changed(self, before: Entity[Duty], after: Entity[Duty]) -> None:
        if before.state == NEW:
            assign = after.data.assign
            if assign is not None and assign.worker == self._registration.key:
                assignment = self._assignments[after.key] = Assignment(self, after, assign)
                self._host.stale[assignment] = None
        elif assignment := self._assignments.get(after.key):
            assignment._entity = after
            if after.state not in UNFINISHED:
                del self._assignments[after.key]
                self._host.stale[assignment] = None
