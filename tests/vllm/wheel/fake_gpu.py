"""What vLLM's official wheel needs in order to build its models and caches without a GPU, and a stream to run on."""

import sys
import threading
from collections import deque
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from kvratchet.transports.cuda_memory import CudaMemory
from kvratchet.transports.memory import HostMemory

current = threading.local()
"""The `groups` and the `stream` of the rank that this thread plays."""


class Stream:
    """Queued work, which runs only when a test waits for a step."""

    def __init__(self):
        self.work, self.steps_queued, self.events = deque(), 0, []

    def run_until(self, work):
        while work in self.work:
            self.work.popleft()()


class Event:
    """A CUDA event. On a rank's own thread it follows that rank's queued work, and may not be waited for."""

    def record(self, _):
        self.stream = getattr(current, "stream", None)
        self.is_done = self.stream is None or not self.stream.work
        if self.stream is not None:
            self.after_steps = self.stream.steps_queued
            self.stream.events.append(self)
        if not self.is_done:
            self.stream.work.append(lambda: setattr(self, "is_done", True))

    def query(self):
        return self.is_done

    def synchronize(self):
        assert self.stream is None, "the model's thread waits for the GPU"


class Group:
    """One rank's end of a process group, whose ranks are threads."""

    def __init__(self, rank, shared):
        self.rank = self.rank_in_group = rank
        self.shared, self.world_size = shared, shared.barrier.parties
        self.is_first_rank, self.is_last_rank = rank == 0, rank == self.world_size - 1
        self.device_group = SimpleNamespace(rank=lambda: rank, size=lambda: self.world_size)

    @classmethod
    def of(cls, size):
        shared = SimpleNamespace(barrier=threading.Barrier(size, timeout=20), value=None)
        return [cls(rank, shared) for rank in range(size)]

    def broadcast_object(self, value, src=0):
        if self.rank == src:
            self.shared.value = value
        self.shared.barrier.wait()
        value = self.shared.value
        self.shared.barrier.wait()
        return value


class CurrentGroup:
    def __init__(self, name):
        self.name, self.alone = name, Group.of(1)[0]

    def __getattr__(self, attribute):
        return getattr(getattr(current, "groups", {}).get(self.name, self.alone), attribute)


def as_if_on_a_gpu(name, geometry, rows):
    return (CudaMemory if rows else HostMemory)(name, geometry, rows)


def attention_backend(selected_backend, attn_selector_config, **_):
    """Return the path of a layer's backend. As on a GPU, layers that TurboQuant leaves alone get the default one."""
    if selected_backend is None or (
        selected_backend.name.endswith("QUANT") and attn_selector_config.kv_cache_dtype == "auto"
    ):
        selected_backend = AttentionBackendEnum["TRITON_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"]
    return selected_backend.get_path()


@contextmanager
def installed():
    """Stand in for the platform, the process groups, FlashInfer's kernels and CUDA's events."""
    platform = {
        "device_type": "cpu",
        "get_attn_backend_cls": staticmethod(attention_backend),
        "get_mla_prefill_backend_cls": MagicMock(),
        "num_compute_units": staticmethod(lambda *_: 1),
        "support_hybrid_kv_cache": staticmethod(lambda: True),
        "get_device_total_memory": staticmethod(lambda *_: 2**36),
        "get_device_name": staticmethod(lambda *_: "none"),
    }
    moe = "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method.select_unquantized_moe_backend"
    with ExitStack() as stack:
        for each in (
            patch.multiple(type(current_platform), **platform),
            patch.multiple(
                parallel_state, **{f"_{name}": CurrentGroup(name) for name in ("TP", "PP", "EP", "DP", "DCP", "PCP")}
            ),
            patch("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function()),
            patch("vllm.models.kimi_k3.nvidia.model.maybe_init_gemm_rs_ar", return_value=False),
            patch("torch.cuda.Stream"),
            patch("torch.cuda.Event"),
            patch(moe, return_value=(UnquantizedMoeBackend.OOT, None)),
            patch("kvratchet.transports.tensors.HostMemory", as_if_on_a_gpu),
            patch.object(torch.cpu, "Event", Event),
        ):
            stack.enter_context(each)
        yield


def import_flashinfer_backend():
    """Return vLLM's FlashInfer backend. The kernels that it imports are never called."""
    kernels = {f"flashinfer{part}": MagicMock() for part in ("", ".decode", ".prefill", ".utils")}
    sys.modules.update(kernels)
    try:
        from vllm.v1.attention.backends import flashinfer
    finally:
        for name in kernels:
            del sys.modules[name]
    return flashinfer
