"""A scenario: the cluster to simulate, and what goes wrong in it. Every key has a default."""

import difflib
import math
import os
import re
import tomllib
from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta, Struct

from ..fsm.cache.sizing import RankPool, Sizes
from ..fsm.request.ledger import KV_WEIGHTS
from ..fsm.request.policies import CACHE_CREDIT, CONTENTION, DISK_SHARE, HOST_SHARE
from ..transports.plugin import Fences
from .faults import Crash, DamageDisk, Fault, FaultPlan, Hang, Pause, Shutdown
from .inputs import InputError, read_lines
from .tiers import DISK_BYTES_PER_S, HOST_BYTES_PER_S

COORDINATOR = "coordinator"

_Count = Annotated[int, Meta(ge=1, le=100_000_000)]
_Amount = Annotated[float, Meta(ge=0, le=1e9)]
_Share = Annotated[float, Meta(ge=0, le=1)]


class _Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Model(_Table, frozen=True, kw_only=True):
    block_tokens: _Count = 512
    kv_bytes_per_token: _Count = 131_072

    @property
    def block_bytes(self) -> int:
        return self.block_tokens * self.kv_bytes_per_token


class Network(_Table, frozen=True, kw_only=True):
    gigabytes_per_second: Annotated[float, Meta(gt=0)] = 50
    latency_us: _Amount = 20
    fences: Fences = True
    drop: _Share = 0
    duplicate: _Share = 0
    delay: _Share = 0
    max_delay_s: Annotated[float, Meta(ge=0, le=1e6)] = 1


class Routing(_Table, frozen=True, kw_only=True):
    policy: Literal["round-robin", "least-load", "kv-affinity"] = "least-load"
    cache_credit: _Amount = CACHE_CREDIT
    host_share: _Share = HOST_SHARE
    disk_share: _Share = DISK_SHARE
    contention: _Amount = CONTENTION
    prefill_kv_weight: _Amount = KV_WEIGHTS["prefill"]
    decode_kv_weight: _Amount = KV_WEIGHTS["decode"]


class Timing(_Table, frozen=True, kw_only=True):
    step_ms: _Amount = 0
    prefill_token_ms: _Amount = 0
    sequence_ms: _Amount = 0
    context_token_ms: _Amount = 0


DEFAULT_TIMING = Timing(step_ms=8, prefill_token_ms=0.03, sequence_ms=0.05, context_token_ms=0.00004)
"""Guesses for an 8B model on one recent GPU. They were measured nowhere."""


class WorkerPool(_Table, frozen=True, kw_only=True):
    workers: Annotated[int, Meta(ge=1, le=10_000)] = 2
    blocks: Annotated[int, Meta(ge=1, le=10_000_000)] = 2000
    max_batch_tokens: _Count = 8192
    max_sequences: _Count = 256
    timing: Timing | None = None


class Cache(_Table, frozen=True, kw_only=True):
    """The slower tiers of each prefill worker."""

    host_gb: float | None = None
    host_blocks: int | None = None
    disk_gb: float | None = None
    disk_blocks: int | None = None
    host_gigabytes_per_second: Annotated[float, Meta(ge=0.001)] = HOST_BYTES_PER_S / 1e9
    disk_gigabytes_per_second: Annotated[float, Meta(ge=0.001)] = DISK_BYTES_PER_S / 1e9

    def sizes(self) -> Sizes:
        return Sizes(self.host_gb, self.host_blocks, self.disk_gb, self.disk_blocks)


class Scenario(_Table, frozen=True, kw_only=True):
    model: Model = Model()
    network: Network = Network()
    routing: Routing = Routing()
    prefill: WorkerPool = WorkerPool()
    decode: WorkerPool = WorkerPool()
    cache: Cache | None = None
    faults: tuple[Fault, ...] = ()

    def longest_step_s(self) -> float:
        """An upper bound."""
        return (
            max(
                timing.step_ms
                + timing.prefill_token_ms * pool.max_batch_tokens
                + timing.sequence_ms * pool.max_sequences
                + timing.context_token_ms * pool.blocks * self.model.block_tokens
                for pool in self.pools().values()
                for timing in [pool.timing or DEFAULT_TIMING]
            )
            / 1000
        )

    def pools(self) -> dict[Literal["prefill", "decode"], WorkerPool]:
        return {"prefill": self.prefill, "decode": self.decode}

    def worker_names(self) -> list[str]:
        return [f"{role}-{index}" for role, pool in self.pools().items() for index in range(pool.workers)]

    def fault_plan(self) -> FaultPlan:
        n = self.network
        return FaultPlan(
            drop=n.drop, duplicate=n.duplicate, delay=n.delay, max_delay_s=n.max_delay_s, faults=self.faults
        )


