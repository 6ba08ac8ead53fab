"""The load that an attempt reserves on each of its workers. Reservations only shrink, so no release counts twice."""

from ...events.event import Value
from .worker_protocol import Role, RoomSource, Task

# The stages of a worker's part in an attempt: it was chosen, it has confirmed the assignment, it has its first token,
# and it has finished or failed. A stage never falls, so reports may arrive in any order.
OFFERED, ACCEPTED, PRODUCING, ENDED = range(4)

PATCH_PIXELS = 32
"""The side of the square patch of an image that counts as one token."""


class Reservation(Value):
    """One role of an attempt: the worker that was chosen, the load reserved on it, and how far it has come."""

    role: Role
    """The worker's role."""
    worker: str
    """The key of the worker's registration. A restarted worker has a new key, so it inherits no load."""
    peer: str
    """The peer id of the worker's node."""
    tokens: int = 0
    """The tokens that the worker still has to compute."""
    kv: int = 0
    """The tokens of KV that the worker holds."""
    held: bool = True
    """Whether the attempt still needs this worker."""
    stage: int = OFFERED
    """`OFFERED`, `ACCEPTED`, `PRODUCING` or `ENDED`."""
    source: RoomSource | None = None
    """Where the previous role's worker has its rooms. It is set only if the task is assigned to the workers."""

    def freed(self) -> "Reservation":
        """Return the reservation without its load. The stage stays, since the worker may still need a `Cancel`."""
        return (
            Reservation(self.role, self.worker, self.peer, 0, 0, False, self.stage, self.source) if self.held else self
        )

    def reached(self, stage: int) -> "Reservation":
        """Return the reservation at that stage, without the load that the stage frees. An earlier stage is ignored."""
        if stage <= self.stage:
            return self
        if stage == ENDED:
            return Reservation(self.role, self.worker, self.peer, 0, 0, False, ENDED)
        tokens = 0 if stage == PRODUCING and self.role != "decode" else self.tokens
        return Reservation(self.role, self.worker, self.peer, tokens, self.kv, self.held, stage, self.source)


def amounts_to_reserve(role: Role, task: Task, cached_tokens: int) -> tuple[int, int]:
    """Return the tokens to compute and the tokens of KV that a task reserves on a worker of this role."""
    prompt = task.prompt_tokens
    if role == "decode":
        return prompt + task.output_tokens, prompt + task.output_tokens
    if role == "encode":
        return task.image_tokens, 0
    return prompt - cached_tokens, prompt if role == "prefill" else prompt + task.output_tokens


def image_tokens(height: int, width: int) -> int:
    """Return the number of patches that cover an image."""
    return -(-height // PATCH_PIXELS) * -(-width // PATCH_PIXELS)
