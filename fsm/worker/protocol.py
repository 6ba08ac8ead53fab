"""What a coordinator and its workers say to each other."""

from typing import Literal, get_args

from ...events.event import Failure, Message, Value

Role = Literal["prefill", "decode"]
ROLES: tuple[Role, ...] = get_args(Role)

TOMBSTONE_S = 600
MAX_TOMBSTONES = 20_000
TELL_OUTCOME_S = 600
"""How long either side keeps telling the other how an assignment ended."""

NOT_REGISTERED = "not_registered"


def assignment_key(attempt: str, role: Role) -> str:
    return f"{attempt}/{role}"


class Task(Value):
    """What a request asks for."""

    prompt_tokens: int = 0
    output_tokens: int = 0
    block_hashes: tuple[int, ...] = ()
    payload: bytes = b""


class Register(Message):
    role: Role
    replaces: str | None = None
    """This worker's registration before this one."""


class Welcome(Message):
    pass


class Leave(Message):
    pass


class Dismiss(Message):
    failure: Failure


class Assign(Message):
    request: str
    attempt: str
    """The attempt's key, which is also the key of its room."""
    role: Role
    worker: str
    task: Task
    source: str
    """The peer that sends the KV."""


class Cancel(Message):
    attempt: str
    role: Role
    failure: Failure


class Accepted(Message):
    """Sent only in answer to a repeated Assign: mostly a later report comes first and says as much."""

    role: Role


class Producing(Message):
    role: Role


class Finished(Message):
    role: Role
    result: bytes = b""


class GaveUp(Message):
    role: Role
    failure: Failure
    retry: bool = True


class Noted(Message):
    """Acknowledges Producing, or with `outcome`, Finished or GaveUp."""

    outcome: bool = False
