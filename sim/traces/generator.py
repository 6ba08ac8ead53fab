"""Generates synthetic chat traffic, for users who have no trace."""

import random
from itertools import count

from .trace import Arrival, Trace

_BLOCK_TOKENS = 64
_SYSTEM_PROMPTS = 4


def generate_conversations(seed: int, conversations: int = 300, per_s: float = 2.0) -> Trace:
    """Return a trace of multi-turn conversations, of which `per_s` begin each second on average.

    Each turn's prompt is the conversation so far, which opens with one of a few shared system prompts.
    """
    rng = random.Random(f"{seed}/trace")
    fresh_hash = count()
    system_prompts = [[next(fresh_hash) for _ in range(rng.randint(8, 24))] for _ in range(_SYSTEM_PROMPTS)]
    arrivals: list[Arrival] = []
    begins_s = 0.0
    for session in range(1, conversations + 1):
        think_s = 0.0
        time_s = begins_s = begins_s + rng.expovariate(per_s)
        hashes = list(rng.choice(system_prompts))
        tokens = len(hashes) * _BLOCK_TOKENS
        for _ in range(1 + int(rng.expovariate(1 / 3))):
            tokens += 1 + int(rng.lognormvariate(6, 1))
            hashes += [next(fresh_hash) for _ in range(tokens // _BLOCK_TOKENS - len(hashes))]
            output = 1 + int(rng.lognormvariate(5, 0.7))
            arrivals.append(
                Arrival(round(time_s, 3), tokens, output, tuple(hashes), turn=session, after=session, think_s=think_s)
            )
            tokens += output
            time_s += 0.02 * output + (think_s := rng.expovariate(1 / 15))  # The answer streams, then the user thinks.
    return Trace.of(sorted(arrivals, key=lambda arrival: arrival.time_s), _BLOCK_TOKENS)
