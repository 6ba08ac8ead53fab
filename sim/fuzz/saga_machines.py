"""The machines of the saga case. They are written as a user would write them, and use most of the framework."""

from collections.abc import Iterator

from ...events import Event, Message
from ...fsm import NEW, NO_DEADLINE, STAY, Data, Effect, Entity, Expired, Machine, Send, State, Work, edge, replace

OPEN_S = 4.0
"""How long an order may take until it is paid."""


class Placed(Event):
    stock: str
    """The address of the node that has the stock."""


class Noted(Event):
    note: str


class Charged(Event):
    pass


class Reserve(Message):
    pass


class Release(Message):
    pass


class Reserved(Message):
    pass


class Released(Message):
    pass


class Charge(Work):
    order: str


class Refund(Work):
    order: str


class Refunded(Event):
    pass


class Order(Data):
    stock: str = ""
    notes: tuple[str, ...] = ()


def _reserve(order: Entity[Order]) -> Iterator[Effect]:
    yield Send(order.data.stock, "stock", order.key, Reserve())


def _release(order: Entity[Order]) -> Iterator[Effect]:
    yield Send(order.data.stock, "stock", order.key, Release())


def _add_note(order: Order, event: Noted) -> Order:
    return replace(order, notes=(*order.notes, event.note))


def _answer(item: Entity[Data], request: Message) -> Iterator[Effect]:
    yield Send(request.sender, "order", item.key, Reserved() if item.state == "held" else Released())


ORDER = Machine(
    "order",
    data=Order,
    states=[
        State(
            "open",
            deadline=OPEN_S,
            children=[
                State("reserving", rank=0, owes=_reserve),
                State("charging", rank=1, owes=lambda order: [Charge(order.key)]),
            ],
        ),
        State("refunding", rank=2, deadline=NO_DEADLINE, owes=lambda order: [Refund(order.key)]),
        State("releasing", rank=3, deadline=NO_DEADLINE, owes=_release),
        State("paid", final=True),
        State("cancelled", final=True),
    ],
    edges=[
        edge(NEW, Placed, "open", apply=lambda _, placed: Order(placed.stock)),
        edge(("open", "refunding", "releasing", "paid", "cancelled"), Noted, STAY, apply=_add_note),
        edge("reserving", Reserved, "charging"),
        edge("charging", Charged, "paid"),
        edge("open", Expired, "refunding"),
        edge("refunding", Refunded, "releasing"),
        edge("releasing", Released, "cancelled"),
    ],
)

STOCK = Machine[Data](
    "stock",
    states=[State("held", rank=0, deadline=NO_DEADLINE), State("released", final=True)],
    edges=[
        edge((NEW, "held"), Reserve, "held", react=_answer),
        edge((NEW, "held", "released"), Release, "released", react=_answer),
    ],
)
