"""Cases in which modelled engines serve a short trace."""

import random

from ...fsm.serving.worker_protocol import Role
from ..engines import Timing
from ..planning.scenario import Group, Model, Network, Routing, Scenario, WorkerPool
from ..traces.trace import Arrival
from .serving_cases import BUSY_S

BLOCK_TOKENS = 16
_STEPS_MS: dict[Role, list[int]] = {"encode": [20], "prefill": [20, 200], "decode": [5, 50], "union": [5, 50]}


def draw_scenario(rng: random.Random) -> Scenario:
    def pool(step_ms: float) -> WorkerPool:
        return WorkerPool(
            workers=rng.randint(1, 2),
            blocks=rng.choice([8, 12, 40]),
            max_batch_tokens=rng.choice([32, 256]),
            max_sequences=rng.choice([1, 8]),
            timing=Timing(step_ms=step_ms),
        )

    roles = rng.choice([*["prefill decode"] * 3, "encode prefill decode", "union", "prefill decode union"]).split()
    return Scenario(
        model=Model(block_tokens=BLOCK_TOKENS, kv_bytes_per_token=1000, embedding_bytes_per_token=500),
        network=Network(gigabytes_per_second=rng.choice([1e-4, 1e-3, 1])),
        routing=Routing(policy=rng.choice(["round-robin", "least-load", "kv-affinity"])),
    ).with_groups(Group(role, pool(rng.choice(_STEPS_MS[role]))) for role in _STEPS_MS if role in roles)


def draw_arrivals(rng: random.Random) -> tuple[Arrival, ...]:
    def arrival() -> Arrival:
        tokens, family = rng.randint(0, 110), rng.randrange(3)
        hashes = tuple(100 * family + block for block in range(tokens // BLOCK_TOKENS))
        at_s = round(rng.uniform(0, BUSY_S), 2)
        return Arrival(at_s, tokens, rng.choice([1, 5, 30]), hashes, rng.choice([0, tokens // 2]))

    return tuple(arrival() for _ in range(rng.randint(2, 8)))
