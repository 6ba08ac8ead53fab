"""Real engines with an image model. They differ in the model's path, and one has both of vLLM's caches off."""

import base64
import io
from contextlib import ExitStack

import openai
import pytest
from engines import MODEL, Cluster, client, metric
from PIL import Image
from random_models import write_image_model


def ask(name, colour, **more):
    Image.new("RGB", (80, 60), colour).save(file := io.BytesIO(), "PNG")
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}]
    more = {"max_tokens": 8, "return_token_ids": True, "ignore_eos": True} | more
    return client(name).chat.completions.create(model=MODEL, messages=messages, temperature=0, extra_body=more)


def test_kv_moves_between_requests_with_the_same_image_and_no_others(tmp_path):
    flags = {name: write_image_model(tmp_path / f"model-of-{name}") for name in ("prefill", "decode")}
    flags["decode"] += " --no-enable-prefix-caching --mm-processor-cache-gb 0"
    with ExitStack() as stack:
        Cluster(stack, tmp_path, "--chat-template-content-format string", own_flags=flags)
        answers = [ask("front", colour) for colour in ("red", "blue", "red")]
        red, blue = (ask("prefill", colour).choices[0].token_ids for colour in ("red", "blue"))
        assert [answer.choices[0].token_ids for answer in answers] == [red, blue, red] and red != blue
        assert metric("decode", "external_prefix_cache_hits_total") == 3 * answers[0].usage.prompt_tokens

        params = ask("prefill", "red", max_tokens=1, kv_transfer_params={"do_remote_decode": True}).kv_transfer_params
        with pytest.raises(openai.InternalServerError):
            ask("decode", "blue", kv_transfer_params=params)
