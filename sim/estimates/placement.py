"""How a worker splits a model among its GPUs, and how much memory that leaves for KV."""

from typing import NamedTuple

from .architecture import Architecture, Attention
from .checkpoint import Checkpoint, Kv
from .gpus import Gpu

_USABLE_MEMORY_SHARE, _WORKING_BYTES = 0.92, 2e9


class KvSizes(NamedTuple):
    """The bytes that one sequence caches, over all layers."""

    per_token: int
    per_sequence: int
    """The state of recurrent layers."""
    window_tokens: int
    per_window_token: int
    """The KV of sliding layers, which they keep for only the last `window_tokens`."""


def value_bytes(kv: Kv) -> int:
    return 1 if kv == "fp8" else 2


def kv_sizes(model: Architecture, kv: Kv) -> KvSizes:
    def bytes_of(kinds: list[Attention]) -> int:
        return sum(kind.layers * (kind.kv_values + kind.index_values) for kind in kinds) * value_bytes(kv)

    # Blocks must have some size, so a model with only sliding layers counts as keeping everything.
    growing = [kind for kind in model.attention if not kind.is_sliding] or list(model.attention)
    sliding = [kind for kind in model.attention if kind not in growing]
    state_bytes = model.recurrence.layers * model.recurrence.state_bytes
    return KvSizes(bytes_of(growing), state_bytes, max((k.reach or 0 for k in sliding), default=0), bytes_of(sliding))


class Placement(NamedTuple):
    """A model on the GPUs of one worker."""

    checkpoint: Checkpoint
    kv: Kv
    gpu: Gpu
    gpus: int
    attention_dp: int
    """The number of groups of GPUs that each run attention and the dense layers for their own sequences."""
    expert_parallel: int
    """The number of groups of GPUs that each hold some of the experts."""

    @property
    def attention_tp(self) -> int:
        return self.gpus // self.attention_dp

    def check(self) -> None:
        """Raise `ValueError` unless the model can be split in this way."""
        model, tp = self.checkpoint.architecture, self.attention_tp
        for key, groups in (("attention_dp", self.attention_dp), ("expert_parallel", self.expert_parallel)):
            if self.gpus % groups:
                raise ValueError(f"{key} = {groups} does not divide gpus = {self.gpus}")
        if self.expert_parallel > max(1, model.experts.count):
            raise ValueError(
                f"expert_parallel is {self.expert_parallel}, and the model has {model.experts.count} experts"
            )
        for kind in model.attention:
            if kind.heads % tp:
                raise ValueError(f"the model's {kind.heads} heads cannot be split evenly among {tp} GPUs")
            if kind.kv_heads % tp and tp % kind.kv_heads:
                raise ValueError(f"the model's {kind.kv_heads} KV heads cannot be split evenly among {tp} GPUs")
        if model.recurrence.heads % tp:
            raise ValueError(f"the model's {model.recurrence.heads} recurrent heads cannot be split among {tp} GPUs")

    def weight_bytes(self) -> tuple[float, float]:
        """Return the bytes of the routed experts, and of all other weights."""
        model, precision = self.checkpoint
        other_bits = model.mixing_parameters * precision.mixing.bits + model.dense_parameters * precision.dense.bits
        return model.expert_parameters * precision.experts.bits / 8, other_bits / 8 + 2 * model.unquantized_parameters

    def kv_bytes(self) -> float:
        """Return how many bytes of distinct KV fit beside the weights. Raises `ValueError` if those do not fit."""
        experts, others = self.weight_bytes()
        usable = self.gpu.memory_gib * 2**30 * _USABLE_MEMORY_SHARE - _WORKING_BYTES
        if (free := usable - experts / self.gpus - others / self.attention_tp) <= 0:
            with_copies = experts + others * self.attention_dp
            copies = f", or {with_copies / 1e9:.0f} GB with attention_dp" if self.attention_dp > 1 else ""
            room = f"the worker has room for {self.gpus * usable / 1e9:.0f} GB"
            raise ValueError(f"the weights take {(experts + others) / 1e9:.0f} GB{copies}, and {room}: raise gpus")
        # GPUs that outnumber the KV heads hold copies.
        attention = self.checkpoint.architecture.attention
        main = min(attention, key=lambda kind: kind.is_sliding)
        return free * min(self.attention_tp, main.kv_heads) * self.attention_dp
