"""The messages between a coordinator and its workers, and the values in them.

A remote router registers and leaves with the same messages as a worker.
"""

from typing import Annotated, Literal, get_args

from msgspec import Meta

from ...events.event import Failure, Message, Value
from .. import Effect, Send

Role = Literal["encode", "prefill", "decode", "union"]
"""What a worker does for a request.

`"encode"` turns images into embeddings, `"prefill"` computes the prompt's KV, and `"decode"` generates the output from
that KV. `"union"` does all of the work on one engine.
"""
ROLES: tuple[Role, ...] = get_args(Role)

Disaggregate = bool | Literal["auto"]
Count = Annotated[int, Meta(ge=0, lt=2**53)]

TOMBSTONE_S = 600
MAX_TOMBSTONES = 20_000
NOTIFY_OUTCOME_S = 600
"""How long either side keeps re-sending the outcome of an assignment, an attempt or a request."""

NOT_REGISTERED = "not_registered"
WORKER_ERROR = "worker_error"


def assignment_key(attempt: str, role: Role) -> str:
    return f"{attempt}/{role}"


class Task(Value):
    """What a request asks for, as it was given to `submit`. A routing policy gets it as `Demand.task`."""

    id: str = ""
    """The request's id, as text."""
    prompt_tokens: Count = 0
    """The length of the prompt."""
    output_tokens: Count = 0
    """The number of tokens that the request asks to generate."""
    block_hashes: tuple[int, ...] = ()
    """The chained hash of each full block of the prompt, or empty if none were given."""
    payload: bytes = b""
    """The caller's own bytes, which are passed on to the workers."""
    image_tokens: Count = 0
    """The number of patches of 32 by 32 pixels that cover the request's images."""
    assign: bool = True
    """Internal: whether the workers get assignments. If false, the router takes the request to them itself."""
    payload_bytes: Count = 0
    """Internal: the length of a payload that was left out, as it is in logs and entities."""
    model: str = ""
    """The model that the workers must serve, or empty if any will do."""
    workers: tuple[str, ...] = ()
    """The names of the only workers that may serve the request, or empty if all may."""
    disaggregate: Disaggregate = True
    """Whether prefill and decode are on different workers where possible, or with `"auto"`, where that pays."""
    priority: int = 0
    """The request's place in the queue. A lower number is served first."""
    max_wait_s: float | None = None
    """How long the request may wait under overload, or None if only `queue_timeout` limits that."""
    aliases: tuple[str, ...] = ()
    """More ids by which `story` finds the request."""
    resumable: bool = False
    """Whether the answer may be continued on other workers if it is cut off."""
    resumed_tokens: Count = 0
    """How many tokens of the answer the client already has. They count in `prompt_tokens`."""
    resumptions: Count = 0
    """Internal: how often in a row the answer has been resumed at this token. It is 0 unless this is a continuation."""
    avoid: str = ""
    """Internal: the name of the worker on which the answer was cut off."""


class SendTask(Effect):
    """Sends a message that has a task, after restoring the payload that the node keeps for that machine and key."""

    machine: str
    key: str
    send: Send


class Device(Value):
    """An accelerator of a worker. The library only passes it on to `WorkerInfo.devices`."""

    id: int
    """The device's number, which is unique within its worker."""
    rank: int | None = None
    """The device's global rank, if known."""
    ip: str | None = None
    """The device's own IP address, if it has one."""
    super_id: int | None = None
    """A further id of the device, for hardware that has one."""


class RoomSource(Value):
    """Where a receiver finds a worker's rooms."""

    address: str
    """The receiver's `source` argument."""
    group: int | None = None
    """The receiver's `source_group` argument: a data-parallel group, if the worker's node has several."""


