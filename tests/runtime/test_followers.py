"""Followers, subscribers, and reading a log from an offset."""

import random
import subprocess
import sys
import threading
import time
from contextlib import closing

import anyio
import follower_process
import pytest
from helpers import ROOT, eventually
from lamp import LAMP, Dimmed, Installed, Removed

from kvratchet.events import LogError, read_log
from kvratchet.runtime import Node
from kvratchet.sim import Crash, FaultPlan, World

SHORT = 0.0001


def opened(path, **options):
    return Node("n", listen=None, machines=[LAMP], log=path, **options)


def fill(node, records):
    for _ in range(records):
        node.submit(LAMP, "nobody", Dimmed(1, ("x" * 1000,)))


@pytest.mark.parametrize("kills", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_a_follower_that_is_killed_over_retention_builds_the_same_table_as_one_pass(tmp_path, kills):
    def start(seed, events):
        command = [sys.executable, ROOT / "tests/support/follower_process.py", tmp_path, str(seed), str(events)]
        return subprocess.Popen(command, stdout=subprocess.PIPE)

    def read_on(one_pass, after):
        """Read the records so far. A stopped follower of its own keeps them from being dropped first."""
        for record in read_log(tmp_path / "n.db", after=after, machines=[LAMP]):
            follower_process.add(one_pass, record)
            after = record.seq
        with opened(tmp_path / "n.db", log_gb=SHORT) as node:
            node.follow("test", lambda _: None).wait()
        return after

    rng, seq = random.Random(kills), 0
    opened(tmp_path / "n.db").close()
    with closing(follower_process.open_table(":memory:")) as one_pass:
        for seed in range(kills):
            seq = read_on(one_pass, seq)
            with start(seed, 10**6) as process:
                process.stdout.readline()
                time.sleep(rng.uniform(0, 0.8))
                process.kill()
        for events in (1000, 500):
            seq = read_on(one_pass, seq)
            with start(events, events) as process:
                assert process.wait() == 0
        read_on(one_pass, seq)
        with closing(follower_process.open_table(tmp_path / "table.db")) as followed:
            assert sorted(followed.execute("SELECT * FROM lamps")) == sorted(one_pass.execute("SELECT * FROM lamps"))
    assert next(read_log(tmp_path / "n.db")).seq > 1


@pytest.mark.parametrize("name", [None, "n.db"])
def test_a_follower_gets_the_stored_records_as_submit_returned_them(tmp_path, name):
    seen = []
    with opened(name and tmp_path / name) as node:
        records = [node.submit(LAMP, "a", Installed())]
        follower = node.follow("all", seen.append)
        records += [node.submit(LAMP, "a", Removed()) for _ in range(3)]
        follower.wait(10)
        assert (seen, follower.position) == (records, 4)
        records.append(node.submit(LAMP, "b", Installed()))
        eventually(lambda: seen == records)
        with pytest.raises(ValueError, match="running already"):
            node.follow("all", print)


def test_a_follower_catches_up_at_close_and_resumes_where_it_stopped(tmp_path):
    seen = []
    for _ in range(3):
        with opened(tmp_path / "n.db") as node:
            follower = node.follow("all", lambda record: seen.append(record.seq))
            fill(node, 2)
            follower.wait(10)
            follower.close()
            fill(node, 2)
            node.follow("all", lambda record: seen.append(record.seq))
            fill(node, 2)
    assert seen == list(range(1, 19))


@pytest.mark.parametrize("start", [Node.subscribe, lambda node, fn: node.follow("flaky", fn)])
def test_a_function_that_raises_gets_the_record_again_and_holds_up_no_other(start, caplog):
    calls, others, may_pass = [], [], threading.Event()

    def flaky(record):
        calls.append(record.seq)
        if record.seq == 2 and not may_pass.is_set():
            raise OSError("the database is down")

    with opened(None) as node:
        start(node, flaky)
        node.subscribe(others.append)
        fill(node, 3)
        eventually(lambda: calls.count(2) > 1 and len(others) == 3)
        may_pass.set()
        eventually(lambda: 3 in calls)
    assert calls == sorted(calls) and calls.count(1) == 1 and "the database is down" in caplog.text


def test_waiting_for_a_failing_follower_names_the_cause():
    with opened(None) as node:
        fill(node, 1)
        with pytest.raises(TimeoutError, match="follower bad is at record 0") as caught:
            node.follow("bad", lambda _: 1 / 0).wait(0.5)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_retention_keeps_unread_records_up_to_the_bound_and_then_the_follower_gets_an_error(tmp_path):
    def oldest_after(records):
        with opened(path, log_gb=SHORT, durable=True) as node:
            fill(node, records)
        return next(read_log(path)).seq

    with opened(path := tmp_path / "n.db", log_gb=SHORT) as node:
        node.follow("away", print, keep_gb=0.001)
    assert oldest_after(700) == 1
    assert oldest_after(700) > 1100  # Once the follower is lost, nothing more is kept for it.
    with opened(path) as node:
        with pytest.raises(LogError, match=r"follower away has stopped: .* dropped"):
            node.follow("away", print).wait(10)
        assert node.remove_follower("away") and not node.remove_follower("away")
        node.follow("away", (seen := []).append).wait(10)
    assert seen == list(read_log(path, machines=[LAMP]))


def test_a_removed_follower_keeps_nothing(tmp_path):
    with opened(tmp_path / "n.db", log_gb=SHORT, durable=True) as node:
        node.follow("stuck", lambda _: 1 / 0)
        fill(node, 300)
        assert next(read_log(tmp_path / "n.db")).seq == 1 and node.remove_follower("stuck")
        fill(node, 100)
    assert next(read_log(tmp_path / "n.db")).seq > 1


def test_a_log_in_memory_keeps_records_for_a_slow_follower():
    seen, go_on = [], threading.Event()
    with opened(None) as node:
        follower = node.follow("slow", lambda record: go_on.wait(20) and seen.append(record.seq))
        fill(node, 10_000)
        go_on.set()
        follower.wait(20)
    assert seen == list(range(1, 10_001))


def test_a_position_moves_with_a_dump_and_with_a_restored_file(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    for path in (None, folder / "n.db"):
        with opened(path) as node:
            fill(node, 2)
            (follower := node.follow("all", lambda _: None)).wait(10)
            follower.close()
            if path:
                (folder / "n.db").unlink()
            fill(node, 1)
        if path is None:
            node.dump_log(path := tmp_path / "dump.db")
        with opened(path) as node:
            node.follow("all", (seen := []).append).wait(10)
        assert [record.seq for record in seen] == [3]


def test_a_subscriber_that_falls_too_far_behind_is_ended_with_an_error(monkeypatch, caplog):
    monkeypatch.setattr("kvratchet.runtime.core.subscription.MAX_BACKLOG_BYTES", 10_000)
    go_on = threading.Event()
    with opened(None) as node:
        node.subscribe(lambda _: go_on.wait(20))
        fill(node, 30)
        go_on.set()
        assert not node._host.subscribers
    assert "a subscriber has stopped: it is more than 10,000 bytes behind" in caplog.text


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_async_functions_run_on_the_callers_loop(backend):
    followed, subscribed = [], []

    def appending_to(seen):
        async def append(record):
            await anyio.sleep(0.001)
            seen.append((record.seq, threading.current_thread()))

        return append

    async def main():
        async with opened(None) as node:
            node.subscribe(appending_to(subscribed))
            follower = node.follow("all", appending_to(followed))
            fill(node, 3)
            await follower.wait_async(10)
            fill(node, 2)

    anyio.run(main, backend=backend)
    assert followed == subscribed == [(seq, threading.current_thread()) for seq in range(1, 6)]


def test_an_async_follower_outside_any_loop_gets_one_that_ends_with_the_node():
    seen = []

    async def append(record):
        await anyio.sleep(0)
        seen.append(threading.current_thread())

    with opened(None) as node:
        node.follow("all", append)
        fill(node, 1)
    eventually(lambda: not seen[0].is_alive())


def test_a_simulated_follower_misses_nothing_over_crashes():
    seen = []

    def loop(node):
        follower = node.follow("all", lambda record: seen.append(record.seq))
        while node.now() < 5:
            node.submit(LAMP, "k", Removed())
            node.sleep(0.03)
        follower.wait()
        seen.append(follower.position)

    with World(faults=FaultPlan(faults=[Crash(nodes=("n",), at_s=at_s, for_s=0.1) for at_s in (1, 2.5)])) as world:
        world.spawn("n", loop, machines=[LAMP], durable=True)
    assert sorted(set(seen)) == list(range(1, seen[-1] + 1)) and 150 < seen[-1] < len(seen) < 200


def test_read_log_starts_after_any_record(tmp_path):
    with opened(path := tmp_path / "n.db") as node:
        records = [node.submit(LAMP, str(number), Installed()) for number in range(5)]
    for after in range(7):
        assert list(read_log(path, after=after, machines=[LAMP])) == records[after:]
    with Node("other", listen=None, log=path):
        pass
    with pytest.raises(ValueError, match="give after= as a dict"):
        list(read_log(path, after=3))
    assert [record.seq for record in read_log(path, after={"n": 3})] == [4, 5]


def test_read_log_says_when_records_after_the_offset_are_gone(tmp_path):
    with opened(path := tmp_path / "n.db", log_gb=SHORT, durable=True) as node:
        fill(node, 300)
    with pytest.raises(LogError, match=r"records 6 to \d+ of n are no longer kept"):
        list(read_log(path, after=5))
