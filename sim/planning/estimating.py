"""Fills in the sizes of KV, and each pool's blocks and timing, from a model's config and the GPUs."""

from typing import NamedTuple

from msgspec.structs import replace

from ..estimates.checkpoint import Checkpoint
from ..estimates.constants import Fit
from ..estimates.gpus import GPUS, gpu_name
from ..estimates.placement import Placement, kv_sizes
from ..estimates.steps import Estimate, StepLoads, StepModel
from .scenario import MAX_BLOCKS, Group, Model


class Estimator(NamedTuple):
    """Makes the estimates for one model. Its methods raise `ValueError` if a pool cannot serve that model."""

    checkpoint: Checkpoint
    fit: Fit

    def with_kv_sizes(self, model: Model) -> Model:
        sizes = kv_sizes(self.checkpoint.architecture, model.kv)
        return replace(
            model,
            kv_bytes_per_token=sizes.per_token,
            state_bytes=sizes.per_sequence,
            window_tokens=sizes.window_tokens,
            window_bytes_per_token=sizes.per_window_token,
        )

    def blocks(self, group: Group, model: Model) -> int:
        """Return how many KV blocks fit in a worker beside the weights."""
        if (blocks := int(self._placement(group, model).kv_bytes() // model.block_bytes)) < 1:
            raise ValueError("the weights leave no room for one block of KV: raise gpus")
        return min(blocks, MAX_BLOCKS)

    def timing(self, group: Group, model: Model) -> Estimate:
        (role, pool), placement, (architecture, precision) = group, self._placement(group, model), self.checkpoint
        constants = self.fit.constants[pool.engine][placement.gpu.generation]
        kind, name = (
            "aggregated" if role == "union" else "disaggregated",
            isinstance(pool.gpu, str) and gpu_name(pool.gpu),
        )
        note = self.fit.note(
            kind, pool.engine, name or None, architecture.model_type, precision.experts.name, pool.gpus
        )
        request_ms = {"union": constants.request_ms, "prefill": constants.request_ms + constants.handover_ms}
        steps = StepModel(StepLoads(placement), constants)
        return Estimate.of(steps, request_ms.get(role, 0), note, self.fit.coverage.longest_tokens)

    def estimated(self, group: Group, model: Model) -> Group:
        return group.changed(blocks=self.blocks(group, model), timing=self.timing(group, model))

    def _placement(self, group: Group, model: Model) -> Placement:
        pool = group.pool
        assert pool.gpu is not None
        gpu = GPUS[gpu_name(pool.gpu)] if isinstance(pool.gpu, str) else pool.gpu
        placement = Placement(self.checkpoint, model.kv, gpu, pool.gpus, pool.attention_dp, pool.expert_parallel)
        placement.check()
        return placement
