"""What an attempt holds on each of its workers. Reservations only ever shrink, so no release can count twice."""

from ...events.event import Value
from .worker_protocol import Role, RoomSource, Task

# How far a leg has come. It only rises, so reports may arrive in any order.
OFFERED, ACCEPTED, PRODUCING, ENDED = range(4)

PATCH_PIXELS = 32


class Reservation(Value):
    """One role of an attempt, and its reservation, bound to one registration of one worker."""

    role: Role
    worker: str
    peer: str
    tokens: int = 0
    """Still to compute."""
    kv: int = 0
    """Tokens of KV that it holds."""
    held: bool = True
    """Whether the attempt still needs this worker."""
    stage: int = OFFERED
    source: RoomSource | None = None
    """Of the leg before it, in an attempt that is assigned."""

    def freed(self) -> "Reservation":
        return (
            Reservation(self.role, self.worker, self.peer, 0, 0, False, self.stage, self.source) if self.held else self
        )

    def reached(self, stage: int) -> "Reservation":
        if stage <= self.stage:
            return self
        if stage == ENDED:
            return Reservation(self.role, self.worker, self.peer, 0, 0, False, ENDED)
        tokens = 0 if stage == PRODUCING and self.role != "decode" else self.tokens
        return Reservation(self.role, self.worker, self.peer, tokens, self.kv, self.held, stage, self.source)


def demand_of(role: Role, task: Task, cached_tokens: int) -> tuple[int, int]:
    """The tokens and the KV to reserve."""
    prompt = task.prompt_tokens
    if role == "decode":
        return prompt + task.output_tokens, prompt + task.output_tokens
    if role == "encode":
        return task.image_tokens, 0
    return prompt - cached_tokens, prompt if role == "prefill" else prompt + task.output_tokens


def image_tokens(height: int, width: int) -> int:
    return -(-height // PATCH_PIXELS) * -(-width // PATCH_PIXELS)
