"""vLLM's own engine core, scheduler, cache planner and connector driver, with made-up ranks. A test steps it."""

import copy
import json
import pickle
from collections import Counter, defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import torch
from fake_gpu import Group, Stream, current
from fake_model import WRONG, Model, expected_tokens
from families import FAMILIES
from vllm import EngineArgs, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu import attn_utils, kv_connector
from vllm.v1.worker.utils import allocate_kv_cache, select_common_block_size

BLOCK = 16
CONNECTOR = {"kv_connector": "KvratchetConnector", "kv_connector_module_path": "kvratchet.connectors.vllm"}


class Rank:
    """Stands for vLLM's worker. It builds the real model without weights, and the real caches."""

    def __init__(self, config, tensor_group, stages):
        self.config, self.groups = copy.deepcopy(config), {"TP": tensor_group, "EP": tensor_group, "PP": stages}
        self.stream, self.connector, self.place = Stream(), None, (stages.rank, tensor_group.rank)
        self.modules = self.config.compilation_config.static_forward_context
        with self.playing(), torch.device("meta"), set_default_torch_dtype(config.model_config.dtype):
            models = [initialize_model(self.config)]
            if config.speculative_config and stages.is_last_rank:
                target, drafter = set(self.modules), self.config.speculative_config.draft_model_config
                models.append(initialize_model(self.config, model_config=drafter))
                for name in self.modules.keys() - target:
                    self.modules[name].is_draft_layer = True
        with self.playing():
            current_platform.update_block_size_for_backend(self.config)
        owners = [
            owner
            for model in models
            for owner in model.modules()
            if hasattr(owner, "qkv_proj") and hasattr(owner, "attn")
        ]
        self.heads = {owner.attn.layer_name: owner.qkv_proj.total_num_kv_heads for owner in owners}
        for module in self.modules.values():
            module._k_scale = module._v_scale = torch.ones(1)

    @contextmanager
    def playing(self):
        with (
            patch.multiple(current, groups=self.groups, stream=self.stream, create=True),
            set_current_vllm_config(self.config),
        ):
            yield

    def get_kv_cache_layer_configs(self):
        return attn_utils.get_kv_cache_layer_configs(self.config)

    def get_supported_kv_cache_layouts(self):
        backends = [
            module.get_attn_backend() for module in self.modules.values() if hasattr(module, "get_attn_backend")
        ]
        return [layout.name for layout in get_supported_kv_cache_layouts(backends)]

    def set_kv_cache_layout(self, layout, _):
        self.config.cache_config.kv_cache_layout = layout

    def determine_available_memory(self):
        return 2**30

    def allocate(self, cache_config):
        self.cache_config, page_tokens = cache_config, []
        layout = self.config.cache_config.get_resolved_kv_cache_layout()
        self.config.cache_config.hash_block_size = cache_config.hash_block_size
        for group in cache_config.kv_cache_groups:
            specs = {name: spec for name, spec in group.kv_cache_specs.items() if not isinstance(spec, MambaSpec)}
            backends, names = [self.modules[name].get_attn_backend() for name in specs], [[name] for name in specs]
            may_split = specs and not layout.is_block_outermost
            size = group.block_size
            page_tokens.append(
                select_common_block_size(size, backends, list(specs.values()), names) if may_split else size
            )
        self.memory = torch.zeros(cache_config.kv_cache_tensors[0].size, dtype=torch.int8)
        self.caches = allocate_kv_cache(cache_config, torch.device("cpu"), layout, page_tokens, lambda _: self.memory)
        tensor_group = self.groups["TP"]
        self.model = Model(
            self.config, cache_config, self.caches, self.heads, tensor_group.rank, tensor_group.world_size
        )
        self.connector = KVConnectorFactory.create_connector(self.config, KVConnectorRole.WORKER, cache_config)

    def register(self):
        """Start vLLM's driver of the connector. The ranks do this together, each on a thread."""
        current.groups, current.connector = self.groups, self.connector
        self.driver = kv_connector.ActiveKVConnector(self.config, self.caches)

    def get_kv_connector_handshake_metadata(self):
        return {self.place: self.connector.get_handshake_metadata()}


