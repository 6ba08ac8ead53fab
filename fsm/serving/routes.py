"""The ways in which the serving workers can serve a task: which roles in turn, and which workers for each."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from .worker_protocol import Disaggregate, Endpoint, Role, Task

Path = tuple[Role, ...]
"""The roles that serve a request, in order."""
Route = Mapping[Role, Collection[str]]
"""For each role of a path, in order, the keys of the workers that can fill it."""

WITH_ENCODE: Path = ("encode", "prefill", "decode")
SPLIT: Path = ("prefill", "decode")
UNION: Path = ("union",)


class Needs(NamedTuple):
    """All of a task that decides which workers can serve it."""

    model: str
    workers: tuple[str, ...]
    has_images: bool
    disaggregate: Disaggregate
    is_short: bool
    """Whether the prompt is so short that moving its KV would not pay."""


def needs_of(task: Task, local_prefill_tokens: int) -> Needs:
    is_short = not task.image_tokens and 0 < task.prompt_tokens <= local_prefill_tokens
    return Needs(task.model, task.workers, task.image_tokens > 0, task.disaggregate, is_short)


def routes_for(needs: Needs, serving: Mapping[str, Endpoint], *, is_retry: bool) -> list[Route]:
    """Return the routes that have a worker for each role, the best first."""
    by_role: dict[Role, dict[str, Endpoint]] = {"encode": {}, "prefill": {}, "decode": {}, "union": {}}
    for key, worker in serving.items():
        has_model = not (needs.model and worker.models) or needs.model in worker.models
        if has_model and (not needs.workers or worker.name in needs.workers):
            by_role[worker.role][key] = worker
    encodes, prefills, decodes, unions = by_role.values()
    paired = _paired(decodes, prefills) if needs.disaggregate else {}
    split: Route = {"prefill": _paired(prefills, paired), "decode": paired}
    if needs.has_images and encodes:
        split = {"encode": encodes, **split}
    able = {key for key, worker in decodes.items() if worker.can_prefill and needs.disaggregate is not True}
    # A long prompt would hold up a decode worker's answers, so it waits for a prefill worker unless that has failed it.
    as_last_resort = able if is_retry else able - paired.keys()
    if_short = able if needs.is_short and needs.disaggregate else ()
    routes: list[Route] = [{"decode": if_short}, split, {"union": unions}, {"decode": as_last_resort}]
    return [route for route in routes if all(route.values())]


def can_exchange_kv(one: Endpoint, other: Endpoint) -> bool:
    """Return whether two workers' KV is compatible, as far as they have said."""
    same_format = one.kv_format is None or other.kv_format is None or one.kv_format == other.kv_format
    return same_format and not (one.models and other.models and set(one.models).isdisjoint(other.models))


def one_of_each_kind(workers: Collection[Endpoint]) -> Collection[Endpoint]:
    """Return one of the workers for each kind of KV that they have."""
    return {(worker.kv_format, worker.models): worker for worker in workers}.values()


def _paired(workers: Mapping[str, Endpoint], others: Mapping[str, Endpoint]) -> dict[str, Endpoint]:
    """Return those of the workers that can exchange KV with one of the others."""
    kinds = one_of_each_kind(others.values())
    return {key: worker for key, worker in workers.items() if any(can_exchange_kv(worker, other) for other in kinds)}
