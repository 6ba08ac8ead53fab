"""The deployments that a search chooses among: how each worker splits the model, and how many workers there are."""

from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, cast

import tomlkit

from ...fsm.serving.worker_protocol import Role
from ..engines.timing import Timing
from ..estimates.checkpoint import Kv, Weights, own_weights, read_checkpoint
from ..estimates.constants import Engine, Kind, read_fit
from ..estimates.gpus import GPUS
from ..planning.estimating import Estimator
from ..planning.scenario import MAX_BLOCKS, Group, Model, Routing, Scenario, WorkerPool
from ..traces.trace import Trace

MAX_GPUS = 1024
_BATCH_TOKENS: dict[Role, tuple[int, ...]] = {"union": (8192, 2048, 512), "prefill": (8192,), "decode": (8192,)}
"""Smaller batches shorten the gaps that prompts cause between tokens, and only a union worker has those gaps."""
_MAX_SEQUENCES = 1024
_MAX_TENSOR_PARALLEL, _MAX_WORKER_GPUS = 16, 64
_BLOCK_TOKENS = 64


class Choices(NamedTuple):
    """What the user has decided before a search."""

    config: Path
    """The model's `config.json`."""
    gpus: Mapping[str, float | None]
    """The kinds of GPU to try, each with its price for an hour if that is known."""
    max_gpus: int
    engine: Engine = "vllm"
    weights: Weights | None = None
    kv: Kv = "bf16"
    constants: Path | None = None

    @property
    def prices(self) -> dict[str, float]:
        return {gpu: price or 1 for gpu, price in self.gpus.items()}


class Shape(NamedTuple):
    """One kind of worker. The fields after `role` are keys of a scenario's pool."""

    role: Role
    gpu: str
    gpus: int
    attention_dp: int
    expert_parallel: int
    max_batch_tokens: int
    max_sequences: int

    def doubled(self) -> "Shape":
        """Return the shape with twice the GPUs, which split the model in the same way."""
        dp, ep = (2 if groups > 1 else 1 for groups in (self.attention_dp, self.expert_parallel))
        return self._replace(
            gpus=2 * self.gpus,
            attention_dp=dp * self.attention_dp,
            expert_parallel=ep * self.expert_parallel,
            max_batch_tokens=dp * self.max_batch_tokens,
            max_sequences=dp * self.max_sequences,
        )


class Candidate(NamedTuple):
    """A deployment: one union shape, or a prefill and a decode shape, with the number of workers of each.

    A lone prefill shape stands for those workers with a decode worker that takes no time.
    """

    shapes: tuple[Shape, ...]
    counts: tuple[int, ...]

    @property
    def kind(self) -> Kind:
        return "aggregated" if self.shapes[0].role == "union" else "disaggregated"

    @property
    def is_prefill_alone(self) -> bool:
        return self.kind == "disaggregated" and len(self.shapes) == 1

    @property
    def gpus(self) -> int:
        return sum(shape.gpus * count for shape, count in zip(*self, strict=True))