class LateFuture(Future):
    def __init__(self, wait):
        super().__init__()
        self.result = lambda timeout=None: wait()


class Ranks(Executor):
    """Runs each step's hooks when the step is submitted, and its forward pass only when the engine waits for it."""

    def _init_executor(self):
        width, depth = self.parallel_config.tensor_parallel_size, self.parallel_config.pipeline_parallel_size
        by_stage, by_tensor_rank = [Group.of(width) for _ in range(depth)], [Group.of(depth) for _ in range(width)]
        self.ranks = [
            Rank(self.vllm_config, by_stage[stage][rank], by_tensor_rank[rank][stage])
            for stage in range(depth)
            for rank in range(width)
        ]
        self.progress, self.wrong, self.computed, self.steps = {}, set(), Counter(), []
        self.reports, self.during_step = Counter(), lambda: None

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        results = []
        for rank in self.ranks if hasattr(Rank, method) else ():
            with rank.playing():
                results.append(getattr(rank, method)(*args))
        return results

    def initialize_from_config(self, cache_configs):
        for rank, cache_config in zip(self.ranks, cache_configs, strict=True):
            with rank.playing():
                rank.allocate(cache_config)
        with (
            patch.object(kv_connector, "get_kv_transfer_group", lambda: current.connector),
            ThreadPoolExecutor(len(self.ranks)) as threads,
        ):
            list(threads.map(Rank.register, self.ranks))

    def execute_model(self, step, non_block=False):
        self.steps.append(step)
        firsts = {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        self.progress |= firsts
        self.wrong -= firsts.keys()
        jobs = [self.plan(id, step, id in firsts) for id in step.num_scheduled_tokens]
        launched = [self.launch(rank, step, jobs) for rank in self.ranks]
        self.last_step = LateFuture(lambda: self.wait(jobs, launched))
        return self.last_step

    def sample_tokens(self, grammar_output, non_block=False):
        return self.last_step

    def plan(self, id, step, is_first_step):
        """Return what a step computes of a request. Every draft is rejected."""
        request, start = self.scheduler.requests[id], self.progress[id]
        count = step.num_scheduled_tokens[id] - len(step.scheduled_spec_decode_tokens.get(id, ()))
        self.progress[id], self.computed[id] = start + count, self.computed[id] + count
        prompt = list(request.all_token_ids[: request.num_prompt_tokens])
        tokens = prompt + expected_tokens(prompt, start + count + 1 - len(prompt))
        sampled = tokens[start + count :] if start + count >= request.num_tokens else []
        return (
            id,
            self.scheduler.kv_cache_manager.get_block_ids(id),
            tokens[: start + count],
            start,
            is_first_step,
            sampled,
        )

    def launch(self, rank, step, jobs):
        def forward():
            for id, tables, tokens, start, is_first_step, _ in jobs:
                if not rank.model.compute(tables, tokens, start, is_first_step=is_first_step):
                    self.wrong.add(id)

        step = copy.copy(step)
        step.kv_connector_metadata = pickle.loads(pickle.dumps(step.kv_connector_metadata))
        with rank.playing():
            if jobs:
                rank.driver.pre_forward(step)
                rank.stream.work.append(forward)
                rank.stream.steps_queued += 1
                take_results = rank.driver.transfer_results_taker()
                output = rank.driver.post_forward(step.finished_req_ids)
            else:
                take_results, output = None, rank.driver.no_forward(step).kv_connector_output
            rank.stream.work.append(end := lambda: None)
        return end, take_results, output

    def wait(self, jobs, launched):
        for rank, (end, _, _) in zip(self.ranks, launched, strict=True):
            rank.stream.run_until(end)
        self.during_step()
        ids = [job[0] for job in jobs]
        sampled = [[WRONG] * len(job[-1]) if job[0] in self.wrong else job[-1] for job in jobs]
        outputs = []
        for rank, (_, take_results, output) in zip(self.ranks, launched, strict=True):
            outputs.append(ModelRunnerOutput(ids, sampled, kv_connector_output=output))
            with rank.playing():
                if take_results is not None:
                    if rank.driver.next_poll_time() is not None:  # vLLM's worker polls while it has no call to serve.
                        rank.driver.poll()
                    take_results(outputs[-1])
        output = self.kv_output_aggregator.aggregate(pickle.loads(pickle.dumps(outputs)))
        reported = output.kv_connector_output
        self.reports.update([*(reported.finished_sending or ()), *(reported.finished_recving or ())])
        return output

    def check_health(self): ...

    def shutdown(self):
        for rank in self.ranks:
            if rank.connector is not None:
                rank.connector.shutdown()


class Engine:
    """A vLLM engine.

    `edits` change the family's config, and `settings` are the connector's. `beside` takes the connector's config, and
    returns those of a `MultiConnector`. Other options are vLLM's own.
    """

    def __init__(
        self, folder, name, role, *, family="llama", ranks=1, stages=1, blocks=64, policy="fail", layout=None,
        edits=(), settings=(), beside=None, adjust=lambda config: None, **options,
    ):  # fmt: skip
        own_copy = folder / f"model-of-{name}"
        own_copy.mkdir(exist_ok=True)
        (own_copy / "config.json").write_text(json.dumps(FAMILIES[family] | dict(edits)))
        self.log, self.blocks, self.is_alone = folder / f"{name}.db", blocks, beside is None
        transfer = CONNECTOR | {
            "kv_role": role,
            "kv_connector_extra_config": {"name": name, "log": str(self.log), **dict(settings)},
        }
        if beside is not None:
            transfer = {
                "kv_connector": "MultiConnector",
                "kv_role": "kv_both",
                "kv_connector_extra_config": {"connectors": beside(transfer)},
            }
        defaults = {
            "served_model_name": "model", "skip_tokenizer_init": True, "enforce_eager": True, "dtype": "bfloat16",
            "block_size": BLOCK, "max_model_len": 256, "max_num_batched_tokens": 64, "max_num_seqs": 16,
            "enable_prefix_caching": True, "async_scheduling": True,
        }  # fmt: skip
        self.config = EngineArgs(
            str(own_copy), tensor_parallel_size=ranks, pipeline_parallel_size=stages, num_gpu_blocks_override=blocks,
            distributed_executor_backend="mp", kv_transfer_config=transfer | {"kv_load_failure_policy": policy},
            **defaults | options,
        ).create_engine_config()  # fmt: skip
        adjust(self.config)
        with patch("vllm.envs.VLLM_KV_CACHE_LAYOUT", layout):
            self.core = EngineCore(self.config, Ranks, True)
        assert layout in (None, self.config.cache_config.kv_cache_layout)
        self.executor, self.scheduler = self.core.model_executor, self.core.scheduler
        self.executor.scheduler, self.ranks = self.scheduler, self.executor.ranks
        self.computed, self.reports = self.executor.computed, self.executor.reports
        self.tokens, self.ends, self.stats = defaultdict(list), {}, []
        ours = self.ranks[0].connector.get_handshake_metadata()
        self.source = next(filter(None, getattr(ours, "metadata", [ours]))).peer

    def request(self, id, prompt, length, params=None, *, sampling=(), **fields):
        sampling = SamplingParams(
            max_tokens=length, ignore_eos=True, extra_args={"kv_transfer_params": params}, **dict(sampling)
        )
        return Request(id, prompt, sampling, None, block_hasher=self.core.request_block_hasher, **fields)

    def add(self, *arguments, **fields):
        self.core.add_request(request := self.request(*arguments, **fields))
        return request

    @property
    def is_busy(self):
        return self.scheduler.has_requests() or bool(self.core.batch_queue)

    def step(self):
        """Take one turn of the engine's loop. As in vLLM, an idle engine calls no hook."""
        for outputs in ((self.is_busy and self.core.step_fn()[0]) or {}).values():
            if outputs.scheduler_stats and outputs.scheduler_stats.kv_connector_stats:
                self.stats.append(outputs.scheduler_stats.kv_connector_stats)
            for each in outputs.outputs:
                self.tokens[each.request_id] += each.new_token_ids
                if each.finished:
                    self.ends[each.request_id] = each

    @property
    def used_blocks(self):
        """The number of blocks in use, apart from vLLM's null block."""
        return self.blocks - 1 - self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def close(self):
        self.executor.shutdown()
