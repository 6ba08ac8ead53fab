"""Effect handlers: their order, their results and errors, `async` ones, and what `close` does with them."""

import asyncio
import threading
import time

import anyio
import pytest
from helpers import eventually
from msgspec import field

from kvratchet.events import Event
from kvratchet.fsm import FAILED, NEW, NO_DEADLINE, STAY, Data, DefinitionError, Machine, State, Work, edge, replace
from kvratchet.fsm.effects import work_digest
from kvratchet.runtime import Node, Timeouts


class Placed(Event):
    pass


class Reserved(Event):
    pass


class Cancelled(Event):
    pass


class Reserve(Work):
    key: str


class Unreserve(Work):
    pass


def order_machine(hook="entered", **cancelled):
    return Machine(
        "order",
        states=[
            State("reserving", rank=0, deadline=NO_DEADLINE, **{hook: lambda order: [Reserve(order.key)]}),
            State("paused", rank=0, deadline=NO_DEADLINE),
            State("reserved", final=True),
            State("cancelled", final=True, **cancelled),
        ],
        edges=[
            edge((NEW, "paused"), Placed, "reserving"),
            edge("reserving", Placed, "paused"),
            edge("reserving", Reserved, "reserved"),
            edge("reserving", Cancelled, "cancelled"),
        ],
    )


ORDER = order_machine()


def running(machine, reserve, unreserve=None, **options):
    return Node("n", listen=None, machines=[machine], effects={Reserve: reserve, Unreserve: unreserve}, **options)


def test_one_entitys_work_runs_in_order_and_holds_up_no_other():
    machine, done, go_on = order_machine(entered=lambda _: [Unreserve()]), [], threading.Event()

    def reserve(work):
        if work.key == "slow":
            go_on.wait(10)
        done.append(work.key)

    with running(machine, reserve, lambda _: done.append("unreserve")) as node:
        node.submit(machine, "slow", Placed())
        node.submit(machine, "slow", Cancelled())
        node.submit(machine, "quick", Placed())
        eventually(lambda: done)
        go_on.set()
    assert done == ["quick", "slow", "unreserve"]


@pytest.mark.parametrize("durable", [False, True])
def test_close_finishes_work_and_stores_its_results(tmp_path, caplog, durable):
    def reserve(work):
        time.sleep(0.05)
        node.submit(ORDER, work.key, Reserved())

    with running(ORDER, reserve, log=tmp_path / "n.db", durable=durable) as node:
        for number in range(100):
            node.submit(ORDER, str(number), Placed())
    with running(ORDER, None, log=tmp_path / "n.db") as node:
        assert len(node.entities(ORDER, state="reserved")) == 100 and not caplog.text


@pytest.mark.parametrize("hook", ["entered", "owes"])
def test_close_names_the_work_that_a_restart_will_not_repeat(caplog, hook):
    machine, go_on = order_machine(hook), threading.Event()
    node = running(machine, lambda _: go_on.wait(10) and None)
    for number in range(40):
        node.submit(machine, str(number), Placed())
    node.close(timeout=0.1)
    go_on.set()
    assert ("40 effects unfinished, which a restart will not repeat: Reserve of order 0," in caplog.text) == (
        hook == "entered"
    )


@pytest.mark.parametrize("starts_as_none", [False, True])
def test_work_after_a_restart_is_repeated_until_the_variable_for_its_node_is_assigned(tmp_path, caplog, starts_as_none):
    if starts_as_none:
        node = None

    def reserve(work):
        node.submit(machine, work.key, Reserved())

    with running(machine := order_machine("owes"), lambda _: None, log=tmp_path / "n.db") as first:
        first.submit(machine, "a", Placed())
    with running(machine, reserve, log=tmp_path / "n.db", timeouts=Timeouts(resend=0.02)) as second:
        eventually(lambda: "will be repeated" in caplog.text or second.get(machine, "a").failure)
        node = second
        assert node.wait(machine, "a", timeout=10).state == "reserved"


def test_a_handler_may_close_its_node(caplog):
    node = running(ORDER, lambda _: node.close(timeout=None))
    node.submit(ORDER, "a", Placed())
    eventually(lambda: node._host.is_closed)
    assert not caplog.text


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit, ValueError])
@pytest.mark.parametrize("is_async", [False, True])
def test_whatever_a_handler_raises_fails_its_entity(error, is_async):
    def reserve(_):
        raise error

    async def reserve_async(work):
        reserve(work)

    with running(ORDER, reserve_async if is_async else reserve) as node:
        node.submit(ORDER, "a", Placed())
        assert error.__name__ in node.wait(ORDER, "a", timeout=10).failure.message


def test_a_result_never_reaches_a_later_entity_under_the_same_key():
    machine, results, go_on, records = order_machine(tombstone=False), [None, Reserved()], threading.Event(), []
    with running(machine, lambda _: go_on.wait(10) and results.pop()) as node:
        node.subscribe(records.append)
        for event in (Placed(), Cancelled(), Placed()):
            node.submit(machine, "a", event)
        go_on.set()
    assert node.get(machine, "a").state == "reserving" and not results
    assert records[-1].reason == "refused: the work was for an earlier entity under this key"


