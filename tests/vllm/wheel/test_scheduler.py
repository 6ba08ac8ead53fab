"""The connector under the official wheel's scheduler, over real sockets."""

import random

import pytest
from driving import PROMPT, SEND, abort, assert_moves, load_from, prefilled, run, run_a_while
from fake_model import expected_tokens
from helpers import kvratchet
from stepped import BLOCK
from vllm.v1.request import RequestStatus


@pytest.mark.parametrize("ranks", [(1, 1), (2, 2), (4, 4)], ids=str)
@pytest.mark.parametrize("length", [1, BLOCK, 100])
def test_a_load(start, ranks, length):
    p, d = start("p", ranks=ranks[0]), start("d", ranks=ranks[1])
    d.add("r", PROMPT[:length], 5, prefilled(p, prompt=PROMPT[:length]))
    run(p, d, until=lambda: "r" in d.ends)
    assert d.tokens["r"] == expected_tokens(PROMPT[:length], 5)
    assert d.computed["r"] == 5 and d.reports["r"] == 1


def test_a_consumer_that_comes_first_takes_no_blocks_until_its_producer_has_finished(start):
    p, d = start("p"), start("d")
    d.add("r", PROMPT, 5, load_from(p))
    run_a_while(d)
    assert d.used_blocks == 0
    p.add("first", PROMPT, 1, SEND)
    run(p, d, until=lambda: "r" in d.ends)
    assert d.tokens["r"] == expected_tokens(PROMPT, 5) and d.computed["r"] == 5


def test_a_local_prefix_hit_is_neither_loaded_nor_overwritten(start):
    p, d = start("p"), start("d")
    d.add("earlier", PROMPT[:70], 1)
    run(d, until=lambda: "earlier" in d.ends)
    params = prefilled(p)
    for cache in p.ranks[0].caches.values():
        cache[p.scheduler.kv_cache_manager.get_block_ids("first")[0][:4]] = -1
    d.add("r", PROMPT, 5, params)
    run(p, d, until=lambda: "r" in d.ends)
    assert d.tokens["r"] == expected_tokens(PROMPT, 5) and d.computed["r"] == 5


def test_the_producers_blocks_are_freed_only_once_they_are_sent(start):
    p, d = start("p"), start("d")
    params = prefilled(p)
    run_a_while(p)
    assert p.used_blocks == 7 and not p.reports
    d.add("r", PROMPT, 1, params)
    run(p, d, until=lambda: p.used_blocks == 0)
    assert p.reports == {"first": 1}


def test_blocks_that_nobody_fetches_are_freed_at_the_deadline(start):
    p = start("p", settings={"deadlines": {"meet": 0.2}})
    prefilled(p)
    run(p, until=lambda: p.used_blocks == 0)


@pytest.mark.parametrize("steps", [0, 3])
def test_an_abort_before_the_load_frees_the_producer_too(start, steps):
    p, d = start("p"), start("d")
    d.add("r", PROMPT, 5, load_from(p))
    for _ in range(steps):
        d.step()
    abort(d, "r")
    p.add("first", PROMPT, 1, SEND)
    run(p, d, until=lambda: p.reports)
    assert not d.reports and p.used_blocks == 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_abort_during_the_load_keeps_the_blocks_until_it_is_reported(start, ranks):
    p, d = start("p"), start("d", ranks=ranks)
    p.add("first", PROMPT[:40], 1, SEND)
    p.step()
    request = d.add("r", PROMPT[:40], 5, load_from(p))
    run_a_while(d)
    assert request.status is RequestStatus.WAITING_FOR_REMOTE_KVS
    abort(d, "r")
    assert d.used_blocks == 3
    run(p, d, until=lambda: p.reports and d.reports)


