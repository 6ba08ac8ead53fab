"""Checks that a scenario's workers could have held all the requests that a measured run served at once."""

import numpy as np
from numpy.typing import NDArray

from ..inputs import InputError
from ..traces.trace import Trace
from .scenario import Scenario

_SLACK = 1.25
"""How far a peak may exceed its limit. A client sees a last token late, which overstates the overlap of requests."""
_SPARE_SEQUENCES = 2


def check_capacity(run: Trace, scenario: Scenario) -> None:
    """Raise `InputError` if more requests or prompt tokens were being answered at once than the pool can hold.

    An engine resumes preempted sequences before it admits new ones, so neither number can exceed its limit. Only a
    union pool is checked: behind a prefill worker, a request may have its first token and still wait for decode.
    """
    [(role, pool), *others] = scenario.groups()
    if role != "union" or others:
        return
    max_sequences = pool.workers * pool.max_sequences
    if (peak := _peak(run, np.ones(len(run)))) > _SLACK * max_sequences + _SPARE_SEQUENCES:
        cause = f"{peak:,} requests were being answered at once, and the scenario's workers take {max_sequences:,}"
        raise InputError(run.source, None, f"{cause}: set workers and max_sequences to the run's")
    max_tokens = pool.workers * pool.blocks * scenario.model.block_tokens
    longest = int(run.prompt_tokens.max(where=run.e2e_s >= run.ttft_s, initial=0))
    # Prompts with hashes may share blocks. A prompt that fits no worker is reported by the replay, with its line.
    if run.has_hashes or longest > max_tokens / pool.workers:
        return
    if (peak := _peak(run, run.prompt_tokens.astype(float))) > _SLACK * max_tokens + _SPARE_SEQUENCES * longest:
        cause = (
            f"prompts of {peak:,} tokens were being answered at once, and the scenario's workers hold {max_tokens:,}"
        )
        advice = "set workers, blocks and block_tokens to the run's; if those are right, its prompts shared prefixes"
        raise InputError(run.source, None, f"{cause}: {advice}, so measure again with the prefix cache off")


def _peak(run: Trace, weights: NDArray[np.float64]) -> int:
    """Return the highest total weight of the requests that are between their first and last token."""
    timed = run.e2e_s > run.ttft_s
    times = np.concatenate([(run.time_s + run.e2e_s)[timed], (run.time_s + run.ttft_s)[timed]])
    changes = np.concatenate([-weights[timed], weights[timed]])
    return int(changes[np.argsort(times, kind="stable")].cumsum().max(initial=0))
