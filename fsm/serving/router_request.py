"""The `router_booking` machine, on a remote router: its copy of a request.

States:
    unsent: The request waits for the router to be registered.
    sent: `Book` is re-sent until the coordinator answers.
    queued, running, backing_off, streaming, done: The state that the coordinator last reported.
    failed: The request has failed on either side. `Withdraw` is re-sent while the coordinator may still have it.
"""

from collections.abc import Iterator

from ...events.event import Event, Failure
from .. import FAILED, NEW, NO_DEADLINE, STAY, Effect, Entity, Expired, Fail, Send, State, Submit, edge, ignore, replace
from ..engine import Engine
from ..machine import BuiltInMachine, Machine
from .attempt import OutputBegan
from .registration import REGISTRATION, DropRouterRequests, SendRouterRequests, member_of
from .request import DONE, RUNNING, STREAMING, TRYING, UNFINISHED, RequestView, output_began_failure
from .router_call import ROUTER_CALL
from .router_protocol import Book, Standing, StandingSeen, Withdraw
from .worker_protocol import MAX_TOMBSTONES, NOTIFY_OUTCOME_S, TOMBSTONE_S, SendTask, Task

UNSENT, SENT = UNANSWERED = "unsent", "sent"

_FORGOTTEN = Failure("cancelled", "its router no longer knows it")


class Ask(Event, omit_defaults=True):
    """The router's caller has submitted a request. If the router is registered, this also has `Attach`'s fields."""

    _skip_validation = True
    member: str
    """The router's id."""
    task: Task
    """What the request asks for."""
    timeout_s: float
    """How long the request may stay in `unsent`, and in `sent`."""
    registration: str = ""
    """The key of the router's registration, or empty if the request must wait for one."""
    coordinator: str = ""
    """The coordinator's peer id, or empty if there is no registration."""


class Attach(Event):
    """The router is registered, so the request can be sent."""

    _skip_validation = True
    registration: str
    """The key of the router's registration."""
    coordinator: str
    """The coordinator's peer id."""


class Detach(Event):
    """The router's registration has ended, so the coordinator no longer has the request."""

    failure: Failure
    """Why the registration ended."""


class RouterRequestData(RequestView):
    """The data of a `router_booking` entity."""

    member: str = ""
    """The router's id."""
    timeout_s: float = 0.0
    """How long the request may stay in `unsent`, and in `sent`."""
    registration: str = ""
    """The key of the registration under which the request was sent."""
    coordinator: str = ""
    """The peer id of the coordinator that may have the request.

    It is empty before it is sent and after it ends there.
    """
    standing: str = ""
    """The state that the coordinator last reported."""
    version: int = 0
    """The version of that report."""
    delivering: str | None = None
    """The key of the attempt whose output has reached the client, if any."""

    def submitted(self, event: Ask) -> "RouterRequestData":
        return RouterRequestData(
            event.task, 0, None, (), b"", event.member, event.timeout_s, event.registration, event.coordinator
        )

    def is_attached(self, event: Ask) -> bool:
        return bool(event.registration)

    def attached(self, event: Attach) -> "RouterRequestData":
        return replace(self, registration=event.registration, coordinator=event.coordinator)

    def detached(self, _: Event) -> "RouterRequestData":
        return replace(self, registration="", coordinator="")

    def updated(self, event: Standing) -> "RouterRequestData":
        return replace(
            self.detached_if_final(event),
            standing=event.state,
            version=event.version,
            attempts=event.attempts,
            attempt=event.attempt,
            endpoints=event.endpoints,
            result=event.result,
        )

    def detached_if_final(self, event: Standing) -> "RouterRequestData":
        """Forget the coordinator if the request has ended there, so that no `Withdraw` is owed."""
        return self if event.state in UNFINISHED else replace(self, coordinator="")

    def delivered(self, event: OutputBegan) -> "RouterRequestData":
        return replace(self, delivering=event.attempt)

    def can_be_resubmitted(self, event: Detach) -> bool:
        """Return whether the coordinator is gone, so that a request with no known attempt may go to the next."""
        return event.failure.code == "peer_gone"

    def is_from_earlier_coordinator(self, event: Standing) -> bool:
        return event.sender != self.coordinator

    def is_stale(self, event: Standing) -> bool:
        return event.version <= self.version

    def is_final(self, event: Standing) -> bool:
        return event.state not in UNFINISHED

    def follows_other_output(self, event: Standing) -> bool:
        """Return whether the coordinator has moved on from the attempt whose output the client has."""
        return self.delivering not in (None, event.attempt) and event.state != FAILED

    def reported_state(self) -> str:
        return self.standing


def _send_request(request: Entity[RouterRequestData]) -> tuple[Effect]:
    data = request.data
    send = Send(data.coordinator, "router", data.registration, Book(request.key, data.task))
    return (SendTask(ROUTER_REQUEST.name, request.key, send) if data.task.payload_bytes else send,)


def _withdraw(request: Entity[RouterRequestData]) -> Iterator[Effect]:
    if request.data.coordinator and request.failure is not None:
        yield Send(request.data.coordinator, "request", request.key, Withdraw(request.failure))


