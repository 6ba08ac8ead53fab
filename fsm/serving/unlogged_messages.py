"""Messages that, like heartbeats, are not records. The choices and changes that they lead to are."""

from typing import Literal

from ...events.event import Message, Value
from ...events.tiers import Tier
from .worker_protocol import Device, Endpoint, Role

COORDINATOR_KEY = "coordinator"
"""The key under which a coordinator takes hints. A worker or a router takes them under its id."""


class WorkerInfo(Value):
    """A registered worker, as its coordinator sees it."""

    name: str
    role: Role
    state: str
    serving: bool
    """Whether it gets work: it is normal and not headless, has all its followers, and is the newest of its name."""
    reason: str | None
    """Why not, where `state` does not say it all."""
    tokens: int
    """Tokens still to compute, over its open reservations."""
    kv: int
    """Tokens of KV that those hold."""
    requests: int
    score: float
    devices: tuple[Device, ...]
    endpoint: Endpoint


class Probe(Message):
    """To a worker or a router. If that registration has ended, its node answers with `Leave`."""

    machine: Literal["worker", "router"]
    registration: str
    beat: int
    superseded_by: str = ""
    """The peer of a newer worker with the same name, which gets the work."""


class Pulse(Message):
    """Answers a probe."""

    worker: str
    beat: int
    steps: int
    """Rises whenever its engine gets anywhere."""
    waiting: bool
    """It has assignments, and each of them waits for another worker."""
    deaf: bool
    """Its engine has changes to read, and has not."""
    cache_serial: int


class CacheWanted(Message):
    """Asks for all that a worker has cached, and for each change from then on."""

    worker: str
    known: int
    """The serial of the latest news that has arrived."""


class CacheNews(Message):
    worker: str
    serial: int
    stored: tuple[int, ...] = ()
    evicted: tuple[int, ...] = ()
    whole: bool = False
    """All that was said before, of any tier, is void."""
    tier: Tier = "device"


class ListWorkers(Message):
    router: str
    serial: int


class WorkerList(Message):
    serial: int
    workers: tuple[WorkerInfo, ...]


UNLOGGED_MESSAGES = (Probe, Pulse, CacheWanted, CacheNews, ListWorkers, WorkerList)