class Space:
    """All the candidates for one model and one trace.

    Raises:
        InputError: The model has no estimate.
        ValueError: The model fits on no worker of up to `max_gpus`.
    """

    def __init__(self, choices: Choices, trace: Trace) -> None:
        if not 1 <= choices.max_gpus <= MAX_GPUS:
            raise ValueError(f"a plan has 1 to {MAX_GPUS:,} GPUs, not {choices.max_gpus:,}")
        self.choices, self._prices = choices, choices.prices
        self.estimator = Estimator(read_checkpoint(choices.config, choices.weights), read_fit(choices.constants))
        self._model_keys: dict[str, Any] = {
            "config": str(choices.config.absolute()),
            "weights": self.estimator.checkpoint.precision.experts.name,
            "kv": choices.kv,
            "block_tokens": trace.block_tokens if trace.has_hashes else _BLOCK_TOKENS,
        } | ({"constants": str(choices.constants.absolute())} if choices.constants else {})
        model = self.estimator.with_kv_sizes(Model(**self._model_keys))
        self._base = Scenario(model=model, routing=Routing(policy="kv-affinity" if trace.has_hashes else "least-load"))
        self.own_weights = own_weights(choices.config)
        self.groups: dict[Shape, Group] = {}
        """A worker of each shape that can hold the model."""
        refusals: list[str] = []
        for shape in self._shapes():
            try:
                pool = WorkerPool(**self._pool_keys(shape, 1))
                self.groups[shape] = self.estimator.estimated(Group(shape.role, pool), model)
            except ValueError as error:
                if shape.attention_dp == 1:
                    refusals.append(f"with {shape.gpus} {shape.gpu}, {str(error).removesuffix(': raise gpus')}")
        if not self.groups:
            raise ValueError(f"the model fits on no worker within --max-gpus {choices.max_gpus}: {refusals[-1]}")

    def cost(self, candidate: Candidate) -> float:
        return round(candidate.gpus * self._prices[candidate.shapes[0].gpu], 6)

    def costs(self, kinds: list[tuple[Shape, ...]]) -> list[float]:
        """Return, in order, every cost that a deployment of one of these kinds can have."""
        steps = {(shapes[0].gpu, min(shape.gpus for shape in shapes)) for shapes in kinds}
        most, prices = self.choices.max_gpus, self._prices
        return sorted({round(gpus * prices[gpu], 6) for gpu, step in steps for gpus in range(step, most + 1, step)})

    def largest(self, shapes: tuple[Shape, ...], budget: float) -> Iterator[Candidate]:
        """Yield the candidates within the budget that have no room for another worker of their last shape."""
        gpus = int(min(self.choices.max_gpus, (budget + 5e-7) / self._prices[shapes[0].gpu]))
        if len(shapes) == 1:
            if count := gpus // shapes[0].gpus:
                yield Candidate(shapes, (count,))
            return
        prefill, decode = shapes
        for count in range(1, (gpus - decode.gpus) // prefill.gpus + 1):
            yield Candidate(shapes, (count, (gpus - count * prefill.gpus) // decode.gpus))

    def scenario(self, candidate: Candidate) -> Scenario:
        groups = [self.groups[shape].changed(workers=count) for shape, count in zip(*candidate, strict=True)]
        if candidate.is_prefill_alone:
            blocks, most = min(MAX_BLOCKS, 4 * candidate.counts[0] * groups[0].pool.blocks), 100_000_000
            instant = WorkerPool(
                workers=1, blocks=blocks, max_sequences=most, gigabytes_per_second=1e9, timing=Timing()
            )
            groups.append(Group("decode", instant))
        return self._base.with_groups(groups)

    def toml(self, candidate: Candidate) -> str:
        """Return the text of a scenario file that describes the candidate."""
        pools = {shape.role: self._pool_keys(shape, count) for shape, count in zip(*candidate, strict=True)}
        tables = {"model": self._model_keys, "routing": {"policy": self._base.routing.policy}, **pools}
        return cast(str, cast(Any, tomlkit).dumps(tables))

    def _pool_keys(self, shape: Shape, workers: int) -> dict[str, Any]:
        return {
            "workers": workers,
            **dict(zip(Shape._fields[1:], shape[1:], strict=True)),
            "engine": self.choices.engine,
            "gigabytes_per_second": shape.gpus * GPUS[shape.gpu].network_gigabytes_per_second,
            "cost": round(shape.gpus * self._prices[shape.gpu], 6),
        }

    def _shapes(self) -> Iterator[Shape]:
        """Yield every shape to consider. A model with experts may also split those, alone or with its attention."""
        has_experts = self.estimator.checkpoint.architecture.experts.layers > 0
        sizes = [2**power for power in range(min(self.choices.max_gpus, _MAX_WORKER_GPUS).bit_length())]
        for gpus, gpu, (role, batches) in product(sizes, self._prices, _BATCH_TOKENS.items()):
            splits = [(1, 1), (1, gpus), (gpus, gpus)] if has_experts and gpus > 1 else [(1, 1)]
            for (dp, ep), tokens in product(splits, batches):
                if gpus // dp <= _MAX_TENSOR_PARALLEL:
                    yield Shape(role, gpu, gpus, dp, ep, dp * tokens, dp * min(_MAX_SEQUENCES, tokens // 2))
