"""Users' own machines on a live node: the log, effect handlers and messages."""

import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from datetime import timedelta

import pytest
from helpers import ROOT, eventually
from lamp import LAMP, Dimmed, Heat, Installed, Lamp, SwitchedOn, Warm

from kvratchet.events import LogError, Message, read_log
from kvratchet.fsm import FAILED, NEW, DefinitionError, Machine, Send, State, Work, WorkFailed, edge
from kvratchet.runtime import Node, Timeouts
from kvratchet.runtime.core.messaging import Messenger


def switch_on(node):
    node.submit(LAMP, "k", Installed())
    node.submit(LAMP, "k", SwitchedOn())


def state_of(node):
    return node.get(LAMP, "k").state


@pytest.mark.parametrize("durable", [False, True])
def test_a_reopened_log_gives_the_same_entity_and_goes_on(tmp_path, durable):
    options = {
        "machines": [LAMP],
        "effects": {Heat: lambda _: Warm()},
        "log": tmp_path / "n.db",
        "durable": durable,
    }
    with Node("n", **options) as node:
        switch_on(node)
        eventually(lambda: state_of(node) == "lit")
        node.submit(LAMP, "k", Dimmed(2))
        before = node.get(LAMP, "k")
    with Node("n", **options) as node:
        assert node.get(LAMP, "k") == before and before.data == Lamp(20)
        assert node.submit(LAMP, "k", Dimmed(2)).seq == 5


def test_work_runs_once_at_a_time_and_keeps_its_id_over_a_restart(tmp_path):
    ids, go_on = [], threading.Event()

    def heat(work):
        ids.append(work.id)
        go_on.wait(10)

    options = {"machines": [LAMP], "effects": {Heat: heat}, "log": tmp_path / "n.db"}
    for starts in (1, 2):
        with Node("n", timeouts=Timeouts(resend=0.01), **options) as node:
            switch_on(node)
            eventually(lambda starts=starts: len(ids) >= starts)
            node.sleep(0.1)
    go_on.set()
    assert len(ids) == 2 and ids[0] == ids[1] != ""


def test_a_durable_node_stores_a_record_before_its_effect_runs(tmp_path):
    seen = []
    effects = {Heat: lambda _: seen.append([record.after for record in read_log(tmp_path / "n.db")])}
    with Node("n", machines=[LAMP], effects=effects, log=tmp_path / "n.db", durable=True) as node:
        switch_on(node)
        assert eventually(lambda: seen)[0] == ["off", "warming"]


@pytest.mark.parametrize(
    ("effects", "message"),
    [
        ({Heat: lambda _: 1 / 0}, "ZeroDivisionError"),
        ({Heat: lambda _: "warm"}, "has no edge for 'warm'"),
        ({Heat: lambda _: Warm}, "as in Warm(), and not its class"),
    ],
)
def test_a_handler_that_goes_wrong_fails_its_entity(effects, message):
    with Node("n", machines=[LAMP], effects=effects) as node:
        switch_on(node)
        eventually(lambda: state_of(node) == FAILED)
        assert message in node.get(LAMP, "k").failure.message


def test_owed_work_without_a_handler_waits_for_a_node_that_has_one(tmp_path, caplog):
    for _ in range(2):
        with Node("n", machines=[LAMP], log=tmp_path / "n.db") as node:
            switch_on(node)
            assert state_of(node) == "warming"
    assert caplog.text.count("no handler for Heat") == 2
    with Node("n", machines=[LAMP], effects={Heat: lambda _: Warm()}, log=tmp_path / "n.db") as node:
        assert node.wait(LAMP, "k", state="lit", timeout=10).state == "lit"


def test_work_that_is_asked_for_only_once_fails_its_entity_without_a_handler():
    states = [State("on", rank=0, deadline=60, entered=lambda _: [Heat(1)])]
    with Node("n", machines=[machine := Machine("m", states=states, edges=[edge(NEW, Warm, "on")])]) as node:
        node.submit(machine, "k", Warm())
        assert "no handler for Heat: pass one in effects=" in node.get(machine, "k").failure.message


