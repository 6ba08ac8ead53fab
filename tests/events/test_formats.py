"""Logs that any earlier version wrote still open. Nothing under tests/logs/format-* is ever changed or removed."""

import gzip
import json
import runpy
from contextlib import closing

import msgspec
import pytest
from helpers import ROOT
from lamp import LAMP, Lamp
from orders import Order, order_machine
from stored_shapes import REQUIRED, SENDER, stored_shapes

from kvratchet.analysis.replay import outcomes_of, replay
from kvratchet.analysis.story import build_story
from kvratchet.events import Event, read_log
from kvratchet.events.log.sqlite_log import FORMAT_VERSION, SqliteLog
from kvratchet.fsm import NEW, NO_DEADLINE, Data, Machine, State, Upgrade, edge
from kvratchet.fsm.engine import Engine
from kvratchet.fsm.room.protocol import AbortHeard, Closed, RoomConfig
from kvratchet.fsm.room.receiver_data import OpenReceiver
from kvratchet.runtime import Node
from kvratchet.runtime.core.recovery import Recovery
from kvratchet.runtime.services import BUILT_IN

FORMATS = [ROOT / f"tests/logs/format-{version}" for version in range(1, FORMAT_VERSION + 1)]
LOGS = [(folder, *log) for folder in FORMATS for log in json.loads((folder / "expected.json").read_text()).items()]


def unpacked(folder, name, tmp_path):
    (tmp_path / name).write_bytes(gzip.decompress((folder / f"{name}.gz").read_bytes()))
    return tmp_path / name


@pytest.mark.parametrize(("folder", "name", "expected"), LOGS, ids=[f"{log[0].name}/{log[1]}" for log in LOGS])
def test_an_old_log_replays_and_its_snapshots_and_index_hold(folder, name, expected, tmp_path):
    result = replay([path := unpacked(folder, name, tmp_path)], [LAMP])
    assert (result.mismatches, {"records": result.records, "outcomes": result.outcomes}) == ([], expected)
    with closing(SqliteLog(path, "read")) as store:
        engines = [Engine(stream, (*BUILT_IN, LAMP)) for stream in store.streams()]
        for engine in engines:
            (recovery := Recovery()).begin(engine, store, engine.node)
            recovery.replay_tail(engine, store, engine.node)
            assert (recovery.snapshot is None) == (not store.snapshots(engine.node))
        assert outcomes_of(engines) == expected["outcomes"]
        last = list(read_log(path))[-1]
        assert name != "lamps.db" or last in build_story(last.key, [store]).records


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_node_goes_on_from_an_old_snapshot_of_a_users_machine(folder, tmp_path):
    with Node("n", machines=[LAMP], log=unpacked(folder, "lamps.db", tmp_path)) as node:
        assert node._host.log_writer.log.truncated_through("n") > 0
        gone = node._host.engine.get(LAMP, "gone")  # `node.get` would evict this tombstone, which has expired by now.
        assert (node.get(LAMP, "first").data, gone.state) == (Lamp(7), "removed")


@pytest.mark.parametrize("folder", FORMATS[1:], ids=lambda folder: folder.name)
def test_an_old_log_keeps_its_outcomes_and_its_followers(folder, tmp_path):
    machine, seen = order_machine(place=lambda *_: 1 / 0, upgrades=[Upgrade()]), []
    with Node("shop", machines=[machine], log=unpacked(folder, "orders.db", tmp_path)) as node:
        node.follow("totals", lambda record: seen.append(record.event.note)).wait(10)
        assert node.get(machine, "large").data == Order(119, tuple(seen)) and len(seen) == 30


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_stored_struct_keeps_its_tag_its_fields_order_and_their_defaults_and_only_gains_optional_ones(folder):
    now = stored_shapes()
    for name, fields in json.loads((folder / "shapes.json").read_text()).items():
        if fields[-1:] == [SENDER]:  # A message is stored by field name, and inherits this field as its last.
            now[name].insert(len(fields) - 1, now[name].pop(now[name].index(SENDER)))
        assert now.get(name, [])[: len(fields)] == fields, name
        assert all(default != REQUIRED for _, default in now[name][len(fields) :]), name


@pytest.mark.parametrize(("flags", "is_open"), [({}, False), ({"finds_every_rank": True}, True)], ids=["old", "new"])
def test_rank_0s_answer_ends_a_failed_receivers_search_only_in_older_logs(flags, is_open):
    rank_0, engine = "p:0#1@tcp://p:7000", Engine("d#1", BUILT_IN)
    opening = OpenReceiver(1, RoomConfig(), "fence", 5.0, address=rank_0, **flags)
    for event in (opening, Closed(), AbortHeard(1, sender=rank_0)):
        assert engine.submit("receiver", "a@0", event, 0.0).verdict == "applied"
    assert ("a@0" in engine.store("receiver").open) == is_open


def test_the_script_that_writes_a_new_formats_logs_still_works(tmp_path):
    runpy.run_path(ROOT / "tests/logs/write.py")["write_case"](3, tmp_path / "case.db")
    result = replay([tmp_path / "case.db"], [])
    assert result.records and not result.mismatches


def test_a_user_may_rename_an_event_and_its_fields_and_add_more(tmp_path):
    def machine(event, data, apply):
        states = [State("open", rank=0, deadline=NO_DEADLINE)]
        return Machine("order", data=data, states=states, edges=[edge(NEW, event, "open", apply=apply)])

    class Placed(Event):
        price: int

    class Ordered(Event, tag="Placed"):
        cents: int = msgspec.field(name="price")
        currency: str = "EUR"

    class Order(Data):
        due: str = ""

    old = machine(Placed, Order, lambda _, event: Order(f"{event.price}"))
    new = machine(Ordered, Order, lambda _, event: Order(f"{event.cents} {event.currency}"))
    with Node("n", machines=[old], log=tmp_path / "n.db") as node:
        node.submit(old, "a", Placed(30))
    with Node("n", machines=[new], log=tmp_path / "n.db") as node:
        assert node.get(new, "a").data == Order("30")
    with Node("n", machines=[new], log=tmp_path / "n.db", rebuild=[new]) as node:
        assert node.get(new, "a").data == Order("30 EUR")
