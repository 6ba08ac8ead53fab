"""The connector beside vLLM's other features: metrics, offloading, data parallelism, media and new weights."""

import json
import socket
from dataclasses import replace

import offloading
import pytest
import torch
from driving import PROMPT, SEND, assert_moves, fails, load_from, prefilled, run, run_a_while
from fake_model import expected_tokens
from helpers import ROOT, eventually
from manual import samples
from prometheus_client import REGISTRY
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging, KVConnectorProm
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
)
from vllm.v1.metrics.prometheus import unregister_vllm_metrics

from kvratchet.connectors.vllm.labels import label_of
from kvratchet.connectors.vllm.tables import BlockTables
from kvratchet.runtime import Coordinator, Node

ORDERS = {"ours first": lambda ours: [ours, offloading.CONFIG], "ours last": lambda ours: [offloading.CONFIG, ours]}


@pytest.mark.parametrize("beside", [None, ORDERS["ours first"]], ids=["alone", "in a MultiConnector"])
def test_figures_reach_vllms_log_and_metrics(start, beside):
    p, d = start("p"), start("d", ranks=2, beside=beside)
    assert_moves(p, d)
    d.add("wrong", PROMPT[::-1], 1, prefilled(p))
    run(p, d, until=lambda: "wrong" in d.ends)
    run_a_while(p, d)
    unregister_vllm_metrics()
    metrics, log, lines = (
        KVConnectorProm(d.config, ["engine"], {0: ["0"]}),
        KVConnectorLogging(d.config.kv_transfer_config),
        [],
    )
    for stats in d.stats:
        metrics.observe(stats), log.observe(stats)
    log.log(lambda _, line: lines.append(line))

    def sample(name, **labels):
        return REGISTRY.get_sample_value(f"vllm:kvratchet_{name}", {"engine": "0", **labels})

    assert sample("transfers_total", direction="load", outcome="success") == sample("load_seconds_count") == 2
    assert sample("transfers_total", direction="load", outcome="request_mismatch") == 2
    assert (sample("loaded_bytes_total"), sample("held_transfers")) == (7 * 16 * 4 * 4 * 2 * 32 * 2, 0)
    assert "loaded MB" in lines[0]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("family", ["llama", "gpt-oss"])
def test_both_engines_may_also_offload(start, order, family):
    p, d = (start(name, family=family, beside=ORDERS[order], async_scheduling=False) for name in "pd")
    assert_moves(p, d)
    run(p, d, until=lambda: not (p.is_busy or d.is_busy))
    assert p.core.reset_prefix_cache()
    assert_moves(p, start("other", family=family), PROMPT + PROMPT[:30])
    assert p.computed["prefill-1"] < 40  # The rest came from the offloaded blocks.
    assert d.core.reset_prefix_cache()
    longer = PROMPT + PROMPT[:60]
    d.add("longer", longer, 3, prefilled(p, "longer", longer))
    run(p, d, until=lambda: "longer" in d.ends)
    assert d.tokens["longer"] == expected_tokens(longer, 3)
    assert (d.computed["longer"] == 3) == (order == "ours first")


def test_the_manuals_multi_connector_loads(start):
    shown = json.loads(samples(ROOT / "docs/reference/vllm.md", "json")[1])
    first, second = shown["kv_connector_extra_config"]["connectors"]
    # Only the log's place and the offloading's size and copies differ from the sample.
    second["kv_connector_extra_config"] |= offloading.CONFIG["kv_connector_extra_config"]
    assert_moves(start("p"), start("d", beside=lambda ours: [ours | first, second]))


def test_a_producer_whose_other_connector_loads_within_steps_offers_only_accepted_kv(start):
    p, d = start("p"), start("d")
    build = p.scheduler.connector.build_connector_meta
    p.scheduler.connector.build_connector_meta = lambda step: setattr(step, "has_sync_kv_loads", True) or build(step)
    d.add("r", PROMPT[:40], 2, load_from(p))
    p.add("first", PROMPT[:40], 1, SEND)
    p.step()
    run_a_while(d)
    assert not d.used_blocks
    run(p, d, until=lambda: d.ends)
    assert d.tokens["r"] == expected_tokens(PROMPT[:40], 2)


@pytest.mark.parametrize(
    ("parallel", "replica"),
    [
        ({}, 3),
        ({"data_parallel_hybrid_lb": True, "data_parallel_rank_local": 1}, 1),
        ({"data_parallel_external_lb": True}, 0),
    ],
    ids=["internal", "hybrid", "external"],
)
def test_a_data_parallel_engine_with_stages_registers_under_its_number_behind_its_port(start, parallel, replica):
    with Node("c") as node, socket.create_server(("127.0.0.1", 0)) as http:
        coordinator, port = Coordinator(node), http.getsockname()[1]
        start(
            "p", stages=2, ranks=2, settings={"coordinator": node.address, "port": [1, port]},
            adjust=lambda config: vars(config.parallel_config).update(parallel, data_parallel_index=3),
        )  # fmt: skip
        [worker] = eventually(
            lambda: [w.endpoint for w in coordinator.workers() if w.serving and not w.endpoint.headless]
        )
        assert (worker.name, worker.port, worker.replica, worker.followers) == ("p-dp3:0", port, replica, 3)


