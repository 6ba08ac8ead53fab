"""The handle that a worker holds on its part in an attempt."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

from ...events.event import Event, Failure
from ...events.text import loggable
from ...fsm.room.protocol import Deadlines, room_key, split_room_key
from ...fsm.room.receiver import RECEIVER
from ...fsm.room.sender import SENDER
from ...fsm.room.sender_data import Declined
from ...fsm.room.status import SETTLED, Status
from ...fsm.serving import room_args
from ...fsm.serving.assignment import ASSIGNED, ASSIGNMENT, UNFINISHED, AssignmentData, Finish, FirstToken, GiveUp
from ...fsm.serving.payloads import Payloads
from ...fsm.serving.worker_protocol import WORKER_ERROR, Assign
from ...fsm.table import Entity
from ..core import Host
from ..handles import Changes, check_bytes, impl_of
from ..rooms.block_args import Blocks, Starts
from ..rooms.pool_registry import Pools
from ..rooms.room import Receiver, Room, RoomExistsError, Sender
from ..rooms.service import RoomService

R = TypeVar("R", bound=Room)


class WaitsFor(Enum):
    """What keeps an unfinished assignment from going on. Stall detection asks this."""

    OWN_ENGINE = auto()
    OTHER_WORKER = auto()
    BLOCKS = auto()
    """It is queued behind the worker's other assignments, so it waits for whatever those wait for."""


class AssignmentCallbacks(NamedTuple):
    """What a worker calls on one of its unfinished assignments."""

    entity_changed: Callable[[Entity[AssignmentData]], None]
    waits_for: Callable[[], WaitsFor]


@dataclass(slots=True)
class AssignmentTable:
    """What a worker shares with its assignments."""

    host: Host
    rooms: RoomService
    payloads: Payloads
    worker_name: str
    changes: Changes["Assignment"]
    unfinished: dict[str, AssignmentCallbacks] = field(default_factory=dict[str, AssignmentCallbacks])
    steps: int = 0
    """Rises whenever the worker's engine makes progress."""


