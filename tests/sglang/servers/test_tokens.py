"""Disaggregated servers generate the tokens that one server does."""

from contextlib import ExitStack

import pytest
from helpers import eventually
from random_models import write_model
from sglang_servers import (
    CHUNKED,
    LONG_PROMPT,
    WITH_PREFIXES,
    Servers,
    assert_tokens_equal_one_servers,
    has_every_page_back,
)

SHORT_PROMPT = "The capital of France is"


def check_prompts(servers, page_size):
    """Check a short prompt, a chunked one, one whose start decode has, and one that it has whole."""
    assert_tokens_equal_one_servers(SHORT_PROMPT)
    length = assert_tokens_equal_one_servers(LONG_PROMPT, rid="chunked")["meta_info"]["prompt_tokens"]
    assert sum(record.event["@"] == "Chunk" for record in servers.records("prefill", "sender", "chunked")) == 3
    assert servers.received("chunked") == (0, -(-length // page_size))
    assert_tokens_equal_one_servers(f"{LONG_PROMPT} The last room holds", rid="longer")
    assert servers.received("longer")[0] == length // page_size
    assert_tokens_equal_one_servers(LONG_PROMPT, rid="again")
    assert servers.received("again")[1] <= 1
    eventually(lambda: has_every_page_back("prefill") and has_every_page_back("decode"))


@pytest.mark.parametrize("page_size", [1, 16])
def test_a_real_model(servers, page_size):
    servers.serve("union")
    overlap = page_size > 1  # On a GPU, SGLang schedules each step while the one before it runs.
    servers.serve("prefill", f"--page-size {page_size} {CHUNKED}", overlap=overlap)
    servers.serve("decode", f"--page-size {page_size} {WITH_PREFIXES}", overlap=overlap)
    servers.wait()
    check_prompts(servers, page_size)


@pytest.mark.parametrize(
    ("kind", "prefill", "decode"),
    [
        ("gemma3_text", "--page-size 16 --tp-size 2", f"--page-size 16 {WITH_PREFIXES}"),
        ("deepseek_v3", "--page-size 16", f"--page-size 16 --tp-size 2 {WITH_PREFIXES}"),
        ("nemotron_h", "--disable-radix-cache --tp-size 2", ""),
    ],
    ids=["sliding windows", "mla", "mamba"],
)
def test_other_kinds_of_layer(servers, kind, prefill, decode):
    model = write_model(servers.folder, kind)
    servers.serve("union", f"{model} --disable-radix-cache")
    servers.serve("prefill", f"{model} {CHUNKED} {prefill}", ranks=1 + ("tp-size" in prefill))
    servers.serve("decode", f"{model} {decode}", ranks=1 + ("tp-size" in decode))
    servers.wait()
    for prompt in (SHORT_PROMPT, LONG_PROMPT, f"{LONG_PROMPT} The last room holds"):
        assert_tokens_equal_one_servers(prompt)
    eventually(lambda: has_every_page_back("prefill") and has_every_page_back("decode"))


class TestRanks:
    """The real model has three KV heads, which two ranks cannot share, so these use one with random weights."""

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tmp_path_factory):
        flags = write_model(tmp_path_factory.mktemp("model"), "llama")
        with ExitStack() as stack:
            Servers(stack, tmp_path_factory.mktemp("union")).serve("union", flags)
            yield flags

    @pytest.mark.parametrize(
        ("prefill", "decode", "page_size"),
        [
            ("--tp-size 2", "", 16),
            ("", "--tp-size 2", 1),
            ("--tp-size 2", "--tp-size 2", 16),
            ("--pp-size 2", "", 16),
            ("--tp-size 2", "--pp-size 2", 16),
        ],
    )
    def test_tensor_ranks_and_pipeline_stages(self, servers, model, prefill, decode, page_size):
        flags = f"{model} --page-size {page_size}"
        servers.serve("prefill", f"{flags} {CHUNKED} {prefill}", ranks=1 + bool(prefill))
        servers.serve("decode", f"{flags} {WITH_PREFIXES} {decode}", ranks=1 + bool(decode))
        servers.wait()
        check_prompts(servers, page_size)

    def test_data_parallel_ranks(self, servers, model):
        servers.serve("prefill", f"{model} --dp-size 2", ranks=2)
        servers.serve("decode", f"{model} --dp-size 2", ranks=2)
        servers.wait()
        for room in (11, 12, 14, 13):  # Decode's ranks take turns, so each meets each of prefill's.
            assert_tokens_equal_one_servers(f"{room} {LONG_PROMPT}", bootstrap_room=room)
        assert_tokens_equal_one_servers(SHORT_PROMPT, bootstrap_room=20, routed_dp_rank=1, disagg_prefill_dp_rank=1)
        eventually(lambda: has_every_page_back("prefill") and has_every_page_back("decode"))
