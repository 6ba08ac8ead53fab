"""Reads a table of measured benchmark runs, and turns each into a scenario and a trace."""

import csv
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from ..estimates.checkpoint import Checkpoint, Kv, Weights, locate_config, read_checkpoint
from ..estimates.constants import Engine, Fit, Kind
from ..estimates.gpus import GPUS, gpu_name
from ..inputs import File, InputError, open_text
from ..traces.trace import Arrival, Trace
from .estimating import Estimator
from .scenario import Group, Model, Scenario, WorkerPool

_Count = Annotated[int, Meta(ge=1, le=1_000_000)]
_Ms = Annotated[float, Meta(gt=0, le=1e9)]
_POOL_KEYS = ("workers", "gpus", "attention_dp", "expert_parallel")
_BLOCK_TOKENS = 64
_REQUESTS_PER_CLIENT, _MOST_REQUESTS, _FEWEST_PER_CLIENT = 10, 2560, 2


class _Row(Struct):
    model: str
    gpu: str
    engine: Engine
    weights: Weights
    input_tokens: _Count
    output_tokens: _Count
    concurrency: _Count
    ttft_ms: _Ms
    tpot_ms: _Ms
    kv: Kv | None = None
    shortest_share: Annotated[float, Meta(gt=0, le=1)] = 1


class MeasuredRun(NamedTuple):
    """One benchmark run: clients that start at once, and each send a new request when their last has ended."""

    row: _Row
    groups: tuple[Group, ...]
    checkpoint: Checkpoint

    @property
    def kind(self) -> Kind:
        return "aggregated" if self.groups[0].role == "union" else "disaggregated"

    @property
    def deployment(self) -> str:
        """What was deployed, whatever the load."""
        pools = [(role, pool.gpus, pool.attention_dp, pool.expert_parallel) for role, pool in self.groups]
        return f"{self.row.model} {self.row.gpu} {self.row.engine} {self.row.weights} {pools}"

    def scenario(self, fit: Fit) -> Scenario:
        """Return the run's cluster. Raises `ValueError` if it has no estimate."""
        estimator, row = Estimator(self.checkpoint, fit), self.row
        # Where the precision of KV is not known, it most likely followed that of the weights.
        model = estimator.with_kv_sizes(
            Model(block_tokens=_BLOCK_TOKENS, kv=row.kv or ("bf16" if row.weights == "bf16" else "fp8"))
        )
        return Scenario(model=model).with_groups(estimator.estimated(group, model) for group in self.groups)

    def trace(self) -> Trace:
        """Return ten requests for each client. A run with very many clients gets fewer, to bound its time."""
        row, chance = self.row, np.random.default_rng(0)
        count = min(_REQUESTS_PER_CLIENT * row.concurrency, max(_MOST_REQUESTS, _FEWEST_PER_CLIENT * row.concurrency))
        prompts, outputs = (
            chance.integers(round(row.shortest_share * most) or 1, most + 1, count).tolist()
            for most in (row.input_tokens, row.output_tokens)
        )
        return Trace.of([Arrival(0, *tokens) for tokens in zip(prompts, outputs, strict=True)], _BLOCK_TOKENS)

    def shares(self, requests: int) -> NDArray[np.float64]:
        """Return each request's share in a mean. The opening burst counts for a tenth, even in a shortened trace."""
        burst = self.row.concurrency
        later = (_REQUESTS_PER_CLIENT - 1) / (requests - burst)
        return np.where(np.arange(requests) < burst, 1 / burst, later) / _REQUESTS_PER_CLIENT


def read_runs(path: File, models: File) -> list[MeasuredRun]:
    """Read a CSV file of runs. Each `model` is a folder in `models`, or a model's name on Hugging Face.

    Raises:
        InputError: A row or a model's config cannot be read.
    """
    checkpoints: dict[tuple[str, Weights], Checkpoint] = {}
    runs: list[MeasuredRun] = []
    with open_text(path) as file:
        reader = csv.DictReader(file, skipinitialspace=True)
        try:
            for fields in reader:
                cells = {str(key).strip().lower(): str(cell).strip() for key, cell in fields.items() if cell}
                row = msgspec.convert(cells, _Row, strict=False)
                row.gpu = gpu_name(row.gpu)
                if (key := (row.model, row.weights)) not in checkpoints:
                    checkpoints[key] = read_checkpoint(locate_config(row.model, Path(models)), row.weights)
                runs.append(MeasuredRun(row, _groups_of(row, cells), checkpoints[key]))
        except (InputError, UnicodeDecodeError):
            raise
        except (ValueError, csv.Error) as error:
            raise InputError(path, reader.line_num, str(error)) from None
    if not runs:
        raise InputError(path, None, "it holds no runs")
    return runs


def _groups_of(row: _Row, cells: dict[str, str]) -> tuple[Group, ...]:
    groups: list[Group] = []
    for role in ("union", "prefill", "decode"):
        if given := {key: cells[f"{role}_{key}"] for key in _POOL_KEYS if f"{role}_{key}" in cells}:
            pool = msgspec.convert({"workers": 1} | given, WorkerPool, strict=False)
            group = Group(role, pool).changed(
                gpu=row.gpu,
                engine=row.engine,
                max_sequences=row.concurrency,
                max_batch_tokens=pool.max_batch_tokens * pool.attention_dp,
                gigabytes_per_second=pool.gpus * GPUS[row.gpu].network_gigabytes_per_second,
            )
            groups.append(group)
    if [group.role for group in groups] not in (["union"], ["prefill", "decode"]):
        raise ValueError("a run has union_gpus, or both prefill_gpus and decode_gpus")
    return tuple(groups)