def test_after_a_restart_a_handler_can_use_the_variable_that_holds_its_node(tmp_path):
    options = {"machines": [LAMP], "log": tmp_path / "n.db", "listen": None}
    with Node("n", effects={Heat: lambda _: None}, **options) as first:
        for key in map(str, range(500)):
            first.submit(LAMP, key, Installed())
            first.submit(LAMP, key, SwitchedOn())
    with Node("n", effects={Heat: lambda _: node and Warm()}, **options) as node:
        assert {node.wait(LAMP, str(key), state="lit", timeout=20).state for key in range(500)} == {"lit"}


@pytest.mark.parametrize("durable", [False, True])
def test_work_that_fails_and_enters_its_state_again_is_repeated_after_a_pause(tmp_path, durable):
    states, calls = [State("on", rank=0, deadline=60, owes=lambda _: [Heat(1)])], []
    machine = Machine("m", states=states, edges=[edge(NEW, Warm, "on"), edge("on", WorkFailed, "on")])
    effects, options = {Heat: lambda _: calls.append(time.monotonic()) or 1 / 0}, {"timeouts": Timeouts(resend=0.2)}
    with Node("n", machines=[machine], effects=effects, log=tmp_path / "n.db", durable=durable, **options) as node:
        node.submit(machine, "k", Warm())
        eventually(lambda: len(calls) >= 3)
    assert calls[2] - calls[0] > 0.35


@pytest.mark.parametrize("event", ["SwitchedOn()", "Dimmed(0)"])
def test_a_bug_that_fails_an_entity_is_printed_with_its_traceback(event):
    program = f"""
from lamp import *
from kvratchet.runtime import Node
def heat(work): return 1 // 0 if "Sw" in {event!r} else Warm()
with Node("n", machines=[LAMP], effects={{Heat: heat}}, listen=None) as node:
    node.submit(LAMP, "k", Installed()), node.submit(LAMP, "k", SwitchedOn())
    node.wait(LAMP, "k", state="lit")
    node.submit(LAMP, "k", {event})
"""
    said = subprocess.run([sys.executable, "-c", program], cwd=ROOT / "tests/support", capture_output=True, text=True)
    assert "lamp 'k' has failed" in said.stderr and (", in heat" if "Sw" in event else ", in dim") in said.stderr


def test_a_deadline_that_is_already_past_expires_at_once():
    states = [State("on", rank=0, deadline=lambda _: -5)]
    with Node("n", machines=[machine := Machine("m", states=states, edges=[edge(NEW, Warm, "on")])]) as node:
        node.submit(machine, "k", Warm())
        assert node.wait(machine, "k", timeout=10).failure.code == "deadline"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"deadline": timedelta(days=1)}, "a number of seconds"), ({"deadline": 1, "owes": [Heat(1)]}, "be a function")],
)
def test_a_state_with_a_value_of_the_wrong_kind_is_refused(options, message):
    with pytest.raises(DefinitionError, match=message):
        Machine("m", states=[State("on", rank=0, **options)], edges=[edge(NEW, Warm, "on")])


def test_names_that_would_silently_mean_something_else_are_refused():
    with pytest.raises(DefinitionError, match=r"Charge\.id would be overwritten"):

        class Charge(Work):
            id: str

    with pytest.raises(ValueError, match="leave log= out"):
        Node("n", log=":memory:")
    with Node("n", machines=[LAMP], listen=None) as node, pytest.raises(ValueError, match="a key is text"):
        node.get(LAMP, 1)


