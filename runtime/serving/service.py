"""The part of serving that every node has, whether or not a coordinator, a worker or a router lives on it."""

from collections.abc import Callable

from ...events.codec import Envelope
from ...events.event import Failure, Message
from ...events.peers import address_of
from ...events.record import Cause
from ...events.text import loggable
from ...fsm.cache.index import PrefixIndex
from ...fsm.serving.assignment import ASSIGNMENT, add_assignment_resolvers
from ...fsm.serving.attempt import ATTEMPT
from ...fsm.serving.coordinator import COORDINATOR
from ...fsm.serving.load_tracker import LoadTracker
from ...fsm.serving.payloads import Payloads
from ...fsm.serving.registration import REGISTRATION
from ...fsm.serving.request import REQUEST
from ...fsm.serving.router import ROUTER
from ...fsm.serving.router_call import ROUTER_CALL
from ...fsm.serving.router_protocol import Book, Standing
from ...fsm.serving.router_request import ROUTER_REQUEST, add_router_resolvers
from ...fsm.serving.unlogged_messages import UNLOGGED_MESSAGES, Probe
from ...fsm.serving.worker import WORKER
from ...fsm.serving.worker_protocol import ROLES, Leave, Role
from ..core import Host, Messenger, Service
from ..options import NodeOptions
from .leader_tracker import LeaderTracker, Outranked


class ServingService(Service):
    """Hosts the serving machines, and passes heartbeats and unlogged messages to the handles on this node."""

    machines = (COORDINATOR, REQUEST, ATTEMPT, WORKER, REGISTRATION, ASSIGNMENT, ROUTER, ROUTER_REQUEST, ROUTER_CALL)

    def __init__(self, host: Host, options: NodeOptions) -> None:
        super().__init__()
        self.messenger = host.service(Messenger)
        self.leaders = self.messenger.stable_ids = LeaderTracker(host, self.messenger)
        add_assignment_resolvers(host.engine)
        add_router_resolvers(host.engine)
        self.payloads = Payloads(host.engine, is_durable=host.durable)
        self.listeners: dict[str, Callable[[Message, float], None]] = {}
        """By the key in the envelope, the coordinator, worker or router that takes an unlogged message."""
        self.on_heartbeat: dict[object, Callable[[], None]] = {}
        self.load_tracker: LoadTracker | None = None
        """The coordinator's, if the node has one."""
        self.prefix_index: PrefixIndex | None = None
        """The coordinator's, if its policy looks at the workers' caches."""
        self._host = host
        self.message_handlers = dict.fromkeys(UNLOGGED_MESSAGES, self._pass_on)
        self.message_handlers |= {Outranked: self.leaders.note_outranked}
        self.message_filters = {ROUTER: self._can_log_request}
        # A registration re-sends when a name moves. It lists no address, because a refused connection must not fail it.
        self.pending_addresses = {REGISTRATION: lambda _: ()}

    def start(self) -> None:
        """Take up a coordinator id from the log. Its entities stay dormant until the `Coordinator` is made."""
        host = self._host
        ids = host.engine.store(COORDINATOR).open if host.durable else ()
        # Without an epoch, workers could not follow the id to another address.
        self.leaders.own = next((id for id in ids if host.epoch or address_of(id) == host.driver.address), "")
        for store in host.engine.stores.values() if self.leaders.own else ():
            store.is_dormant = isinstance(store.machine.survives_restart, str)

    def heartbeat(self) -> None:
        for callback in list(self.on_heartbeat.values()):
            callback()

    def _pass_on(self, message: Message, envelope: Envelope, now: float) -> None:
        if isinstance(message, Probe) and message.registration not in self._host.engine.store(REGISTRATION).open:
            self.messenger.send(message.sender, message.machine, message.registration, Leave())
        elif listener := self.listeners.get(envelope.key):
            listener(message, now)

    def _can_log_request(self, key: str, message: Message, now: float, cause: Cause | None) -> bool:
        """Refuse a remote router's new request while the log fails. A record of it would only add to the backlog."""
        host, error = self._host, self._host.log_writer.error
        if error is None or type(message) is not Book or host.engine.get(REQUEST, message.request):
            return True
        # A short outage of a shared log is waited out, since the database comes back or a standby takes over.
        if host.epoch and host.durable and now < host.log_failing_since + 2 * host.timeouts.lease:
            return True
        refusal = Standing(1, "failed", failure=Failure("log_failed", loggable(error), host.peer))
        self.messenger.send(message.sender, ROUTER_REQUEST.name, message.request, refusal)
        return False


def check_role(role: object) -> Role:
    if role not in ROLES:
        raise ValueError(f"a role is one of {', '.join(ROLES)}, not {role!r}")
    return ROLES[ROLES.index(role)]
