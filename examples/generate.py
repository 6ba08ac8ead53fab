"""Disaggregated generation with a real model. Needs `torch`, and `transformers` 5.27 or later.

    python examples/generate.py ["a prompt" ...]

One process prefills, and sends each layer's KV while it computes the next. Another decodes from what it
received, and never runs the model on the prompt. Its tokens are then compared with plain greedy decoding.
"""

import multiprocessing
import sys
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from kvratchet.runtime import BlockAllocator, Node

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["What is the capital of France?", "Explain in one sentence why the sky is blue, for a child of five."]
BLOCKS, BLOCK_TOKENS, NEW_TOKENS, PATIENCE_S = 64, 16, 24, 120


class PagedCache:
    """For each layer, K and V as [block, token, head, width]."""

    def __init__(self, node, config):
        shape = (config.num_hidden_layers, 2, BLOCKS, BLOCK_TOKENS, config.num_key_value_heads, config.head_dim)
        self.memory = torch.zeros(shape)
        self.pool = node.register("kv", [(keys, values) for keys, values in self.memory])
        self.blocks = BlockAllocator(self.pool)

    def allocate(self, tokens):
        return self.blocks.allocate(-(-tokens // BLOCK_TOKENS), timeout=PATIENCE_S)

    def slots(self, blocks, tokens):
        return (torch.tensor(blocks)[:, None] * BLOCK_TOKENS + torch.arange(BLOCK_TOKENS)).flatten()[:tokens]

    def store(self, layer, blocks, keys, values):
        computed = torch.cat([keys, values]).transpose(1, 2)
        self.memory[layer].flatten(1, 2)[:, self.slots(blocks, computed.shape[1])] = computed

    def load(self, blocks, tokens):
        cache = DynamicCache()
        for layer, both in enumerate(self.memory.flatten(2, 3)[:, :, self.slots(blocks, tokens)]):
            cache.update(*both.transpose(1, 2).split(1), layer)
        return cache


def load_model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@torch.inference_mode()
def prefill(prompts, decode):
    def send_layer(room, blocks, computed, layer, *_):
        cache.store(layer, blocks, computed.layers[layer].keys, computed.layers[layer].values)
        room.send(blocks, layers=layer, last=False)

    model = load_model()
    with Node("prefill") as node:
        cache = PagedCache(node, model.config)
        decode.send(node.address)
        for id, prompt in enumerate(prompts):
            blocks, computed = cache.allocate(len(prompt)), DynamicCache()
            with node.sender(id, cache.pool) as room:
                hooks = [
                    module.register_forward_hook(partial(send_layer, room, blocks, computed, layer))
                    for layer, module in enumerate(model.model.layers)
                ]
                first_token = model(torch.tensor([prompt]), cache=computed).logits[0, -1].argmax()
                room.send([], metadata=b"%d" % first_token)
                cache.blocks.free(blocks)  # they are handed out again only once the room is releasable
                for hook in hooks:
                    hook.remove()
                room.wait(PATIENCE_S)


@torch.inference_mode()
def decode(model, prompts, source):
    with Node("decode") as node:
        cache = PagedCache(node, model.config)
        for id, prompt in enumerate(prompts):
            blocks = cache.allocate(len(prompt))[::-1]  # they need not be the blocks that prefill used
            with node.receiver(id, cache.pool, blocks, source=source) as room:
                room.wait(PATIENCE_S)
                tokens, past = [int(room.metadata)], cache.load(blocks, len(prompt))
            cache.blocks.free(blocks)
            while len(tokens) < NEW_TOKENS and tokens[-1] != model.config.eos_token_id:
                tokens.append(int(model(torch.tensor([tokens[-1:]]), cache=past).logits[0, -1].argmax()))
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
