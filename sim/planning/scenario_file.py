"""Reads a scenario from TOML, and reports each mistake with its line."""

import math
import re
import tomllib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, cast

import msgspec
from msgspec import inspect
from msgspec.structs import replace

from ...events.errors import KvratchetError
from ...fsm.cache.sizing import RankPool
from ...fsm.serving.worker_protocol import ROLES
from ..estimates.checkpoint import locate_config, read_checkpoint
from ..estimates.constants import read_fit
from ..estimates.gpus import gpu_name
from ..faults import Crash, DamageDisk, Hang, HoldGil, Pause, Shutdown
from ..inputs import File, InputError, read_settings, suggestion
from .estimating import Estimator
from .scenario import COORDINATOR, MAX_TOTAL_WORKERS, Scenario

_NEEDS_CONFIG = 'it needs config = "config.json" in [model]'
_BY_HAND = "To simulate it anyway, give kv_bytes_per_token in [model], and blocks and timing in each pool"

Keys = list[str | int]
"""The path of keys and array indexes from the top of the file to a value."""


class _ScenarioError(KvratchetError):
    """A mistake in a scenario, with the keys that lead to it. `read_scenario` turns it into an `InputError`."""

    def __init__(self, where: Keys, cause: str) -> None:
        self.where, self.cause = where, cause


def read_scenario(path: File) -> Scenario:
    """Read a scenario: a TOML file that describes a cluster and its faults.

    Every key has a default. If the file gives a model's `config` and a pool's `gpu`, then whichever of
    `kv_bytes_per_token`, `blocks` and `timing` it leaves out are estimated from them.

    Args:
        path: The file, of at most 16,000,000 characters.

    Returns:
        The scenario, for `simulate` and `sweep`.

    Raises:
        InputError: The file or the model's config cannot be read, or has a mistake. The message gives the line and, for
            an unknown key, the nearest valid one. All pools together may have 100,000 workers and 2,000,000,000 blocks.
    """
    text = read_settings(path)
    try:
        tables = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        line = re.search(r"at line (\d+)", str(error))
        raise InputError(path, int(line[1]) if line else None, f"not valid TOML: {error}") from None
    try:
        scenario = _convert(tables)
        if scenario.total_workers() > MAX_TOTAL_WORKERS:  # Checked first, as the next steps list every worker.
            raise _ScenarioError([], str(scenario.size_error()))
        scenario = _with_hardware(scenario, tables, Path(path).parent)
        for where, cause in _contradictions(scenario):
            raise _ScenarioError(where, cause)
    except _ScenarioError as mistake:
        raise InputError(path, _line_of(text.split("\n"), mistake.where), mistake.cause) from None
    return scenario


def pool_tables(tables: dict[str, Any]) -> Iterator[tuple[Keys, dict[str, Any]]]:
    """Yield the keys and the TOML table of each pool, in the order of `Scenario.groups`."""
    for role in filter(tables.__contains__, ROLES):
        if isinstance(pools := tables[role], list):
            yield from (([role, index], pool) for index, pool in enumerate(cast(list[Any], pools)))
        else:
            yield [role], pools


def _convert(tables: dict[str, Any]) -> Scenario:
    """Convert parsed TOML to a scenario. A validation error is reworded, with a suggestion where possible."""
    try:
        return msgspec.convert(tables, Scenario, strict=False)  # Not strict, so that 4.0 is read as 4.
    except msgspec.ValidationError as error:
        cause, _, at = str(error).partition(" - at `$")
    where: Keys = [int(key) if key.isdigit() else key for key in re.findall(r"\w+", at)]
    name, expected = ".".join(map(str, where)), list(_types_at(where))
    structs = [kind for kind in expected if isinstance(kind, inspect.StructType)]
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.DOTALL):
        keys = sorted({field.name for struct in structs for field in struct.fields} - {unknown[1]})
        advice = suggestion(unknown[1], keys) or f"; here there is {', '.join(keys)}"
        raise _ScenarioError([*where, unknown[1]], f"unknown key {f'{name}.' * bool(name)}{unknown[1]}{advice}")
    choices = [str(value) for kind in expected if isinstance(kind, inspect.LiteralType) for value in kind.values]
    if where[-1:] == ["kind"]:
        choices = [str(kind.tag) for kind in _types_at(where[:-1]) if isinstance(kind, inspect.StructType)]
    if choices and (given := re.search(r"value '(.*)'", cause)):
        cause += suggestion(given[1], choices) or f"; there is {', '.join(choices)}"
    if where == ["faults"]:
        cause += "; begin each fault with [[faults]]"
    raise _ScenarioError(where, f"{name}: {cause}")


