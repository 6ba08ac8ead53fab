"""The handle that a worker holds on its part in an attempt."""

# pyright: reportPrivateUsage=false

from typing import TYPE_CHECKING, Any, TypeVar

from ...events.event import Event, Failure
from ...events.text import loggable
from ...fsm.room.protocol import Deadlines, room_key, split_room_key
from ...fsm.room.receiver import RECEIVER
from ...fsm.room.sender import SENDER
from ...fsm.room.sender_data import Declined
from ...fsm.room.status import SETTLED, Status
from ...fsm.serving import room_args
from ...fsm.serving.assignment import ASSIGNED, ASSIGNMENT, UNFINISHED, AssignmentData, Finish, FirstToken, GiveUp
from ...fsm.serving.worker_protocol import WORKER_ERROR, Assign
from ...fsm.table import Entity
from ..handles.validation import check_bytes
from ..rooms.room import Blocks, Pools, Receiver, Room, RoomExistsError, Sender, Starts

if TYPE_CHECKING:
    from .worker import Worker

R = TypeVar("R", bound=Room)


class Assignment:
    """This worker's part in one attempt at a request.

    Its rooms are tied to it: if one of them fails, so do the others, and the rooms are closed for you.
    """

    def __init__(self, worker: "Worker", entity: Entity[AssignmentData], assign: Assign) -> None:
        task = worker._host.payloads.restored(ASSIGNMENT.name, entity.key, assign.task) or assign.task
        self.request = task.id
        self.prompt_tokens = task.prompt_tokens
        self.output_tokens = task.output_tokens
        self.image_tokens = task.image_tokens
        self.block_hashes = task.block_hashes
        self.payload = task.payload
        self.incoming: Receiver | None = None
        self.outgoing: Sender | None = None
        self._assign = assign
        self._worker = worker
        self._host = worker._host
        self._entity = entity
        self._rooms: list[Room] = []
        self._opened: list[Room] = []
        """Those that it has opened itself, and so closes."""
        self._finish: Finish | None = None
        """Held back while its room is unsettled, so that it can still be cancelled, and a drain waits for it."""
        sides = ((SENDER.name, self.sender_args), (RECEIVER.name, self.receiver_args))
        self._expected = [(side, room_key(room["id"], room["attempt"])) for side, room in sides if room]
        """Its rooms. They are its own even if they are opened on the node, with `sender_args` or `receiver_args`."""
        worker._desk.on_open.update(dict.fromkeys(self._expected, self._adopt))

    @property
    def attempt(self) -> int:
        return split_room_key(self._assign.attempt)[1]

    @property
    def active(self) -> bool:
        """False once it has finished, failed or been cancelled."""
        return self._entity.state in UNFINISHED and self._finish is None

    @property
    def failure(self) -> Failure | None:
        return self._entity.failure

    @property
    def sender_args(self) -> dict[str, Any] | None:
        """For `Node.sender` on this worker's followers, as plain JSON. None if it has nothing to send."""
        return room_args.sender_args(self._assign.attempt, self.request, self._assign.role)

    @property
    def receiver_args(self) -> dict[str, Any] | None:
        """The same for `Node.receiver`. Prefill has something to receive only after an encode worker."""
        return room_args.receiver_args(self._assign.attempt, self.request, self._assign.role, self._assign.source)

    def sender(self, pool: Pools, *, deadlines: Deadlines | None = None) -> Sender:
        """Opens the room to the next worker, as `outgoing`."""
        room = self._possible(self.sender_args, "send")
        if self.outgoing is not None:
            raise RoomExistsError(f"{self!r} has opened that room already, as its `outgoing`")
        with self._host.lock:
            return self._own(self._worker._desk.sender(room["id"], pool, room["attempt"], self.request, deadlines))

    def receiver(
        self,
        pool: Pools,
        blocks: Blocks | None = None,
        *,
        start: Starts = 0,
        partial: bool = False,
        deadlines: Deadlines | None = None,
    ) -> Receiver:
        """Opens the room from the worker before, as `incoming`."""
        room = self._possible(self.receiver_args, "receive")
        if self.incoming is not None:
            raise RoomExistsError(f"{self!r} has opened that room already, as its `incoming`")
        receiver = self._worker._desk.receiver(  # Not under the lock, since it may wait for the GPU.
            room["id"], pool, blocks, room["source"], start, room["attempt"], self.request, deadlines,
            source_group=room["source_group"], partial=partial,
        )  # fmt: skip
        with self._host.lock:
            return self._own(receiver)

    def first_token(self) -> None:
        """Frees the prompt's share of this worker's load. From decode or union, it also ends retries.

        Raises `RuntimeError`, and changes nothing, if its input has not arrived through `incoming`.
        """
        with self._host.lock:
            self._check_received("first_token()")
            self._report(FirstToken())

    def finish(self, result: bytes = b"") -> None:
        """Ends this worker's part. The last worker's `result` becomes the request's.

        An `outgoing` room that is still transferring is left to finish, and one that was never opened fails.
        Raises `RuntimeError`, and changes nothing, if its input has not arrived through `incoming`.
        """
        finish = Finish(check_bytes(result, "result"))
        with self._host.lock:
            self._check_received("finish()")
            if self.active and self.outgoing is None:
                self._decline_to_send()
            if self.active and self.outgoing is not None and self.outgoing._status not in SETTLED:
                if self._entity.state == ASSIGNED:
                    self._report(FirstToken())
                self._finish = finish
            self._report(finish)

    def fail(self, reason: object, *, retry: bool = True) -> None:
        """Pass `retry=False` if no other worker would do better."""
        self._report(GiveUp(Failure(WORKER_ERROR if retry else "refused", loggable(reason)), bool(retry)))

    def __repr__(self) -> str:
        return f"<Assignment {self.request}, attempt {self.attempt}: {self._entity.state}>"

    def _possible(self, room: dict[str, Any] | None, verb: str) -> dict[str, Any]:
        if room is None:
            raise ValueError(f"this {self._assign.role} worker has nothing to {verb} for request {self.request}")
        return room

    def _check_received(self, call: str) -> None:
        """A worker whose node has no pool gets its input in some other way, which cannot be checked."""
        room = self.incoming
        if not self.active or (room is not None and room._status is Status.SUCCESS):
            return
        if room is not None:
            state = f"is still {room._status.name}. Wait for its SUCCESS"
        elif self._worker._desk.pools and any(side == RECEIVER.name for side, _ in self._expected):
            state = "is not open. Open it with receiver() and wait for its SUCCESS"
        else:
            return
        raise RuntimeError(f"{call} on {self!r} came before its input: the incoming room {state}, or call fail()")

    def _decline_to_send(self) -> None:
        """Fails the room that it has not opened, so that the next worker does not wait for it."""
        for side, key in self._expected:
            if side == SENDER.name and self._host.is_running():
                why = f"{self._worker.endpoint.name} called finish() without having opened its sender"
                self._host.submit(SENDER, key, Declined(Failure("aborted", why, self._host.peer)))

    def _stop_expecting_rooms(self) -> None:
        for expected in self._expected:
            self._worker._desk.on_open.pop(expected, None)

    def _waits_for_peer(self) -> bool | None:
        """None if it waits for blocks, and so behind the others, whatever those wait for."""
        if self.outgoing is not None and Status.FAILED < self.outgoing._status < Status.WAITING_FOR_INPUT:
            return True
        if self.incoming is not None and self.incoming._status not in SETTLED:
            return True if self.incoming._granted else None
        return False

    def _report(self, event: Event) -> None:
        with self._host.lock:
            if self._host.is_inherited:
                self._host.check_open()
            if self.active:
                self._worker._steps += 1
                self._submit(event)

    def _submit(self, event: Event) -> None:
        if self._host.is_running():
            self._host.submit(ASSIGNMENT, self._entity.key, event)

    def _own(self, room: R) -> R:
        self._opened.append(room)
        if room not in self._rooms:
            self._adopt(room)
        elif self._entity.state not in UNFINISHED:
            self._publish()
        return room

    def _adopt(self, room: Room) -> None:
        self._rooms.append(room)
        if isinstance(room, Sender):
            self.outgoing, room._before_last_chunk = room, lambda: self._check_received("the last send()")
        elif isinstance(room, Receiver):
            self.incoming = room
        room._on_change = self._room_changed
        if self.active:
            self._room_changed(room)
        else:
            self._publish()

    def _room_changed(self, room: Room) -> None:
        if room._status in SETTLED or (room._status is Status.WAITING_FOR_INPUT and room is self.outgoing):
            self._publish()

    def _publish(self) -> None:
        # An active assignment counts as 0 bytes, so the byte limit never drops it before it is read.
        self._worker._changes.add(self, 0 if self._entity.state in UNFINISHED else len(self.payload))
        for room in self._rooms:
            if self._entity.state in UNFINISHED:
                if room._status is Status.FAILED and room.failure is not None:
                    self._submit(GiveUp(room.failure))
                elif room._status is Status.SUCCESS and room is self.outgoing and self._finish is not None:
                    self._submit(self._finish)
            elif self.failure is not None or room._status in SETTLED:
                if self.failure is not None and room._status not in SETTLED:
                    room.abort(self.failure.message)
                if room in self._opened:
                    room.close()
