"""Knows the engines behind the coordinator's workers, and which of them have which models."""

import asyncio
import logging
import time
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import msgspec

from ..runtime import Coordinator, Endpoint, Node, Router, WorkerInfo
from .engine import Engine
from .engine_client import EngineClient
from .errors import HttpError
from .options import WAIT_FOR_COORDINATOR_S, Address, Options
from .sidecar import Sidecar

_LIST_EVERY_S, _LIST_TIMEOUT_S = 0.25, 5
_LOAD_FIELDS = ("tokens", "kv", "requests", "score")
_FORGET_AFTER_S = 600
"""How long the models of an engine that has left stay known, so that their requests get 503 and not 404."""

_logger = logging.getLogger("kvratchet.gateway")


class Target(NamedTuple):
    """Where the requests for one model or adapter may go."""

    name: str
    model: str | None
    """The `model` to submit them with."""
    workers: tuple[str, ...] | None
    """The `workers` to submit them with. It is None if `model` says enough."""
    engines: list[Engine]
    is_adapter: bool
    turns: Iterator[int]

    def engines_in_turn(self) -> list[Engine]:
        """Return up to three of the engines that are well, beginning with another one at each call."""
        well, first = [engine for engine in self.engines if engine.trouble is None], next(self.turns)
        return [well[turn % len(well)] for turn in range(first, first + min(3, len(well)))]


