"""Users' own machines on a live node: the log, effect handlers and messages."""

import sqlite3
import threading
from contextlib import closing

import pytest
from helpers import eventually
from lamp import LAMP, Dimmed, Heat, Installed, Lamp, SwitchedOn, Warm

from kvratchet.events import LogError, read_log
from kvratchet.fsm import FAILED, NEW, Machine, Send, State, edge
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
        ({Heat: lambda _: "warm"}, "has no row for 'warm'"),
        ({}, "no handler for Heat: pass one in effects="),
    ],
)
def test_a_handler_that_goes_wrong_fails_its_entity(effects, message):
    with Node("n", machines=[LAMP], effects=effects) as node:
        switch_on(node)
        eventually(lambda: state_of(node) == FAILED)
        assert message in node.get(LAMP, "k").failure.message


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
