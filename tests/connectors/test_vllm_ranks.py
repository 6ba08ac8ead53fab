"""What the vLLM connector does on a rank. It needs no vLLM; `make test-vllm` tests the rest."""

import socket
from types import SimpleNamespace

import pytest
import torch
from helpers import eventually
from sim_helpers import Side

from kvratchet.connectors.vllm import layers
from kvratchet.connectors.vllm.commands import Cancel, Expect, Load, Offer, RoomArgs, RoomSpec
from kvratchet.connectors.vllm.formats import Format
from kvratchet.connectors.vllm.limits import check_engine
from kvratchet.connectors.vllm.settings import read_settings
from kvratchet.connectors.vllm.worker_side import Report, WorkerSide
from kvratchet.runtime import Coordinator, Deadlines, Node
from kvratchet.sim import SlowWrites, World


def test_a_load_that_is_cancelled_is_reported_once_and_only_after_its_last_write():
    with World(fences=False) as world:
        p, d = Side(world, "p"), Side(world, "d")
        producer, consumer = (WorkerSide(side.node, [side.kv], Deadlines()) for side in (p, d))
        spec = RoomSpec(RoomArgs("room", source=p.node.peer), "prompt", ("vllm-id",))
        world.inject(SlowWrites(nodes=["p"], by_s=3))
        producer.execute(Offer("first", spec, [1, 2]))
        consumer.execute(Expect("r", spec))
        world.run(0.1)
        assert consumer.take_ready() == {"r"} and not consumer.take_ready()
        consumer.execute(Load("r", [5, 6], 0))
        world.run(1)
        consumer.execute(Cancel("r", "its client left"))
        world.run(1)
        assert producer.take_report() == consumer.take_report() == Report()
        world.run(2)
        assert (producer.take_report(), consumer.take_report()) == (Report(sent={"first"}), Report(set(), {"r"}, {"r"}))
        consumer.execute(Cancel("r", "again"))
        assert producer.take_report() == consumer.take_report() == Report()
        assert "its client left" in str(world.story("vllm-id"))


def test_shared_layers_split_blocks_and_a_second_shape_move_whole():
    def caches(fill):
        split, narrow = fill(8, 2, 4, 6), fill(4, 1, 8, 3)
        return {"0": split, "1": fill(8, 2, 4, 6), "2": split, "draft": narrow}

    formats = {name: Format("float32", "CPU_ATTN", heads, 2) for name, heads in {"0": 2, "1": 2, "draft": 1}.items()}
    computed, received = caches(torch.rand), caches(torch.zeros)
    with World() as world:
        p, d = world.node("p"), world.node("d")
        source = layers.register(p, computed, formats, blocks=4, facts={})
        target = layers.register(d, dict(reversed(received.items())), formats, blocks=4, facts={})
        assert [pool.layers for pool in source] == [2, 1]
        p.sender(1, source).send({pool: [1] for pool in source})
        d.receiver(1, target, {pool: [3] for pool in target}, source=p.address).wait()
    assert all(torch.equal(received[name].chunk(4)[3], computed[name].chunk(4)[1]) for name in computed)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"secret": "s"}, "unknown field `secret`"),
        ({"coordinator": "tcp://127.0.0.1:1"}, 'needs "port"'),
        ({"deadlines": {"met": 1}}, "met"),
        ({"timeouts": {"suspect": 1}}, "two heartbeats"),
        ({"port": "80"}, r"\$.port"),
    ],
)
def test_bad_settings_name_their_cause(given, cause):
    with pytest.raises(ValueError, match=f"kv_connector_extra_config: .*{cause}"):
        read_settings(given)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("pipeline_parallel_size", 2, "pipeline_parallel_size"),
        ("decode_context_parallel_size", 2, "decode_context_parallel_size"),
        ("enable_sleep_mode", True, "enable_sleep_mode"),
        ("kv_role", "kv_both", "kv_role"),
        ("data_parallel_size", 2, "data_parallel_size"),
        ("data_parallel_index", 1, "data_parallel_size"),
    ],
)
def test_an_unsupported_engine_is_refused_by_its_setting(field, value, cause):
    sizes = {f"{kind}_parallel_size": 1 for kind in ("pipeline", "prefill_context", "decode_context", "data")}
    fields = SimpleNamespace(**sizes, data_parallel_index=0, enable_sleep_mode=False, kv_role="kv_producer")
    config = SimpleNamespace(parallel_config=fields, model_config=fields, kv_transfer_config=fields)
    settings = read_settings({"coordinator": "tcp://127.0.0.1:1", "port": 1})
    check_engine(config, settings)
    setattr(fields, field, value)
    with pytest.raises(ValueError, match=cause):
        check_engine(config, settings)


def test_an_engine_gets_work_only_once_it_serves_http():
    with Node("c") as node, socket.socket() as http:
        coordinator = Coordinator(node)
        http.bind(("127.0.0.1", 0))
        settings = read_settings({"coordinator": node.address, "port": http.getsockname()[1], "log": None})
        with settings.open_node("engine", offset=0) as engine:
            settings.register_worker(engine, "decode")
            eventually(lambda: [worker.state for worker in coordinator.workers()] == ["wait2start"])
            http.listen()
            eventually(lambda: coordinator.workers()[0].serving)
