"""The time of an engine's step, from the bytes that its busiest GPU moves and the arithmetic that it does."""

from typing import Any, NamedTuple

from msgspec import Struct

from ..engines.timing import Pace, StepWork, Timing
from .checkpoint import Checkpoint, Format
from .constants import Constants
from .gpus import Gpu
from .placement import Placement, value_bytes

_ACTIVATION_BYTES = 2
_NARROW_GAIN = 0.7
"""Arithmetic at fewer bits gains only this power of what its peak speed promises."""
_WIDENING = 1.5
"""How much longer 4-bit experts take to read if the GPU must first widen them."""
_TYPICAL_SEQUENCES = 32
_TYPICAL_CONTEXT_TOKENS = _TYPICAL_SEQUENCES * 2048
_TYPICAL_PROMPT_TOKENS = 4096


class Loads(NamedTuple):
    """What one step asks of a GPU. The first fields are seconds at its peak speeds, and the rest are counts."""

    dense_read: float
    dense_compute: float
    expert_read: float
    expert_compute: float
    kv_read: float
    decode_attention: float
    prefill_attention: float
    activations: float
    """Reading each token's hidden state once in each layer."""
    link: float
    layers: float
    """The number of plain layers that would launch as many kernels as the model."""
    expert_layers: float
    collectives: float
    prompt_layers: float
    """The layers, if the step computes any prompt, and otherwise 0."""
    sequences: float


def step_seconds(loads: Loads, c: Constants) -> Any:
    """Return how long a step takes. The loads and the constants may also be arrays, for many steps at once.

    Reading overlaps with arithmetic, so of each such pair the longer counts in full and the shorter in part.
    """
    memory, attention = c.memory_share, c.attention_share
    on_gpu = (
        ((loads.dense_read / memory) ** 2 + (loads.dense_compute / c.compute_share) ** 2) ** 0.5
        + ((loads.expert_read / memory) ** 2 + (loads.expert_compute / c.expert_compute_share) ** 2) ** 0.5
        + ((loads.kv_read / c.kv_share) ** 2 + (loads.decode_attention / attention) ** 2) ** 0.5
        + loads.prefill_attention / attention
        + loads.activations * c.activation_passes
        + loads.link / c.link_share
        + 1e-6 * (loads.layers * c.layer_us + loads.expert_layers * c.expert_layer_us)
        + 1e-6 * (loads.collectives * c.collective_us + loads.sequences * c.sequence_us)
    )
    # A step with prompts is launched kernel by kernel, so it takes at least as long as the host needs for that.
    return (on_gpu**4 + (1e-6 * loads.prompt_layers * c.prompt_layer_us) ** 4) ** 0.25


class _AttentionCosts(NamedTuple):
    """The seconds that one token in reach costs, over the layers of one kind."""

    reach: float
    read: float
    decode: float
    prefill: float


