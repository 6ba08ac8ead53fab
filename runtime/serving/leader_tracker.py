"""Coordinator ids: the one that this node speaks under, and which node leads each of the others.

A durable coordinator speaks to its workers and routers under a coordinator id, which is a peer id that outlasts its
node. With a shared log, the id can move to a standby. Each holder then has a higher epoch than the one before.
"""

from ...events.codec import Envelope
from ...events.event import Message
from ...events.log.store import DeposedError
from ...events.peers import name_of
from ...fsm.serving.assignment import ASSIGNMENT
from ...fsm.serving.attempt import ATTEMPT
from ...fsm.serving.registration import REGISTRATION
from ...fsm.serving.request import REQUEST
from ...fsm.serving.router import ROUTER
from ...fsm.serving.router_call import ROUTER_CALL
from ...fsm.serving.router_request import ROUTER_REQUEST
from ...fsm.serving.unlogged_messages import CacheWanted, Probe, WorkerList
from ...fsm.serving.worker import WORKER
from ..core import Host
from ..core.messaging import Messenger, Ping, StableIds

_COORDINATOR_MACHINES = frozenset({WORKER.name, ROUTER.name, REQUEST.name, ATTEMPT.name})
_CLIENT_MACHINES = (REGISTRATION.name, ASSIGNMENT.name, ROUTER_REQUEST.name, ROUTER_CALL.name)
"""Only a coordinator sends to these."""
_COORDINATOR_MESSAGES = (Ping, Probe, CacheWanted, WorkerList)
"""A ping is among them, since that is how a worker learns where the coordinator has moved."""


class Outranked(Message, omit_defaults=True):
    """Tells a leader that the sender has heard from its successor, which has this epoch."""

    coordinator_id: str
    epoch: int


class LeaderTracker(StableIds):
    """Sends a coordinator's messages under its id, and drops messages from leaders that have been replaced."""

    def __init__(self, host: Host, messenger: Messenger) -> None:
        super().__init__()
        self.has_coordinator = False
        """Whether a `Coordinator` has been made on this node."""
        self._host = host
        self._messenger = messenger
        self._epochs: dict[str, int] = {}
        """By coordinator id, the highest epoch that we have heard."""

    def id_to_send_as(self, machine: str, message: Message) -> str:
        is_from_coordinator = machine in _CLIENT_MACHINES or isinstance(message, _COORDINATOR_MESSAGES)
        return self.own if self.has_coordinator and is_from_coordinator else ""

    def reason_to_drop(self, envelope: Envelope, now: float) -> str | None:
        # Even pings go unanswered, so that the workers retire a coordinator that is never started again.
        if not self.has_coordinator and (envelope.to == self.own or envelope.machine in _COORDINATOR_MACHINES):
            return "for a coordinator that has not started"
        if (id := envelope.stable_id) and not self.accepts(id, envelope.epoch, envelope.sender, now):
            self._messenger.send_unlogged(envelope.sender, Outranked(id, self._epochs.get(id, 0)))
            return "from a deposed leader"
        return None

    def accepts(self, id: str, epoch: int, holder: str, now: float) -> bool:
        """Return whether to accept a message from this holder of a coordinator id.

        A message with an older epoch is refused. The first message with a newer epoch records the new leader, and
        re-sends all unanswered messages to it.
        """
        known = self._epochs.get(id, 0)
        if epoch > known:
            self._epochs[id], self.holders[id] = epoch, holder
            if known:
                self._host.engine.timers.resend_now(_CLIENT_MACHINES, now)
        # A database that is restored from a backup gives an epoch out again. Its second holder is refused, and so
        # steps down, and the holder after that is accepted.
        return epoch >= known and (not epoch or self.holders[id] == holder)

    def note_outranked(self, message: Outranked, envelope: Envelope, now: float) -> None:
        if message.coordinator_id == self.own and message.epoch >= self._host.epoch:
            why = f"{name_of(message.sender)} has heard from a leader with epoch {message.epoch}"
            self._host.depose(DeposedError(why))