def read_scenario(path: str | os.PathLike[str]) -> Scenario:
    lines = list(read_lines(path))
    try:
        tables = tomllib.loads("".join(lines))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        line = re.search(r"at line (\d+)", str(error))
        raise InputError(path, int(line[1]) if line else None, f"not valid TOML: {error}") from None

    def refuse(where: list[str], cause: str) -> InputError:
        return InputError(path, _line_of(lines, where), cause)

    for pool in ("union", "encode"):
        if pool in tables:
            raise refuse([pool], f"[{pool}] pools cannot be simulated; use [prefill] and [decode]")
    for named, other in (("prefill", "decode"), ("decode", "prefill")):
        if named in tables and other not in tables:
            raise refuse([named], f"a file that names a pool has only those that it names, so add [{other}]")
    try:
        scenario = msgspec.convert(tables, Scenario)
    except msgspec.ValidationError as error:
        raise refuse(*_explain(str(error))) from None
    if (cache := scenario.cache) is not None:
        try:
            cache.sizes().plan([RankPool(scenario.prefill.blocks, scenario.model.block_bytes)])
        except ValueError as error:
            raise refuse(["cache", *re.findall(r"^(?:host|disk)_\w+", str(error))], f"[cache]: {error}") from None
    names = scenario.worker_names()
    for index, fault in enumerate(scenario.faults):
        if isinstance(fault, DamageDisk) and not (cache and (cache.disk_gb or cache.disk_blocks)):
            raise refuse(["faults", str(index), "kind"], "damage_disk needs a disk tier: set disk_gb in [cache]")
        for node in fault.nodes:
            where = ["faults", str(index), "nodes"]
            if node == COORDINATOR and isinstance(fault, Crash | Shutdown):
                raise refuse(where, "the coordinator cannot stop here: the simulated clients live in it")
            if node == COORDINATOR and isinstance(fault, Pause | Hang) and fault.for_s == math.inf:
                raise refuse(where, "a pause or hang of the coordinator needs for_s, or no request would ever end")
            if node != COORDINATOR and node not in names:
                raise refuse(where, f"there is no node {node!r}{_suggestion(node, [*names, COORDINATOR])}")
    return scenario


def _explain(error: str) -> tuple[list[str], str]:
    """The path that msgspec names, as keys, and the cause in a scenario's words."""
    cause, _, at = error.partition(" - at `$")
    where: list[str] = re.findall(r"\w+", at)
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", cause):
        schema = cast(dict[str, dict[str, Any]], msgspec.json.schema(Scenario)["$defs"])
        keys = sorted({key for table in schema.values() for key in table["properties"]} - {unknown[1]})
        own = sorted(schema.get("".join(where).title(), {}).get("properties", ()))
        where.append(unknown[1])
        return where, f"unknown key {'.'.join(where)}{_suggestion(unknown[1], own or keys)}"
    if where == ["routing", "policy"]:
        return where, 'routing.policy must be "round-robin", "least-load" or "kv-affinity"'
    return where, f"{'.'.join(where)}: {cause}"


def _suggestion(word: str, choices: list[str]) -> str:
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def _line_of(lines: list[str], where: list[str]) -> int | None:
    """TOML parsers keep no positions, so this follows the keys down the file."""
    line, previous = None, ""
    for key in where:
        word, first, skip = (previous, line or 1, int(key)) if key.isdigit() else (key, line or 1, 0)
        pattern = re.compile(rf"[^#]*(?<![\w-]){re.escape(word)}\W*[=.\]]")
        matches = [n for n, text in enumerate(lines, 1) if n >= first and pattern.match(text)]
        line, previous = (matches[skip] if skip < len(matches) else line), key
    return line