class StepLoads:
    """Works out the loads of any step, for a model on one worker."""

    def __init__(self, placement: Placement) -> None:
        (model, precision), gpu, gpus, tp = placement.checkpoint, placement.gpu, placement.gpus, placement.attention_tp
        byte_s, operation_s = 1e-9 / gpu.memory_gigabytes_per_second, 1e-12 / gpu.teraflops

        def parameter_s(format: Format) -> float:
            """Return the time to multiply and add one weight. Without such arithmetic, it is first widened."""
            return 2 * operation_s * (gpu.teraflops / (_own_teraflops(gpu, format) or gpu.teraflops)) ** _NARROW_GAIN

        parts = ((model.mixing_parameters, precision.mixing), (model.dense_parameters, precision.dense))
        self._dp, self._experts = placement.attention_dp, model.experts
        self._dense_read = (sum(n * format.bits / 8 for n, format in parts) + 2 * model.head_parameters) / tp * byte_s
        self._dense_token = sum(n * parameter_s(format) for n, format in parts) / tp
        self._head_token = 2 * model.head_parameters * operation_s / tp
        self._all_experts_read = model.expert_parameters * precision.experts.bits / 8 / gpus * byte_s
        if precision.experts.bits < 8 and not _own_teraflops(gpu, precision.experts):
            self._all_experts_read *= _WIDENING
        routed = model.experts.layers * model.experts.active * model.experts.parameters
        self._expert_token = routed * parameter_s(precision.experts) / gpus
        self._miss = 1 - model.experts.active / max(1, model.experts.count)
        self._expert_groups = placement.expert_parallel
        self._state_read = 2 * model.recurrence.layers * model.recurrence.state_bytes / tp * byte_s
        self._attention: list[_AttentionCosts] = []
        for kind in model.attention:
            value_s, head_s = kind.layers * value_bytes(placement.kv) * byte_s, 2 * kind.layers * operation_s / tp
            read, pair_s = kind.kv_values * value_s / min(tp, kind.kv_heads), kind.heads * head_s
            reach = kind.reach or float("inf")
            self._attention.append(
                _AttentionCosts(reach, read, kind.decode_width * pair_s, kind.prefill_width * pair_s)
            )
            if kind.index_values:  # Every GPU scans the whole index.
                index_s = kind.index_heads * kind.index_values * head_s * tp
                self._attention.append(_AttentionCosts(float("inf"), kind.index_values * value_s, index_s, index_s))
        sublayers = model.mixing_layers + model.feed_forward_layers
        self._layers = sublayers / 2
        self._plain_layers = self._layers + _further_kernels(placement.checkpoint)
        token_bytes = model.hidden * _ACTIVATION_BYTES
        self._activation_token = self._layers * token_bytes * byte_s

        def reduce_s(group: int) -> float:
            """Return the time to sum one token's hidden state over a group: first within each link, then across."""
            near, nodes = min(group, gpu.linked_gpus), -(-group // gpu.linked_gpus)
            across = (nodes - 1) / nodes / near / gpu.network_gigabytes_per_second
            return 2e-9 * token_bytes * ((near - 1) / near / gpu.link_gigabytes_per_second + across)

        exchanges = model.experts.layers if self._dp > 1 else 0
        self._reduce_token = (sublayers - exchanges) * reduce_s(tp)
        # With data-parallel attention, each token travels to the GPUs of its experts and back.
        far = max(0, gpus - gpu.linked_gpus) / gpus
        copy_s = (
            1e-9 * token_bytes * ((1 - far) / gpu.link_gigabytes_per_second + far / gpu.network_gigabytes_per_second)
        )
        copies = min(gpus, model.experts.active * gpus / placement.expert_parallel)
        self._exchange_token = exchanges * 2 * copies * copy_s / gpus
        reduce_hops, exchange_hops = _hops(tp, gpu.linked_gpus), _hops(gpus, gpu.linked_gpus)
        self._collectives = (sublayers - exchanges) * reduce_hops + 2 * exchanges * exchange_hops

    def of(self, work: StepWork) -> Loads:
        # The attention groups wait for the busiest, and a prompt is computed by one group alone.
        sequences = -(-work.sequences // self._dp) if self._dp > 1 else work.sequences
        prompt_tokens = work.prompt_tokens / max(1, min(self._dp, work.prompts))
        own_tokens, all_tokens = sequences + prompt_tokens, work.sequences + work.prompt_tokens
        context = work.context_tokens / work.sequences if sequences else 0
        earlier = work.attention_pairs / work.prompt_tokens if prompt_tokens else 0
        kv_read, decode_attention, prefill_attention = self._state_read, 0.0, 0.0
        for reach, read, decode, prefill in self._attention:
            seen = context if context < reach else reach
            kv_read += read * seen
            decode_attention += decode * seen
            prefill_attention += prefill * (earlier if earlier < reach else reach)
        return Loads(
            self._dense_read,
            own_tokens * self._dense_token + sequences * self._head_token,
            self._all_experts_read * self._share_of_experts(all_tokens) if self._all_experts_read else 0.0,
            all_tokens * self._expert_token,
            sequences * kv_read,
            sequences * decode_attention,
            prompt_tokens * prefill_attention,
            own_tokens * self._activation_token,
            own_tokens * self._reduce_token + all_tokens * self._exchange_token,
            self._plain_layers,
            self._experts.layers,
            self._collectives,
            self._layers if prompt_tokens else 0.0,
            sequences,
        )

    def _share_of_experts(self, tokens: float) -> float:
        """Return the share of its experts that the busiest GPU reads, if each token chooses its own at random."""
        share = 1 - self._miss**tokens
        if self._expert_groups == 1:
            return share
        # The busiest of several groups is about a standard deviation above the mean.
        return min(1.0, share + (share * (1 - share) * self._expert_groups / self._experts.count) ** 0.5)


def _own_teraflops(gpu: Gpu, format: Format) -> float | None:
    return {"fp8": gpu.teraflops_8_bit, "fp4": gpu.teraflops_4_bit}.get(format.name)


def _further_kernels(checkpoint: Checkpoint) -> float:
    """Return how many more kernels a step launches than one of a 16-bit Llama, in units of those of a Llama's layer.

    A plain layer has about ten. Latent attention and a sparse index each add about six, and a shared expert two or
    three. A quantized half of a layer adds one or two, to quantize its input.
    """
    model, precision = checkpoint
    attention = sum(kind.layers * (kind.is_latent + (kind.index_values > 0)) for kind in model.attention)
    halves = ((model.mixing_layers, precision.mixing), (model.feed_forward_layers, precision.dense))
    quantized = sum(layers for layers, format in halves if format.bits < 16)
    return 0.6 * attention + 0.25 * model.experts.layers * model.experts.has_shared + 0.15 * quantized


def _hops(group: int, linked: int) -> float:
    """Return a collective's latency, relative to that between two linked GPUs. The network is several times slower."""
    return (group - 1).bit_length() ** 0.5 * (1 if group <= linked else 3)


class StepModel(Struct, frozen=True, eq=False):
    """The loads of a worker's steps, with the constants of its engine and its GPU."""

    loads: StepLoads
    constants: Constants

    def seconds(self, work: StepWork) -> float:
        return step_seconds(self.loads.of(work), self.constants)


class Estimate(Timing, frozen=True, kw_only=True):
    """A timing that follows a step model. The fields of `Timing` are its rates near a typical step."""

    steps: StepModel
    note: str
    """The estimate's measured error, and what about it was never measured."""
    longest_tokens: int
    """The most tokens of one request in the runs that it was fitted to."""

    @staticmethod
    def of(steps: StepModel, request_ms: float, note: str, longest_tokens: int) -> "Estimate":
        """Return the timing of a step model. Its rates are the slopes between steps of typical sizes."""
        sequences, context, pairs = _TYPICAL_SEQUENCES, _TYPICAL_CONTEXT_TOKENS, _TYPICAL_PROMPT_TOKENS**2 // 2
        typical_s = steps.seconds(StepWork(sequences=sequences, context_tokens=context))

        def added_ms(sequences: int, context: int) -> float:
            return 1000 * (steps.seconds(StepWork(sequences=sequences, context_tokens=context)) - typical_s)

        def prompt_ms(pairs: int) -> float:
            return 1000 * steps.seconds(StepWork(_TYPICAL_PROMPT_TOKENS, pairs, prompts=1))

        sequence_ms = max(0, added_ms(2 * sequences, context) / sequences)
        context_ms = added_ms(sequences, 2 * context) / context
        step_ms = max(0, 1000 * typical_s - sequences * sequence_ms - context * context_ms)
        return Estimate(
            step_ms=step_ms,
            prefill_token_ms=max(0, prompt_ms(0) - step_ms) / _TYPICAL_PROMPT_TOKENS,
            sequence_ms=sequence_ms,
            context_token_ms=context_ms,
            attention_pair_ms=(prompt_ms(pairs) - prompt_ms(0)) / pairs,
            request_ms=request_ms,
            steps=steps,
            note=note,
            longest_tokens=longest_tokens,
        )

    def pace(self, work: StepWork, steps: int) -> Pace:
        first_s = self.steps.seconds(work)
        if steps == 1:
            return Pace(first_s, 0.0)
        last = StepWork(0, 0, 0, work.sequences, work.context_tokens + work.sequences * (steps - 1))
        return Pace(first_s, (self.steps.seconds(last) - first_s) / (steps - 1))
