"""What a connector does on a rank. It needs no vLLM; `make test-vllm-scheduler` tests the rest."""

import json
import socket
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, eventually
from manual import samples

from kvratchet.connectors.common.commands import Cancel, Expect, Load, Offer, Release, RoomArgs, RoomSpec, Span
from kvratchet.connectors.common.pools import Layer, Part, RankPools
from kvratchet.connectors.common.settings import read_settings
from kvratchet.connectors.common.transfers import Transfers
from kvratchet.connectors.vllm.formats import Platform
from kvratchet.connectors.vllm.layers import read_layers
from kvratchet.connectors.vllm.limits import check_engine
from kvratchet.runtime import Coordinator, Deadlines, Node
from kvratchet.sim import SlowWrites, World
from kvratchet.transports import RdmaTransport


def transfers_on(node):
    layer = Layer("layer", 0, [Part((torch.zeros(8, 1, 4),))])
    return Transfers(node, RankPools(node, [layer], blocks=8, facts={}), Deadlines())


def outcomes(transfers):
    return [(ended.request, ended.direction, ended.outcome) for ended in transfers.take_ended()]


def test_a_load_that_is_cancelled_is_reported_once_and_only_after_its_last_write():
    with World(fences=False) as world:
        p, d = world.node("p"), world.node("d")
        producer, consumer = transfers_on(p), transfers_on(d)
        spec = RoomSpec(RoomArgs("room", source=p.peer), "prompt", ("vllm-id",))
        world.inject(SlowWrites(nodes=["p"], by_s=3))
        producer.execute(Offer("first", spec, [Span([1, 2], 4, 0, 0, 8)]))
        producer.execute(Release("first"))
        consumer.execute(Expect("r", spec))
        world.run(0.1)
        assert consumer.take_ready() == {"r"} and not consumer.take_ready()
        consumer.execute(Load("r", [Span([5, 6], 4, 0, 0, 8)]))
        world.run(1)
        consumer.execute(Cancel("r", "its client left"))
        world.run(1)
        assert outcomes(producer) == outcomes(consumer) == [] and consumer.count_held() == 1
        world.run(2)
        assert (outcomes(producer), outcomes(consumer)) == ([("first", "send", "aborted")], [("r", "load", "aborted")])
        consumer.execute(Cancel("r", "again"))
        assert outcomes(producer) == outcomes(consumer) == [] and consumer.count_held() == 0
        assert "its client left" in str(world.story("vllm-id"))


def test_a_state_that_is_not_known_moves_whole_and_a_shared_layer_once():
    def registered(node, ranks, fill):
        caches = {"a": (cache := fill(4, 1, 1, 24)), "reads a": cache}
        spec = SimpleNamespace(mamba_type="", shapes=[(2, 3)], dtypes=[torch.float32], tp_replicated=False)
        groups = SimpleNamespace(
            num_blocks=4, kv_cache_groups=[SimpleNamespace(kv_cache_specs=dict.fromkeys(caches, spec))]
        )
        config = SimpleNamespace(kv_cache_layout="LBHNC", static_forward_context={})
        config.cache_config = config.compilation_config = config
        [pool] = RankPools(node, read_layers(config, groups, caches, Platform(), ranks), blocks=4, facts={}).pools
        return pool, cache

    with World() as world:
        p, d = world.node("p"), world.node("d")
        source, computed = registered(p, 1, lambda *shape: torch.randint(99, shape, dtype=torch.int8))
        target, received = registered(d, 1, lambda *shape: torch.zeros(shape, dtype=torch.int8))
        p.sender(1, source).send([1])
        d.receiver(1, target, [3], source=p.address).wait()
    assert torch.equal(received[3], computed[1]) and source.layers == 1 and "unsplittable_state_ranks=1" in source.name


def test_layers_that_are_out_of_order_on_their_stages_are_refused():
    def gather(entries):
        [(kind, member)] = entries
        return [[(kind, member._replace(stage=0, name="layer.7", order=("layer.", 7, "")))], entries]

    with World() as world, pytest.raises(ValueError, match=r"layer\.7 is not"):
        layer = Layer("layer.2", 0, [Part((torch.zeros(8, 1, 4),))])
        RankPools(world.node("p"), [layer], blocks=8, facts={}, stage=1, gather=gather)


def test_each_process_gets_its_own_options_for_the_transport(monkeypatch):
    monkeypatch.setattr("kvratchet.connectors.common.settings.Node", lambda name, **options: options["transport"])
    monkeypatch.setattr(RdmaTransport, "__init__", lambda self, *, device: setattr(self, "device", device))
    given = json.loads(samples(ROOT / "docs/reference/vllm.md", "json")[0]) | {"log": None}
    given["transport_options"] += [{"device": "mlx5_2"}, {"device": "mlx5_3"}]
    places = [{"replica": replica, "rank": rank, "world_size": 2} for replica in range(3) for rank in range(2)]
    devices = [read_settings(given, "").open_node("engine", **place).device for place in places]
    assert devices == ["mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3", "mlx5_0", "mlx5_1"]
    with pytest.raises(ValueError, match=r"transport_options do not fit the transport 'rdma'.*devise"):
        read_settings(given | {"transport_options": {"devise": "mlx5_0"}}, "").open_node("engine")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"secret": "s"}, "unknown field `secret`"),
        ({"coordinator": "tcp://127.0.0.1:1"}, 'needs "port"'),
        ({"deadlines": {"met": 1}}, "met"),
        ({"timeouts": {"suspect": 1}}, "two heartbeats"),
        ({"port": [0]}, r"\$.port\[0\]"),
        ({"port": "80"}, r"\$.port"),
    ],
)
def test_bad_settings_name_their_cause(given, cause):
    with pytest.raises(ValueError, match=f"kv_connector_extra_config: .*{cause}"):
        read_settings(given, "kv_connector_extra_config")


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("decode_context_parallel_size", 2, "decode_context_parallel_size"),
        ("enable_sleep_mode", True, "enable_sleep_mode"),
        ("kv_role", "kv_both", "kv_role"),
        ("hisparse_config", {}, "hisparse_config"),
        ("use_replayssm", True, "use_replayssm"),
    ],
)
def test_an_unsupported_engine_is_refused_by_its_setting(field, value, cause):
    sizes = {f"{kind}_parallel_size": 1 for kind in ("prefill_context", "decode_context")}
    fields = SimpleNamespace(
        **sizes, hisparse_config=None, use_replayssm=False, enable_sleep_mode=False, kv_role="kv_producer"
    )
    config = SimpleNamespace(
        **{f"{part}_config": fields for part in ("parallel", "model", "kv_transfer", "attention", "cache")}
    )
    settings = read_settings({"coordinator": "tcp://127.0.0.1:1", "port": 1}, "")
    check_engine(config, settings)
    setattr(fields, field, value)
    with pytest.raises(ValueError, match=cause):
        check_engine(config, settings)


def test_an_engine_gets_work_only_once_it_serves_http():
    with Node("c") as node, socket.socket() as http:
        coordinator = Coordinator(node)
        http.bind(("127.0.0.1", 0))
        settings = read_settings({"coordinator": node.address, "port": http.getsockname()[1], "log": None}, "")
        with settings.open_node("engine") as engine:
            settings.register_worker(engine, "decode", leads=True, model="m", kv_format="f", cache_tokens=160)
            eventually(lambda: [worker.state for worker in coordinator.workers()] == ["wait2start"])
            http.listen()
            eventually(lambda: coordinator.workers()[0].serving)
