"""Real engines that differ in tensor parallelism, so that each block's heads are split or joined on the way."""

from contextlib import ExitStack

import pytest
from engines import LONG_PROMPT, MODEL, Cluster, complete, from_one_engine, has_no_load, is_idle, metric
from helpers import eventually

WITH_EVEN_HEADS = f"--model distilbert/distilgpt2 --served-model-name {MODEL}"
"""The page's model has three KV heads, which two ranks cannot share."""


@pytest.mark.parametrize("ranks", [(2, 1), (1, 2)], ids=["2 to 1", "1 to 2"])
def test_greedy_tokens_equal_one_engines(tmp_path, ranks):
    with ExitStack() as stack:
        Cluster(stack, tmp_path, WITH_EVEN_HEADS, ranks)
        prompts = ["The capital of France is", LONG_PROMPT]
        answers = [complete("front", prompt) for prompt in prompts]
        assert [answer.choices[0].token_ids for answer in answers] == list(map(from_one_engine, prompts))
        loaded = metric("decode", "external_prefix_cache_hits_total")
        assert loaded == sum(answer.usage.prompt_tokens for answer in answers)
        eventually(lambda: has_no_load() and is_idle("prefill") and is_idle("decode"))