@pytest.mark.parametrize("policy", ["fail", "recompute"])
@pytest.mark.parametrize("fault", ["producer aborts", "producer stops", "other prompt", "bad source"])
@pytest.mark.parametrize("family", ["llama", "nemotron-h"])
def test_a_failure(start, policy, fault, family, caplog):
    p, d = start("p", family=family), start("d", family=family, policy=policy, ranks=2)
    params = load_from(p)
    if fault == "bad source":
        params["room"]["source"] = "nowhere"
    d.add("r", PROMPT, 5, params)
    run_a_while(d)
    if fault == "producer stops":
        p.close()
    elif fault != "bad source":
        p.add("first", PROMPT[::-1] if fault == "other prompt" else PROMPT, 1, SEND)
        p.step()
    if fault == "producer aborts":
        abort(p, "first")
    run(p, d, until=lambda: "r" in d.ends)
    if policy == "fail":
        assert str(d.ends["r"].finish_reason) == "error" and not d.tokens["r"]
    else:
        assert d.tokens["r"] == expected_tokens(PROMPT, 5) and d.computed["r"] == len(PROMPT) + 4
    assert d.reports == {"r": 1}
    assert ("request_mismatch" in caplog.text) == (fault == "other prompt")


LARGER_THETA = {"rope_type": "default", "rope_theta": 5e5}
HYBRID = {"family": "qwen3-next"}
DIFFERENCES = {
    "fp8": (
        {"kv_cache_dtype": "fp8_e4m3"},
        {"kv_cache_dtype": "fp8_e5m2"},
        "kv_cache_dtype is fp8_e4m3 on the producer and fp8_e5m2 on the consumer",
    ),
    "backend": ({}, {"attention_backend": "ROCM_ATTN"}, "attention_backend is TRITON_ATTN on the producer and ROCM"),
    "layout": ({}, {"layout": "LBNHC"}, "kv_layout is heads_first on the producer and tokens_first on the consumer"),
    "block size": ({}, {"block_size": 32}, "block_size is 16 on the producer and 32 on the consumer"),
    "window": ({"family": "gpt-oss"}, {"family": "gpt-oss", "block_size": 32}, "window_block_size is 16 on"),
    "rope": ({}, {"hf_overrides": {"rope_parameters": LARGER_THETA}}, "rope_theta is 10000 on"),
    "config": (HYBRID, HYBRID | {"hf_overrides": {"norm_topk_prob": False}}, "config is "),
    "state": (HYBRID, HYBRID | {"mamba_ssm_cache_dtype": "float32"}, "dtype is 'bfloat16' on the sender and 'float32'"),
    "revision": ({"revision": "v1"}, {"revision": "v2"}, "@v1 on the producer"),
    "served name": ({}, {"served_model_name": "other"}, "of other'"),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_engines_that_differ_exchange_nothing_and_say_why(start, difference, caplog):
    produced, consumed, reason = DIFFERENCES[difference]
    p, d = start("p", **produced), start("d", **consumed)
    d.add("r", PROMPT, 5, prefilled(p))
    run(p, d, until=lambda: "r" in d.ends and p.reports)
    assert str(d.ends["r"].finish_reason) == "error" and not any(rank.memory.any() for rank in d.ranks)
    assert any(reason in line for line in caplog.messages if "'r' did not move" in line), caplog.text


@pytest.mark.parametrize(
    ("produced", "consumed"),
    [
        ({"blocks": 32}, {"max_model_len": 512, "seed": 7, "ranks": 2, "enable_prefix_caching": False}),
        ({"layout": "BHLNC"}, {"layout": "LBHNC"}),
        (HYBRID | {"block_size": 128}, HYBRID | {"enable_prefix_caching": False}),
    ],
    ids=["other limits", "other layouts with heads first", "a hybrid's block size"],
)
def test_compatible_engines_exchange_kv(start, produced, consumed):
    assert_moves(start("p", **produced), start("d", **consumed))


def test_a_preempted_request_is_recomputed_and_not_loaded_again(start):
    p, d = start("p"), start("d", blocks=17)
    prompts = {"r": PROMPT, "s": PROMPT[::-1]}
    requests = [d.add(id, prompt, 60, prefilled(p, id, prompt)) for id, prompt in prompts.items()]
    run(p, d, until=lambda: len(d.ends) == 2)
    assert any(request.num_preemptions for request in requests) and d.reports == {"r": 1, "s": 1}
    assert d.tokens == {id: expected_tokens(prompt, 60) for id, prompt in prompts.items()}


def test_samples_that_share_a_room_load_it_once(start, caplog):
    p, d = start("p"), start("d")
    params = prefilled(p)
    for sample in range(3):
        d.add(f"{sample}_r", PROMPT, 5, params)
    run(p, d, until=lambda: len(d.ends) == 3)
    assert list(d.tokens.values()) == [expected_tokens(PROMPT, 5)] * 3
    assert len(d.reports) == 1 and max(d.computed.values()) < BLOCK and "loads nothing" not in caplog.text
    d.add("late", PROMPT, 5, params)
    assert "'late' loads nothing" in caplog.text


@pytest.mark.parametrize("family", ["llama", "gpt-oss", "nemotron-h"])
def test_a_proxy_that_asks_the_producer_for_more_tokens_and_samples_still_gets_the_right_answer(start, family):
    p, d = start("p", family=family), start("d", family=family)
    for sample in range(2):
        p.add(f"{sample}_first", PROMPT, 30, SEND)
    d.add("r", PROMPT, 5, load_from(p))
    run(p, d, until=lambda: "r" in d.ends)
    assert d.tokens["r"] == expected_tokens(PROMPT, 5) and d.computed["r"] == 5


@pytest.mark.parametrize("params", [{"do_remote_prefill": True}, {"room": 7}, {"do_remote_decode": True}])
def test_bad_params_leave_the_engine_serving(start, params, caplog):
    d = start("d")
    d.add("r", PROMPT, 5, params)
    run(d, until=lambda: "r" in d.ends)
    assert d.tokens["r"] == expected_tokens(PROMPT, 5) and "without its kv_transfer_params" in caplog.text


@pytest.mark.parametrize(("family", "blocks"), [("llama", 20), ("gpt-oss", 30), ("nemotron-h", 16)])
def test_two_small_engines_that_each_send_and_load_survive_random_aborts(start, family, blocks, caplog):
    rng, wanted = random.Random(family), {}
    shapes = {"a": {"async_scheduling": False}, "b": {"ranks": 2}}
    engines = [start(name, family=family, blocks=blocks, policy="recompute", **shape) for name, shape in shapes.items()]
    for number in range(60):
        p, d = rng.sample(engines, 2)
        prompt = PROMPT[: rng.randrange(50)] + [rng.randrange(1, 900) for _ in range(rng.randrange(1, 70))]
        p.add(f"p{number}", prompt, 1, {"do_remote_decode": True, "room": {"id": number}})
        d.add(f"d{number}", prompt, 20, load_from(p, number))
        wanted[f"d{number}"] = d, expected_tokens(prompt, 20)
        for _ in range(rng.randrange(8)):
            rng.choice(engines).step()
        if rng.random() < 0.5:
            victim = f"{rng.choice('pd')}{rng.randint(max(0, number - 3), number)}"
            wanted.pop(victim, None)
            for engine in engines:
                abort(engine, victim)
    for id, (engine, _) in wanted.items():  # All of them together may take a busy machine longer than one wait allows.
        run(*engines, until=lambda id=id, engine=engine: id in engine.ends)
    assert all(engine.tokens[id] == answer for id, (engine, answer) in wanted.items())
    assert "did not" not in caplog.text  # Only an abort fails a room, and that gets no warning.


def test_story_finds_a_transfer_by_each_form_of_either_engines_id(start):
    p, d = start("p"), start("d")
    d.add("cmpl-mine-0-0123abcd", PROMPT, 1, prefilled(p, "chatcmpl-other-89abcdef"))
    run(p, d, until=lambda: p.reports and d.ends)
    p.close(), d.close()
    for id in ("cmpl-mine-0-0123abcd", "cmpl-mine-0", "cmpl-mine", "mine", "chatcmpl-other"):
        assert kvratchet("story", id, p.log, d.log).stdout.count("-> success") == 2, id


def test_story_over_the_folder_has_every_rank_from_a_file_of_its_own(start, tmp_path):
    p, d = start("p", ranks=2), start("d", ranks=2)
    d.add("r", PROMPT, 1, prefilled(p))
    run(p, d, until=lambda: p.reports and d.ends)
    p.close(), d.close()
    assert sorted(file.name for file in tmp_path.glob("*.db")) == ["d.db", "d.rank1.db", "p.db", "p.rank1.db"]
    assert kvratchet("story", "r", tmp_path).stdout.count("-> success") == 4


def test_an_untested_version_gets_a_warning(start, monkeypatch, caplog):
    start("p")
    assert "was tested with" not in caplog.text
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    start("d")
    assert "not 0.99.0" in caplog.text
