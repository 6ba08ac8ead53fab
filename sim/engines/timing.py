"""How long an engine's steps take."""

from typing import Annotated

from msgspec import Meta, Struct

_Ms = Annotated[float, Meta(ge=0, le=1e9)]


class StepWork(Struct, gc=False):
    """Of one step."""

    prompt_tokens: int = 0
    attention_pairs: int = 0
    image_tokens: int = 0
    sequences: int = 0
    context_tokens: int = 0


class Timing(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    step_ms: _Ms = 0
    prefill_token_ms: _Ms = 0
    sequence_ms: _Ms = 0
    context_token_ms: _Ms = 0
    attention_pair_ms: _Ms = 0
    """For each pair of a prompt token that is computed and a token before it."""
    image_token_ms: _Ms = 0

    def seconds(self, work: StepWork, steps: int = 1) -> float:
        """In each step after the first, every sequence is a token longer."""
        step_ms = (
            self.step_ms
            + work.prompt_tokens * self.prefill_token_ms
            + work.attention_pairs * self.attention_pair_ms
            + work.image_tokens * self.image_token_ms
            + work.sequences * self.sequence_ms
            + (work.context_tokens + work.sequences * (steps - 1) / 2) * self.context_token_ms
        )
        return steps * step_ms / 1000


DEFAULT_TIMING = Timing(
    step_ms=8, prefill_token_ms=0.03, sequence_ms=0.05, context_token_ms=0.00004, image_token_ms=0.02
)
"""Guesses for an 8B model on one recent GPU. They were measured nowhere."""
