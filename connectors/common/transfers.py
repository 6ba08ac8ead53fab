"""Executes a scheduler's commands on one rank. It owns the rooms, and reports each transfer once it is releasable."""

import logging
import time
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, assert_never

from ...runtime import Deadlines, Node, Receiver, Room, Sender, Status
from .commands import Cancel, Command, Expect, Load, Offer, Refuse, Release, RoomSpec, Withdraw
from .facts import explain
from .pools import RankPools

_logger = logging.getLogger("kvratchet")


class Ended(NamedTuple):
    """A transfer that has ended, and whose blocks are releasable."""

    request: str
    direction: Literal["send", "load"]
    outcome: str
    """`"success"`, or the failure's code."""
    loaded_bytes: int
    seconds: float
    """The time since the rank was given the blocks."""


@dataclass
class _Transfer:
    room: Room | None
    """None if it could not be opened, which counts as failed."""
    loaded_bytes: int = 0
    began_at: float = field(default_factory=time.monotonic)


class Transfers:
    """The transfers of one rank, by request id. No call waits for the GPU or for a peer.

    Args:
        zeroes_blocks: The engine needs the parts of a block that a load does not fill to be zero.
    """

    def __init__(self, node: Node, pools: RankPools, deadlines: Deadlines, *, zeroes_blocks: bool = False) -> None:
        self._node, self._pools, self._deadlines, self._zeroes_blocks = node, pools, deadlines, zeroes_blocks
        self._offered: dict[str, _Transfer] = {}
        """The sends whose requests the engine has not ended yet."""
        self._uncomputed: list[tuple[Sender, Offer]] = []
        self._sending: dict[str, _Transfer] = {}
        self._expected: dict[str, Receiver | None] = {}
        """The receivers that have no blocks yet."""
        self._loading: dict[str, _Transfer] = {}
        self._not_ready: set[str] = set()
        """The requests in `_expected` that `take_ready` has not returned yet."""

    def execute(self, command: Command) -> None:
        """Execute a command. Call it before the step that carries the command queues any work on the GPU."""
        match command:
            case Offer(request, spec):
                sender: Sender | None = self._open(self._node.sender, spec)
                self._offered[request] = _Transfer(sender)
                if sender is not None and command.is_computed:
                    self._send(sender, command)
                elif sender is not None:
                    self._uncomputed.append((sender, command))
            case Release(request):
                self._sending[request] = self._offered.pop(request)
            case Withdraw(request, reason):
                _abort(self._offered.pop(request).room, reason)
            case Refuse(spec, reason):
                _abort(self._open(self._node.sender, spec), reason)
            case Expect(request, spec):
                source = {"source": spec.room.source, "source_group": spec.room.source_group}
                self._expected[request] = self._open(self._node.receiver, spec, **source)
                self._not_ready.add(request)
            case Load():
                self._load(command)
            case Cancel(request, reason):
                self._not_ready.discard(request)
                transfer = self._loading.get(request) or self._sending.get(request) or self._offered.get(request)
                _abort(transfer.room if transfer else self._expected.pop(request, None), reason)
            case _:
                assert_never(command)

    def end_step(self) -> None:
        """Send what the step has computed. Call it once the step's work is queued, and before the next step's is."""
        offers, self._uncomputed = self._uncomputed, []
        for sender, offer in offers:
            self._send(sender, offer)

    def take_ready(self) -> set[str]:
        """Return the expected requests whose producer has opened its side, or whose room has failed, each once."""
        rooms = ((request, self._expected[request]) for request in self._not_ready)
        ready = {request for request, room in rooms if room is None or room.poll() is not Status.BOOTSTRAPPING}
        self._not_ready -= ready
        return ready

    def take_ended(self) -> list[Ended]:
        """Return the transfers that have ended and whose blocks are releasable, each once."""
        return _take_ended(self._sending, "send") + _take_ended(self._loading, "load")

    def count_held(self) -> int:
        """Return how many transfers have failed, and still keep their blocks for lack of proof that writes stopped."""
        rooms = (transfer.room for transfer in (*self._sending.values(), *self._loading.values()))
        return sum(room is not None and room.poll() is Status.FAILED and not room.releasable for room in rooms)

    def _send(self, sender: Sender, offer: Offer) -> None:
        with _aborting_on_error(sender):
            sender.send(self._pools.blocks_of(offer.spans))

    def _load(self, load: Load) -> None:
        self._not_ready.discard(load.request)
        receiver, blocks = self._expected.pop(load.request), self._pools.blocks_of(load.spans)
        self._loading[load.request] = _Transfer(receiver, self._pools.bytes_of(blocks))
        if receiver is not None:
            if self._zeroes_blocks:
                self._pools.zero_unfilled(load.spans)
            with _aborting_on_error(receiver):
                receiver.receive(blocks, start=self._pools.starts_of(load.spans), partial=load.partial)

    def _open(self, side: Any, spec: RoomSpec, **more: Any) -> Any:
        """Open a room with `Node.sender` or `Node.receiver`. Log a warning and return None if the node refuses it."""
        room, names = spec.room, {"request": spec.label, "aliases": spec.aliases}
        try:
            return side(room.id, self._pools.pools, attempt=room.attempt, deadlines=self._deadlines, **names, **more)
        except ValueError as error:  # The client gave a bad source, or a room id that was used before.
            _logger.warning("room %r was not opened: %s", room.id, error)
            return None


@contextmanager
def _aborting_on_error(room: Room) -> Generator[None]:
    """Fail only this room if it refuses its blocks, as when a withdrawn sender still has them."""
    try:
        yield
    except ValueError as error:
        _logger.warning("room %r did not take its blocks: %s", room.id, error)
        _abort(room, str(error))


def _abort(room: Room | None, reason: str) -> None:
    if room is not None:
        room.abort(reason)
        room.close()


def _take_ended(transfers: dict[str, _Transfer], direction: Literal["send", "load"]) -> list[Ended]:
    """Close and remove the rooms that have ended and are releasable."""
    ended: list[Ended] = []
    for request, transfer in list(transfers.items()):
        room = transfer.room
        if room is None or (room.poll() in (Status.SUCCESS, Status.FAILED) and room.releasable):
            del transfers[request]
            outcome = "not_opened" if room is None else _close(room, request)
            size = transfer.loaded_bytes if outcome == "success" else 0
            ended.append(Ended(request, direction, outcome, size, time.monotonic() - transfer.began_at))
    return ended


def _close(room: Room, request: str) -> str:
    """Close a room that has ended, and return its outcome."""
    room.close()
    if (failure := room.failure) is None:
        return "success"
    if failure.code != "aborted":  # Engines log no cause.
        _logger.warning("the KV of request %r did not move: %s: %s", request, failure.code, explain(failure.message))
    return failure.code
