"""Disaggregated generation with a real model. Needs `torch`, and `transformers` 5.27 or later.

    python examples/generate.py ["a prompt" ...]

One process prefills, and sends each layer's KV while it computes the next. Another decodes from what it
received, and never runs the model on the prompt. Its tokens are then compared with plain greedy decoding.
"""

import multiprocessing
import sys

import torch
from model import MODEL, TIMEOUT_S, PagedCache, blocks_for, load_model, next_token, prefill_into
from transformers import AutoTokenizer

from kvratchet.runtime import Node

PROMPTS = ["What is the capital of France?", "Explain in one sentence why the sky is blue, for a child of five."]
NEW_TOKENS = 24


def prefill(prompts, decode):
    """Compute each prompt and send its KV. `decode` is a pipe on which the other process gets this node's address."""
    model = load_model()
    with Node("prefill") as node:
        cache = PagedCache(node, model.config)
        decode.send(node.address)
        for id, prompt in enumerate(prompts):
            with node.sender(id, cache.pool) as room:
                prefill_into(room, model, cache, prompt)
                room.wait(TIMEOUT_S)


def decode(model, prompts, source):
    """Receive each prompt's KV, and yield the tokens that are generated from it."""
    with Node("decode") as node:
        cache = PagedCache(node, model.config)
        for id, prompt in enumerate(prompts):
            blocks = cache.blocks.allocate(blocks_for(len(prompt)))[::-1]  # They need not match prefill's blocks.
            with node.receiver(id, cache.pool, blocks, source=source) as room:
                room.wait(TIMEOUT_S)
                tokens, past = [int(room.metadata)], cache.load(blocks, len(prompt))
            cache.blocks.free(blocks)
            while len(tokens) < NEW_TOKENS and tokens[-1] != model.config.eos_token_id:
                tokens.append(next_token(model, past, tokens[-1]))
            yield tokens


def main():
    model, tokenizer = load_model(), AutoTokenizer.from_pretrained(MODEL)
    chats = [[{"role": "user", "content": text}] for text in sys.argv[1:] or PROMPTS]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=prefill, args=(prompts, theirs), daemon=True)
    process.start()
    theirs.close()
    answers = list(decode(model, prompts, ours.recv()))
    process.join()
    for prompt, tokens in zip(prompts, answers, strict=True):
        ids = torch.tensor([prompt])
        alone = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False)
        if tokens != alone[0, len(prompt) :].tolist():
            sys.exit(f"the tokens differ from those of one process: {tokenizer.decode(tokens)!r}")
        print(
            f"{len(tokens)} tokens, the same as from one process: {tokenizer.decode(tokens, skip_special_tokens=True)}"
        )


if __name__ == "__main__":
    main()
