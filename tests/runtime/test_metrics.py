"""Prometheus metrics, and the reports of failures to `logging`."""

import logging

from clusters import add_worker, submit_request
from helpers import eventually, filled
from lamp import LAMP, Installed, Removed
from prometheus_client import CollectorRegistry, generate_latest
from sim_helpers import Side

from kvratchet.events import Failure
from kvratchet.fsm import Fail
from kvratchet.runtime import Coordinator, Metrics, Node, Router
from kvratchet.sim import Crash, FailLog, World


def scraper(*nodes):
    (registry := CollectorRegistry()).register(Metrics(*nodes))
    assert generate_latest(registry)
    return lambda name, **labels: registry.get_sample_value(f"kvratchet_{name}", labels)


def test_states_verdicts_time_and_lag_are_counted():
    with World() as world:
        node = world.node("n", machines=[LAMP])
        node.submit(LAMP, "earlier", Installed())
        value, lamp = scraper(node), {"node": "n", "machine": "lamp"}
        node.submit(LAMP, "k", Installed())
        assert value("entities", **lamp, state="off") == 2 == value("log_lag_records", node="n")
        world.run(2)
        node.submit(LAMP, "k", Removed())
        node.submit(LAMP, "k", Removed())
        node.submit(LAMP, "earlier", Fail(Failure("broke", "it broke")))
        world.inject(FailLog(nodes=("n",), for_s=40))
        world.run(35)
        assert [value("records_total", **lamp, verdict=verdict) for verdict in ("applied", "ignored")] == [3, 1]
        assert [value("state_seconds_bucket", **lamp, state="off", le=le) for le in ("1.0", "3.0", "+Inf")] == [0, 2, 2]
        assert (value("state_seconds_sum", **lamp, state="off"), value("entities", **lamp, state="off")) == (4, 0)
        assert value("failures_total", **lamp, code="broke") == 1 == value("log_failing", node="n")
        world.run(10)
        assert value("log_failing", node="n") == 0 == value("log_lag_records", node="n")


def test_a_built_in_machine_has_series_only_once_it_is_used():
    with World() as world:
        node = world.node("r", machines=[LAMP])
        value, queued = scraper(node), {"node": "r", "machine": "request", "state": "queued"}
        assert value("entities", node="r", machine="lamp", state="off") == 0 and value("entities", **queued) is None
        submit_request(Coordinator(node)).cancel()
        assert value("entities", **queued) == 0


def test_a_request_that_is_cut_off_counts_as_failed_only_if_it_is_not_resumed():
    with World() as world:
        Coordinator(node := world.node("r"))
        add_worker(world, "u")
        router = Router(front := world.node("f"), coordinator=node.address)
        value = scraper(node, front)
        for id in ("resumed", "lost"):
            request = submit_request(router, id, assign=False, resumable=True)
            (attempt := request.next_attempt(1)).first_token()
            attempt.fail("its engine died").wait(1)
            world.run(0.1)
            if id == "resumed":
                request.resume(3).next_attempt(1).finish().wait(1)
        world.run(61)
        machines = (("r", "attempt"), ("r", "request"), ("f", "router_booking"))
        assert [value("failures_total", node=n, machine=m, code="worker_error") for n, m in machines] == [2, 1, 1]


def test_bytes_are_counted_when_they_land():
    with Node("p") as p, Node("d") as d:
        value, source = scraper(p, d), filled(16, 32)
        room = d.receiver(1, d.register("kv", source * 0), [1, 2, 3], source=p.address)
        p.sender(1, p.register("kv", source)).send([4, 5, 6])
        room.wait(10)
        assert [value("sent_bytes_total", node=node, pool="kv") for node in "pd"] == [96, 0]


def test_quarantine_is_counted():
    with World(fences=False) as world:
        p, d = Side(world, "p"), Side(world, "d")
        value = scraper(d.node)
        p.sends("a", [1], last=False)
        d.receives("a", [5, 6], p)
        world.run(1)
        world.inject(Crash(nodes=("p",)))
        world.run(20)
        assert [value(f"quarantined_{what}", node="d", pool="kv") for what in ("rooms", "blocks")] == [1, 2]


def test_failures_go_to_logging_once_and_a_flood_is_summed_up(caplog, tmp_path):
    def fail(key, code="broke"):
        node.submit(LAMP, key, Installed())
        node.submit(LAMP, key, Fail(Failure(code, "two\nlines")))

    with caplog.at_level(logging.INFO, "kvratchet"), Node("n", machines=[LAMP], log=tmp_path / "n.db") as node:
        fail("routine", "cancelled")
        for number in range(50):
            fail(str(number))
        node.sleep(1.1)
        fail("last")
        eventually(lambda: "'last'" in caplog.text)
    Node("n", machines=[LAMP], log=tmp_path / "n.db").close()
    routine, first, *_, last = caplog.records
    assert (routine.levelname, first.levelname, first.kvratchet["code"]) == ("INFO", "WARNING", "broke")
    assert first.getMessage() == "n: lamp '0': 'broke: two\\nlines'" and "(and 31 before it" in last.getMessage()
