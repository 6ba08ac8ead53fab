"""Staging of CUDA blocks. Without a GPU, CPU tensors take the same path, and mock events show the order of calls."""

from contextlib import nullcontext

import pytest
import torch
from helpers import eventually

from kvratchet.runtime import CacheWorker, Node, Shard, TieredCache
from kvratchet.transports import tensors
from kvratchet.transports.cuda_memory import CudaMemory
from kvratchet.transports.tcp import TcpTransport, wire

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
SLOW_KERNEL_CYCLES = 10**9


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(tensors, "HostMemory", CudaMemory)
    return request.param


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_staged_blocks_arrive_bit_for_bit_over_several_frames_and_ranks(device, dtype, monkeypatch):
    monkeypatch.setattr(wire, "FRAME_BYTES", 1000)
    with torch.inference_mode():  # Engines make their caches in this mode.
        source = torch.randn(12, 3, 4, 2, 8, device=device).to(dtype)  # blocks, layers, tokens, heads, width
        targets = [torch.zeros(10, 3, 4, 1, 8, device=device).to(dtype) for _ in range(2)]
    here, there = [11, 0, 1, 2, 7, 5, 9, 3], [7, 3, 9, 0, 1, 2, 4, 5]
    with Node("p") as p, Node("d", world_size=2) as d0, Node("d", rank=1, world_size=2, leader=d0.address) as d1:
        p.sender(1, p.register("kv", source.unbind(1))).send(here)
        pools = [
            d.register("kv", t.unbind(1), shard=Shard(heads=2, axis=2)) for d, t in zip((d0, d1), targets, strict=True)
        ]
        for room in [d.receiver(1, kv, there, source=p.address) for d, kv in zip((d0, d1), pools, strict=True)]:
            room.wait(20)
    got = torch.cat([target.view(torch.uint8) for target in targets], 3)
    assert torch.equal(got[there], source.view(torch.uint8)[here]) and not got[[6, 8]].any()


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_staged_blocks_come_back_from_a_tier_bit_for_bit(device, tier, tmp_path):
    with torch.inference_mode(), Node("engine") as node, TieredCache(node, **{f"{tier}_blocks": 9}) as cache:
        layers = torch.randn(5, 3, 4, 8, device=device).to(torch.bfloat16)
        CacheWorker(node, node.register("kv", layers.unbind(1)), leader=node.address, directory=tmp_path)
        cache.wait(30)
        with cache.acquire(3) as lease:
            computed = layers[lease.blocks].cpu()
            lease.publish([7, 8, 9])
        cache.flush(30)
        with cache.acquire(5):
            assert not layers.zero_().any()
        with cache.acquire(3, [7, 8, 9]) as lease:
            assert lease.wait(30) == 3 and torch.equal(layers[lease.blocks].cpu(), computed)


@pytest.fixture
def events(monkeypatch):
    """Mock CUDA events. The test completes those of the caller's stream, and a wait completes those of side streams."""

    class Event:
        passed = False

        def record(self, stream):
            self.stream = stream
            recorded.append(self)

        def query(self):
            return self.passed

        def synchronize(self):
            self.passed = True

    recorded = []
    monkeypatch.setattr(tensors, "HostMemory", CudaMemory)
    monkeypatch.setattr(torch.cpu, "Event", Event)
    return recorded


@pytest.mark.parametrize("aborted", [False, True])
def test_each_copy_waits_for_the_callers_stream_and_is_itself_awaited(events, aborted):
    source, target = torch.zeros(4, 8), torch.zeros(4, 8)
    with Node("p") as p, Node("d") as d:
        p.sender(1, p.register("kv", source)).send([1])
        receiver = d.receiver(1, d.register("kv", target), [2], source=p.address)
        computed, vacated = events
        d.sleep(0.1)
        source[1], computed.passed = 7, True
        eventually(lambda: len(events) == 3)
        d.sleep(0.1)
        assert not target.any()
        if aborted:
            receiver.abort()
        vacated.passed = not aborted
        receiver.wait_releasable(5)
    copies = [event.passed for event in events[2:]]
    assert (copies, target[2].tolist()) == (([True], [0] * 8) if aborted else ([True, True], [7] * 8))


