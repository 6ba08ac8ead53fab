"""SGLang's own KV pools for one rank of a made-up model, and what each must hold for a request.

The contents of a page are a function of its layer, its tensor, its heads and its position in the request. So they can
be written on the prefill ranks and checked on the decode ranks, however either side splits the model.
"""

import zlib
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from sglang.srt.configs import mamba_utils
from sglang.srt.disaggregation.base.conn import KVArgs
from sglang.srt.disaggregation.utils import get_kv_transfer_buf_infos, setup_state_kv_args
from sglang.srt.layers.attention.mamba.mamba import MambaMixer2
from sglang.srt.mem_cache import memory_pool as pools
from sglang.srt.mem_cache.static_kv_storage import StaticKVStorage
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_parallel

from kvratchet.connectors.sglang.layers import Model, read_layers

LAYERS, PAGES, WIDTH, STATE = 8, 8, 16, 16
MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
ON_CPU = {"device": "cpu", "enable_memory_saver": False}


@dataclass(frozen=True)
class Family:
    attention: str = "mha"
    heads: int = 4
    value_width: int = WIDTH
    dtype: torch.dtype = torch.bfloat16
    page_size: int = 4
    window_heads: int = 0
    """If set, three in four layers have a sliding window, with that many heads."""
    recurrent: str = ""
    """If set, three in four layers have a state of that kind."""
    groups: int = 4
    draft_heads: int = 0


