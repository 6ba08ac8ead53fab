"""The last lines of a story, and the lines of `stuck`: outcomes, waits, and nodes that are gone."""

import re
import subprocess
import sys

import pytest
from clusters import add_worker, manual_cluster, submit_request
from lamp import LAMP, Installed
from sim_helpers import Ranks, Side

from kvratchet.cli.main import main
from kvratchet.runtime import Coordinator, Node, Router
from kvratchet.sim import Crash, Pause, World

KILLED = """
import os, sys, numpy
from kvratchet.runtime import Node
node = Node("p", log=sys.argv[1], durable=True)
node.sender(7, node.register("kv", numpy.zeros((4, 8))))
node.sleep(0.5)
os.kill(os.getpid(), 9)
"""


@pytest.fixture
def lines(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command, and returns the lines of its output that are not records."""
    monkeypatch.chdir(tmp_path)

    def lines(*arguments):
        assert main(list(map(str, arguments))) == 0
        return ending(capsys.readouterr().out)

    return lines


def ending(story):
    return [line for line in story.splitlines() if not re.match(r" *\+\d|\d+ repeats", line)]


def begin_transfer(world):
    p, d = Side(world, "p"), Side(world, "d")
    p.sends("a", [1], last=False)
    d.receives("a", [5, 6], p)
    world.run(1)
    return p, d


@pytest.mark.parametrize(("seconds", "verdict"), [(10, "silent"), (100, "retired"), (10, "dead")])
def test_a_line_says_what_a_peer_recorded_of_a_killed_node(lines, seconds, verdict):
    with World(log="run.db") as world:
        p, d = begin_transfer(world)
        peer = p.node.peer
        world.inject(Crash(nodes=("p",)))
        world.run(seconds)
        if verdict == "dead":
            d.node.declare_dead(peer)
        world.run(0.1)
        world.story("a")  # This writes out the records that the nodes still hold.
        outputs = lines("story", "a", "run.db"), lines("stuck", "run.db", "--node", "p", "--after", 0)
    expected = (
        r"sender a@0 on p was last between_chunks, and waited for [a-z ]+ engine's next chunk\. "
        rf"The log of p ends at 0\.\d+; d recorded it as {verdict} at [\d.]+\.$"
    )
    for shown in outputs:
        assert any(re.search(expected, line) for line in shown), shown


def test_a_worlds_logs_in_memory_show_a_killed_node_too():
    with World() as world:
        begin_transfer(world)
        world.inject(Crash(nodes=("p",)))
        world.run(10)
        assert "d recorded it as silent" in world.story("a")


def test_a_node_that_was_heard_again_is_not_said_to_be_gone():
    with World() as world:
        p, _ = begin_transfer(world)
        p.sends("b", [2])
        world.inject(Pause(nodes=("p",), for_s=7))
        world.run(10)
        assert "-> recovered" in world.story("p")
        assert ending(world.story("b"))[0].startswith("sender b@0 on p is still bootstrapping")


def test_a_line_names_a_later_node_of_the_same_name_and_of_no_other(lines):
    def run(name):
        with Node(name, machines=[LAMP], log=f"later-{name}.db") as node:
            node.submit(LAMP, "lamp", Installed())

    subprocess.run([sys.executable, "-c", KILLED, "killed.db"], check=False)
    run("q")
    assert "is still bootstrapping" in lines("story", 7, ".")[0]
    run("p")
    for line in (lines("story", 7, ".")[0], *lines("stuck", ".", "--after", 0)):
        assert re.search(r"was last bootstrapping, .* of p ends at \S+Z; a later node named p started at \S+Z\.$", line)


def test_an_entity_that_survives_a_restart_on_its_log_still_waits(lines):
    for key in ("first", "second"):
        with Node("n", machines=[LAMP], log="n.db", durable=True) as node:
            node.submit(LAMP, key, Installed())
    assert lines("story", "first", "n.db") == ["lamp first on n is still off, and waits for its next event."]


def test_outcomes_are_sorted_and_each_attempt_is_summed_up_first():
    with World() as world:
        p, d = Ranks(world, "p", 1), Ranks(world, "d", 2)
        rooms = d.receives("a", [5], p, attempt=2)
        world.run(1)
        rooms[1].abort("no more")
        world.run(1)
        d.receives("a", [6], p, attempt=10)
        p.sends("a", [1], attempt=10)
        world.run(1)
        assert ending(world.story("a")) == [
            "attempt 2 failed on 3 of 3 sides; first on d:1: no more (aborted).",
            "attempt 10 succeeded on 3 of 3 sides.",
            "sender a@2 on p ended as failed: no more (aborted).",
            "receiver a@2 on d:0 ended as failed: no more (aborted).",
            "receiver a@2 on d:1 ended as failed: no more (aborted).",
            "sender a@10 on p ended as success.",
            "receiver a@10 on d:0 ended as success.",
            "receiver a@10 on d:1 ended as success.",
        ]


def test_a_side_that_a_restart_ended_is_counted_once():
    with World() as world:
        begin_transfer(world)
        world.inject(Crash(nodes=("p",), for_s=1))
        world.run(10)
        assert [line.partition(" ended")[0] for line in ending(world.story("a"))] == [
            "sender a@0 on p",
            "receiver a@0 on d",
        ]


def test_a_request_is_told_with_its_workers_and_its_continuation():
    with manual_cluster("p", "d0") as (world, coordinator, _):
        request = submit_request(coordinator, assign=False, resumable=True)
        add_worker(world, "d1")
        request.attempt.fail("no memory", role="decode")
        world.run(1)
        request.attempt.first_token()
        request.attempt.fail("it died")
        request.resume(3).attempt.finish()
        assert [re.sub(r"a/\S+", "a2", line) for line in ending(world.story("a"))] == [
            "request a on r went to p (prefill) and d0 (decode), and then to p (prefill) and d1 (decode).",
            "request a on r was resumed after 3 tokens, because it was cut off: it died (worker_error).",
            "request a2 on r went to p (prefill) and d0 (decode).",
            "request a2 on r ended as done.",
        ]


def test_a_request_that_its_router_has_replaced_is_given_no_cause():
    with manual_cluster("p", "d0") as (world, coordinator, _):
        request = submit_request(coordinator, assign=False, resumable=True)
        request.attempt.first_token()
        request.resume(1)
        assert "request a on r was resumed after 1 token." in ending(world.story("a"))


@pytest.mark.parametrize("assign", [False, True])
def test_an_answer_that_does_not_need_its_coordinator_is_not_said_to_fail_with_it(assign):
    with World() as world:
        Coordinator(world.node("r"))
        add_worker(world, "u")
        submit_request(Router(world.node("f"), coordinator=world.address("r")), assign=assign)
        world.run(1)
        world.inject(Crash(nodes=("r",), for_s=1))
        world.run(10)
        told = "\n".join(ending(world.story("a")))
    assert f"on r {'ended as failed' if assign else 'has no known outcome'}: r restarted (restarted)." in told
    assert ("failed" in told) == assign == ("may have reached its client" not in told)


def test_a_parked_sender_is_said_to_wait_for_its_own_node(lines):
    words = ": a receiver has asked for the room, and node p has not opened it"
    with World(log="run.db") as world:
        p, d = Side(world, "p"), Side(world, "d")
        d.receives("a", [5], p)
        world.run(3)
        world.story("a")  # This writes out the records that the nodes still hold.
        assert f"sender a@0 on p is still parked{words}." in lines("story", "a", "run.db")
        assert lines("stuck", "run.db", "--node", "p", "--after", 0)[0].endswith(words)
        assert any(line.endswith(words) for line in lines("state", "run.db"))


def test_a_room_that_was_closed_before_it_met_its_peer_says_so():
    with World() as world:
        Side(world, "p").sends("a", [1]).close()
        assert ending(world.story("a")) == [
            "sender a@0 on p ended as failed: the room was closed before it finished,"
            " while it waited for the receiver to open the room (aborted)."
        ]
