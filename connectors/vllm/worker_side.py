"""The connector's half in each rank's process. It owns the rooms, and reports each transfer once it is releasable."""

import logging
from dataclasses import dataclass, field
from typing import Any, assert_never

from ...runtime import Deadlines, Node, Pool, Receiver, Room, Sender, Status
from .commands import Cancel, Command, Expect, Load, Offer, Refuse, RoomSpec
from .facts import explain

_logger = logging.getLogger("kvratchet")


@dataclass
class Report:
    """The ids of the requests whose transfers have ended since the last report, whether or not they succeeded."""

    sent: set[str] = field(default_factory=set[str])
    loaded: set[str] = field(default_factory=set[str])
    failed: set[str] = field(default_factory=set[str])
    """The requests in `loaded` whose load failed."""


class WorkerSide:
    """Executes the scheduler's commands on one rank.

    Its rooms are kept by request id. None stands for a room that could not be opened, which counts as failed.
    """

    def __init__(self, node: Node, pools: list[Pool], deadlines: Deadlines) -> None:
        self._node, self._pools, self._deadlines = node, pools, deadlines
        self._sending: dict[str, Sender | None] = {}
        self._expected: dict[str, Receiver | None] = {}
        """The receivers that have no blocks yet."""
        self._loading: dict[str, Receiver | None] = {}
        self._not_ready: set[str] = set()
        """The requests in `_expected` that `take_ready` has not returned yet."""

    def execute(self, command: Command) -> None:
        match command:
            case Offer(request, spec, blocks):
                sender = self._sending[request] = self._sender(spec)
                if sender is not None:
                    sender.send(dict.fromkeys(self._pools, blocks))
            case Refuse(spec, reason):
                _abort(self._sender(spec), reason)
            case Expect(request, spec):
                self._expected[request] = self._receiver(spec)
                self._not_ready.add(request)
            case Load(request, blocks, start):
                self._not_ready.discard(request)
                receiver = self._loading[request] = self._expected.pop(request)
                if receiver is not None:
                    # vLLM may load fewer blocks than were sent. That is safe, because the label shows that the
                    # prompts match.
                    starts = dict.fromkeys(self._pools, start)
                    receiver.receive(dict.fromkeys(self._pools, blocks), start=starts, partial=True)
            case Cancel(request, reason):
                self._not_ready.discard(request)
                _abort(self._expected.pop(request, None) or self._loading.get(request), reason)
            case _:
                assert_never(command)

    def take_ready(self) -> set[str]:
        """Return the expected requests whose producer has opened its side, or whose room has failed, each once."""
        rooms = ((request, self._expected[request]) for request in self._not_ready)
        ready = {request for request, room in rooms if room is None or room.poll() is not Status.BOOTSTRAPPING}
        self._not_ready -= ready
        return ready

    def take_report(self) -> Report:
        """Return the transfers that have ended and whose blocks are releasable, each once."""
        sent, loaded = _take_ended(self._sending), _take_ended(self._loading)
        return Report(set(sent), set(loaded), {request for request, succeeded in loaded.items() if not succeeded})

    def _sender(self, spec: RoomSpec) -> Sender | None:
        return self._open(self._node.sender, spec)

    def _receiver(self, spec: RoomSpec) -> Receiver | None:
        room = spec.room
        return self._open(self._node.receiver, spec, source=room.source, source_group=room.source_group)

    def _open(self, side: Any, spec: RoomSpec, **more: Any) -> Any:
        """Open a room with `Node.sender` or `Node.receiver`. Log a warning and return None if the node refuses it."""
        room, names = spec.room, {"request": spec.label, "aliases": spec.aliases}
        try:
            return side(room.id, self._pools, attempt=room.attempt, deadlines=self._deadlines, **names, **more)
        except ValueError as error:  # The client gave a bad source, or a room id that was used before.
            _logger.warning("room %r was not opened: %s", room.id, error)
            return None


def _abort(room: Room | None, reason: str) -> None:
    if room is not None:
        room.abort(reason)
        room.close()


def _take_ended(rooms: dict[str, Any]) -> dict[str, bool]:
    """Close and remove the rooms that have ended and are releasable. Return whether each succeeded, by request."""
    ended: dict[str, bool] = {}
    for request, room in list(rooms.items()):
        if room is None or (room.poll() in (Status.SUCCESS, Status.FAILED) and room.releasable):
            ended[request] = room is not None and room.poll() is Status.SUCCESS
            del rooms[request]
            if room is not None:
                room.close()
                if room.failure and room.failure.code != "aborted":  # vLLM itself logs no cause.
                    code, why = room.failure.code, explain(room.failure.message)
                    _logger.warning("the KV of request %r did not move: %s: %s", request, code, why)
    return ended
