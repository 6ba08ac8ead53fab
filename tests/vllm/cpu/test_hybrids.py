"""Real engines whose models have sliding windows or recurrent layers, with vLLM's hybrid cache manager on."""

from contextlib import ExitStack

import pytest
from engines import LONG_PROMPT, Cluster, assert_answers_equal_one_engines, complete
from random_models import WINDOW, write_model

PROMPTS = [LONG_PROMPT, LONG_PROMPT[::-1][:400], f"{LONG_PROMPT} The last room holds", "The capital of France is"]


@pytest.mark.parametrize(
    ("kind", "ranks", "tokens"),
    # That last model runs only in bfloat16, whose rounding differs between one rank and two, and adds up.
    [("gemma3_text", (1, 1), 16), ("nemotron_h", (2, 1), 16), ("qwen3_next", (1, 2), 4)],
    ids=["sliding window", "mamba", "linear attention"],
)
def test_greedy_tokens_equal_one_engines(tmp_path, kind, ranks, tokens):
    with ExitStack() as stack:
        Cluster(stack, tmp_path, write_model(tmp_path, kind), ranks)
        assert complete("prefill", PROMPTS[1], max_tokens=1, cache_salt="size").usage.prompt_tokens > 2 * WINDOW
        assert_answers_equal_one_engines(PROMPTS, left_to_decode=1, tokens=tokens)
