"""The run of a saga case: users' own machines on two durable nodes, with handlers and a follower, through restarts."""

import math
from functools import partial

from ...events import Event, LogError, Record
from ...runtime import Node
from ...runtime.handles import host_of
from ..faults import Skew
from ..nodes import start_loop
from ..world import World
from .cases import Case
from .runs import CaseRun
from .saga_cases import SHOP, STOCK_NODE, OrderSpec, SagaSetup
from .saga_machines import OPEN_S, ORDER, STOCK, Charge, Charged, Noted, Placed, Refund, Refunded

_RETRY_S = 0.5


class SagaRun(CaseRun):
    """Checks that an order ends either paid, charged and reserved, or with none of the three."""

    def __init__(self, world: World, case: Case) -> None:
        super().__init__(world, case)
        assert isinstance(case.setup, SagaSetup)
        self._orders = {spec.key: spec for spec in case.workload if isinstance(spec, OrderSpec)}
        self._notes = {key: list[str]() for key in self._orders}
        """By order, the notes that the node has acknowledged."""
        self._placed_at: dict[str, float] = {}
        self._charged: set[str] = set()
        self._followed: list[int] = []
        effects = {Charge: self._charge_async if case.setup.has_async_handler else self._charge, Refund: self._refund}
        self._spawn(SHOP, self._run_shop, machines=[ORDER], effects=effects, durable=True)
        self._spawn(STOCK_NODE, lambda _: None, machines=[STOCK], durable=True)

    def check(self) -> None:
        if not self._await(self._has_settled):
            self._report("", "an order or the follower has not ended after all was healed")
            return
        shop, stock = self._world.node(SHOP), self._world.node(STOCK_NODE)
        for order in shop.entities(ORDER):
            item = stock.get(STOCK, order.key)
            found = order.state, item and item.state, order.key in self._charged
            if found not in (("paid", "held", True), ("cancelled", "released", False)):
                self._report(order.key, f"order {order.key} ended as {found}")
            if not set(self._notes[order.key]) <= set(order.data.notes):
                self._report(order.key, f"order {order.key} has lost a note that was acknowledged")

    def _has_settled(self) -> bool:
        shop = self._world.node(SHOP)
        ended = {order.key for state in ("paid", "cancelled") for order in shop.entities(ORDER, state=state)}
        has_all_notes = all(len(self._notes[key]) == spec.notes for key, spec in self._orders.items())
        return ended == self._orders.keys() and has_all_notes and self._followed[-1:] == [host_of(shop).engine.seq]

    def _run_shop(self, node: Node) -> None:
        node.follow("audit", self._follow)
        for spec in self._orders.values():
            start_loop(node, partial(self._place, spec))

    def _place(self, spec: OrderSpec, node: Node) -> None:
        node.sleep(max(0, spec.at_s - self._world.now()))
        self._submit(node, spec.key, Placed(self._world.address(STOCK_NODE)))
        while len(notes := self._notes[spec.key]) < spec.notes:
            self._submit(node, spec.key, Noted(note := f"{len(notes):200}"))
            notes.append(note)
            node.sleep(spec.charge_s / 4)

    def _submit(self, node: Node, key: str, event: Event) -> None:
        while True:
            try:
                node.submit(ORDER, key, event)
                return
            except LogError:
                node.sleep(_RETRY_S)

    def _charge(self, work: Charge) -> Charged:
        self._world.node(SHOP).sleep(self._orders[work.order].charge_s)
        self._charged.add(work.order)
        return Charged()

    async def _charge_async(self, work: Charge) -> Charged:
        await self._world.node(SHOP).sleep_async(self._orders[work.order].charge_s)
        self._charged.add(work.order)
        return Charged()

    def _refund(self, work: Refund) -> Refunded:
        """Undo the charge. If a charge could still be running now, the order would end both cancelled and charged."""
        self._charged.discard(work.order)
        return Refunded()

    def _follow(self, record: Record[Event]) -> None:
        if record.seq > max(self._followed, default=0) + 1:
            self._report(record.key, f"the follower has missed the records before {record.seq}")
        self._followed.append(record.seq)
        if isinstance(record.event, Placed) and record.verdict == "applied":
            self._placed_at[record.key] = record.time
        elif record.machine == ORDER.name and record.before != record.after and record.after in ("paid", "refunding"):
            is_late = record.time - self._placed_at.get(record.key, math.nan) > OPEN_S - 1e-6
            # A skew makes the clock jump at a restart.
            is_skewed = any(isinstance(fault, Skew) and SHOP in fault.nodes for fault in self._case.plan.faults)
            if is_late != (record.after == "refunding") and not is_skewed:
                self._report(record.key, f"order {record.key} became {record.after} on the wrong side of its deadline")

    def _report(self, key: str, message: str) -> None:
        self._simulation.checker.report("saga", SHOP, key, message)
