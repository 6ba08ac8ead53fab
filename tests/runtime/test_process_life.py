"""A process exits, forks or drops a node without closing it."""

import gc
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from helpers import ROOT, eventually, filled
from lamp import LAMP, Heat, Installed, SwitchedOn, Warm

from kvratchet.events import read_log
from kvratchet.fsm import NEW, Machine, State, edge
from kvratchet.runtime import CacheWorker, Coordinator, Node, TieredCache, Worker

IMPORTS = f"""
import multiprocessing, os, sys, threading, time
sys.path.append({str(ROOT / "tests/support")!r})
import numpy as np
from kvratchet.runtime import *
from kvratchet.runtime.core.live_driver import LiveDriver
from lamp import LAMP, Installed

LiveDriver.flush_s = 3600
"""
APPLIES_EVENTS = """
def work(ending=""):
    global node
    node = Node("n", machines=[LAMP], log=sys.argv[1])
    def submit(pause_s=0):
        time.sleep(pause_s)
        for key in range(300):
            node.submit(LAMP, str(key), Installed())
    threading.Thread(target=submit, args=[0.3]).start() if ending == "thread" else submit()
    if ending == "drop":
        del node
    if ending == "raise":
        raise KeyError

if __name__ == "__main__":
    method, ending = sys.argv[2:]
    if method:
        (child := multiprocessing.get_context(method).Process(target=work, args=[ending])).start()
        child.join()
    else:
        work(ending)
"""


def run(tmp_path, program, *arguments):
    (script := tmp_path / "program.py").write_text(IMPORTS + program)
    return subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("method", "ending"),
    [("", "return"), ("", "raise"), ("", "drop"), ("", "thread"), ("fork", "raise"), ("fork", "thread"), ("spawn", "")],
)
def test_a_program_that_ends_without_closing_its_node_loses_no_event(tmp_path, method, ending):
    done = run(tmp_path, APPLIES_EVENTS, tmp_path / "n.db", method, ending)
    assert len(list(read_log(tmp_path / "n.db"))) == 300 and not list(tmp_path.glob("*.lock"))
    assert done.stderr.endswith("KeyError\n") if ending == "raise" else done.stderr == ""


FORKS = """
target = np.zeros((4, 8))
with Node("p") as p, Node("d", machines=[LAMP], log=sys.argv[1]) as d:
    with p.register("kv", np.ones((4, 8))) as here, d.register("kv", target) as there:
        with d.receiver(1, there, [0], source=p.address) as waiting, p.sender(1, here) as sending:
            d.submit(LAMP, "before", Installed())
            holds, forked = threading.Event(), threading.Event()
            def hold_the_lock():
                with d._host.lock:
                    holds.set(), forked.wait()
            threading.Thread(target=hold_the_lock).start()
            holds.wait()
            if (child := os.fork()) == 0:
                for call in (
                    lambda: d.receiver(2, there, [1], source=p.address), waiting.wait, lambda: sending.send([0]),
                    lambda: d.changes(None), lambda: d.register("more", np.ones(1)),
                    lambda: d.submit(LAMP, "child", Installed()),
                ):
                    try:
                        call()
                    except RuntimeError as error:
                        print(str(error).split(" ", 2)[2])
                with Node("own") as own:
                    own.register("kv", np.ones(1))
                sys.exit()
            forked.set()
            assert os.waitpid(child, 0)[1] == 0
            sending.send([1])
            waiting.wait(20)
            d.submit(LAMP, "after", Installed())
assert target[0].all()
"""


def test_a_forked_child_is_refused_its_parents_nodes_and_leaves_them_whole(tmp_path):
    done = run(tmp_path, FORKS, tmp_path / "n.db")
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    refusal = "belongs to the process that this one was forked from; make a new Node here"
    assert done.stdout.splitlines() == [refusal] * 6
    assert [record.key for record in read_log(tmp_path / "n.db") if record.machine == "lamp"] == ["before", "after"]


OVEN = Machine(
    "oven",
    states=[State("warming", rank=0, deadline=20, owes=lambda _: [Heat(1)]), State("warm", final=True)],
    edges=[edge(NEW, Installed, "warming"), edge("warming", Warm, "warm")],
)


def test_dropped_nodes_stop_their_threads_and_write_their_logs(tmp_path):
    before = set(threading.enumerate())
    for number in range(5):
        node = Node("n", machines=[OVEN], effects={Heat: lambda _: Warm()}, log=tmp_path / f"{number}.db")
        node.register("kv", filled())
        node.submit(OVEN, "k", Installed())
    del node
    gc.collect()
    eventually(lambda: set(threading.enumerate()) <= before)
    assert [len(list(read_log(log))) for log in tmp_path.iterdir()] == [2] * 5


def test_a_dropped_node_first_finishes_its_rooms_and_serves_for_as_long_as_it_has_a_worker():
    source, target = filled(), np.zeros((16, 32), np.uint8)
    with Node("d") as d:
        p = Node("p")
        p.sender(1, p.register("kv", source)).send([1])
        worker, address, host = Worker(Node("u"), "union", coordinator=d.address), p.address, p._host
        del p
        gc.collect()
        d.sleep(0.1)
        d.receiver(1, d.register("kv", target), [2], source=address).wait(10)
        eventually(lambda: host.is_closed)
        request = Coordinator(d).submit(1, prompt_tokens=1, output_tokens=1)
        worker.changes(10)[0].finish(b"served")
        assert request.wait(10) == b"served" and np.array_equal(target[2], source[1])
        worker.close()
        eventually(lambda: worker._host.is_closed)


def test_a_dropped_node_goes_on_for_as_long_as_a_machine_of_its_own_can_get_an_event():
    takes_messages = Node("server", machines=[LAMP])._lifetime
    may_warm = threading.Event()
    node = Node("n", machines=[OVEN], effects={Heat: lambda _: may_warm.wait(20) and Warm()})
    node.submit(OVEN, "k", Installed())
    host, states = node._host, []
    node.subscribe(lambda record: states.append(record.after))
    del node
    gc.collect()
    time.sleep(0.2)
    may_warm.set()
    eventually(lambda: host.is_closed and states)
    assert states == ["warm"] and not takes_messages.host.is_closed
    takes_messages.close(1)


def test_closing_does_not_wait_beyond_its_timeout_for_a_subscriber(caplog):
    stuck, seen = threading.Event(), []
    node = Node("n", machines=[LAMP])
    node.subscribe(lambda record: seen.append(stuck.wait(20) and record))
    for key in "abc":
        node.submit(LAMP, key, Installed())
    node.close(timeout=0.1)
    assert seen == [] and "misses the last records" in caplog.text
    stuck.set()


def test_effect_handlers_that_take_every_thread_hold_up_no_send_and_no_cache():
    class Computed:
        def query(self):
            return True

    released, running = threading.Event(), threading.Semaphore(0)
    effects = {Heat: lambda _: running.release() or (released.wait(60) and None)}
    with Node("p", machines=[LAMP], effects=effects) as p, Node("d") as d:
        for key in map(str, range(32)):
            p.submit(LAMP, key, Installed())
            p.submit(LAMP, key, SwitchedOn())
            assert running.acquire(timeout=10)
        try:
            p.sender(1, p.register("kv", filled())).send([1], after=Computed())
            d.receiver(1, d.register("kv", filled()), [2], source=p.address).wait(10)
            with TieredCache(p, host_blocks=4) as cache:
                CacheWorker(p, p.register("cached", filled()), leader=p.address)
                cache.wait(10)
        finally:
            released.set()