@pytest.mark.parametrize("hook", ["entered", "owes"])
@pytest.mark.parametrize(("moves", "state"), [(0, FAILED), (1, "paused"), (2, "reserving")])
def test_an_exception_counts_only_while_the_entity_stays_in_its_state(hook, moves, state, caplog):
    machine, divisors, go_on = order_machine(hook), [0], threading.Event()

    def reserve(_):
        started.set()
        go_on.wait(10)
        return (divisors and 1 / divisors.pop()) or None

    started = threading.Event()
    with running(machine, reserve) as node:
        for _ in range(1 + moves):
            node.submit(machine, "a", Placed())
        started.wait(10)
        go_on.set()
    assert node.get(machine, "a").state == state and ("failed, but the entity has left" in caplog.text) == bool(moves)


def test_an_edge_that_stays_starts_what_is_newly_owed():
    class Stock(Data):
        wanted: bool = False

    state = State("open", rank=0, deadline=60, owes=lambda stock: [Reserve("")] * stock.data.wanted)
    rows = [
        edge(NEW, Placed, "open"),
        edge("open", Placed, STAY, apply=lambda stock, _: replace(stock, wanted=True)),
        edge("open", Reserved, STAY, apply=lambda stock, _: replace(stock, wanted=False)),
    ]
    machine, answers = Machine("stock", data=Stock, states=[state], edges=rows), [Reserved(), None]
    with running(machine, lambda _: answers.pop(), timeouts=Timeouts(resend=0.02)) as node:
        node.submit(machine, "a", Placed())
        node.submit(machine, "a", Placed())
        eventually(lambda: node.get(machine, "a").version == 3)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_async_handlers_run_side_by_side_on_the_nodes_loop(backend):
    async def main():
        arrived, all_arrived = [], anyio.Event()

        async def reserve(work):
            arrived.append(work.key)
            if len(arrived) == 200:
                all_arrived.set()
            await all_arrived.wait()
            return Reserved()

        async with running(ORDER, reserve) as node:
            for number in range(200):
                await node.submit_async(ORDER, str(number), Placed())
            assert (await node.wait_async(ORDER, "0", timeout=20)).state == "reserved"
        return len(node.entities(ORDER, state="reserved"))

    assert anyio.run(main, backend=backend) == 200


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize(("hook", "state"), [("owes", "reserving"), ("entered", FAILED)])
def test_the_end_of_the_loop_fails_only_work_that_would_not_be_repeated(backend, hook, state, caplog):
    machine = order_machine(hook)

    async def main():
        started = anyio.Event()

        async def reserve(_):
            started.set()
            await anyio.sleep_forever()

        node = running(machine, reserve)
        node.submit(machine, "a", Placed())
        await started.wait()
        return node

    with anyio.run(main, backend=backend) as node:
        assert node.get(machine, "a").state == state
    assert ("will be repeated" in caplog.text) == (hook == "owes")


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_close_cancels_an_async_handler_that_outlasts_it(backend):
    async def main():
        ended = anyio.Event()

        async def reserve(_):
            try:
                await anyio.sleep_forever()
            finally:
                ended.set()

        node = running(ORDER, reserve)
        node.submit(ORDER, "a", Placed())
        await node.aclose(timeout=0.5)
        with anyio.fail_after(10):
            await ended.wait()
        return node.get(ORDER, "a").state

    assert anyio.run(main, backend=backend) == "reserving"


def test_the_id_of_work_is_what_the_first_release_gave():
    class Cart(Data):
        total: int = 0
        items: tuple[str, ...] = ()

    class Charge(Work):
        cart: Cart
        events: list[Event]
        tries: int = 1

    assert work_digest(Charge(Cart(items=("a",)), [Placed()])) == "2e0757c2ab7d"


def test_the_id_of_work_uses_stored_names_and_leaves_out_empty_defaults():
    class Parcel(Data):
        tags: list[str] = []  # noqa: RUF012
        grams: int = field(default=0, name="g")

    class Ship(Work):
        parcel: Parcel

    assert work_digest(Ship(Parcel(grams=5))) == "7531ece32158"


def test_close_runs_owed_work_whose_state_was_left_and_equal_work_runs_twice():
    machine, done = order_machine("owes", entered=lambda _: [Unreserve(), Unreserve()]), []
    with running(
        machine, lambda work: time.sleep(0.1) or done.append("reserve"), lambda _: done.append("back")
    ) as node:
        for event in (Placed(), Placed(), Placed(), Cancelled()):
            node.submit(machine, "a", event)
    assert done == ["reserve", "reserve", "back", "back"]


def test_a_final_state_cannot_owe():
    with pytest.raises(DefinitionError, match="state cancelled is final, so its owes would never run"):
        order_machine(owes=lambda _: [Unreserve()])


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_blocking_call_on_the_handlers_loop_is_refused_and_close_does_not_wait_in_vain(backend, caplog):
    async def idle(_):
        await anyio.sleep(0)

    async def main():
        node = running(ORDER, idle)
        follower, _ = node.follow("all", idle), node.subscribe(idle)
        node.submit(ORDER, "a", Placed())
        for wait in (lambda: node.wait(ORDER, "a"), follower.wait):
            with pytest.raises(RuntimeError, match="would block the event loop"):
                wait()
        node.close(timeout=None)

    anyio.run(main, backend=backend)
    assert "Reserve of order a" in caplog.text and "an async subscriber may miss records" in caplog.text