@pytest.mark.parametrize("direction", ["offload", "onboard"])
def test_a_tier_copy_waits_for_every_stream_on_which_a_lease_was_published_or_closed(events, direction):
    def release(stream):
        eventually(lambda: any(event.stream is stream and not event.passed for event in events))
        node.sleep(0.05)
        assert cache.stats().transfers == 1
        for event in events:
            event.passed = True

    memory, side = torch.zeros(1, 8), torch.cpu.Stream()
    with Node("engine") as node, TieredCache(node, host_blocks=4) as cache:
        CacheWorker(node, node.register("kv", memory), leader=node.address)
        cache.wait(30)
        first = torch.cpu.current_stream()
        with torch.cpu.stream(side) if direction == "offload" else nullcontext(), cache.acquire(1) as lease:
            lease.publish([7])
        eventually(lambda: events)
        memory.fill_(7)  # The kernel that computes the block ends only now.
        release(side if direction == "offload" else first)
        cache.flush(30)
        with torch.cpu.stream(side):
            cache.acquire(1).close()
        with cache.acquire(1, [7]) as lease:
            eventually(lambda: not events[-1].passed)
            node.sleep(0.05)
            memory.fill_(9)  # A kernel of the lease that was closed.
            release(side)
            assert lease.wait(30) == 1 and (memory == 7).all()


@pytest.mark.parametrize("late", [False, True], ids=["at opening", "by receive"])
@pytest.mark.parametrize("aborted", [False, True])
def test_a_transport_that_cannot_wait_for_kernels_gets_its_grant_later(events, monkeypatch, late, aborted):
    granted, grant = [], TcpTransport.grant
    monkeypatch.setattr(TcpTransport, "awaits_kernels", False)
    monkeypatch.setattr(TcpTransport, "grant", lambda *arguments: granted.append(1) or grant(*arguments))
    target = torch.zeros(4, 8)
    with Node("p") as p, Node("d") as d:
        p.sender(1, p.register("kv", torch.ones(4, 8))).send([1])
        receiver = d.receiver(1, kv := d.register("kv", target), None if late else [2], source=p.address)
        if late:
            receiver.receive([2])
        computed, vacated = events
        computed.passed = True
        d.sleep(0.1)
        assert not (granted or vacated.passed)  # A call that had waited for the event would have completed it.
        with pytest.raises(ValueError, match="already has its blocks"):
            receiver.receive([3])
        with pytest.raises(ValueError, match="not releasable"):
            d.receiver(2, kv, [2], source=p.address)
        if aborted:
            receiver.abort()
        eventually(lambda: [event.synchronize() for event in events] and receiver.releasable)
        d.sleep(0.05)
    assert (granted, target[2].tolist()) == (([], [0] * 8) if aborted else ([1], [1] * 8))


def warmed_up(p, d, source, target):
    """Do a first transfer, because a first allocation or kernel synchronizes the device and would hide a fault."""
    pools = p.register("kv", source), d.register("kv", target)
    p.sender(0, pools[0]).send([1])
    d.receiver(0, pools[1], [0], source=p.address).wait(20)
    torch.cuda._sleep(1)
    torch.empty(4, 1024, device="cuda").fill_(7)
    torch.cuda.synchronize()
    return pools


@needs_gpu
@pytest.mark.parametrize("explicit", [False, True], ids=["the current stream", "after="])
def test_a_send_waits_for_the_kernels_that_compute_its_blocks(explicit):
    source, target, stream = torch.zeros(4, 1024, device="cuda"), torch.zeros(4, 1024), torch.cuda.Stream()
    with Node("p") as p, Node("d") as d:
        here, there = warmed_up(p, d, source, target)
        sender, receiver = p.sender(1, here), d.receiver(1, there, [2], source=p.address)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(SLOW_KERNEL_CYCLES)
            source.fill_(7)
            if not explicit:
                sender.send([1])
        if explicit:
            sender.send([1], after=stream.record_event())
        receiver.wait(20)
    assert (target[2] == 7).all()


@needs_gpu
def test_arriving_blocks_wait_for_the_kernels_that_still_used_them():
    target = torch.zeros(4, 1024, device="cuda")
    with Node("p") as p, Node("d") as d:
        here, kv = warmed_up(p, d, torch.ones(4, 1024), target)
        p.sender(1, here).send([1])
        torch.cuda._sleep(SLOW_KERNEL_CYCLES)
        target.fill_(7)
        d.receiver(1, kv, [2], source=p.address).wait(20)
    assert (target[2] == 1).all()


@needs_gpu
def test_onboarding_waits_for_the_kernels_of_a_lease_that_was_closed():
    memory = torch.full((1, 1024), 7.0, device="cuda")
    with Node("engine") as node, TieredCache(node, host_blocks=4) as cache:
        CacheWorker(node, node.register("kv", memory), leader=node.address)
        cache.wait(30)
        for sleep_cycles in (1, SLOW_KERNEL_CYCLES):  # The first round only warms up.
            with cache.acquire(1, [7], timeout=30) as lease:
                lease.wait(30)
                lease.publish([7])
            cache.flush(30)
            with torch.cuda.stream(torch.cuda.Stream()), cache.acquire(1):
                torch.cuda._sleep(sleep_cycles)
                memory.fill_(9)
        with cache.acquire(1, [7]) as lease:
            assert lease.wait(30) == 1
            torch.cuda.synchronize()
            assert (memory == 7).all()
