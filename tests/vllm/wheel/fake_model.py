"""A made-up forward pass over one rank's real caches. It reads them through the views that vLLM's kernels get.

Each byte of KV depends on its layer, its head and all the tokens up to it. A request whose cache differs from that in
any byte that the layer would read gets `WRONG` for its tokens.
"""

import zlib
from math import prod

import numpy as np
import torch
from fake_gpu import import_flashinfer_backend
from vllm.v1.attention.ops.paged_attn import PagedAttention
from vllm.v1.kv_cache_interface import MambaSpec

WRONG = 0


def next_token(tokens):
    return 1 + sum(index * token for index, token in enumerate(tokens, 7)) % 997


def expected_tokens(prompt, length):
    """Return the tokens that the made-up model generates from a correct cache."""
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def noise(seeds, name, shape):
    """Return bytes of that shape for each seed. None is 0."""
    weights = np.random.default_rng(zlib.crc32(name.encode())).integers(1, 2**31, prod(shape))
    return torch.from_numpy((np.outer(seeds, weights) % 65_521 % 255 + 1).astype(np.uint8)).view(len(seeds), *shape)


def seeds_of(tokens):
    return np.cumsum(np.array(tokens) * np.arange(1, len(tokens) + 1)) % 1_000_003 + 1


def own(whole, axis, heads, rank, ranks):
    """Return a tensor rank's heads. Ranks that outnumber the heads hold copies."""
    return whole.chunk(min(heads, ranks), axis)[rank * min(heads, ranks) // ranks]


class AttentionLayer:
    def __init__(self, name, cache, spec, module, params, heads, rank, ranks):
        self.name, self.heads, self.place = name, heads, (rank, ranks)
        self.window, self.chunk = getattr(params, "sliding_window", 0), getattr(params, "attention_chunk_size", 0)
        self.block_tokens, self.page_tokens = spec.block_size, cache.shape[2]
        self.views = [
            view.view(torch.uint8) for view in kernel_views(cache, spec, module.get_attn_backend().get_name())
        ]

    def values(self, view, index, seeds):
        return own(noise(seeds, f"{self.name} {index}", (self.heads, *view.shape[3:])), 1, self.heads, *self.place)

    def slots(self, table, positions):
        slots = torch.tensor(table)[positions // self.block_tokens] * self.block_tokens + positions % self.block_tokens
        return slots // self.page_tokens, slice(None), slots % self.page_tokens

    def write(self, table, seeds, start):
        slots = self.slots(table, torch.arange(start, len(seeds)))
        for index, view in enumerate(self.views):
            view[slots] = self.values(view, index, seeds[start:])

    def holds(self, table, seeds):
        """Return whether the cache has all that the token after these attends to."""
        end = len(seeds)
        first = max(0, end - self.window + 1) if self.window else end - end % self.chunk if self.chunk else 0
        slots = self.slots(table, torch.arange(first, end))
        return all(torch.equal(view[slots], self.values(view, i, seeds[first:])) for i, view in enumerate(self.views))


def kernel_views(cache, spec, backend):
    """Return a layer's cache as its backend's kernels see it, in views of `[pages, heads, tokens, ...]`."""
    if backend == "FLASHINFER" and spec.kv_quant_mode.is_nvfp4:
        data, scales, order = import_flashinfer_backend()._nvfp4_kv_views(cache, spec.num_kv_heads)
        return [view if order == "HND" else view.transpose(1, 2) for view in (*data, *scales)]
    if backend == "ROCM_ATTN":
        k, v = PagedAttention.split_kv_cache(cache.transpose(0, 1), spec.num_kv_heads, spec.head_size)
        return [k.transpose(2, 3), v.transpose(2, 3)[..., None]]
    if spec.num_head_slots == 2:
        return [half.unflatten(2, (spec.num_kv_heads, -1)).transpose(1, 2) for half in cache.unbind(1)]
    return [cache]


class RecurrentLayer:
    """`sections` has the width and the heads of each section of each state, on all ranks together."""

    def __init__(self, name, cache, spec, module, sections, rank, ranks):
        self.name, self.block_tokens, self.sections, self.place = name, spec.block_size, sections, (rank, ranks)
        module.bind_kv_cache(cache)
        self.states = [state[..., None].view(torch.uint8) for state in module.kv_cache]
        if self.states[0].shape[1] < self.states[0].shape[2]:  # The convolution's channels come last.
            self.states[0] = self.states[0].transpose(1, 2)

    def values(self, index, seeds):
        rest, sections = self.states[index].shape[2:], enumerate(self.sections[index])
        wholes = (
            (noise(seeds[-1:], f"{self.name} {index} {n}", (width, *rest))[0], heads) for n, (width, heads) in sections
        )
        return torch.cat([own(whole, 0, heads, *self.place) for whole, heads in wholes])

    def write(self, table, seeds, start):
        for index, state in enumerate(self.states):
            state[table[(len(seeds) - 1) // self.block_tokens]] = self.values(index, seeds)

    def holds(self, table, seeds):
        block = table[(len(seeds) - 1) // self.block_tokens]
        return all(torch.equal(state[block], self.values(index, seeds)) for index, state in enumerate(self.states))


def state_sections(config):
    if config.model_type == "lfm2":
        return [[(config.conv_dim, config.conv_dim)]]
    if config.model_type == "nemotron_h":
        heads, groups = config.mamba_num_heads, (config.n_groups * config.ssm_state_size, config.n_groups)
        return [[(heads * config.mamba_head_dim, heads), groups, groups], [(heads, heads)]]
    if config.model_type == "kimi_linear":
        heads, width = config.linear_attn_config["num_heads"], config.linear_attn_config["head_dim"]
        return [[(heads * width, heads)] * 3, [(heads, heads)]]
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    key = (keys * config.linear_key_head_dim, keys)
    return [[key, key, (values * config.linear_value_head_dim, values)], [(values, values)]]


class Model:
    """One rank's layers. `heads` gives each attention layer's KV heads, as the model's own modules count them."""

    def __init__(self, config, cache_config, caches, heads, rank, ranks):
        modules, self.layers = config.compilation_config.static_forward_context, []
        for table, group in enumerate(cache_config.kv_cache_groups):
            for name, spec in group.kv_cache_specs.items():
                given = name, caches[name], spec, modules[name]
                if isinstance(spec, MambaSpec):
                    layer = RecurrentLayer(*given, state_sections(config.model_config.hf_text_config), rank, ranks)
                else:
                    layer = AttentionLayer(*given, group.manager_config.params, heads.get(name, 1), rank, ranks)
                self.layers.append((table, layer))

    def compute(self, tables, tokens, start, *, is_first_step):
        """Write the KV of the tokens from `start` on, and return whether that of the earlier ones was right."""
        seeds, is_right = seeds_of(tokens), True
        for table, layer in self.layers:
            if start and is_first_step:
                is_right &= layer.holds(tables[table], seeds[:start])
            layer.write(tables[table], seeds, start)
        return is_right