class Assignment:
    """One worker's part in one attempt at a request. `Worker.changes` returns these.

    Open its rooms at once, or the other side's `meet` deadline runs out; a receiver can name its blocks later. The
    assignment and its rooms fail together, and the rooms that you open on it are closed for you. Their blocks are still
    not free until they are `releasable`.
    """

    def __init__(self, table: AssignmentTable, entity: Entity[AssignmentData], assign: Assign) -> None:
        task = table.payloads.restored(ASSIGNMENT.name, entity.key, assign.task) or assign.task
        self.request = task.id
        """The id of the request."""
        self.prompt_tokens = task.prompt_tokens
        """The length of the prompt."""
        self.output_tokens = task.output_tokens
        """The most tokens that the answer may have."""
        self.resumed_tokens = task.resumed_tokens
        """How many tokens of the answer its client already has, if it was resumed. They count in `prompt_tokens`."""
        self.image_tokens = task.image_tokens
        """The tokens that the request's images count for."""
        self.block_hashes = task.block_hashes
        """The hashes of the prompt's blocks, as they were submitted."""
        self.payload = task.payload
        """The bytes that were submitted with the request."""
        self.incoming: Receiver | None = None
        """The room from the worker before this one, once it is open."""
        self.outgoing: Sender | None = None
        """The room to the next worker, once it is open."""
        self._assign = assign
        self._table = table
        self._host = table.host
        self._entity = entity
        self._rooms: list[Room] = []
        self._to_close: list[Room] = []
        """Those of its rooms that were opened on it, and not on the node."""
        self._finish: Finish | None = None
        """A `finish` that waits for `outgoing` to end. Until then the work can be cancelled, and a drain waits."""
        sides = ((SENDER.name, self.sender_args), (RECEIVER.name, self.receiver_args))
        self._expected = [(side, room_key(room["id"], room["attempt"])) for side, room in sides if room]
        """The machine and the key of each of its rooms. It adopts them even if they are opened on the node."""
        table.rooms.on_open.update(dict.fromkeys(self._expected, self._adopt))
        table.unfinished[entity.key] = AssignmentCallbacks(self._entity_changed, self._waits_for)
        self._host.to_refresh[self._refresh] = None

    @property
    def attempt(self) -> int:
        """The number of the attempt, from 0."""
        return split_room_key(self._assign.attempt)[1]

    @property
    def active(self) -> bool:
        """False once the assignment has finished, failed or been cancelled."""
        return self._entity.state in UNFINISHED and self._finish is None

    @property
    def failure(self) -> Failure | None:
        """Why the assignment failed or was cancelled, or None."""
        return self._entity.failure

    @property
    def sender_args(self) -> dict[str, Any] | None:
        """The keyword arguments for `Node.sender`, as plain JSON values, or None if this worker sends nothing.

        Pass them to the worker's other ranks, so that they open the same room.
        """
        return room_args.sender_args(self._assign.attempt, self.request, self._assign.role)

    @property
    def receiver_args(self) -> dict[str, Any] | None:
        """The keyword arguments for `Node.receiver`, as plain JSON values, or None if this worker receives nothing.

        A prefill worker receives only if an encode worker comes before it. A decode worker with `can_prefill` computes
        the prompt itself if this is None.
        """
        return room_args.receiver_args(self._assign.attempt, self.request, self._assign.role, self._assign.source)

    def sender(self, pool: Pools, *, deadlines: Deadlines | None = None) -> Sender:
        """Open the room to the next worker, which becomes `outgoing`. `pool` and `deadlines` are as for `Node.sender`.

        An encode worker sends to prefill, and a prefill worker sends to decode.

        Raises:
            ValueError: This worker has nothing to send.
            RoomExistsError: The room is already open.
        """
        room = self._room_to_open(self.sender_args, self.outgoing, "send", "outgoing")
        with self._host.lock:
            return self._own(self._table.rooms.sender(room["id"], pool, room["attempt"], self.request, deadlines))

    def receiver(
        self,
        pool: Pools,
        blocks: Blocks | None = None,
        *,
        start: Starts = 0,
        partial: bool = False,
        deadlines: Deadlines | None = None,
    ) -> Receiver:
        """Open the room from the worker before this one, which becomes `incoming`.

        A decode worker receives from prefill, and a prefill worker receives if an encode worker comes before it.
        `pool`, `blocks`, `start`, `partial` and `deadlines` are as for `Node.receiver`.

        Raises:
            ValueError: This worker has nothing to receive.
            RoomExistsError: The room is already open.
        """
        room = self._room_to_open(self.receiver_args, self.incoming, "receive", "incoming")
        with self._host.lock:
            receiver = self._table.rooms.receiver(
                room["id"], pool, blocks, room["source"], start, room["attempt"], self.request, deadlines,
                source_group=room["source_group"], partial=partial,
            )  # fmt: skip
            return self._own(receiver)

    def first_token(self) -> None:
        """Report that this worker has computed the prompt. It does nothing once the assignment has ended.

        Except on decode, this frees the prompt's share of the worker's load. On decode and union it also ends retries.

        Raises:
            RuntimeError: The `incoming` room has not yet succeeded. A worker whose node has no pool is not checked.
        """
        with self._host.lock:
            self._check_received("first_token()")
            self._report(FirstToken())

    def finish(self, result: bytes = b"") -> None:
        """Report that this worker has done its part. It does nothing once the assignment has ended.

        If `outgoing` is still transferring, this counts as `first_token` now, and as the end when that room succeeds.
        If the worker should have opened a sender and has not, the next worker's receiver fails.

        Args:
            result: Up to 8 MiB. The last worker's result becomes the request's.

        Raises:
            RuntimeError: The `incoming` room has not yet succeeded. A worker whose node has no pool is not checked.
        """
        finish = Finish(check_bytes(result, "result"))
        with self._host.lock:
            self._check_received("finish()")
            if self.active and self.outgoing is None:
                self._decline_to_send()
            if self.active and self.outgoing is not None and impl_of(self.outgoing).status not in SETTLED:
                if self._entity.state == ASSIGNED:
                    self._report(FirstToken())
                self._finish = finish
            self._report(finish)

    def fail(self, reason: object, *, retry: bool = True) -> None:
        """Fail the assignment and its rooms. It does nothing once the assignment has ended.

        Args:
            reason: What went wrong, such as an exception. It becomes the failure's message.
            retry: Pass False if the request is at fault, so that no other worker would do better. The request then
                fails with the code `refused`, and the failure does not count against this worker.
        """
        self._report(GiveUp(Failure(WORKER_ERROR if retry else "refused", loggable(reason)), bool(retry)))

    def __repr__(self) -> str:
        return f"<Assignment {self.request}, attempt {self.attempt}: {self._entity.state}>"

    def _room_to_open(self, args: dict[str, Any] | None, opened: Room | None, verb: str, name: str) -> dict[str, Any]:
        """Return a room's arguments, or raise if this worker has no such room or has opened it already."""
        if args is None:
            raise ValueError(f"this {self._assign.role} worker has nothing to {verb} for request {self.request}")
        if opened is not None:
            raise RoomExistsError(f"{self!r} has opened that room already, as its `{name}`")
        return args

    def _check_received(self, call: str) -> None:
        """Raise unless the worker's input has arrived. On a node with no pool it comes some other way, unchecked."""
        room = self.incoming and impl_of(self.incoming)
        if not self.active or (room is not None and room.status is Status.SUCCESS):
            return
        if room is not None:
            state = f"is still {room.status.name}. Wait for its SUCCESS"
        elif self._table.rooms.pools.by_name and any(side == RECEIVER.name for side, _ in self._expected):
            state = "is not open. Open it with receiver() and wait for its SUCCESS"
        else:
            return
        raise RuntimeError(f"{call} on {self!r} came before its input: the incoming room {state}, or call fail()")

    def _decline_to_send(self) -> None:
        """Fail the sender that was never opened, so that the next worker does not wait for it."""
        for side, key in self._expected:
            if side == SENDER.name and self._host.is_running():
                why = f"{self._table.worker_name} called finish() without having opened its sender"
                self._host.submit(SENDER, key, Declined(Failure("aborted", why, self._host.peer)))

    def _waits_for(self) -> WaitsFor:
        if self.outgoing is not None and Status.FAILED < impl_of(self.outgoing).status < Status.WAITING_FOR_INPUT:
            return WaitsFor.OTHER_WORKER
        if self.incoming is not None and (room := impl_of(self.incoming)).status not in SETTLED:
            return WaitsFor.OTHER_WORKER if room.granted else WaitsFor.BLOCKS
        return WaitsFor.OWN_ENGINE

    def _report(self, event: Event) -> None:
        """Submit a report of the engine's, which also counts as progress."""
        with self._host.lock:
            if self._host.is_forked_copy:
                self._host.check_open()
            if self.active:
                self._table.steps += 1
                self._submit(event)

    def _submit(self, event: Event) -> None:
        self._host.submit_if_running(ASSIGNMENT, self._entity.key, event)

    def _own(self, room: R) -> R:
        """Take over closing a room that was opened on this assignment, which may have ended meanwhile."""
        self._to_close.append(room)
        if room not in self._rooms:
            self._adopt(room)
        elif self._entity.state not in UNFINISHED:
            self._refresh()
        return room

    def _adopt(self, room: Room) -> None:
        """Tie a room to this assignment, so that the two fail together."""
        self._rooms.append(room)
        impl = impl_of(room)
        if isinstance(room, Sender):
            self.outgoing, impl.before_last_chunk = room, lambda: self._check_received("the last send()")
        elif isinstance(room, Receiver):
            self.incoming = room
        impl.on_change = self._room_changed
        if self.active:
            self._room_changed(room)
        else:
            self._refresh()

    def _entity_changed(self, entity: Entity[AssignmentData]) -> None:
        self._entity = entity
        if entity.state not in UNFINISHED:
            del self._table.unfinished[entity.key]
            for expected in self._expected:
                self._table.rooms.on_open.pop(expected, None)
            self._host.to_refresh[self._refresh] = None

    def _room_changed(self, room: Room) -> None:
        status = impl_of(room).status
        if status in SETTLED or (status is Status.WAITING_FOR_INPUT and room is self.outgoing):
            self._refresh()

    def _refresh(self) -> None:
        """List the assignment in `changes`, and pass a failure or an end between it and its rooms."""
        # An unfinished assignment counts as 0 bytes, so that the limit on bytes never drops it before it is read.
        self._table.changes.add(self, 0 if self._entity.state in UNFINISHED else len(self.payload))
        for room in self._rooms:
            status = impl_of(room).status
            if self._entity.state in UNFINISHED:
                if status is Status.FAILED and room.failure is not None:
                    self._submit(GiveUp(room.failure))
                elif status is Status.SUCCESS and room is self.outgoing and self._finish is not None:
                    self._submit(self._finish)
            elif self.failure is not None or status in SETTLED:
                if self.failure is not None and status not in SETTLED:
                    room.abort(self.failure.message)
                if room in self._to_close:
                    room.close()