def test_a_message_names_its_sender_and_cause_and_other_events_are_not_accepted():
    with Node("lamp", machines=[LAMP], effects={Heat: lambda _: None}) as there:
        rows = [edge(NEW, Warm, "pressed", react=lambda *_: [Send(there.address, LAMP, "k", SwitchedOn())])]
        switch = Machine("switch", states=[State("pressed", final=True)], edges=rows)
        there.submit(LAMP, "k", Installed())
        records = []
        there.subscribe(records.append)
        with Node("switch", machines=[switch]) as here:
            pressed = here.submit(switch, "s", Warm())
            [record] = eventually(lambda: records)
            here._host.service(Messenger).send(there.address, "lamp", "k", Warm())
            eventually(lambda: "not declared as a message" in there.dropped())
        assert (record.event.sender, record.cause) == (here.peer, (pressed.node, pressed.seq))
        assert state_of(there) == "warming"


class Count(Message):
    number: int


@pytest.mark.parametrize(
    ("key", "number", "why"),
    [
        ("k", 3.0, "Count cannot be sent to another node: Expected `int`, got `float` - at `$.number`"),
        (7, 3, "the key 7 cannot be sent to another node: Expected `str`, got `int`"),
    ],
)
def test_a_message_that_its_recipient_could_not_read_fails_its_sender(key, number, why):
    rows = [edge(NEW, Warm, "on", react=lambda *_: [Send(node.address, "m", key, Count(number))])]
    machine = Machine("m", states=[State("on", rank=0, deadline=60)], edges=[*rows, edge(NEW, Count, "on")])
    with Node("n", machines=[machine]) as node:
        node.submit(machine, "s", Warm())
        assert why in node.wait(machine, "s", timeout=10).failure.message


def test_a_message_is_sent_even_if_its_annotations_cannot_be_evaluated():
    class Sent(Message, tag="Count"):
        number: "NotImported"  # noqa: F821

    rows = [edge(NEW, Warm, "on", react=lambda *_: [Send(node.address, "m", "k", Sent(3))]), edge(NEW, Count, "on")]
    machine = Machine("m", states=[State("on", final=True)], edges=rows)
    with Node("n", machines=[machine]) as node:
        node.submit(machine, "s", Warm())
        assert eventually(lambda: node.get(machine, "k")).state == "on"


def test_a_log_that_cannot_be_written_stops_new_work_and_loses_nothing(tmp_path):
    def rename(old, new):
        with closing(sqlite3.connect(tmp_path / "n.db")) as db:
            db.execute(f"ALTER TABLE {old} RENAME TO {new}")

    with Node("n", machines=[LAMP], log=tmp_path / "n.db", durable=True) as node:
        rename("batches", "away")
        for key in "ab":
            with pytest.raises(LogError, match="cannot write the log: no such table"):
                node.submit(LAMP, key, Installed())
        rename("away", "batches")
        eventually(lambda: node._host.log_writer.error is None)
        node.submit(LAMP, "c", Installed())
    assert [record.key for record in read_log(tmp_path / "n.db")] == ["a", "c"]


def test_a_log_that_no_longer_fits_its_machine_is_refused(tmp_path):
    with Node("n", machines=[LAMP], log=tmp_path / "n.db") as node:
        node.submit(LAMP, "k", Installed())
    changed = Machine("lamp", states=[State("on", final=True)], edges=[edge(NEW, Installed, "on")])
    with pytest.raises(LogError, match=r"'k' does not fit machine lamp: its state off is gone .* Upgrade\(states="):
        Node("n", machines=[changed], log=tmp_path / "n.db")


def test_a_reaction_that_calls_its_node_fails_its_entity_and_the_node_goes_on():
    rows = [edge(NEW, Warm, "on", react=lambda *_: [node.submit(LAMP, "k", Installed())])]
    machine = Machine("m", states=[State("on", rank=0, deadline=60)], edges=rows)
    with Node("n", machines=[LAMP, machine]) as node:
        node.submit(machine, "k", Warm())
        assert "a machine's function called it" in node.get(machine, "k").failure.message
        assert node.submit(LAMP, "k", Installed()).verdict == "applied"
