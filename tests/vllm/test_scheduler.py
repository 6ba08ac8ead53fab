"""The connector under the official wheel's scheduler, over real sockets."""

import random
import time
from dataclasses import replace

import pytest
from helpers import eventually, kvratchet
from stepped import BLOCK, Engine, expected_tokens
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.kv_cache_interface import KVQuantMode, ManagerConfig
from vllm.v1.request import RequestStatus

PROMPT = list(range(1, 101))
SEND = {"do_remote_decode": True, "room": {"id": "room"}}


@pytest.fixture
def start(tmp_path):
    """Return a function that starts an engine. After the test, check that no block is held or reported twice."""
    engines = []

    def start(name, role=None, **options):
        engines.append(Engine(tmp_path, name, role or {"p": "kv_producer", "d": "kv_consumer"}[name], **options))
        return engines[-1]

    yield start
    try:
        run(*engines, until=lambda: not any(engine.scheduler.has_requests() for engine in engines))
        assert all(engine.used_blocks == 0 and set(engine.reports.values()) <= {1} for engine in engines)
    finally:
        for engine in engines:
            engine.close()


def run(*engines, until):
    eventually(lambda: ([engine.step() for engine in engines], until())[1])


def run_a_while(*engines):
    end = time.monotonic() + 0.3
    run(*engines, until=lambda: time.monotonic() > end)


def load_from(producer, room="room", **more):
    return {"do_remote_prefill": True, "room": {"id": room, "source": producer.source}, **more}


def prefilled(producer, id="first", prompt=PROMPT):
    """Prefill a prompt as vLLM's own proxy would, and return the consumer's `kv_transfer_params`.

    The producer's ranks get the offer only in its next step.
    """
    producer.add(id, prompt, 1, {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None})
    run(producer, until=lambda: id in producer.ends)
    return producer.ends[id].kv_transfer_params


def abort(engine, id):
    engine.scheduler.finish_requests(id, RequestStatus.FINISHED_ABORTED)


@pytest.mark.parametrize("ranks", [(1, 1), (2, 2), (4, 2), (1, 4)], ids=str)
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
    p.caches[0][:, p.scheduler.kv_cache_manager.get_block_ids("first")[0][:4]] = -1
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
    p = start("p", deadlines={"meet": 0.2})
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
    request = d.add("r", PROMPT, 5, prefilled(p))
    run_a_while(d)
    assert request.status is RequestStatus.WAITING_FOR_REMOTE_KVS
    abort(d, "r")
    assert d.used_blocks == 7
    run(p, d, until=lambda: p.reports and d.reports)


@pytest.mark.parametrize("policy", ["fail", "recompute"])
@pytest.mark.parametrize("fault", ["producer aborts", "producer stops", "other prompt", "bad source"])
def test_a_failure(start, policy, fault, caplog):
    p, d = start("p"), start("d", policy=policy, ranks=2)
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


def setting(part, **values):
    return {"adjust": lambda config: vars(getattr(config, part)).update(values)}


def packed(slots, **fields):
    return {"pack": lambda spec: replace(spec, num_head_slots=slots(spec.num_kv_heads), **fields)}


NVFP4 = packed(lambda heads: 2 * heads, kv_quant_mode=KVQuantMode.NVFP4)
ROCM = packed(lambda heads: 2)
LARGER_THETA = {"rope_type": "default", "rope_theta": 5e5}
DIFFERENCES = {
    "nvfp4": (NVFP4, NVFP4 | {"ranks": 2}, "unsplittable_heads_per_rank is 4 on the producer and 2 on the consumer"),
    "rocm": (ROCM | {"ranks": 4}, ROCM, "unsplittable_heads_per_rank is 1 on the producer and 4 on the consumer"),
    "fp8": (
        setting("cache_config", cache_dtype="fp8_e4m3"),
        setting("cache_config", cache_dtype="fp8_e5m2"),
        "kv_cache_dtype is fp8_e4m3 on the producer and fp8_e5m2 on the consumer",
    ),
    "backend": ({}, setting("attention_config", backend=AttentionBackendEnum.TRITON_ATTN), "and TRITON_ATTN on"),
    "rope": ({}, {"model": {"hf_overrides": {"rope_parameters": LARGER_THETA}}}, "rope_theta is 10000 on"),
    "config": ({}, {"model": {"hf_overrides": {"hidden_act": "gelu"}}}, "config is "),
    "revision": ({"model": {"revision": "v1"}}, {"model": {"revision": "v2"}}, "@v1 on the producer"),
    "quantization": ({}, setting("model_config", quantization="fp8"), "quantization is unset on the producer and fp8"),
    "served name": ({}, {"model": {"served_model_name": "other"}}, "of other'"),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_engines_that_differ_exchange_nothing_and_say_why(start, difference, caplog):
    produced, consumed, reason = DIFFERENCES[difference]
    p, d = start("p", **produced), start("d", **consumed)
    d.add("r", PROMPT, 5, prefilled(p))
    run(p, d, until=lambda: "r" in d.ends and p.reports)
    assert str(d.ends["r"].finish_reason) == "error" and not any(cache.any() for cache in d.caches)
    assert any(reason in line for line in caplog.messages if "'r' did not move" in line), caplog.text


@pytest.mark.parametrize(
    ("produced", "consumed"),
    [
        (NVFP4 | {"ranks": 2}, NVFP4 | {"ranks": 2}),
        ({"blocks": 32}, {"model": {"max_model_len": 512, "enforce_eager": True, "seed": 7}, "ranks": 2}),
    ],
    ids=["nvfp4 on equal ranks", "other limits"],
)
def test_compatible_engines_exchange_kv(start, produced, consumed):
    p, d = start("p", **produced), start("d", **consumed)
    d.add("r", PROMPT, 5, prefilled(p))
    run(p, d, until=lambda: "r" in d.ends)
    assert d.tokens["r"] == expected_tokens(PROMPT, 5) and d.computed["r"] == 5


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


def test_a_proxy_that_asks_the_producer_for_more_tokens_and_samples_still_gets_the_right_answer(start):
    p, d = start("p"), start("d")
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


@pytest.mark.parametrize("seed", range(4))
def test_two_small_engines_that_each_send_and_load_survive_random_aborts(start, seed):
    rng, wanted = random.Random(seed), {}
    engines = [
        start(name, "kv_both", blocks=20, policy="recompute", ranks=ranks) for name, ranks in (("a", 1), ("b", 2))
    ]
    for number in range(60):
        p, d = rng.sample(engines, 2)
        prompt = PROMPT[: rng.randrange(50)] + [rng.randrange(900) for _ in range(rng.randrange(1, 70))]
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
    run(*engines, until=lambda: all(id in engine.ends for id, (engine, _) in wanted.items()))
    assert all(engine.tokens[id] == answer for id, (engine, answer) in wanted.items())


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


def test_a_model_that_drops_old_blocks_is_refused(start):
    with pytest.raises(ValueError, match="keeps every token's KV"):
        start("d", manager=ManagerConfig(SlidingWindowManager, SlidingWindowManager.Params(32)))
