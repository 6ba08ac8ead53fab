"""Serving messages that, like heartbeats, are not logged. The choices and changes that they lead to are logged."""

from typing import Literal

from ...events.event import Message, Value
from ...events.tiers import Tier
from .worker_protocol import Device, Endpoint, Role

COORDINATOR_KEY = "coordinator"
"""The key to which these messages are addressed on a coordinator. A worker or a router uses its own id."""


class WorkerInfo(Value):
    """A registered worker as its coordinator sees it. `workers()` on a coordinator or a router returns these."""

    name: str
    """The worker's name, which is `endpoint.name`."""
    role: Role
    """The worker's role."""
    state: str
    """One of `initial`, `wait2start`, `normal`, `paused`, `abnormal` and `draining`."""
    serving: bool
    """Whether the worker gets requests.

    It must be normal and not headless, have all its followers, and be the newest worker of its name and role.
    """
    reason: str | None
    """Why the worker is not serving, or None if it is serving or `state` is explanation enough."""
    tokens: int
    """The tokens that the worker still has to compute, summed over its open reservations."""
    kv: int
    """The tokens of KV that the worker's open reservations hold."""
    requests: int
    """The number of attempts that hold a reservation on the worker."""
    score: float
    """The worker's load: `tokens`, plus `kv` times the coordinator's `kv_weights` entry for its role."""
    devices: tuple[Device, ...]
    """The accelerators that the worker has reported."""
    endpoint: Endpoint
    """The worker's identity and address."""


class Probe(Message, omit_defaults=True):
    """From the coordinator: asks a worker for a `Pulse`.

    Routers get probes too. If the registration has ended, the node of the worker or router answers with `Leave`.
    """

    machine: Literal["worker", "router"]
    """The coordinator's machine that has the registration."""
    registration: str
    """The registration's key."""
    beat: int
    """The coordinator's count of heartbeats."""
    superseded_by: str = ""
    """The peer id of a newer worker with the same name, which gets the work, or empty."""


class Pulse(Message, omit_defaults=True):
    """From a worker: answers a `Probe`."""

    worker: str
    """The key of the worker's registration."""
    beat: int
    """The probe's `beat`."""
    steps: int
    """A count that rises whenever the engine makes progress."""
    waiting: bool
    """Whether the worker has assignments, and each of them waits for another worker."""
    deaf: bool
    """Whether the engine has changes to read and has not read them."""
    cache_serial: int
    """The serial of the worker's latest cache report, which reveals a lost report."""


class CacheWanted(Message, omit_defaults=True):
    """From the coordinator: asks for all that a worker has cached, and for each change from then on."""

    worker: str
    """The key of the worker's registration."""
    known: int
    """The serial of the latest cache report that has arrived."""


class CacheNews(Message, omit_defaults=True):
    """From a worker: reports changes in one tier of its prefix cache."""

    worker: str
    """The key of the worker's registration."""
    serial: int
    """The report's number. A gap shows that a report was lost."""
    stored: tuple[int, ...] = ()
    """The hashes of the blocks that entered the tier."""
    evicted: tuple[int, ...] = ()
    """The hashes of the blocks that left the tier."""
    whole: bool = False
    """Whether this report replaces all earlier reports, of every tier."""
    tier: Tier = "device"
    """The tier that changed."""
    estimated_blocks: int = 0
    """In a whole report, how many blocks of the latest prompts the coordinator is to take as cached, beside these."""


class ListWorkers(Message, omit_defaults=True):
    """From a remote router: asks for the registered workers."""

    router: str
    """The router's id."""
    serial: int
    """A number that the answer repeats."""


class WorkerList(Message, omit_defaults=True):
    """To a remote router: answers `ListWorkers`."""

    serial: int
    """The serial of the `ListWorkers`."""
    workers: tuple[WorkerInfo, ...]
    """The registered workers."""


UNLOGGED_MESSAGES = (Probe, Pulse, CacheWanted, CacheNews, ListWorkers, WorkerList)
