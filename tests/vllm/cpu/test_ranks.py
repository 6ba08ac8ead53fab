"""Real engines that differ in tensor, pipeline or data parallelism."""

from contextlib import ExitStack

import pytest
from engines import LONG_PROMPT, MODEL, Cluster, assert_answers_equal_one_engines
from helpers import eventually

from kvratchet.events import read_log

WITH_EVEN_HEADS = f"--model distilbert/distilgpt2 --served-model-name {MODEL}"
"""The page's model has three KV heads, which two ranks cannot share."""
WITH_WARM_UP = "--no-enforce-eager -cc.mode=2 -cc.backend=eager"
"""The CPU build makes a pipeline's buffers only when it warms up, which it skips in eager mode."""


@pytest.mark.parametrize(
    ("split", "ranks"), [("tensor", (2, 1)), ("tensor", (1, 2)), ("pipeline", (2, 1)), ("data", (2, 1))], ids=str
)
def test_greedy_tokens_equal_one_engines(tmp_path, split, ranks):
    with ExitStack() as stack:
        Cluster(stack, tmp_path, WITH_EVEN_HEADS, ranks, split, {"prefill": WITH_WARM_UP * (split == "pipeline")})
        assert_answers_equal_one_engines(["The capital of France is", LONG_PROMPT, "1, 2, 3,", LONG_PROMPT[300:]])
        for log in tmp_path.glob("prefill-0*.db"):
            eventually(lambda log=log: any(r.machine == "sender" and r.after == "success" for r in read_log(log)))
        assert len(list(tmp_path.glob("prefill-0*.db"))) == ranks[0]
