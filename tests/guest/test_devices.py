"""The RDMA transports on a Soft-RoCE device: their errors, `kvratchet doctor`, and the resources that they hold."""

import gc
import os
import resource
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from kvratchet.cli import main
from kvratchet.runtime import Node, Timeouts
from kvratchet.transports import RdmaTransport, UnavailableError, devices
from kvratchet.transports.memory import HostMemory

NOBODY = 65534


def run_in_subprocess(function, *arguments):
    """Call a function in another process, because Mooncake's threads would not survive the forks of later tests."""
    with ProcessPoolExecutor(1) as process:
        return process.submit(function, *arguments).result()


def register_without_privileges(transport, lockable_bytes):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (lockable_bytes, lockable_bytes))
    os.chmod("/dev/infiniband/uverbs0", 0o666)  # The guest has no udev to do this.
    os.setuid(NOBODY)
    with Node("p", transport=transport, insecure=True) as node:
        node.register("kv", np.zeros((32, 2**20), np.uint8))


@pytest.mark.parametrize("transport", ["rdma", "mooncake"])
@pytest.mark.parametrize("lockable_bytes", [0, 2**23])
def test_too_little_lockable_memory_is_named(transport, lockable_bytes):
    with pytest.raises(UnavailableError, match=f"may lock only {lockable_bytes:,} bytes.*ulimit -l unlimited"):
        run_in_subprocess(register_without_privileges, transport, lockable_bytes)


def test_soft_roce_gets_fewer_retries_than_a_real_card():
    with Node("p", transport=(transport := RdmaTransport())):
        assert transport._card.retries == 3


def test_a_node_moves_to_another_port_when_its_first_pool_shows_its_gpu(monkeypatch):
    other = next(port for port in devices.active_ports() if port.kind == "RoCE v2" and port.address.version == 4)
    first = next(port for port in devices.active_ports() if port != other)
    monkeypatch.setattr("kvratchet.transports.rdma.transport.gpu_address", lambda _: "0000:18:00.0")
    monkeypatch.setattr("kvratchet.transports.rdma.transport.choose_port", lambda *_, gpu=None: other if gpu else first)
    threads, source, target = threading.active_count(), np.arange(64.0).reshape(8, 8), np.zeros((8, 8))
    with Node("p", transport=(transport := RdmaTransport())) as p, Node("d", transport="rdma") as d:
        assert str(transport) == str(first)
        p.sender(1, p.register("kv", source)).send([2])
        d.receiver(1, d.register("kv", target), [5], source=p.address).wait(60)
        assert str(transport) == str(other) and (target[5] == source[2]).all()
    assert threading.active_count() <= threads


def move_strided_pools_that_share_memory(transport):
    def pools(node, memory):
        """Return the ends of each block as one pool, and parts of two heads that lie apart as another."""
        heads = memory.reshape(2, 4, 2, 512).transpose(1, 2, 0, 3)
        return [node.register("ends", memory.reshape(8, 1024)[:, -8:]), node.register("heads", heads, block_axes=2)]

    source, target, timeouts = np.arange(8192.0), np.zeros(8192), Timeouts(suspect=60)
    options = {"transport": transport, "insecure": True, "timeouts": timeouts}
    with Node("p", **options) as p, Node("d", **options) as d:
        ends, heads = pools(p, source)
        p.sender(1, [ends, heads]).send({ends: [0], heads: [3]})
        ends, heads = pools(d, target)
        d.receiver(1, [ends, heads], {ends: [1], heads: [7]}, source=p.address).wait(60)
    return source.reshape(8, 1024), target.reshape(8, 1024)


@pytest.mark.parametrize("transport", ["rdma", "mooncake"])
def test_pools_may_be_strided_and_share_memory(transport):
    source, target = run_in_subprocess(move_strided_pools_that_share_memory, transport)
    assert (target[1, -8:] == source[0, -8:]).all() and (target[[3, 7], 512:] == source[[1, 5], 512:]).all()
    assert np.count_nonzero(target) == 8 + 2 * 512


def test_doctor_finds_that_all_work(capfd):
    assert run_in_subprocess(main, ["doctor", "--insecure", "tcp", "rdma", "mooncake"]) == 0
    assert "works, on rxe0 port 1, GID 1 (RoCE v2, 10.7.0.1)" in capfd.readouterr().out


def test_a_gid_that_the_device_lacks_is_named():
    with pytest.raises(UnavailableError, match=r"device='rxe0', gid_index=9; there is rxe0 port 1, GID 0"):
        Node("p", transport=RdmaTransport(device="rxe0", gid_index=9))


def test_a_connected_plugin_sleeps_and_a_closed_one_leaves_nothing():
    def resources_in_use():
        gc.collect()
        pinned = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmPin" in line)
        return len(os.listdir("/proc/self/fd")), threading.active_count(), pinned

    before, source, target = resources_in_use(), np.ones((4, 4096)), np.zeros((4, 4096))
    timeouts = Timeouts(suspect=60)
    with Node("p", transport="rdma", timeouts=timeouts) as p, Node("d", transport="rdma", timeouts=timeouts) as d:
        p.sender(1, p.register("kv", source)).send([0])
        d.receiver(1, d.register("kv", target), [1], source=p.address).wait(60)
        assert target[1].all() and resources_in_use()[2] != before[2]
        clocks = [time.pthread_getcpuclockid(t.ident) for t in threading.enumerate() if t.name == "kvratchet-rdma"]
        busy_s = sum(map(time.clock_gettime, clocks))
        time.sleep(2)
        assert len(clocks) == 2 and sum(map(time.clock_gettime, clocks)) - busy_s < 0.5
    assert resources_in_use() == before


@pytest.mark.parametrize(
    ("has_module", "message"), [(False, 'nvidia-peermem.*transport="nixl"'), (True, "Bad address")]
)
def test_gpu_memory_that_cannot_be_pinned_names_the_missing_module(monkeypatch, has_module, message):
    """No page is mapped at this address. To a kernel without the module, GPU memory looks the same."""
    monkeypatch.setattr(HostMemory, "gpu", 0)
    monkeypatch.setattr(HostMemory, "regions", lambda _: [(2**16, 4096)])
    if has_module:
        monkeypatch.setattr(devices, "PEER_MEMORY", [devices.SYSFS])
    with Node("p", transport="rdma") as node, pytest.raises(UnavailableError, match=message):
        node.register("kv", np.zeros((1, 4096), np.uint8))
