"""Puts scenarios, deployments and targets into words, for the terminal and for reports."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from ..estimates.steps import Estimate
from .scenario import Scenario
from .targets import ALL_LATENCIES, LATENCIES, Targets


def table_columns(targets: Targets) -> list[tuple[str, str]]:
    """Return the latency and statistic of each column of a table of clusters: those with a target, or else p99."""
    return [
        (latency, statistic)
        for latency in ALL_LATENCIES
        if latency in LATENCIES or latency in targets
        for statistic in targets.get(latency) or ["p99"]
    ]


def _model_name(config: str) -> str:
    """Return a model's name from the path of its config, which may be in Hugging Face's cache.

    Any other `config.json` is shown as a file in its folder, because the folder may not be named after the model.
    """
    path = Path(config)
    folder = path.parent if path.name == "config.json" else path
    if folder.parent.name == "snapshots":
        return folder.parents[1].name.rpartition("--")[2]
    return str(Path(folder.name, path.name)) if path.name == "config.json" else path.name.removesuffix(".json")


def settings_of(scenario: Scenario) -> Iterator[str]:
    """Yield a sentence on the scenario's model and routing, and one on each of its pools."""
    model = scenario.model
    name = f"{_model_name(model.config)} with {model.kv} KV" if model.config else "not named"
    weights = f" and {model.weights} weights" if model.config and model.weights else ""
    sizes = f"{model.kv_bytes_per_token:,} bytes of KV for each token, in blocks of {model.block_tokens:,} tokens"
    yield f"Model: {name}{weights}; {sizes}. Routing: {scenario.routing.policy}."
    for group in scenario.groups():
        pool, timing = group.pool, group.timing
        gpu = pool.gpu if isinstance(pool.gpu, str) else "GPU"
        terms = ", ".join(f"{term} = {ms:g}" for term, ms in timing.terms().items() if ms)
        yield (
            f"Each {group.role} worker: {_worker_text(asdict(pool) | {'gpu': gpu})}; {pool.blocks:,} blocks;"
            f" batches of up to {pool.max_batch_tokens:,} tokens and {pool.max_sequences:,} sequences;"
            f" {f'timing estimated for {pool.engine}' if isinstance(timing, Estimate) else terms or 'no time'}."
        )


def workers_text(row: Mapping[str, Any]) -> str:
    """Return the worker counts of a sweep's cluster as text, such as "2 prefill + 4 decode"."""
    return " + ".join(f"{count} {role}" for role, count in row["workers"].items())


def sweep_conclusions(result: Mapping[str, Any]) -> Iterator[str]:
    """Yield a sentence for each rate of a sweep that names the smallest cluster to meet the targets."""
    goal = f"meets the targets{' with any one worker down' * result['one_down']}"
    for rate, row in (smallest.values() for smallest in result["smallest"]):
        opening = "Of those tried," if rate == 1 else f"At {rate:g} times the trace's rate,"
        if row is None:
            yield f"{opening} no cluster {goal}."
        else:
            yield f"{opening} the smallest cluster that {goal} is {workers_text(row)}, under {row['policy']}."


def deployment_text(entry: Mapping[str, Any]) -> str:
    """Return a deployment of a plan as text, such as "1 prefill (2 H200) + 3 decode (1 H200)"."""
    return " + ".join(
        f"{pool['workers']} {pool['role']} ({_worker_text(pool)}"
        + (f", batch {pool['max_batch_tokens']})" if pool["role"] == "union" else ")")
        for pool in entry["pools"]
    )


def plan_conclusions(result: Mapping[str, Any]) -> Iterator[str]:
    """Yield the sentences that give a plan's answer."""
    if best := result["best"]:
        yield f"The cheapest deployment that meets the targets is {deployment_text(best)}."
        for latency, limits in result["targets"].items():
            for name, limit in limits.items():
                if (ms := best[latency][name]) is not None:
                    yield f"Its {latency} {name} is {ms:,.1f}, which is {ms / limit:.0%} of the limit of {limit:g}."
        yield _headroom_text(**result["headroom"])
        if price := best["cost_per_million_tokens"]:
            unit = ", in the currency of your prices" if result["has_prices"] else " GPU-hours"
            yield f"A million output tokens cost {price:.3g}{unit}."
    elif closest := result["closest"]:
        worst = max(closest["misses"], key=lambda miss: (miss["value"] or math.inf) / miss["limit"])
        yield f"No deployment meets the targets. The closest one misses this: {worst['message']}."
    else:
        yield "No deployment meets the targets, or even keeps up with the trace."


def _headroom_text(meets_at: float, misses_at: float | None) -> str:
    meets = f"It still meets the targets with {meets_at - 1:.0%} more traffic"
    if misses_at is None:
        return f"{meets}, the most that was tried." if meets_at > 1 else "The trace is too short to try more traffic."
    misses = f"with {misses_at - 1:.0%} more"
    return f"{meets}, but not {misses}." if meets_at > 1 else f"It misses a target {misses} traffic."


def _worker_text(pool: Mapping[str, Any]) -> str:
    splits = (f", {key} {pool[key]}" for key in ("attention_dp", "expert_parallel") if pool[key] > 1)
    return f"{pool['gpus']} {pool['gpu']}{''.join(splits)}"
