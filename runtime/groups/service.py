"""The part of barriers and groups that every node has."""

from ...events.codec import Envelope
from ...fsm.group.barrier_leader import BARRIER_LEADER
from ...fsm.group.barrier_member import BARRIER_MEMBER, KNOCKING
from ...fsm.group.barrier_protocol import Knock, Opened
from ...fsm.group.command import COMMAND
from ...fsm.group.group import GROUP
from ...fsm.group.rank import RANK
from ..core import Host, Messenger, Service
from ..options import NodeOptions

_EARLY_MEMBERS_REMEMBERED = 16_384


class GroupService(Service):
    """Hosts the machines of barriers and groups, and tells each member which opening of its barrier to join."""

    machines = (BARRIER_LEADER, BARRIER_MEMBER, GROUP, COMMAND, RANK)

    def __init__(self, host: Host, options: NodeOptions) -> None:
        super().__init__()
        self.messenger = host.service(Messenger)
        self.message_handlers = {Knock: self._answer_member}
        self.pending_addresses = {BARRIER_MEMBER: lambda m: (m.data.address,) if m.state == KNOCKING else ()}
        self._barriers = host.engine.store(BARRIER_LEADER)
        self._openings: dict[str, Opened] = {}
        """By name and generation, the opening that members are sent to."""
        self._early: dict[tuple[str, str], str] = {}
        """By peer and key, the barrier that a member asked for before it was open. The member would ask again, so this
        only saves it that pause."""

    def is_barrier_open(self, barrier: str) -> bool:
        return barrier in self._openings and self._openings[barrier].barrier in self._barriers.open

    def open_barrier(self, barrier: str, opened: Opened) -> None:
        remembered = {id: other for id, other in self._openings.items() if self._barriers.get(other.barrier)}
        self._openings = remembered | {barrier: opened}
        for peer, key in [member for member, wanted in self._early.items() if wanted == barrier]:
            del self._early[peer, key]
            self.messenger.send(peer, BARRIER_MEMBER.name, key, opened)

    def close_barrier(self, barrier: str, opened: Opened) -> None:
        """Make members that come from now on wait for the next opening."""
        if self._openings.get(barrier) is opened:
            del self._openings[barrier]

    def _answer_member(self, knock: Knock, envelope: Envelope, now: float) -> None:
        if opened := self._openings.get(envelope.key):
            self.messenger.send(knock.sender, BARRIER_MEMBER.name, knock.seat, opened)
            return
        self._early[knock.sender, knock.seat] = envelope.key
        if len(self._early) > _EARLY_MEMBERS_REMEMBERED:
            del self._early[next(iter(self._early))]
