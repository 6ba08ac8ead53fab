"""How many records, messages and syncs a request and a room take."""

import time
from collections import Counter

import numpy as np
import pytest
from clusters import manual_cluster, submit_request
from helpers import eventually, filled
from lamp import LAMP, Heat, Installed, SwitchedOn
from prometheus_client import CollectorRegistry

from kvratchet.events import Event, read_log
from kvratchet.fsm import NEW, NO_DEADLINE, Machine, Send, State, edge
from kvratchet.runtime import Coordinator, Metrics, Node, Router, Timeouts, Worker
from kvratchet.runtime.core.log_writer import LogWriter

NO_REPEATS = Timeouts(heartbeat=100, suspect=200, retire=200, resend=100)


def events_of(story, machine):
    rows = (line.split() for line in story.splitlines() if line.lstrip().startswith("+"))
    return [row[6] if row[4] == "->" else row[5] for row in rows if row[3] == machine]


def test_a_request_that_finds_free_workers_is_routed_by_its_first_record():
    with manual_cluster("u") as (world, coordinator, _):
        (registry := CollectorRegistry()).register(Metrics(world.node("r")))
        submit_request(coordinator, assign=False).attempt.finish()
        assert events_of(story := world.story("a"), "request") == ["Submitted", "AttemptDone"]
        assert "role=union worker=u#1" in story.splitlines()[0]
        labels = {"node": "r", "machine": "request", "state": "queued"}
        figures = [registry.get_sample_value(f"kvratchet_state_seconds_{name}", labels) for name in ("count", "sum")]
        assert figures == [1, 0]


def test_a_request_that_must_wait_is_dispatched_by_a_record_of_its_own():
    with manual_cluster("u") as (world, coordinator, workers):
        workers["u"].pause()
        world.run(0.1)
        request = submit_request(coordinator, assign=False)
        workers["u"].resume()
        request.next_attempt(1).finish()
        assert events_of(world.story("a"), "request") == ["Submitted", "Dispatched", "AttemptDone"]


def test_a_registered_routers_request_is_sent_by_its_first_record_and_never_hears_that_it_is_queued():
    with manual_cluster("u") as (world, _, _):
        (router := Router(world.node("f"), coordinator=world.address("r"))).wait_registered(1)
        submit_request(router, assign=False).next_attempt(1).finish()
        world.run(1)
        assert events_of(world.story("a"), "router_booking") == ["Ask", "Standing", "OutputBegan", "Standing"]


def test_an_interrupt_in_a_policy_stops_the_node_and_leaves_a_sound_log(tmp_path):
    def interrupted(workers, demand):
        raise KeyboardInterrupt

    with Node("n", log=tmp_path / "n.db") as node:
        coordinator = Coordinator(node, policy=interrupted)
        Worker(node, "union", coordinator=node.address)
        eventually(lambda: [worker.serving for worker in coordinator.workers()] == [True])
        with pytest.raises(KeyboardInterrupt):
            submit_request(coordinator)
        with pytest.raises(RuntimeError, match="middle of a step"):
            submit_request(coordinator)
    assert "request" not in {record.machine for record in read_log(tmp_path / "n.db")}


@pytest.mark.parametrize(("block_bytes", "announced"), [(4096, False), (2**20, True)])
def test_a_room_announces_its_write_only_if_that_does_not_leave_at_once(tmp_path, block_bytes, announced):
    with Node("p", timeouts=NO_REPEATS) as p, Node("d", timeouts=NO_REPEATS, log=tmp_path / "d.db") as d:
        source, target = filled(2, block_bytes), np.zeros((2, block_bytes), np.uint8)
        sent, received = p.register("kv", source), d.register("kv", target)
        for id in range(2):  # The first room makes the connection.
            (sender := p.sender(id, sent)).send([id])
            d.receiver(id, received, [id], source=p.peer).wait(10)
            sender.wait(10)
            time.sleep(0.05)
        assert (source == target).all()
    events = [record.event["@"] for record in read_log(tmp_path / "d.db") if record.key.startswith("1@")]
    assert events == ["OpenReceiver", "Held", *["Writing"] * announced, "Sent", "Release"]


def test_a_policy_that_raises_once_fails_that_request_and_is_not_asked_again():
    errors = [KeyError("no such tenant")]

    def policy(workers, demand):
        if errors:
            raise errors.pop()
        return workers[0]

    with Node("n") as node:
        coordinator = Coordinator(node, policy=policy)
        Worker(node, "union", coordinator=node.address)
        eventually(lambda: [worker.serving for worker in coordinator.workers()] == [True])
        first, second = (submit_request(coordinator, id, assign=False) for id in "ab")
        assert "no such tenant" in first.failure.message and second.state == "running"


class Flood(Event):
    to: str
    count: int


FLOODER = Machine(
    "flooder",
    states=[State("flooded", rank=0, deadline=NO_DEADLINE)],
    edges=[
        edge(NEW, Flood, "flooded", react=lambda _, e: [Send(e.to, LAMP, str(n), SwitchedOn()) for n in range(e.count)])
    ],
)


def test_a_durable_node_syncs_once_for_a_burst_of_messages_and_acts_on_none_before_that(tmp_path, monkeypatch):
    batches, add, stored_when_heated = Counter(), LogWriter.add, []

    def count(writer, records):
        batches[writer] += bool(records)
        return add(writer, records)

    def heat(_):
        stored_when_heated.append(node._host.log_writer.stored_seq)

    options = {"log": tmp_path / "n.db", "durable": True, "timeouts": NO_REPEATS, "effects": {Heat: heat}}
    with Node("n", machines=[LAMP], **options) as node, Node("f", machines=[FLOODER]) as flooder:
        for number in range(50):
            node.submit(LAMP, str(number), Installed())
        monkeypatch.setattr(LogWriter, "add", count)
        flooder.submit(FLOODER, "k", Flood(node.address, 50))
        eventually(lambda: len(stored_when_heated) == 50)
        assert batches[node._host.log_writer] == 1 and min(stored_when_heated) >= 100
