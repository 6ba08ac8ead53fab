"""Each worker's load, which is the sum of its open reservations and nothing else."""

from msgspec import Struct

from ..engine import Engine
from ..table import Entity
from ..worker.protocol import Role
from ..worker.worker import WORKER, Member
from .attempt import ATTEMPT, ENDED, PRODUCING, UNFINISHED, Attempt, Leg

_KV_WEIGHT: dict[Role, float] = {"prefill": 0.3, "decode": 0.0}
_NOTHING = (0, 0)


class Account(Struct, gc=False):
    worker: str
    peer: str
    role: Role
    state: str
    tokens: int = 0
    kv: int = 0

    def score(self) -> float:
        return self.tokens + _KV_WEIGHT[self.role] * self.kv


def reservation(attempt: Entity[Attempt], leg: Leg) -> tuple[int, int]:
    """The tokens to compute and the tokens of KV that one leg holds.

    It is a function of the attempt, so there is no release to lose, repeat or charge to the wrong worker.
    """
    if leg.stage == ENDED or attempt.state not in UNFINISHED:
        return _NOTHING
    task = attempt.data.task
    if leg.role == "decode":
        tokens = task.prompt_tokens + task.output_tokens
        return tokens, tokens
    if attempt.data.legs[-1].stage >= PRODUCING:
        return _NOTHING
    return (0 if leg.stage >= PRODUCING else task.prompt_tokens), task.prompt_tokens


class Ledger:
    def __init__(self, engine: Engine) -> None:
        self.accounts: dict[str, Account] = {}
        """One for each registered worker."""
        engine.watch(WORKER, self._worker_changed)
        engine.watch(ATTEMPT, self._attempt_changed)

    def _worker_changed(self, _: Entity[Member], worker: Entity[Member]) -> None:
        if WORKER.states[worker.state].final:
            self.accounts.pop(worker.key, None)
        elif worker.key in self.accounts:
            self.accounts[worker.key].state = worker.state
        else:
            self.accounts[worker.key] = Account(worker.key, worker.data.peer, worker.data.role, worker.state)

    def _attempt_changed(self, before: Entity[Attempt], after: Entity[Attempt]) -> None:
        for attempt, sign in ((before, -1), (after, 1)):
            if attempt.state in UNFINISHED:
                for leg in attempt.data.legs:
                    account = self.accounts.get(leg.worker)
                    if account is not None:
                        tokens, kv = reservation(attempt, leg)
                        account.tokens += sign * tokens
                        account.kv += sign * kv