# Labels


def image(pixel, identifier, offset=10):
    pixels = MultiModalFieldElem(torch.full((3, 4, 4), pixel, dtype=torch.bfloat16), MultiModalBatchedField())
    data = None if pixel == 0 else MultiModalKwargsItem({"pixel_values": pixels})
    return MultiModalFeatureSpec(data, "image", f"adapter-path:{identifier}", PlaceholderRange(offset, 4), identifier)


def test_an_image_is_known_by_its_pixels_and_not_by_vllms_counter(start):
    engine = start("d")

    def label(*images):
        return label_of(engine.request("r", PROMPT, 1, mm_features=list(images)), engine.config)

    assert label(image(1, "renderer-mm-0-image-0")) == label(image(1, "renderer-mm-7-image-0"))
    rendered = replace(image(1, "a"), skip_mm_cache=True)
    assert label(rendered) == label(replace(image(2, "a"), skip_mm_cache=True, is_metadata_only=True))
    others = [(), [image(1, "a")], [image(2, "a")], [image(1, "a", offset=11)], [image(0, "a")], [image(0, "b")]]
    assert len({label(*images) for images in others}) == len(others)


def test_an_image_that_ends_the_prompt_is_never_cut(start):
    engine = start("p", family="gpt-oss")
    tables = BlockTables(engine.scheduler.kv_cache_manager, 0)
    requests = [engine.request("r", PROMPT, 1, mm_features=[image(1, "a", offset)]) for offset in (95, 96)]
    assert list(map(tables.tokens_to_move, requests)) == [99, 0]


@pytest.mark.parametrize("family", ["llama", "gpt-oss"])
def test_prompt_embeddings_move_only_between_equal_prompts(start, family):
    p, d = start("p", family=family), start("d", family=family)
    embeddings = torch.randn(60, 256, dtype=torch.bfloat16)
    changed = embeddings.clone().index_fill(0, torch.tensor([59]), 0)
    for id, given in (("other", changed), ("same", embeddings.clone())):
        d.add(id, None, 2, prefilled(p, id, None, prompt_embeds=embeddings), prompt_embeds=given)
        run(p, d, until=lambda id=id: id in d.ends)
    assert (d.tokens["other"], d.tokens["same"], d.computed["same"]) == ([], expected_tokens([0] * 60, 2), 2)


# New weights


def test_no_kv_moves_between_the_weights_before_and_after_a_reset(start, caplog):
    p, d = start("p"), start("d")
    computed_before = prefilled(p, "before")
    d.core.pause_scheduler(), d.core.resume_scheduler()
    assert fails(p, d, computed_before) and fails(p, d, prefilled(p, "not yet updated"))
    assert "after cache reset 1" in caplog.text
    run(p, until=lambda: not p.is_busy)
    p.core.pause_scheduler(), p.core.resume_scheduler()
    assert_moves(p, d)


def test_a_reset_that_fails_keeps_the_label_of_the_kv_that_it_leaves(start):
    p, d = start("p"), start("d")
    prefilled(p, "before")
    assert not p.core.reset_prefix_cache(reset_connector=True) and d.core.reset_prefix_cache(reset_connector=True)
    assert fails(p, d, prefilled(p, "from the old prefix cache"))


def test_a_reset_frees_the_offered_blocks_so_that_its_retry_succeeds(start):
    p, d = start("p"), start("d")
    computed_before = prefilled(p)
    assert not p.core.reset_prefix_cache(reset_connector=True)
    run(p, until=lambda: not p.is_busy)
    assert p.core.reset_prefix_cache(reset_connector=True) and fails(p, d, computed_before)
    run(d, until=lambda: not d.is_busy)
    assert d.core.reset_prefix_cache(reset_connector=True)
    assert_moves(p, d)


def test_requests_that_wait_through_a_reset_are_computed_by_the_consumer(start):
    p, d = start("p"), start("d")
    d.add("r", PROMPT, 2, load_from(p))
    p.add("first", PROMPT, 1, SEND)
    d.step()
    assert all(engine.core.reset_prefix_cache(reset_connector=True) for engine in (p, d))
    run(p, d, until=lambda: p.ends and d.ends)
    assert d.tokens["r"] == expected_tokens(PROMPT, 2) and d.computed["r"] == len(PROMPT) + 1
