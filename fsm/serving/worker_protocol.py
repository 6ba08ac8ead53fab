"""What a coordinator and its workers say to each other."""

from typing import Annotated, Literal, get_args

from msgspec import Meta

from ...events.event import Failure, Message, Value
from ..effects import Send
from ..table import Effect

Role = Literal["encode", "prefill", "decode", "union"]
ROLES: tuple[Role, ...] = get_args(Role)

Count = Annotated[int, Meta(ge=0, lt=2**53)]

TOMBSTONE_S = 600
MAX_TOMBSTONES = 20_000
TELL_OUTCOME_S = 600
"""How long either side keeps telling the other how an assignment or a request ended."""

NOT_REGISTERED = "not_registered"
WORKER_ERROR = "worker_error"


def assignment_key(attempt: str, role: Role) -> str:
    return f"{attempt}/{role}"


class Task(Value):
    """What a request asks for."""

    id: str = ""
    prompt_tokens: Count = 0
    output_tokens: Count = 0
    block_hashes: tuple[int, ...] = ()
    payload: bytes = b""
    image_tokens: Count = 0
    assign: bool = True
    """False if its router takes it to the workers itself."""
    payload_bytes: Count = 0
    """In a log, the length of a payload that was left out."""


class SendTask(Effect):
    """A message with a task, to be sent with the payload that the node keeps for that machine and key."""

    machine: str
    key: str
    send: Send


class Device(Value):
    """An accelerator of an endpoint."""

    id: int
    rank: int | None = None
    """Its global rank."""
    ip: str | None = None
    super_id: int | None = None


class RoomSource(Value):
    """What a receiver dials to reach a worker's rooms."""

    address: str
    group: int | None = None


class Endpoint(Value):
    """Who a worker is and where. None of it changes while the worker lives."""

    name: str
    role: Role
    instance: str
    source: RoomSource
    id: Count = 0
    headless: bool = False
    followers: Count = 0
    """How many headless endpoints its instance needs."""
    host: str | None = None
    port: int | None = None
    management_port: int | None = None
    max_requests: Count | None = None
    block_tokens: Count | None = None


class WorkerStatus(Value):
    """All that a worker says of itself, so that only the latest one has to arrive."""

    serial: int = 0
    started: bool = False
    paused: bool = False
    draining: bool = False
    trouble: str | None = None
    devices: tuple[Device, ...] = ()


class Register(Message):
    endpoint: Endpoint | None = None
    """None from a router."""
    replaces: str | None = None
    """The sender's registration before this one."""


class Welcome(Message):
    pass


class Update(Message):
    condition: WorkerStatus


class UpdateSeen(Message):
    serial: int


class MayLeave(Message):
    """To a draining worker: nothing is reserved on it any more."""


class Leave(Message):
    pass


class Dismiss(Message):
    failure: Failure


class Assign(Message):
    attempt: str
    """The attempt's key, from which those of its rooms follow."""
    role: Role
    worker: str
    task: Task
    source: RoomSource | None = None
    """The worker before this one."""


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
