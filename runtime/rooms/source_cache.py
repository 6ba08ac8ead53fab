"""Remembers which peer is at an address, which saves a receiver the round trip that finds its source."""

from ...events.peers import is_peer, is_rank
from ...fsm.room.receiver import RECEIVER
from ...fsm.room.receiver_data import ReceiverData
from ...fsm.table import Entity
from ..core import Host

_TRUST_S = 1.0
"""How long an answer is reused. A power cut closes no connection, so this has to be shorter than a reboot."""
_MAX_ENTRIES = 16_384


class SourceCache:
    """The recent answers of sources that have only one rank."""

    def __init__(self, host: Host) -> None:
        self._driver = host.driver
        self._found: dict[str, tuple[str, float]] = {}
        host.engine.watch(RECEIVER, self._note_answer)

    def cached_peer(self, source: str) -> str:
        """Return the peer that `source` stands for, or an empty string if the receiver has to ask."""
        if is_peer(source):
            return "" if is_rank(source) else source
        peer, found_at = self._found.get(source, ("", 0.0))
        return peer if peer and self._driver.now() - found_at < _TRUST_S and self._driver.is_connected(peer) else ""

    def _note_answer(self, before: Entity[ReceiverData], after: Entity[ReceiverData]) -> None:
        room = after.data
        if room.address and room.sources and not before.data.sources and not is_rank(room.sources[0]):
            if len(self._found) >= _MAX_ENTRIES:
                self._found.clear()
            self._found[room.address] = (room.sources[0], self._driver.now())