class Endpoint(Value):
    """A worker's identity and address. None of it changes while the worker lives.

    The library connects to none of `host`, `port` and `management_port`. They are for routers.
    """

    name: str
    """The worker's name.

    It is `instance`, or `INSTANCE:ID` if the node has several ranks or `endpoint_id` was given.
    """
    role: Role
    """The worker's role."""
    instance: str
    """The name of the group of workers that this one belongs to. By default it is the node's name."""
    source: RoomSource
    """Internal: where a receiver finds the worker's rooms."""
    id: Count = 0
    """The worker's number within its instance. By default it is the node's rank."""
    headless: bool = False
    """Whether the worker is a follower, which takes no requests itself."""
    followers: Count = 0
    """How many headless endpoints of the instance must be normal for the other endpoints to get work."""
    host: str | None = None
    """The host at which the worker's engine serves. By default it is the node's host."""
    port: int | None = None
    """The port at which the engine takes requests, if one was given."""
    management_port: int | None = None
    """The engine's management port, if one was given."""
    max_requests: Count | None = None
    """The most requests that the worker gets at once, or None for no limit."""
    block_tokens: Count | None = None
    """The tokens in one block of the worker's prefix cache, if given. Cache reports need it."""
    replica: Count | None = None
    """Which of the data-parallel engines behind `port` this worker is, if one was given."""
    models: tuple[str, ...] = ()
    """The names under which the worker serves its model, or empty if it takes requests for any."""
    kv_format: str | None = None
    """A label that is equal for workers which can exchange KV, if one was given."""
    can_prefill: bool = False
    """Whether this decode worker also takes requests without a prefill worker, and computes their prompts itself."""


class WorkerStatus(Value):
    """All that a worker reports about itself. It is complete, so only the latest one has to arrive."""

    serial: int = 0
    """A number that rises with each change."""
    started: bool = False
    """Whether the engine is ready for work."""
    paused: bool = False
    """Whether the worker wants no new requests for now."""
    draining: bool = False
    """Whether the worker wants to finish its work and leave."""
    trouble: str | None = None
    """Why the worker considers itself unhealthy, if it does."""
    devices: tuple[Device, ...] = ()
    """The worker's accelerators."""


class Register(Message, omit_defaults=True):
    """From a worker or a remote router: asks to be registered."""

    endpoint: Endpoint | None = None
    """The worker's endpoint, or None from a router."""
    replaces: str | None = None
    """The key of the sender's previous registration, if it had one."""


class Welcome(Message, omit_defaults=True):
    """From the coordinator: accepts a `Register`."""


class Update(Message, omit_defaults=True):
    """From a worker: reports its status."""

    condition: WorkerStatus
    """The whole status."""


class UpdateSeen(Message, omit_defaults=True):
    """From the coordinator: acknowledges an `Update`."""

    serial: int
    """The serial of the status in that `Update`."""


class MayLeave(Message, omit_defaults=True):
    """To a draining worker: nothing is reserved on it any more."""


class Leave(Message, omit_defaults=True):
    """From a worker or a remote router: ends its registration."""


class Dismiss(Message, omit_defaults=True):
    """From the coordinator: the registration has ended. It also answers `Leave`."""

    failure: Failure
    """Why it ended."""


class Assign(Message, omit_defaults=True):
    """From the coordinator: gives a worker its part in an attempt."""

    attempt: str
    """The attempt's key, from which the ids of its rooms follow."""
    role: Role
    """The worker's role in the attempt."""
    worker: str
    """The key of the registration that was chosen."""
    task: Task
    """What the request asks for."""
    source: RoomSource | None = None
    """Where the previous role's worker has its rooms, if there is such a role."""


class Cancel(Message, omit_defaults=True):
    """From the coordinator: the attempt has ended, so the worker should stop its part."""

    attempt: str
    """The attempt's key."""
    role: Role
    """The worker's role in the attempt."""
    failure: Failure
    """The failure that the assignment is to end with."""


class Report(Message, omit_defaults=True):
    """From a worker: how far its part in an attempt has come."""

    role: Role
    """The worker's role in the attempt."""


class Accepted(Report):
    """From a worker: it has the assignment.

    It is sent only in answer to a repeated `Assign`. Usually a later report comes first, and confirms the same.
    """


class Producing(Report):
    """From a worker: its engine has produced the first token."""


class Finished(Report):
    """From a worker: it has finished its part."""

    result: bytes = b""
    """What the worker returns. The last worker's result is the request's result."""


class GaveUp(Report):
    """From a worker: its part has failed."""

    failure: Failure
    """The cause."""
    retry: bool = True
    """Whether the request may be tried again."""


class Noted(Message, omit_defaults=True):
    """From the coordinator: acknowledges a worker's report."""

    outcome: bool = False
    """True if it acknowledges `Finished` or `GaveUp`, and false if only `Producing`."""
