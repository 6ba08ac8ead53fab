"""Brings together the barriers that are open on a node and the members that knock for them."""

from collections.abc import Callable

from ...events.event import Message
from ...fsm.engine import Engine
from ...fsm.group.barrier_leader import BARRIER_LEADER
from ...fsm.group.barrier_protocol import MEMBER_MACHINE, Opened

_KNOCKS_REMEMBERED = 16_384


class Doors:
    def __init__(self, engine: Engine, send: Callable[[str, str, str, Message], None]) -> None:
        self._barriers = engine.store(BARRIER_LEADER)
        self._send = send
        self._openings: dict[str, Opened] = {}
        self._early: dict[tuple[str, str], str] = {}
        """By peer and seat, the barrier that it asked for. This only spares it the pause before its next knock."""

    def is_taken(self, barrier: str) -> bool:
        return barrier in self._openings and self._openings[barrier].barrier in self._barriers.open

    def open(self, barrier: str, opened: Opened) -> None:
        remembered = {id: other for id, other in self._openings.items() if self._barriers.get(other.barrier)}
        self._openings = remembered | {barrier: opened}
        for peer, seat in [knocker for knocker, wanted in self._early.items() if wanted == barrier]:
            del self._early[peer, seat]
            self.knock(barrier, peer, seat)

    def shut(self, barrier: str, opened: Opened) -> None:
        if self._openings.get(barrier) is opened:
            del self._openings[barrier]

    def knock(self, barrier: str, peer: str, seat: str) -> None:
        if opened := self._openings.get(barrier):
            self._send(peer, MEMBER_MACHINE, seat, opened)
            return
        self._early[peer, seat] = barrier
        if len(self._early) > _KNOCKS_REMEMBERED:
            del self._early[next(iter(self._early))]
