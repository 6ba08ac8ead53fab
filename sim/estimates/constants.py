"""The fitted constants of the step model, with the errors that were measured for them."""

from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ..inputs import File, InputError, read_settings
from .gpus import Generation

Engine = Literal["vllm", "sglang", "trtllm"]
Kind = Literal["aggregated", "disaggregated"]
_Positive = Annotated[float, Meta(ge=1e-6, le=1e6)]


class Constants(Struct, frozen=True):
    """The constants of one engine on one generation of GPUs. The defaults are where a fit starts."""

    memory_share: _Positive = 0.8
    """The share of the peak bandwidth at which weights are read."""
    kv_share: _Positive = 0.7
    """The same for KV."""
    compute_share: _Positive = 0.65
    """The share of the peak arithmetic that dense layers reach."""
    expert_compute_share: _Positive = 0.4
    """The same for experts."""
    attention_share: _Positive = 0.5
    """The same for attention."""
    link_share: _Positive = 0.6
    """The share of the links' bandwidth that collectives reach."""
    activation_passes: _Positive = 10
    """How often a layer reads or writes each token's hidden state outside of its matrices."""
    layer_us: _Positive = 35
    """The fixed time of a plain layer."""
    expert_layer_us: _Positive = 25
    """The further fixed time of each layer with experts."""
    collective_us: _Positive = 5
    """The latency of a collective between two linked GPUs."""
    sequence_us: _Positive = 5
    """The time to sample and to handle each sequence's token."""
    prompt_layer_us: _Positive = 500
    """The least time for each layer, in a step that computes a prompt."""
    request_ms: _Positive = 20
    """The time that a request spends outside the engine's steps before its first token."""
    handover_ms: _Positive = 100
    """The further such time between a prefill and a decode worker."""


class Errors(Struct, frozen=True):
    """How far predictions were from runs that the fit had not seen, as shares of the measured values."""

    runs: int
    tpot_median: float
    tpot_p90: float
    ttft_median: float


class Coverage(Struct, frozen=True):
    """What the runs of a fit had in them."""

    deployments: list[str]
    """Each as its kind, its engine and its GPU, with spaces between them."""
    model_types: list[str]
    weights: list[str]
    most_gpus: int
    """The GPUs of the largest worker."""
    longest_tokens: int
    """The most tokens of one request."""


class Fit(Struct, frozen=True):
    """The contents of a file of constants."""

    constants: dict[Engine, dict[Generation, Constants]]
    errors: dict[Kind, Errors]
    unseen_model_error: float | None
    """The median error of the time per token, for a model that the fit had not seen."""
    coverage: Coverage

    def note(self, kind: Kind, engine: Engine, gpu: str | None, model_type: str, weights: str, gpus: int) -> str:
        """Return a sentence on an estimate's error, and another if the estimate is outside what was measured."""
        errors, seen = self.errors.get(kind), self.coverage
        text = f"no {kind} run was measured" if errors is None else (
            f"on {errors.runs:,} measured {kind} runs, the time per token was off by {errors.tpot_median:.0%} at the"
            f" median and {errors.tpot_p90:.0%} at the 90th percentile, and the first token by {errors.ttft_median:.0%}"
            " at the median"
        )  # fmt: skip
        unmeasured = {
            f"{kind} {engine} on {gpu or 'this GPU'}": f"{kind} {engine} {gpu}" not in seen.deployments,
            f"a model of type {model_type or 'unknown'}": model_type not in seen.model_types,
            f"{weights} weights": weights not in seen.weights,
            f"a worker of over {seen.most_gpus} GPUs": gpus > seen.most_gpus,
        }
        if outside := [what for what, is_outside in unmeasured.items() if is_outside]:
            text += f". Expect larger errors, since no run had {' or '.join(outside)}"
        return text


def read_fit(path: File | None) -> Fit:
    """Read a file of constants, or by default the library's own. Raises `InputError` if it is malformed."""
    if path is None:
        return _own_fit()
    try:
        fit = msgspec.json.decode(read_settings(path), type=Fit)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(path, None, f"not a file of constants: {error}") from None
    if sum(map(len, fit.constants.values())) < sum(map(len, _own_fit().constants.values())):
        raise InputError(path, None, "it lacks the constants of some engine or generation")
    return fit


@cache
def _own_fit() -> Fit:
    return msgspec.json.decode(Path(__file__).with_name("constants.json").read_bytes(), type=Fit)