class Fleet:
    """Every engine that was given by its URL, or has registered itself. No call waits for an engine."""

    def __init__(self, node: Node, submitter: Coordinator | Router, coordinator: str, options: Options) -> None:
        self.workers: list[WorkerInfo] = []
        """The coordinator's latest list."""
        self.has_coordinator = False
        self._ready_until = 0.0
        """During an outage of the coordinator, when the gateway stops being ready."""
        self._submitter, self._client = submitter, EngineClient(options.engine_api_key)
        self._engines: dict[Address, Engine] = {}
        self._listed_at: dict[Engine, float] = {}
        self._tasks: dict[Engine | Sidecar, asyncio.Task[None]] = {}
        self._targets: dict[str | None, Target] = {}
        self._statuses: dict[str, str] = {}
        self._sidecars = {
            engine: Sidecar(node, coordinator, engine, role, options)
            for engine, role in zip(map(self._engine_at, options.engines), options.engines.values(), strict=True)
        }
        self._tasks |= {sidecar: asyncio.create_task(sidecar.watch()) for sidecar in self._sidecars.values()}

    def engine_of(self, worker: Endpoint) -> Engine:
        return self._engine_at(Address(worker.host or "", worker.port or 0))

    def model_of(self, worker: Endpoint) -> str:
        """Return the name of a worker's base model, or "" if it is not known. Any thread may call this."""
        engine = self._engines.get(Address(worker.host or "", worker.port or 0))
        return (engine and engine.model) or ""

    def engine_tagged(self, tag: str) -> Engine | None:
        return next((engine for engine in self._engines.values() if engine.tag == tag), None)

    def workers_of(self, engine: Engine) -> tuple[str, ...]:
        return tuple({w.name: None for w in self.workers if (w.endpoint.host, w.endpoint.port) == engine.address})

    def cards(self) -> list[dict[str, Any]]:
        return list({name: card for engine in self._engines.values() for name, card in engine.cards.items()}.values())

    def distinct_workers(self) -> list[WorkerInfo]:
        """Return each worker once, with the load of all its registrations. Any thread may call this.

        Every gateway registers the engines that it was given by URL, and only the newest registration is serving.
        """
        distinct: dict[tuple[object, ...], WorkerInfo] = {}
        for worker in self.workers:
            key = worker.name, worker.role, worker.endpoint.host, worker.endpoint.port
            if other := distinct.get(key):
                load = {field: getattr(worker, field) + getattr(other, field) for field in _LOAD_FIELDS}
                worker = msgspec.structs.replace(other if other.serving else worker, **load)
            distinct[key] = worker
        return list(distinct.values())

    def describe_workers(self) -> list[dict[str, Any]]:
        """Return the coordinator's workers as JSON values, and the engines that have yet to become workers."""
        missing = [sidecar for sidecar in self._sidecars.values() if not sidecar.workers]
        return msgspec.to_builtins(self.distinct_workers()) + [
            {"name": s.engine.name, "role": s.role, "state": "unregistered", "serving": False, "reason": s.trouble}
            for s in missing
        ]

    def can_serve(self, model: str | None = None) -> bool:
        """Return whether some engine can answer requests, for that base model if one is given."""
        serving = [w.endpoint for w in self.workers if w.serving and self.engine_of(w.endpoint).model is not None]
        endpoints = [each for each in serving if model is None or not each.models or model in each.models]
        roles = {"union" if each.can_prefill else each.role for each in endpoints}
        return self.has_coordinator and ("union" in roles or {"prefill", "decode"} <= roles)

    def is_ready(self) -> bool:
        """Return whether some model can be served, or could until a coordinator that may yet return fell silent.

        All gateways lose their coordinator at once, so a load balancer would be left with none. The grace also covers
        the time in which workers register with a coordinator that has restarted.
        """
        return self.can_serve() or time.monotonic() < self._ready_until

    def needs_prefill(self, target: Target) -> bool:
        """Return whether all of a target's engines are known to serve requests only as pairs of prefill and decode."""
        workers = [w.endpoint for w in self.workers if self.engine_of(w.endpoint) in target.engines]
        is_all = {self.engine_of(worker) for worker in workers} == set(target.engines)
        return (
            is_all
            and not any(w.role == "union" or w.can_prefill for w in workers)
            and "decode" in {w.role for w in workers}
        )

    def target(self, name: str | None) -> Target:
        """Return where a request for that model may go. Without a name, there must be only one base model."""
        return self._targets.get(name) or self._targets.setdefault(name, self._find_target(name))

    async def watch(self) -> None:
        """Follow the coordinator's list of workers, until this is cancelled."""
        while True:
            asked_at = time.monotonic()
            try:
                self._update(await self._submitter.workers_async(_LIST_TIMEOUT_S))
                if self._ready_until and self.can_serve():
                    self._ready_until = 0.0
            except TimeoutError:
                if self.can_serve():
                    self._ready_until = asked_at + WAIT_FOR_COORDINATOR_S
                self.has_coordinator = False
                self._log_changes({**self._statuses, "the coordinator": "not answering"})
            for task in self._tasks.values():
                if task.done():
                    task.result()  # A watcher never ends by itself, and the gateway must not go on without one.
            await asyncio.sleep(_LIST_EVERY_S)

    def drain_workers(self) -> None:
        """Drain the workers that this gateway has registered. Other gateways may have requests on them."""
        for sidecar in self._sidecars.values():
            for worker in sidecar.workers:
                worker.drain()

    def has_drained(self) -> bool:
        workers = (worker for sidecar in self._sidecars.values() for worker in sidecar.workers)
        return not self.has_coordinator or all(worker.stopped for worker in workers)

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        for address in self._engines:
            self._client.close(address)

    def _engine_at(self, address: Address) -> Engine:
        if (engine := self._engines.get(address)) is None:
            engine = self._engines[address] = Engine(self._client, address)
            engine.on_change = partial(self._engine_changed, engine)
            self._listed_at[engine] = time.monotonic()
            self._tasks[engine] = asyncio.create_task(engine.watch())
        return engine

    def _engine_changed(self, engine: Engine) -> None:
        self._targets.clear()
        if sidecar := self._sidecars.get(engine):
            sidecar.engine_changed()

    def _update(self, workers: list[WorkerInfo]) -> None:
        workers, now = [w for w in workers if w.endpoint.port and not w.endpoint.headless], time.monotonic()
        endpoints = {worker.endpoint for worker in workers}
        if endpoints != {worker.endpoint for worker in self.workers}:
            self._targets.clear()
        self.workers, self.has_coordinator = workers, True
        for worker in workers:
            self.engine_of(worker.endpoint).registered_model = next(iter(worker.endpoint.models), None)
        self._listed_at |= dict.fromkeys([*map(self.engine_of, endpoints), *self._sidecars], now)
        for engine in [engine for engine, listed_at in self._listed_at.items() if now - listed_at > _FORGET_AFTER_S]:
            self._tasks.pop(engine).cancel()
            self._client.close(engine.address)
            del self._listed_at[engine], self._engines[engine.address]
            self._targets.clear()
        # A dead incarnation is listed until it is retired. Sorting lets its serving successor take the name.
        in_order = sorted(self.describe_workers(), key=lambda worker: worker["serving"])
        self._log_changes({f"{w['name']} ({w['role']})": _status_of(w) for w in in_order})

    def _log_changes(self, statuses: dict[str, str]) -> None:
        for name in self._statuses | statuses:
            if self._statuses.get(name) != statuses.get(name):
                _logger.info("%s is %s", name, statuses.get(name, "back" if name == "the coordinator" else "gone"))
        self._statuses = statuses

    def _find_target(self, name: str | None) -> Target:
        known = [engine for engine in self._engines.values() if engine.model is not None]
        if name is None and len(models := {engine.model for engine in known}) > 1:
            raise HttpError(400, f"name a model, since there are {len(models)}; /v1/models lists them")
        name = name or (known[0].model if known else None)
        having = [engine for engine in known if name in engine.cards]
        if name is None or not having:
            if known and all(sidecar.engine.model for sidecar in self._sidecars.values()):
                raise HttpError(404, "that model does not exist; /v1/models lists those that do")
            raise HttpError(503, "no engine of that model is up")
        bases, is_adapter = {engine.registered_model or engine.model for engine in having}, name in having[0].adapters
        model = bases.pop() if len(bases) == 1 else None
        of_model = [w.endpoint for w in self.workers if not (model and w.endpoint.models) or model in w.endpoint.models]
        # A worker that has only just registered is taken to have the base model that it has named.
        able = [w for w in of_model if (e := self.engine_of(w)) in having or (w.models and not (e.model or is_adapter))]
        only = tuple({worker.name: None for worker in able})
        if len(only) == len({each.name for each in of_model}):
            only = None
        elif not only:
            raise HttpError(503, "no engine of that model is up")
        return Target(name, model, only, having, is_adapter, count())


def _status_of(worker: dict[str, Any]) -> str:
    return worker["state"] + (f": {worker['reason']}" if worker["reason"] else "")
