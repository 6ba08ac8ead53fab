"""The serving cluster, as real processes with a real model."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import aiohttp
import pytest
from helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]  # the first run downloads the model

TOPICS = ["France", "Japan", "Brazil", "Kenya", "Norway", "Canada", "Egypt", "Peru"]
PROMPTS = [f"Geography is the study of places. {'It is old. ' * 12}The capital of {topic} is" for topic in TOPICS]
NEW_TOKENS = 6


@pytest.fixture(scope="module")
def cluster():
    with subprocess.Popen(
        [sys.executable, ROOT / "examples/serve.py", "0"], stdout=subprocess.PIPE, text=True
    ) as serve:
        try:
            *processes, serving = (serve.stdout.readline().split() for _ in range(5))
            yield serving[-1], {words[0]: int(words[-1]) for words in processes}
        finally:
            serve.terminate()
    assert serve.returncode == 0


@pytest.fixture(scope="module")
def from_one_process():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = [AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt") for prompt in PROMPTS]
    answers = [model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0] for prompt in prompts]
    return [answer[prompt["input_ids"].shape[1] :].tolist() for prompt, answer in zip(prompts, answers, strict=True)]


def talk(url, conversation):
    async def run():
        async with aiohttp.ClientSession(url) as session:
            return await conversation(session)

    return asyncio.run(run())


async def chunks(session, prompt, max_tokens=NEW_TOKENS):
    body = {"prompt": prompt, "max_tokens": max_tokens, "stream": True}
    async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])


async def streamed(session, prompt):
    return [chunk async for chunk in chunks(session, prompt)]


async def until(session, condition, timeout=30):
    async with asyncio.timeout(timeout):
        while True:
            async with session.get("/workers") as response:
                if condition(workers := {worker["name"]: worker for worker in await response.json()}):
                    return workers
            await asyncio.sleep(0.01)


def is_idle(workers):
    return not any(worker["tokens"] or worker["kv"] or worker["requests"] for worker in workers.values())


def test_a_whole_answer_and_bad_input(cluster):
    async def conversation(session):
        bodies = ['{"prompt": "The capital of France is"}', '{"prompt": ""}', '{"prompt": 1}', "{"]
        responses = [await session.post("/v1/completions", data=body) for body in bodies]
        assert [response.status for response in responses] == [200, 400, 400, 400]
        assert "Paris" in (await responses[0].json())["choices"][0]["text"]

    talk(cluster[0], conversation)


def test_clients_that_disconnect_before_and_in_their_answers_leave_all_loads_at_zero(cluster):
    async def conversation(session):
        answering = chunks(session, "1, 2, 3, 4, 5, 6,", max_tokens=1000)
        await anext(answering)
        waiting = [asyncio.create_task(anext(chunks(session, prompt, max_tokens=1000))) for prompt in PROMPTS]
        await until(session, lambda workers: workers["decode-0"]["requests"] == 1 + len(PROMPTS))
        for client in waiting:
            client.cancel()
            with suppress(asyncio.CancelledError):
                await client
        await answering.aclose()
        await until(session, is_idle, timeout=5)  # their answers would take minutes

    talk(cluster[0], conversation)


def test_killing_a_prefill_worker_under_load_loses_no_request_and_changes_no_token(cluster, from_one_process):
    async def conversation(session):
        answers = asyncio.gather(*(streamed(session, prompt) for prompt in PROMPTS))
        await until(session, lambda workers: workers["prefill-0"]["requests"] >= 3)
        os.kill(cluster[1]["prefill-0"], signal.SIGKILL)
        return await answers, await until(session, is_idle)

    answers, workers = talk(cluster[0], conversation)
    tokens = [[token for chunk in answer for token in chunk["choices"][0]["token_ids"]] for answer in answers]
    assert tokens == from_one_process and any(answer[-1]["attempts"] > 1 for answer in answers)
    assert [worker["state"] for worker in workers.values()] == ["normal", "abnormal", "normal"]
