"""A request, as its router in another process sees it: sent until it is known, then following the coordinator."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...events.event import Event, Failure
from ..effects import Send, Submit
from ..engine import Engine
from ..machine import BuiltInMachine, Machine
from ..table import FAILED, NEW, NO_DEADLINE, STAY, Effect, Entity, Expired, Fail, State, edge, ignore
from .attempt import OutputBegan
from .registration import REGISTRATION, DropRouterRequests, SendRouterRequests, member_of
from .request import DONE, STREAMING, TRYING, UNFINISHED, RequestView, no_second_answer
from .router_call import ROUTER_CALL
from .router_protocol import Book, Standing, StandingSeen, Withdraw
from .worker_protocol import MAX_TOMBSTONES, TELL_OUTCOME_S, TOMBSTONE_S, SendTask, Task

UNSENT, SENT = UNANSWERED = "unsent", "sent"

_FORGOTTEN = Failure("cancelled", "its router no longer knows it")


class Ask(Event):
    _skip_validation = True
    member: str
    task: Task
    timeout_s: float


class Attach(Event):
    _skip_validation = True
    registration: str
    coordinator: str


class Detach(Event):
    """Its registration has ended, and with that the request at the coordinator."""

    failure: Failure


class RouterRequestData(RequestView):
    member: str = ""
    timeout_s: float = 0.0
    registration: str = ""
    coordinator: str = ""
    """Empty while it cannot have the request: before that is sent, and after it has ended there."""
    standing: str = ""
    version: int = 0
    delivering: str | None = None
    """The attempt whose output has reached the client."""

    def asked(self, event: Ask) -> "RouterRequestData":
        return RouterRequestData(event.task, member=event.member, timeout_s=event.timeout_s)

    def attached(self, event: Attach) -> "RouterRequestData":
        return replace(self, registration=event.registration, coordinator=event.coordinator)

    def detached(self, _: Event) -> "RouterRequestData":
        return replace(self, registration="", coordinator="")

    def informed(self, event: Standing) -> "RouterRequestData":
        return replace(
            self.noted(event),
            standing=event.state,
            version=event.version,
            attempts=event.attempts,
            attempt=event.attempt,
            endpoints=event.endpoints,
            result=event.result,
        )

    def noted(self, event: Standing) -> "RouterRequestData":
        return self if event.state in UNFINISHED else replace(self, coordinator="")

    def delivered(self, event: OutputBegan) -> "RouterRequestData":
        return replace(self, delivering=event.attempt)

    def outlives_coordinator(self, event: Detach) -> bool:
        """No attempt of it is known here, so the next coordinator may as well have it."""
        return event.failure.code == "peer_gone"

    def is_from_earlier_coordinator(self, event: Standing) -> bool:
        return event.sender != self.coordinator

    def is_old_news(self, event: Standing) -> bool:
        return event.version <= self.version

    def is_an_end(self, event: Standing) -> bool:
        return event.state not in UNFINISHED

    def is_second_answer(self, event: Standing) -> bool:
        return self.delivering not in (None, event.attempt) and event.state != FAILED

    def state(self) -> str:
        return self.standing


def _book(booking: Entity[RouterRequestData]) -> tuple[Effect]:
    data = booking.data
    send = Send(data.coordinator, "router", data.registration, Book(booking.key, data.task))
    return (SendTask(ROUTER_REQUEST.name, booking.key, send) if data.task.payload_bytes else send,)


def _withdraw(booking: Entity[RouterRequestData]) -> Iterator[Effect]:
    if booking.data.coordinator and booking.failure is not None:
        yield Send(booking.data.coordinator, "request", booking.key, Withdraw(booking.failure))


def _acknowledge(booking: Entity[RouterRequestData], event: Standing) -> tuple[Effect]:
    return (Send(event.sender, "request", booking.key, StandingSeen(event.version)),)


def _disown(booking: Entity[RouterRequestData], event: Standing) -> tuple[Effect]:
    """So a copy of a booking that comes after the coordinator has forgotten the original holds nothing for long."""
    if event.state in UNFINISHED:
        return (Send(event.sender, "request", booking.key, Withdraw(booking.failure or _FORGOTTEN)),)
    return _acknowledge(booking, event)


def _timeout(booking: Entity[RouterRequestData]) -> float:
    return booking.data.timeout_s


_KNOWN = (SENT, *UNFINISHED)
_informed = RouterRequestData.informed

# fmt: off
ROUTER_REQUEST: Machine[RouterRequestData] = BuiltInMachine(
    "router_booking",
    data=RouterRequestData,
    states=[
        State(UNSENT, rank=0, deadline=_timeout, waits_for="a coordinator"),
        State(SENT,   rank=0, deadline=_timeout, owes=_book, waits_for="the coordinator to take it"),
        # From here on the coordinator has the deadlines, and its silence ends the registration.
        *(State(name, rank=1, deadline=NO_DEADLINE, waits_for="news from the coordinator") for name in TRYING),
        State(STREAMING, rank=2, deadline=NO_DEADLINE, waits_for="news from the coordinator"),
        State(DONE,   final=True),
        State(FAILED, final=True, owes=_withdraw, deadline=TELL_OUTCOME_S),
    ],
    edges=[
        edge(NEW, Ask, UNSENT, apply=RouterRequestData.asked),
        edge(UNSENT, Attach, SENT, apply=RouterRequestData.attached),

        ignore((UNSENT, *_KNOWN, FAILED), Standing, "that coordinator no longer has it",
               when=RouterRequestData.is_from_earlier_coordinator, react=_disown),
        ignore(_KNOWN, Standing, "late or repeated", when=RouterRequestData.is_old_news, react=_acknowledge),
        edge(UNFINISHED, Standing, FAILED,
             when=RouterRequestData.is_second_answer, apply=RouterRequestData.noted, failure=no_second_answer, react=_acknowledge),
        edge((SENT, *TRYING), Standing, (*UNFINISHED, DONE, FAILED),
             apply=_informed, choose=RouterRequestData.state, react=_acknowledge),
        edge(STREAMING, Standing, (DONE, FAILED),
             when=RouterRequestData.is_an_end, apply=_informed, choose=RouterRequestData.state, react=_acknowledge),
        edge(FAILED, Standing, STAY, apply=RouterRequestData.noted, react=_disown),
        ignore((NEW, DONE), Standing, "the request is over", react=_disown),

        edge(UNFINISHED, OutputBegan, STAY, when=RouterRequestData.is_current, apply=RouterRequestData.delivered),
        edge(UNFINISHED, OutputBegan, FAILED, failure=no_second_answer),

        edge(SENT, Detach, UNSENT, when=RouterRequestData.outlives_coordinator, apply=RouterRequestData.detached),
        edge(_KNOWN, Detach, FAILED, apply=RouterRequestData.detached),
        edge(FAILED, Detach, STAY, apply=RouterRequestData.detached),
        edge(FAILED, Expired, STAY, apply=RouterRequestData.detached),
    ],
    keep_open=lambda booking: bool(booking.data.coordinator),
    shed=lambda booking: RouterRequestData(attempts=booking.attempts),
    survives_restart=False,
    tombstone_s=TOMBSTONE_S,
    max_tombstones=MAX_TOMBSTONES,
)
# fmt: on


def add_router_resolvers(engine: Engine) -> None:
    """Bookings wait for a registration. They and their calls then last only as long as it does."""
    bookings, calls = engine.store(ROUTER_REQUEST), engine.store(ROUTER_CALL)

    def send(order: SendRouterRequests) -> Iterator[Effect]:
        registration = engine.store(REGISTRATION).open[order.registration].data
        for booking in bookings.open.values():
            if booking.state == UNSENT and booking.data.member == member_of(order.registration):
                yield Submit(ROUTER_REQUEST, booking.key, Attach(order.registration, registration.coordinator or ""))

    def drop(order: DropRouterRequests) -> Iterator[Effect]:
        for booking in bookings.open.values():
            if booking.data.registration == order.registration:
                yield Submit(ROUTER_REQUEST, booking.key, Detach(order.failure))
        for call in calls.open.values():
            if call.data.made is not None and call.data.made.registration == order.registration:
                yield Submit(ROUTER_CALL, call.key, Fail(order.failure))

    engine.add_resolver(SendRouterRequests, send)
    engine.add_resolver(DropRouterRequests, drop)