class Rank:
    def __init__(self, family, rank=0, ranks=1, stage=0, stages=1):
        self.family, self.rank, self.ranks, self.stage = family, rank, ranks, stage
        own = range(LAYERS * stage // stages, LAYERS * (stage + 1) // stages)
        is_hybrid = family.window_heads or family.recurrent
        self.full = [layer for layer in own if not is_hybrid or layer % 4 == 3]
        self.others = [layer for layer in own if layer not in self.full]
        self.module, self.mamba = torch.nn.Module(), None
        self.pool = self._make_pool()
        has_draft = family.draft_heads and stage == stages - 1
        self.draft = self._mha(family.draft_heads, 1) if has_draft else None

    def kv_args(self):
        """Return the buffers as SGLang lists them for a transfer backend."""
        requests = SimpleNamespace(mamba_pool=self.mamba)
        storage = StaticKVStorage(requests, SimpleNamespace(get_kvcache=lambda: self.pool, state=None))
        storage.bind_transfer_draft(self.draft, LAYERS)
        args, drafts = KVArgs(), self.draft.get_contiguous_buf_infos() if self.draft else ([], [], [])
        lists = (own + draft for own, draft in zip(get_kv_transfer_buf_infos(storage), drafts, strict=True))
        args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens = lists
        args.num_draft_entries, args.gpu_id = len(drafts[0]), 0
        setup_state_kv_args(args, storage, self.draft, LAYERS)
        return args

    def layers(self):
        args, family = self.kv_args(), self.family
        target = Model(self.pool, _config(family.heads, family.window_heads))
        draft = self.draft and Model(self.draft, _config(family.draft_heads, 0))
        return read_layers(
            args, target, draft, mamba_pool=self.mamba, module=self.module, stage=self.stage, ranks=self.ranks
        )

    def contents(self, tables):
        """Yield a view of each of a request's pages on this rank, with the bytes that it must have."""
        family, attention = self.family, getattr(self.pool, "full_kv_pool", self.pool)
        yield from self._attention(attention, "kv", self.full, family.heads, tables["kv"])
        if self.draft:
            yield from self._attention(self.draft, "draft", [0], family.draft_heads, tables["kv"])
        if family.window_heads:
            yield from self._attention(self.pool.swa_kv_pool, "swa", self.others, family.window_heads, tables["swa"])
        if family.attention == "dsa":
            for layer, buffer in zip(self.full, attention.index_k_with_scale_buffer, strict=True):
                for position, page in enumerate(tables["dsa"]):
                    yield _filled(buffer[page], "index", layer, position)
        for index, layer in enumerate(self.others if family.recurrent else ()):
            yield from self._state(index, layer, *tables["mamba"])

    def _attention(self, pool, name, layers, heads, pages):
        size = self.family.page_size
        for index, layer in enumerate(layers):
            for position, page in enumerate(pages):
                tokens = slice(page * size, (page + 1) * size)
                if isinstance(pool, pools.MLATokenToKVPool):
                    yield _filled(pool.kv_buffer[index][tokens], name, layer, position)
                    continue
                for tensor, buffer in (("k", pool.k_buffer[index]), ("v", pool.v_buffer[index])):
                    for own, head in enumerate(self._held(heads)):
                        yield _filled(buffer[tokens, own], name, layer, position, tensor, head)

    def _state(self, index, layer, slot):
        family, cache = self.family, self.mamba.mamba_cache
        for own, head in enumerate(self._held(8)):
            yield _filled(cache.temporal[index, slot, own], "state", layer, head)
        # The sections of the convolution, in the order of the model's weights, each with its number of heads.
        sections = {"mamba2": (8, family.groups, family.groups), "gdn": (4, 4, 8), "kda": (8, 8, 8)}[family.recurrent]
        heads = [(section, head) for section, count in enumerate(sections) for head in self._held(count)]
        channels = cache.conv[0][index, slot].chunk(len(heads), 1 if family.recurrent == "kda" else 0)
        for part, (section, head) in zip(channels, heads, strict=True):
            yield _filled(part, "conv", layer, section, head)

    def _held(self, heads):
        first = self.rank * heads // self.ranks
        return range(first, first + max(1, heads // self.ranks))

    def _make_pool(self):
        family = self.family
        tokens = {"size": PAGES * family.page_size, "page_size": family.page_size, "dtype": family.dtype}
        heads = {"head_num": len(self._held(family.heads)), "head_dim": WIDTH}
        if family.window_heads:
            window = {"swa_head_num": len(self._held(family.window_heads)), "swa_head_dim": 2 * WIDTH}
            return SWAKVPool(
                **tokens, **heads, **window, swa_v_head_dim=WIDTH, size_swa=tokens["size"] - family.page_size,
                swa_attention_layer_ids=self.others, full_attention_layer_ids=self.full, device="cpu",
            )  # fmt: skip
        if family.recurrent:
            self.mamba = pools.MambaPool(
                size=PAGES + self.stage, spec_state_size=0, cache_params=self._state_params(),
                mamba_layer_ids=self.others, **ON_CPU,
            )  # fmt: skip
            mla = {"use_mla": True, **MLA} if family.attention == "mla" else {}
            return pools.HybridLinearKVPool(
                **tokens, **heads, **mla, full_attention_layer_ids=self.full, mamba_pool=self.mamba, **ON_CPU
            )
        if family.attention == "dsa":
            index = {"index_head_dim": 128, "kv_cache_dim": 576}
            return pools.DSATokenToKVPool(**tokens, **MLA, **index, layer_num=len(self.full), **ON_CPU)
        if family.attention == "mla":
            return pools.MLATokenToKVPool(**tokens, **MLA, layer_num=len(self.full), **ON_CPU)
        return self._mha(family.heads, len(self.full))

    def _mha(self, heads, layers):
        family = self.family
        return pools.MHATokenToKVPool(
            PAGES * family.page_size, family.page_size, family.dtype, len(self._held(heads)), WIDTH, layers,
            v_head_dim=family.value_width, **ON_CPU,
        )  # fmt: skip

    def _state_params(self):
        family, sizes = self.family, {"tp_world_size": self.ranks, "num_heads": 8, "head_dim": WIDTH}
        if family.recurrent == "kda":
            shape = mamba_utils.KimiLinearStateShape.create(**sizes)
            return mamba_utils.KimiLinearCacheParams(shape=shape, layers=self.others)
        sections = [4 * STATE, 4 * STATE, 8 * WIDTH] if family.recurrent == "gdn" else None
        shape = mamba_utils.Mamba2StateShape.create(
            **sizes, intermediate_size=8 * WIDTH, n_groups=family.groups, state_size=STATE, conv_kernel=4,
            conv_shard_groups=sections,
        )  # fmt: skip
        params = mamba_utils.Mamba2CacheParams(shape=shape, layers=self.others)
        if family.recurrent == "mamba2":
            with _tensor_parallel(self.ranks):
                self.module.mixer = MambaMixer2(params, 64, True, False, n_groups=family.groups)
        return params


def _tensor_parallel(ranks):
    group = SimpleNamespace(world_size=ranks, rank_in_group=0)
    sizes = dict.fromkeys(("tp_size", "attn_tp_size", "moe_tp_size"), ranks)
    return get_parallel().override(**sizes, tp_rank=0, attn_tp_rank=0, tp_group=group, attn_tp_group=group)


def _config(heads, window_heads):
    return SimpleNamespace(get_num_kv_heads=lambda ranks: heads, get_swa_num_kv_heads=lambda ranks: window_heads)


def _filled(view, *key):
    view = view.view(torch.uint8)
    generator = torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
    return view, torch.randint(1, 256, view.shape, generator=generator, dtype=torch.uint8)
