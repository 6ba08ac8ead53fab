"""An order machine, and the program that wrote `tests/logs/orders-format-1.db.gz` with release 0.1.0 and was killed.

The log holds the fingerprint of this machine, so the machine's text must not change.
"""

import os
import signal
import sys

from kvratchet.events import Event
from kvratchet.fsm import NEW, NO_DEADLINE, STAY, Data, Machine, State, edge, replace
from kvratchet.runtime import Node


class Placed(Event):
    price: int = 100


class Noted(Event):
    note: str


class Paid(Event):
    pass


class Order(Data):
    total: int = 119
    notes: tuple[str, ...] = ()


def with_tax(order, placed):
    return Order(total=placed.price * 119 // 100)


def order_machine(data=Order, place=with_tax, **options):
    return Machine(
        "order",
        data=data,
        states=[State("open", rank=0, deadline=NO_DEADLINE), State("paid", final=True)],
        edges=[
            edge(NEW, Placed, "open", apply=place),
            edge("open", Noted, STAY, apply=lambda order, e: replace(order, notes=(*order.notes, e.note))),
            edge("open", Paid, "paid"),
        ],
        tombstone_s=float("inf"),
        **options,
    )


if __name__ == "__main__":
    machine = order_machine()
    node = Node("shop", machines=[machine], log=sys.argv[1], log_gb=0.0001, durable=True)
    node.submit(machine, "early", Placed())
    node.submit(machine, "early", Noted("fragile"))
    for _ in range(1000):
        node.submit(machine, "nobody", Paid())
    node.submit(machine, "late", Placed(200))
    node.submit(machine, "late", Paid())
    node.submit(machine, "late", Paid())
    os.kill(os.getpid(), signal.SIGKILL)