def _acknowledge(request: Entity[RouterRequestData], event: Standing) -> tuple[Effect]:
    return (Send(event.sender, "request", request.key, StandingSeen(event.version)),)


def _reply_unwanted(request: Entity[RouterRequestData], event: Standing) -> tuple[Effect]:
    """Answer a `Standing` for a request that the router no longer wants from that coordinator.

    An unfinished request is withdrawn. So a late copy of `Book`, which reopens a request that the coordinator had
    forgotten, holds its reservations for only one round trip.
    """
    if event.state in UNFINISHED:
        return (Send(event.sender, "request", request.key, Withdraw(request.failure or _FORGOTTEN)),)
    return _acknowledge(request, event)


def _timeout(request: Entity[RouterRequestData]) -> float:
    return request.data.timeout_s


_ATTACHED = (SENT, *UNFINISHED)
_updated = RouterRequestData.updated

# fmt: off
ROUTER_REQUEST: Machine[RouterRequestData] = BuiltInMachine(
    "router_booking",
    data=RouterRequestData,
    states=[
        State(UNSENT, rank=0, deadline=_timeout, waits_for="a coordinator"),
        State(SENT,   rank=0, deadline=_timeout, owes=_send_request, waits_for="the coordinator to take it"),
        # From here on the coordinator has the deadlines, and its silence ends the registration.
        *(State(name, rank=1, deadline=NO_DEADLINE, waits_for="news from the coordinator") for name in TRYING),
        State(STREAMING, rank=2, deadline=NO_DEADLINE, waits_for="news from the coordinator"),
        State(DONE,   final=True),
        State(FAILED, final=True, owes=_withdraw, deadline=NOTIFY_OUTCOME_S),
    ],
    edges=[
        edge(NEW, Ask, SENT, when=RouterRequestData.is_attached, apply=RouterRequestData.submitted),
        edge(NEW, Ask, UNSENT, apply=RouterRequestData.submitted),
        edge(UNSENT, Attach, SENT, apply=RouterRequestData.attached),

        ignore((UNSENT, *_ATTACHED, FAILED), Standing, "that coordinator no longer has it",
               when=RouterRequestData.is_from_earlier_coordinator, react=_reply_unwanted),
        ignore(_ATTACHED, Standing, "late or repeated", when=RouterRequestData.is_stale, react=_acknowledge),
        edge(UNFINISHED, Standing, FAILED, when=RouterRequestData.follows_other_output,
             apply=RouterRequestData.detached_if_final, failure=output_began_failure, react=_acknowledge),
        edge((SENT, *TRYING), Standing, (*UNFINISHED, DONE, FAILED),
             apply=_updated, choose=RouterRequestData.reported_state, react=_acknowledge),
        edge(STREAMING, Standing, (DONE, FAILED), when=RouterRequestData.is_final,
             apply=_updated, choose=RouterRequestData.reported_state, react=_acknowledge),
        edge(FAILED, Standing, STAY, apply=RouterRequestData.detached_if_final, react=_reply_unwanted),
        ignore((NEW, DONE), Standing, "the request is over", react=_reply_unwanted),

        edge((RUNNING, STREAMING), OutputBegan, STAY,
             when=RouterRequestData.is_current, apply=RouterRequestData.delivered),
        edge(UNFINISHED, OutputBegan, FAILED, failure=output_began_failure),

        edge(SENT, Detach, UNSENT, when=RouterRequestData.can_be_resubmitted, apply=RouterRequestData.detached),
        edge(_ATTACHED, Detach, FAILED, apply=RouterRequestData.detached),
        edge(FAILED, Detach, STAY, apply=RouterRequestData.detached),
        edge(FAILED, Expired, STAY, apply=RouterRequestData.detached),
    ],
    keep_open=lambda request: bool(request.data.coordinator),
    shed=lambda request: RouterRequestData(attempts=request.attempts),
    survives_restart=False,
    tombstone_s=TOMBSTONE_S,
    max_tombstones=MAX_TOMBSTONES,
)
# fmt: on


def add_router_resolvers(engine: Engine) -> None:
    """Add the resolvers that send a router's requests once it is registered, and drop them after."""
    requests, calls = engine.store(ROUTER_REQUEST), engine.store(ROUTER_CALL)

    def send(effect: SendRouterRequests) -> Iterator[Effect]:
        registration = engine.store(REGISTRATION).open[effect.registration].data
        for request in requests.open.values():
            if request.state == UNSENT and request.data.member == member_of(effect.registration):
                yield Submit(ROUTER_REQUEST, request.key, Attach(effect.registration, registration.coordinator or ""))

    def drop(effect: DropRouterRequests) -> Iterator[Effect]:
        for request in requests.open.values():
            if request.data.registration == effect.registration:
                yield Submit(ROUTER_REQUEST, request.key, Detach(effect.failure))
        for call in calls.open.values():
            if call.data.made is not None and call.data.made.registration == effect.registration:
                yield Submit(ROUTER_CALL, call.key, Fail(effect.failure))

    engine.add_resolver(SendRouterRequests, send)
    engine.add_resolver(DropRouterRequests, drop)
