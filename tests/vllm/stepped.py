"""vLLM's own scheduler and aggregator, with a connector for each rank, around a made-up model.

Each token depends on all the KV before it, as read from the cache. So a block that is wrong or missing changes it.
"""

import json
import pickle
from collections import Counter, defaultdict
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm import SamplingParams, config
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, ManagerConfig
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCK, HEADS, LAYERS, VOCABULARY = 16, 4, ("a", "b"), 997
MODEL = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": len(LAYERS),
    "num_attention_heads": HEADS, "num_key_value_heads": HEADS, "hidden_size": 256, "intermediate_size": 64,
    "vocab_size": VOCABULARY, "max_position_embeddings": 1024,
}  # fmt: skip
FULL_ATTENTION = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())

kv_cache_utils.init_none_hash(sha256)


def kv_of(tokens):
    """Return the made-up model's KV for these tokens, by layer, head and position."""
    sums = torch.tensor(tokens).cumsum(0)
    return sums * torch.arange(1, len(LAYERS) * HEADS + 1).view(len(LAYERS), HEADS, 1) % 10_007 + 1


def token_after(kv):
    return int((kv * torch.arange(1, kv.numel() + 1).view(kv.shape)).sum() % VOCABULARY)


def expected_tokens(prompt, length):
    """Return the tokens that the made-up model generates from a correct cache."""
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(token_after(kv_of(tokens)))
    return tokens[len(prompt) :]


class Engine:
    """A vLLM engine without a model runner, which the test steps by hand."""

    def __init__(
        self, folder, name, role, *, ranks=1, blocks=64, policy="fail", manager=FULL_ATTENTION,
        model=None, adjust=lambda config: None, pack=lambda spec: spec, **settings,
    ):  # fmt: skip
        """`model` adds options of `ModelConfig`. `adjust` changes the `VllmConfig`, and `pack` a layer's spec."""
        own_copy = folder / f"model-of-{name}"
        own_copy.mkdir(exist_ok=True)
        (own_copy / "config.json").write_text(json.dumps(MODEL))
        model = {"skip_tokenizer_init": True, "dtype": "float32", "served_model_name": "model", **(model or {})}
        self.log, self.blocks = folder / f"{name}.db", blocks
        transfer = config.KVTransferConfig(
            kv_connector="KvratchetConnector",
            kv_connector_module_path="kvratchet.connectors.vllm",
            kv_role=role,
            kv_load_failure_policy=policy,
            kv_connector_extra_config={"name": name, "log": str(self.log), **settings},
        )
        vllm_config = config.VllmConfig(
            model_config=config.ModelConfig(str(own_copy), **model),
            scheduler_config=config.SchedulerConfig(
                max_model_len=1024, max_num_batched_tokens=64, max_num_seqs=16, is_encoder_decoder=False,
                async_scheduling=False,
            ),
            cache_config=config.CacheConfig(block_size=BLOCK, enable_prefix_caching=True),
            device_config=config.DeviceConfig("cpu"),
            kv_transfer_config=transfer,
        )  # fmt: skip
        vllm_config.cache_config.num_gpu_blocks, vllm_config.cache_config.kv_cache_layout = blocks, "LBHNC"
        adjust(vllm_config)
        spec = pack(AttentionSpec(BLOCK, num_kv_heads=HEADS // ranks, head_size=1, dtype=torch.float32))
        layout = get_kv_cache_config_from_groups(
            vllm_config, [KVCacheGroup(dict.fromkeys(LAYERS, spec), manager, BLOCK)], blocks
        )
        self.scheduler = Scheduler(vllm_config, layout, StructuredOutputManager(vllm_config), BLOCK)
        self.caches = [
            torch.zeros(len(LAYERS), blocks, HEADS // ranks, BLOCK, 1, dtype=torch.int64) for _ in range(ranks)
        ]
        self.ranks, self.aggregator, broadcast = [], KVOutputAggregator(ranks), []
        for rank, cache in enumerate(self.caches):
            group = SimpleNamespace(rank_in_group=rank, world_size=ranks)
            group.broadcast_object = lambda value: broadcast.append(value) or broadcast[0]
            self.ranks.append(KVConnectorFactory.create_connector(vllm_config, KVConnectorRole.WORKER, layout))
            with patch("kvratchet.connectors.vllm.connector.get_tp_group", return_value=group):
                self.ranks[-1].register_kv_caches(dict(zip(LAYERS, cache, strict=True)))
        self.source = self.ranks[0].get_handshake_metadata().peer
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): self.ranks[0].get_handshake_metadata()})
        self.tokens, self.computed, self.reports, self.ends = defaultdict(list), Counter(), Counter(), {}

    def add(self, id, prompt, length, params=None):
        sampling = SamplingParams(max_tokens=length, ignore_eos=True, extra_args={"kv_transfer_params": params})
        request = Request(
            id, prompt, sampling, None, block_hasher=kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
        )
        self.scheduler.add_request(request)
        return request

    def step(self):
        if not self.scheduler.has_requests():  # As in vLLM, an idle engine calls no hook.
            return
        batch = self.scheduler.schedule()
        ids, sampled = list(batch.num_scheduled_tokens), []
        for id, count in batch.num_scheduled_tokens.items():
            sampled.append(self.compute(self.scheduler.requests[id], count))
        outputs = [
            ModelRunnerOutput(ids, sampled, kv_connector_output=self.run_hooks(rank, batch)) for rank in self.ranks
        ]
        output = self.aggregator.aggregate(outputs)
        reported = output.kv_connector_output
        self.reports.update([*(reported.finished_sending or ()), *(reported.finished_recving or ())])
        for outputs in self.scheduler.update_from_output(batch, output).values():
            for each in outputs.outputs:
                self.tokens[each.request_id] += each.new_token_ids
                if each.finished:
                    self.ends[each.request_id] = each

    def compute(self, request, count):
        """Write the KV of a request's scheduled tokens, and return its next token if one is due."""
        self.computed[request.request_id] += count
        end = request.num_computed_tokens
        positions = torch.arange(end)
        blocks = torch.tensor(self.scheduler.kv_cache_manager.get_block_ids(request.request_id)[0])[positions // BLOCK]
        new = kv_of(list(request.all_token_ids[:end])).chunk(len(self.caches), dim=1)
        for cache, own in zip(self.caches, new, strict=True):
            cache[:, blocks[-count:], :, positions[-count:] % BLOCK, 0] = own[..., -count:].permute(2, 0, 1)
        read = torch.cat([cache[:, blocks, :, positions % BLOCK, 0].permute(1, 2, 0) for cache in self.caches], dim=1)
        return [token_after(read)] if end == request.num_tokens else []

    def run_hooks(self, rank, batch):
        rank.bind_connector_metadata(pickle.loads(pickle.dumps(batch.kv_connector_metadata)))
        rank.start_load_kv(None)
        results = rank.get_transfer_results(batch.finished_req_ids)
        return KVConnectorOutput(
            finished_sending=results.finished_sending,
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=pickle.loads(pickle.dumps(rank.build_connector_worker_meta())),
        )

    @property
    def used_blocks(self):
        """The number of blocks in use, apart from vLLM's null block."""
        return self.blocks - 1 - self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def close(self):
        for rank in self.ranks:
            rank.shutdown()
