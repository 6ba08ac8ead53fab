"""A machine whose code is generated from a description, and one run of a node with it, for a process of its own."""

import os
import random
import signal
from dataclasses import dataclass, field
from functools import partial

import msgspec

from kvratchet.events import Event, LogError
from kvratchet.fsm import NEW, NO_DEADLINE, STAY, Data, Machine, State, Upgrade, edge, replace
from kvratchet.runtime import Node
from kvratchet.runtime.core.log_writer import LogWriter

RATES = {}
"""What `apply` looks up, so that an edit changes what it calls and not its text."""


@dataclass
class Code:
    tax: int = 19
    doubles: bool = False
    min_payment: int = 0
    default_price: int = 0
    defaults: dict = field(default_factory=lambda: {"total": 0, "field_0": 0})
    can_cancel: bool = False
    waiting_state: str = "waiting_0"
    upgrades: list = field(default_factory=list)
    """Each is `("field", old, new)` or `("state", old, new)`."""


class Paid(Event):
    amount: int


class Noted(Event):
    text: str
    drop: bool


class Cancelled(Event):
    pass


def renamed(old, new, data):
    return {new if name == old else name: value for name, value in data.items()}


def build(code):
    """Return the machine and its opening event."""
    RATES["tax"] = code.tax
    placed = msgspec.defstruct("Placed", [("price", int, code.default_price)], bases=(Event,))
    fields = [(name, int, default) for name, default in code.defaults.items()]
    containers = [("notes", list[str], []), ("sizes", dict[str, int], {}), ("seen", frozenset[str], frozenset())]
    data = msgspec.defstruct("Order", [*fields, *containers], bases=(Data,))

    def place(order, event):
        return replace(order, total=event.price * (100 + RATES["tax"]) // 100)

    def place_twice(order, event):
        return replace(order, total=2 * event.price)

    def pay(order, event):
        return replace(order, **dict.fromkeys(list(code.defaults)[1:2], event.amount))

    def note(order, event):
        notes = [*order.notes[event.drop :], event.text]
        sizes = {key: size for key, size in order.sizes.items() if key in notes} | {event.text: len(notes)}
        return replace(order, notes=notes, sizes=sizes, seen=order.seen | {event.text[:3]})

    waiting = code.waiting_state
    edges = [
        edge(NEW, placed, "open", apply=place_twice if code.doubles else place),
        edge("open", Paid, waiting, when=lambda _, event: event.amount >= code.min_payment, apply=pay),
        edge(waiting, Paid, "paid", when=lambda _, event: event.amount % 4 == 0),
        edge(("open", waiting), Noted, STAY, apply=note),
        edge("open", Cancelled, "paid") if code.can_cancel else edge("paid", Cancelled, STAY),
    ]
    states = [State(name, rank=rank, deadline=NO_DEADLINE) for rank, name in enumerate(("open", waiting))]
    upgrades = [
        Upgrade(data=partial(renamed, old, new)) if kind == "field" else Upgrade(states={old: new})
        for kind, old, new in code.upgrades
    ]
    return Machine(
        "order", data=data, states=[*states, State("paid", final=True)], edges=edges, upgrades=upgrades
    ), placed


def entities(node, machine):
    return {
        e.key: {"state": e.state, "version": e.version, "since": e.since, **msgspec.to_builtins(e.data, order="sorted")}
        | {"size_order": list(e.data.sizes)}
        for e in node.entities(machine)
    }


def run(code, path, seed, events, is_killed, pipe):
    """Send the entities as they are found and as they are left, or else the reason why the node refuses to open."""
    rng, (machine, placed) = random.Random(seed), build(code)
    if is_killed and events < 100:  # The kill comes before any snapshot is stored in the background.
        LogWriter.store_snapshot = lambda _: None
    try:
        node = Node("shop", listen=None, machines=[machine], log=path, log_gb=0.0001, durable=True)
    except LogError as error:
        pipe.send(str(error))
        return
    found = entities(node, machine)
    for _ in range(events):
        note = Noted(rng.randbytes(100).hex(), rng.random() < 0.3)
        choices = [placed(), placed(rng.randrange(200)), Paid(rng.randrange(10)), Cancelled(), *[note] * 8]
        node.submit(machine, str(rng.randrange(3 + len(found))), rng.choice(choices))
    pipe.send((found, entities(node, machine)))
    if is_killed:
        os.kill(os.getpid(), signal.SIGKILL)
    node.close()
