"""How long an engine's steps take."""

from math import ceil, sqrt
from typing import Annotated

from msgspec import Meta, Struct

_Ms = Annotated[float, Meta(ge=0, le=1e9)]


class StepWork(Struct, gc=False):
    """The amounts of work in one step. Each is charged at the matching rate of `Timing`."""

    prompt_tokens: int = 0
    attention_pairs: int = 0
    image_tokens: int = 0
    sequences: int = 0
    context_tokens: int = 0
    prompts: int = 0
    """The number of prompts that the prompt tokens belong to."""


class Pace(Struct, frozen=True, gc=False):
    """The time of a run of steps, in which each adds a token to every sequence."""

    first_s: float
    growth_s: float
    """How much longer each step takes than the one before."""

    def seconds(self, steps: int) -> float:
        return steps * (self.first_s + self.growth_s * (steps - 1) / 2)

    def steps_before(self, seconds: float) -> int:
        """Return how many steps end before that many seconds have passed. The steps must take some time."""
        if seconds <= 0:
            return 0
        # The time is quadratic in the number of steps, and this form of its root stays exact as the growth nears 0.
        linear = self.first_s - self.growth_s / 2
        return ceil(2 * seconds / (linear + sqrt(linear * linear + 2 * self.growth_s * seconds))) - 1


class Timing(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The time that an engine's step takes, as a sum of terms. Each is in milliseconds, from 0 to 10^9."""

    step_ms: _Ms = 0
    """The fixed time of every step."""
    prefill_token_ms: _Ms = 0
    """The time for each prompt token that the step computes."""
    sequence_ms: _Ms = 0
    """The time for each sequence that the step decodes."""
    context_token_ms: _Ms = 0
    """The time for each token in the sequences that the step decodes."""
    attention_pair_ms: _Ms = 0
    """The time for each pair of a prompt token that the step computes and an earlier token."""
    image_token_ms: _Ms = 0
    """The time for each token of an image that the step encodes."""
    request_ms: _Ms = 0
    """The time that each request spends outside of steps before its first token, as in HTTP and the tokenizer."""

    def terms(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in Timing.__struct_fields__}

    def pace(self, work: StepWork, steps: int) -> Pace:
        """Return the pace of a run of up to that many steps, the first of which does `work`."""
        step_ms = self.step_ms + work.sequences * self.sequence_ms + work.context_tokens * self.context_token_ms
        if work.prompt_tokens or work.image_tokens:
            step_ms += (
                work.prompt_tokens * self.prefill_token_ms
                + work.attention_pairs * self.attention_pair_ms
                + work.image_tokens * self.image_token_ms
            )
        return Pace(step_ms / 1000, work.sequences * self.context_token_ms / 1000)


DEFAULT_TIMING = Timing(
    step_ms=8, prefill_token_ms=0.03, sequence_ms=0.05, context_token_ms=0.00004, image_token_ms=0.02
)
"""Guesses for an 8B model on one recent GPU. They were measured nowhere."""
