"""A small real model, and a paged KV cache for it. Needs `torch`, and `transformers` 5.27 or later."""

from functools import partial

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from kvratchet.runtime import BlockAllocator

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCKS, BLOCK_TOKENS, TIMEOUT_S = 64, 16, 120


def load_model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def blocks_for(tokens):
    return -(-tokens // BLOCK_TOKENS)


class PagedCache:
    """A KV cache that is registered as a pool. Each layer has K and V as [block, token, head, width]."""

    def __init__(self, node, config):
        shape = (config.num_hidden_layers, 2, BLOCKS, BLOCK_TOKENS, config.num_key_value_heads, config.head_dim)
        self.memory = torch.zeros(shape)
        self.pool = node.register("kv", [(keys, values) for keys, values in self.memory])
        self.blocks = BlockAllocator(self.pool)

    def slots(self, blocks, tokens):
        """Return the position in the cache of each of a prompt's tokens."""
        return (torch.tensor(blocks)[:, None] * BLOCK_TOKENS + torch.arange(BLOCK_TOKENS)).flatten()[:tokens]

    def store(self, layer, blocks, keys, values):
        computed = torch.cat([keys, values]).transpose(1, 2)
        self.memory[layer].flatten(1, 2)[:, self.slots(blocks, computed.shape[1])] = computed

    def load(self, blocks, tokens):
        """Return the KV in these blocks as a cache that the model can decode from."""
        cache = DynamicCache()
        for layer, both in enumerate(self.memory.flatten(2, 3)[:, :, self.slots(blocks, tokens)]):
            cache.update(*both.transpose(1, 2).split(1), layer)
        return cache


@torch.inference_mode()
def prefill_into(room, model, cache, prompt):
    """Compute a prompt, and send each layer's KV while computing the next. The first token goes as metadata."""

    def send_layer(layer, *_):
        cache.store(layer, blocks, computed.layers[layer].keys, computed.layers[layer].values)
        room.send(blocks, layers=layer, last=False)

    blocks, computed = cache.blocks.allocate(blocks_for(len(prompt)), timeout=TIMEOUT_S), DynamicCache()
    hooks = [module.register_forward_hook(partial(send_layer, i)) for i, module in enumerate(model.model.layers)]
    first_token = model(torch.tensor([prompt]), cache=computed).logits[0, -1].argmax()
    room.send([], metadata=b"%d" % first_token)
    cache.blocks.free(blocks)  # The allocator reuses them only once the room is releasable.
    for hook in hooks:
        hook.remove()


@torch.inference_mode()
def next_token(model, past, token):
    return int(model(torch.tensor([[token]]), cache=past).logits[0, -1].argmax())
