"""One prefill and one decode engine, each of one rank."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
from engines import (
    LONG_PROMPT,
    MODEL,
    REQUEST_SAMPLE,
    ROUTER_SAMPLE,
    Cluster,
    client,
    complete,
    from_one_engine,
    has_no_load,
    is_idle,
    is_up,
    metric,
)
from helpers import eventually, kvratchet
from manual import run_shell

from kvratchet.events import read_log

COUNTING = "1, 2, 3, 4, 5, 6,"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("engines"))


@pytest.mark.parametrize(
    ("id", "prompt", "cached_blocks"),
    [
        ("short", "The capital of France is", 0),
        ("long", LONG_PROMPT, 0),
        ("cached", LONG_PROMPT + " The last room holds", None),
    ],
    ids=["short", "long", "prefix-cached"],
)
def test_greedy_tokens_equal_one_engines_and_the_blocks_moved(cluster, id, prompt, cached_blocks):
    if cached_blocks is None:
        cached_blocks = complete("front", LONG_PROMPT, max_tokens=1).usage.prompt_tokens // 32
    loaded_before = metric("decode", "external_prefix_cache_hits_total")
    answer = complete("front", prompt, id=id)
    assert answer.choices[0].token_ids == from_one_engine(prompt)
    tokens = answer.usage.prompt_tokens
    assert eventually(lambda: cluster.moved(id)) == [(cached_blocks, -(-tokens // 32) - cached_blocks)]
    assert metric("decode", "external_prefix_cache_hits_total") - loaded_before == tokens - 32 * cached_blocks
    story = kvratchet("story", answer.id, "prefill-0.db", "decode-0.db", cwd=cluster.folder).stdout
    assert story.count("-> success") == 2


def test_the_pages_first_request_and_its_story(cluster):
    output = run_shell(REQUEST_SAMPLE, cluster.folder)
    assert "data: [DONE]" in output and "ended as success" in output


def test_the_engines_compare_their_real_weights_and_backend(cluster):
    complete("front", COUNTING, id="compared")
    eventually(lambda: cluster.moved("compared"))
    logged = str([record.event for record in read_log(cluster.folder / "decode-0.db")])
    assert re.search(r"weights=[0-9a-f]{12} .*? kv_cache_dtype=float32 attention_backend=CPU_ATTN:\w+", logged)


def test_chat_streams_the_same_answer(cluster):
    asked = {"model": MODEL, "messages": [{"role": "user", "content": "Name a river."}], "temperature": 0}
    asked |= {"max_completion_tokens": 12}
    chunks = list(client("front").chat.completions.create(**asked, stream=True))
    alone = client("prefill").chat.completions.create(**asked)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == alone.choices[0].message.content
    assert len(chunks) > 2 and eventually(lambda: cluster.moved(chunks[0].id))
    assert [model.id for model in client("front").models.list()] == [MODEL]


def test_several_samples_and_clients_at_once(cluster):
    prompts = [f"{LONG_PROMPT[: 40 * size]} That makes" for size in range(1, 7)]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda prompt: complete("front", prompt).choices[0].token_ids, prompts))
    assert answers == list(map(from_one_engine, prompts))
    assert len(client("front").completions.create(model=MODEL, prompt=LONG_PROMPT[::-1][:200], n=3).choices) == 3


def test_the_connectors_figures_are_among_vllms_metrics(cluster):
    before = metric("decode", "kvratchet_loaded_bytes_total")
    complete("front", "Which river is the longest?")
    one_block = 30 * 3 * 32 * 2 * 64 * 4
    eventually(lambda: metric("decode", "kvratchet_loaded_bytes_total") - before == one_block)
    eventually(lambda: metric("prefill", "kvratchet_transfers_total") > 0)


def test_vllm_router_drives_the_connector(cluster):
    cluster.run("router", ROUTER_SAMPLE)
    eventually(lambda: is_up("router"), timeout=60)
    prompt, before = f"Behind another router: {LONG_PROMPT}", metric("decode", "external_prefix_cache_hits_total")
    answer = complete("router", prompt)
    assert answer.choices[0].token_ids == from_one_engine(prompt)
    assert metric("decode", "external_prefix_cache_hits_total") - before == answer.usage.prompt_tokens


def test_an_engines_refusal_reaches_the_client(cluster):
    with pytest.raises(openai.BadRequestError, match="1024"):
        complete("front", LONG_PROMPT * 3)
    eventually(lambda: has_no_load() and is_idle("prefill") and is_idle("decode"))


def test_a_client_that_disconnects_frees_all_blocks(cluster):
    with complete("front", COUNTING, max_tokens=900, stream=True) as chunks:
        next(chunks)
        assert metric("decode", "kv_cache_usage_perc") > 0
    eventually(lambda: has_no_load() and is_idle("decode"), timeout=10)  # its answer would take far longer

    cluster.signal("prefill", signal.SIGSTOP)
    with pytest.raises(openai.APITimeoutError):
        client("front").completions.create(model=MODEL, prompt=COUNTING, timeout=1)
    eventually(lambda: has_no_load() and is_idle("decode"), timeout=2)
    cluster.signal("prefill", signal.SIGCONT)
    assert complete("front", COUNTING).choices[0].token_ids == from_one_engine(COUNTING)
    eventually(lambda: is_idle("prefill") and is_idle("decode"))


def test_the_decode_engine_outlives_a_killed_prefill_engine_and_computes_the_prompt_itself(cluster):
    prompt = f"In the annex: {LONG_PROMPT}"
    wanted = from_one_engine(prompt)
    params = complete("prefill", prompt, max_tokens=1, kv_transfer_params={"do_remote_decode": True}).kv_transfer_params
    cluster.signal("prefill", signal.SIGSTOP)
    with ThreadPoolExecutor(2) as pool:
        loading = pool.submit(complete, "decode", prompt, kv_transfer_params=params)
        routed = pool.submit(complete, "front", prompt, id="retried")
        eventually(lambda: metric("decode", "kv_cache_usage_perc") > 0 and not has_no_load())
        cluster.signal("prefill", signal.SIGKILL)
        with pytest.raises(openai.InternalServerError):
            loading.result()
        eventually(lambda: is_idle("decode"))
        assert complete("decode", prompt, cache_salt="alone").choices[0].token_ids == wanted
        assert routed.result().choices[0].token_ids == wanted
    cluster.start_engine("prefill")
    eventually(cluster.is_serving, timeout=400)
    complete("front", f"After the restart: {LONG_PROMPT}", id="again")
    eventually(lambda: cluster.moved("again") and has_no_load() and is_idle("prefill") and is_idle("decode"))
