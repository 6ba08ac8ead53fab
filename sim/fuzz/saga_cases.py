"""Cases in which users' own machines run a saga across two nodes."""

import random

from msgspec import Struct

from .serving_cases import BUSY_S

SHOP, STOCK_NODE = "shop", "stock"


class OrderSpec(Struct, frozen=True):
    """One order."""

    key: str
    at_s: float
    charge_s: float
    """How long the handler of its charge takes."""
    notes: int
    """How many notes it gets. With more than a few, its data is stored as changes."""


class SagaSetup(Struct, frozen=True):
    has_async_handler: bool


def draw_saga(rng: random.Random) -> tuple[SagaSetup, tuple[OrderSpec, ...]]:
    orders = (
        OrderSpec(f"order-{number}", round(rng.uniform(0, BUSY_S), 2), rng.choice([0, 1, 3, 6]), rng.choice([0, 2, 12]))
        for number in range(rng.randint(1, 5))
    )
    return SagaSetup(rng.random() < 0.5), tuple(orders)
