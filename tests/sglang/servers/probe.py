"""Loaded into the tests' servers, through their entry points.

It has a report on their pages, what some models lack on a CPU without SGLang's compiled kernels, and a transport that
writes into another process.
"""

import os
import threading
import time
from ctypes import string_at
from queue import SimpleQueue

import msgspec
import torch
import xxhash
from torch.nn.functional import silu

from kvratchet.transports import Transport, describe_targets, plan_write

ENTRY_POINTS = """
[sglang.srt.plugins]
probe = probe:install
[kvratchet.transports]
one-sided = probe:OneSided
"""


def install():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.get_internal_state", report)
    if "gemma3" in os.environ.get("PROBE_FLAGS", ""):
        backend = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"
        for step in ("extend", "decode"):
            HookRegistry.register(f"{backend}._run_sdpa_forward_{step}", read_window_pool, HookType.BEFORE)
    if "deepseek_v3" in os.environ.get("PROBE_FLAGS", ""):
        from sglang.srt.models.deepseek_v2 import AttnForwardMethod

        # The CPU's plain attention backend has only the form of MLA that reads the cache.
        choice = "sglang.srt.models.deepseek_v2.DeepseekV2AttentionMLA.dispatch_attn_forward_method"
        HookRegistry.register(choice, lambda *_, **__: AttnForwardMethod.MLA, HookType.REPLACE)
    if "nemotron_h" in os.environ.get("PROBE_FLAGS", ""):
        for kernel in ("fused_sigmoid_gating_delta_rule_update_cpu", "fused_gdn_gating_cpu"):
            setattr(torch.ops.sgl_kernel, kernel, None)  # SGLang looks them up, and this model does not call them.
        backend = "sglang.srt.layers.attention.hybrid_linear_attn_backend.Mamba2AttnBackend"
        HookRegistry.register(f"{backend}.forward", run_mamba, HookType.REPLACE)


def report(answer, scheduler, *_):
    if scheduler.disaggregation_mode.value == "null":
        return
    allocator, rows = scheduler.token_to_kv_pool_allocator, scheduler.req_to_metadata_buffer_idx_allocator
    pool, contents = allocator.get_kvcache(), xxhash.xxh3_64()
    for tensor in (*getattr(pool, "k_buffer", ()), *getattr(pool, "v_buffer", ())):
        contents.update(tensor.numpy())
    answer.internal_state["probe"] = {
        "taken_tokens": scheduler.pool_stats_observer.get_pool_stats().get_kv_token_stats()[0],
        "taken_rows": rows.size - rows.available_size(),
        "contents": contents.hexdigest(),
    }


def read_window_pool(backend, query, output, keys, values, table, *args, **options):
    """Correct the CPU's plain attention, which reads a window's pool at the full pool's indices."""
    from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

    if options["sliding_window_size"] is not None:
        table = backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, table.long().flatten()).view(table.shape)
    return (backend, query, output, keys, values, table, *args), options


def run_mamba(backend, mixer, hidden_states, output, layer_id, forward_batch, **_):
    """Run Mamba's convolution and recurrence token by token, on the states in SGLang's own pool."""
    cache, metadata = backend.state_layer_cache(layer_id), backend.forward_metadata
    heads, width, size = cache.temporal.shape[1:]
    channels, starts, results = cache.conv[0].shape[1], metadata.query_start_loc.tolist(), []
    gate, inputs, _ = mixer.in_proj(hidden_states)[0].split([heads * width, channels, heads], -1)
    for index, slot in enumerate(metadata.mamba_cache_indices.tolist()):
        conv, state = cache.conv[0][slot], cache.temporal[slot]
        if forward_batch.forward_mode.is_extend() and not forward_batch.extend_prefix_lens[index]:
            conv.zero_(), state.zero_()
        for token in inputs[starts[index] : starts[index + 1]]:
            window = torch.cat([conv, token[:, None].to(conv.dtype)], 1)
            conv.copy_(window[:, 1:])
            x, b_and_c = silu(window.float().sum(1) / 4).tensor_split([heads * width])
            b, c = (part.view(-1, 1, size).repeat_interleave(heads * size // len(part), 0) for part in b_and_c.chunk(2))
            state.mul_(0.95).add_(x.view(heads, width, 1) * b / 20)
            results.append((state * c).sum(-1).flatten())
    result = mixer.out_proj(torch.stack(results) * silu(gate))[0]
    return result if output is None else output.copy_(result)


class OneSided(Transport):
    """Writes slowly into the receiver's memory, which can no more stop it than it can stop an RDMA write."""

    name = "one-sided"

    def __init__(self, bytes_per_s):
        self._bytes_per_s, self._orders = bytes_per_s, SimpleQueue()

    def start(self, site, listener):
        threading.Thread(target=self._run, args=[listener], daemon=True).start()

    def grant(self, ticket, targets):
        return msgspec.msgpack.encode((os.getpid(), describe_targets(targets)))

    def write(self, order):
        self._orders.put(order)

    def close(self):
        self._orders.put(None)

    def _run(self, listener):
        while (order := self._orders.get()) is not None:
            process, targets = msgspec.msgpack.decode(order.grant)
            with open(f"/proc/{process}/mem", "r+b", buffering=0) as memory:
                for source, target, size in plan_write(order, targets).tolist():
                    os.pwrite(memory.fileno(), string_at(source, size), target)
                    time.sleep(size / self._bytes_per_s)
            listener.landed(order)
