"""A rank's half: it carries out the scheduler's orders, and reports each transfer once, when its blocks are free."""

import logging
from dataclasses import dataclass, field
from typing import Any, assert_never

from ...runtime import Deadlines, Node, Pool, Receiver, Room, Sender, Status
from .facts import explain
from .orders import CallOff, Expect, Load, Offer, Opening, Order, Refuse

_logger = logging.getLogger("kvratchet")


@dataclass
class Report:
    sent: set[str] = field(default_factory=set[str])
    loaded: set[str] = field(default_factory=set[str])
    failed: set[str] = field(default_factory=set[str])
    """Of those loaded."""


class Mover:
    """None stands for a room that could not be opened, which counts as failed."""

    def __init__(self, node: Node, pools: list[Pool], deadlines: Deadlines) -> None:
        self._node, self._pools, self._deadlines = node, pools, deadlines
        self._sending: dict[str, Sender | None] = {}
        self._expected: dict[str, Receiver | None] = {}
        self._loading: dict[str, Receiver | None] = {}
        self._unmet: set[str] = set()

    def carry_out(self, order: Order) -> None:
        match order:
            case Offer(request, opening, blocks):
                sender = self._sending[request] = self._sender(opening)
                if sender is not None:
                    sender.send(dict.fromkeys(self._pools, blocks))
            case Refuse(opening, reason):
                _give_up(self._sender(opening), reason)
            case Expect(request, opening):
                self._expected[request] = self._receiver(opening)
                self._unmet.add(request)
            case Load(request, blocks, start):
                self._unmet.discard(request)
                receiver = self._loading[request] = self._expected.pop(request)
                if receiver is not None:
                    # vLLM may load fewer blocks than were sent. That is safe, because the label shows that the
                    # prompts match.
                    starts = dict.fromkeys(self._pools, start)
                    receiver.receive(dict.fromkeys(self._pools, blocks), start=starts, partial=True)
            case CallOff(request, reason):
                self._unmet.discard(request)
                _give_up(self._expected.pop(request, None) or self._loading.get(request), reason)
            case _:
                assert_never(order)

    def take_met(self) -> set[str]:
        """The expected requests that need wait no longer for their producers."""
        rooms = ((request, self._expected[request]) for request in self._unmet)
        met = {request for request, room in rooms if room is None or room.poll() is not Status.BOOTSTRAPPING}
        self._unmet -= met
        return met

    def take_report(self) -> Report:
        sent, loaded = _take_ended(self._sending), _take_ended(self._loading)
        return Report(set(sent), set(loaded), {request for request, succeeded in loaded.items() if not succeeded})

    def _sender(self, opening: Opening) -> Sender | None:
        return self._open(self._node.sender, opening)

    def _receiver(self, opening: Opening) -> Receiver | None:
        room = opening.room
        return self._open(self._node.receiver, opening, source=room.source, source_group=room.source_group)

    def _open(self, side: Any, opening: Opening, **more: Any) -> Any:
        room, names = opening.room, {"request": opening.label, "aliases": opening.aliases}
        try:
            return side(room.id, self._pools, attempt=room.attempt, deadlines=self._deadlines, **names, **more)
        except ValueError as error:  # a client's bad source, or a room that it has used before
            _logger.warning("room %r was not opened: %s", room.id, error)
            return None


def _give_up(room: Room | None, reason: str) -> None:
    if room is not None:
        room.abort(reason)
        room.close()


def _take_ended(rooms: dict[str, Any]) -> dict[str, bool]:
    """Whether each succeeded."""
    ended: dict[str, bool] = {}
    for request, room in list(rooms.items()):
        if room is None or (room.poll() in (Status.SUCCESS, Status.FAILED) and room.releasable):
            ended[request] = room is not None and room.poll() is Status.SUCCESS
            del rooms[request]
            if room is not None:
                room.close()
                if room.failure and room.failure.code != "aborted":  # vLLM itself only says that it failed
                    code, why = room.failure.code, explain(room.failure.message)
                    _logger.warning("the KV of request %r did not move: %s: %s", request, code, why)
    return ended
