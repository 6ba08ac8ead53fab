"""Worker groups whose ranks are real processes."""

import os
import signal
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from unittest.mock import Mock

import anyio
import group_ranks
import pytest
from helpers import eventually, free_address, kvratchet

from kvratchet.runtime import BarrierLeader, BarrierMember, Node, WorkerError, WorkerGroup
from kvratchet.runtime.core.messaging import Messenger


def are_gone(pids):
    def state(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        except OSError:
            return None

    return all(state(pid) in (None, "Z") for pid in pids)


@contextmanager
def launched():
    with WorkerGroup.launch("group_ranks:with_gloo", world_size=4, timeout=100) as group:
        yield group


@contextmanager
def adopted():
    with Node("leader") as node:
        rendezvous = ["--master-addr=127.0.0.1", f"--master-port={free_address().rpartition(':')[2]}"]
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", *rendezvous]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        with subprocess.Popen([*command, group_ranks.__file__, node.address], env=env) as torchrun:
            try:
                with WorkerGroup.adopt(node, world_size=4, timeout=100) as group:
                    yield group
                torchrun.wait(30)
            finally:
                torchrun.terminate()


def listening_hosts(pids):
    """Return the address of each TCP socket on which those processes listen."""
    links = set()
    for descriptor in (path for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(FileNotFoundError):
            links.add(os.readlink(descriptor))
    rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.read_text().splitlines()[1:]]
    hosts = [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]
    words = [[int(host[at : at + 8], 16) for at in range(0, len(host), 8)] for host in hosts]
    return [str(ip_address(struct.pack(f"={len(each)}I", *each))) for each in words]


@pytest.mark.slow
def test_launched_ranks_listen_only_on_loopback(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with WorkerGroup.launch("store_ranks:with_stores", world_size=2, timeout=100) as group:
        assert group.call("all_reduce", {"value": 1}) == [3, 3]
        hosts = listening_hosts(group.call("pid"))
    # Each rank has its node's socket, gloo's and two stores. Rank 0 also has the group's store.
    assert set(hosts) == {"127.0.0.1"} and len(hosts) >= 9


def test_launching_on_another_system_is_refused_by_name(monkeypatch):
    monkeypatch.delattr("fcntl.F_SETSIG")
    with pytest.raises(OSError, match="needs Linux"):
        WorkerGroup.launch("group_ranks:plain", world_size=1)


def error_of(group, timeout=60, **arguments):
    start = time.monotonic()
    with pytest.raises(WorkerError) as caught:
        group.call("all_reduce", {"value": 1} | arguments, timeout=timeout)
    assert time.monotonic() - start < 30
    return caught.value


def codes(error):
    return {rank: failure.code for rank, failure in error.failures.items()}


@pytest.mark.slow
@pytest.mark.parametrize("start", [launched, adopted])
def test_an_all_reduce_works_after_an_exception_and_a_late_answer_until_a_rank_is_killed(start):
    with start() as group:
        pids = group.call("pid")
        assert group.call("all_reduce", {"value": 1}) == [10] * 4

        error = error_of(group, raises=2)
        assert codes(error) == {2: "raised"}
        failure = error.failures[2]
        assert (failure.type, failure.message) == ("ZeroDivisionError", "on rank 2")
        assert 'group_ranks.py", line' in failure.traceback
        assert group.call("all_reduce", {"value": 2}) == [20] * 4

        assert codes(error_of(group, timeout=0.5, late=1)) == dict.fromkeys(range(4), "deadline")
        assert group.call("all_reduce", {"value": 3}) == [30] * 4

        assert codes(error_of(group, killed=3))[3] == "lost"
        assert codes(error_of(group))[3] == "lost"
    eventually(partial(are_gone, pids))


@pytest.mark.slow
@pytest.mark.parametrize("start", [launched, adopted])
def test_a_hung_rank_misses_the_deadline_and_does_not_hold_up_closing(start):
    with start() as group:
        pids = group.call("pid")
        assert codes(error_of(group, timeout=1, hangs=0))[0] == "deadline"
        assert error_of(group, timeout=0.2).failure.code == "not_started"
        group.close(timeout=100)
        eventually(partial(are_gone, pids))


@pytest.mark.parametrize(
    ("create", "arguments", "failed", "text"),
    [
        ("group_ranks:plain", {"broken": [0, 2]}, [0, 2], "FileNotFoundError: no weights"),
        ("group_ranks:plain", {"dies": [1]}, [1], "its process exited with status 3"),
        ("group_ranks:awaitable", {}, [0, 1, 2], "command 'sleep' is an async def"),
        ("no_such_module:create", {}, [0, 1, 2], "No module named 'no_such_module'"),
    ],
)
def test_a_failed_start_names_each_rank_and_its_cause(create, arguments, failed, text):
    with pytest.raises(WorkerError, match=text) as caught:
        WorkerGroup.launch(create, world_size=3, arguments=arguments)
    assert sorted(caught.value.failures) == failed


def test_a_killed_leader_leaves_no_orphan_not_even_a_stopped_rank_or_its_child():
    program = (
        "from kvratchet.runtime import WorkerGroup\n"
        "group = WorkerGroup.launch('group_ranks:plain', world_size=2)\n"
        "print(*group.call('pid'), *group.call('spawn'), flush=True)\n"
        "group.call('sleep', {'seconds': 100})"
    )
    home = Path(group_ranks.__file__).parent
    with subprocess.Popen([sys.executable, "-c", program], cwd=home, stdout=subprocess.PIPE) as leader:
        try:
            pids = [int(pid) for pid in leader.stdout.readline().split()]
            os.kill(pids[0], signal.SIGSTOP)
            assert len(pids) == 4 and not any(are_gone([pid]) for pid in pids)
        finally:
            leader.kill()
    eventually(partial(are_gone, pids))


def test_two_groups_do_not_meet_and_their_logs_replay(tmp_path):
    launch = partial(WorkerGroup.launch, "group_ranks:plain", world_size=2)
    with launch(env={"WHO": "one"}, log=tmp_path / "group.db") as one, launch(env={"WHO": "two"}) as two:
        environment = {
            key: [g.call("getenv", {"key": key}) for g in (one, two)] for key in ("WHO", "RANK", "MASTER_PORT")
        }
        pids = one.call("pid", request="chat-7") + two.call("pid")
    assert environment["WHO"] == [["one"] * 2, ["two"] * 2] and environment["RANK"] == [["0", "1"]] * 2
    assert environment["MASTER_PORT"][0] != environment["MASTER_PORT"][1] and are_gone(pids)
    assert kvratchet("replay", tmp_path / "group.db").returncode == 0
    assert kvratchet("story", "chat-7", tmp_path / "group.db").stdout.count("Ran") == 2


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_calls_and_barriers_can_be_awaited_and_a_cancelled_call_that_has_not_started_never_does(backend):
    async def main():
        async with WorkerGroup.launch("group_ranks:plain", world_size=2) as group:
            for seconds in (0.5, 100):
                with anyio.move_on_after(0.05):
                    await group.call_async("sleep", {"seconds": seconds})
            assert await group.call_async("getenv", {"key": "RANK"}, timeout=30) == ["0", "1"]
        async with Node("leader") as here, Node("a") as there:
            leader, member = BarrierLeader(here, "start", ["a"]), BarrierMember(there, "start", leader=here.address)
            member.arrive(1)
            leader.release((await leader.wait_async(30))["a"] + 1)
            assert await member.wait_async(30) == 2

    anyio.run(main, backend=backend)


def test_closing_after_a_loss_kills_the_busy_ranks_at_once():
    with WorkerGroup.launch("group_ranks:plain", world_size=2) as group:
        pids = group.call("pid")
        with pytest.raises(WorkerError, match="in time"):
            group.call("hold_the_gil", timeout=0.5)
        os.kill(pids[0], signal.SIGKILL)
        with pytest.raises(WorkerError, match="rank 0 was lost"):
            group.call("pid")
        group.close(timeout=None)
        assert are_gone(pids)


def test_a_launched_rank_is_not_lost_with_its_connection():
    with WorkerGroup.launch("group_ranks:plain", world_size=1) as group:
        group._node._host.service(Messenger).connections_lost(list(group._leader.entity.data.peers))
        assert group.call("getenv", {"key": "RANK"}) == ["0"]


def test_an_interrupt_just_before_a_command_is_recorded_does_not_hold_up_the_next(monkeypatch):
    with WorkerGroup.launch("group_ranks:plain", world_size=1) as group:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(group._node._host, "submit", Mock(side_effect=KeyboardInterrupt))
            group.call("pid")
        assert group.call("getenv", {"key": "RANK"}, timeout=30) == ["0"]


def test_an_interrupt_that_stops_the_node_ends_other_threads_calls():
    with WorkerGroup.launch("group_ranks:plain", world_size=1) as group, ThreadPoolExecutor() as threads:
        waiting, host = threads.submit(group.call, "sleep", {"seconds": 100}), group._node._host
        eventually(lambda: group._leader._commands)
        with host.lock:
            host.engine.seq += 1  # A cascade that was cut short leaves the engine like this.
        with pytest.raises(RuntimeError, match="cut short"):
            waiting.result(30)