def _types_at(where: Keys, kind: inspect.Type | None = None) -> Iterator[inspect.Type]:
    """Yield each type that a scenario allows at those keys."""
    kind = kind or inspect.type_info(Scenario)
    if isinstance(kind, inspect.UnionType):
        for each in kind.types:
            yield from _types_at(where, each)
    elif not where:
        yield kind
    elif isinstance(kind, inspect.VarTupleType) and isinstance(where[0], int):
        yield from _types_at(where[1:], kind.item_type)
    elif isinstance(kind, inspect.StructType):
        for field in kind.fields:
            yield from _types_at(where[1:], field.type) if field.name == where[0] else ()


def _with_hardware(scenario: Scenario, tables: dict[str, Any], folder: Path) -> Scenario:
    """Fill in the values that the file leaves out and that the model's config and the GPUs imply."""
    model, groups = scenario.model, scenario.groups()
    with _mistake_at("model", "config"):
        config = None if model.config is None else locate_config(model.config, folder)

    @cache
    def estimator() -> Estimator:
        """Read the config. That waits until it is needed, so that any model works if all its values are given."""
        assert config is not None
        fit = read_fit(model.constants and folder / Path(model.constants).expanduser())
        try:
            return Estimator(read_checkpoint(config, model.weights), fit)
        except InputError as error:
            raise InputError(config, None, f"{error.args[-1]}. {_BY_HAND}") from None

    if config is not None and "kv_bytes_per_token" not in tables["model"]:
        given = {key: getattr(model, key) for key in tables["model"]}
        scenario = replace(scenario, model=(model := replace(estimator().with_kv_sizes(model), **given)))
    for index, (where, table) in enumerate(pool_tables(tables)):
        role, pool = group = groups[index]
        if pool.gpu is None:
            continue
        with _mistake_at(*where, "gpu"):
            if config is None or role == "encode":
                raise ValueError(f"gpu: {'an encoder has no estimate' if config else _NEEDS_CONFIG}")
            if isinstance(pool.gpu, str):
                gpu_name(pool.gpu)
            blocks = pool.blocks if "blocks" in table else estimator().blocks(group, model)
            groups[index] = group.changed(blocks=blocks, timing=pool.timing or estimator().timing(group, model))
    return scenario if groups == scenario.groups() else replace(scenario.with_groups(groups), faults=scenario.faults)


@contextmanager
def _mistake_at(*where: str | int) -> Generator[None]:
    """Turn a `ValueError` in the block into a mistake at those keys, unless it names a file of its own."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise _ScenarioError(list(where), str(error)) from None


def _contradictions(scenario: Scenario) -> Iterator[tuple[Keys, str]]:
    """Yield the keys and the cause of each mistake that involves more than one value."""
    groups, cache, names = scenario.groups(), scenario.cache, scenario.workers()
    roles = {group.role for group in groups}
    for named, other in (("prefill", "decode"), ("decode", "prefill"), ("encode", "prefill")):
        if named in roles and other not in roles:
            yield [named], f"a file that names a pool has only those that it names, so add [{other}]"
    if cache is not None:
        try:
            cache.sizes().plan([RankPool(groups[0].pool.blocks, scenario.model.block_bytes)])
        except ValueError as error:
            yield ["cache", *re.findall(r"^(?:host|disk)_\w+", str(error))], f"[cache]: {error}"
    if cause := scenario.size_error():
        yield ["cache"] * (cache is not None), cause
    for index, fault in enumerate(scenario.faults):
        if isinstance(fault, DamageDisk) and not (cache and (cache.disk_gb or cache.disk_blocks)):
            yield ["faults", index, "kind"], "damage_disk needs a disk tier: set disk_gb in [cache]"
        for node in fault.nodes:
            where: Keys = ["faults", index, "nodes"]
            if node == COORDINATOR and isinstance(fault, Crash | Shutdown):
                yield where, "the coordinator cannot stop here: the simulated clients live in it"
            if node == COORDINATOR and isinstance(fault, Pause | HoldGil | Hang) and fault.for_s == math.inf:
                yield where, "a pause or hang of the coordinator needs for_s, or no request would ever end"
            if node != COORDINATOR and node not in names:
                yield where, f"there is no node {node!r}{suggestion(node, [*names, COORDINATOR])}"


def _line_of(lines: list[str], where: Keys) -> int | None:
    """Return the line of the value at those keys. TOML parsers keep no positions, so this searches the text."""
    line, previous = None, ""
    for key in where:
        # An array's entry is found by counting its [[headers]], skipping those of nested tables.
        word, follows, skip = (previous, r"\]\]", key) if isinstance(key, int) else (key, r"[=.\]]", 0)
        pattern = re.compile(rf"[^#]*(?<![\w-]){re.escape(word)}\W*{follows}")
        matches = [n for n, text in enumerate(lines, 1) if n >= (line or 1) and pattern.match(text)]
        line, previous = (matches[skip] if skip < len(matches) else line), word
    return line
