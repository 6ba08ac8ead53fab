"""Facts that two engines must share to exchange KV, written into pool names.

A room fails before any write unless both sides name their pools alike, and its failure quotes both sides' names.
"""

import hashlib
import re
from collections.abc import Mapping

Facts = Mapping[str, str]
"""The properties that must be equal on both engines, by name."""

_LONGEST_VALUE = 56
"""A pool's name has at most 1,024 characters, and each room logs it."""
_POOL = re.compile(r"'(kv-\d+) ([^']*)'")


def digest(data: bytes) -> str:
    """Return 12 hex digits that stand for the data."""
    return hashlib.sha256(data).hexdigest()[:12]


def pool_name(index: int, facts: Facts) -> str:
    """Return a name such as `kv-0 kv_cache_dtype=fp8_e5m2 block_size=16`."""
    return " ".join([f"kv-{index}", *(f"{field}={_shortened(value)}" for field, value in facts.items())])


def explain(message: str) -> str:
    """Reduce a failure's message to the facts that differ. A message without such facts is returned unchanged."""
    senders, _, receivers = message.partition(" on the sender and ")
    if not senders.startswith("the pools are "):
        return message
    sent, wanted = _facts_by_pool(senders), _facts_by_pool(receivers)
    differences = [
        f"{field} is {sent[pool].get(field, 'unset')} on the producer"
        f" and {wanted[pool].get(field, 'unset')} on the consumer"
        for pool in sent
        if pool in wanted
        for field in sent[pool] | wanted[pool]
        if sent[pool].get(field) != wanted[pool].get(field)
    ]
    if sent and wanted and len(sent) != len(wanted):
        differences.append(f"the producer has {len(sent)} kinds of KV layer and the consumer {len(wanted)}")
    return "; ".join(dict.fromkeys(differences)) or message


def _facts_by_pool(names: str) -> dict[str, dict[str, str]]:
    return {pool: dict(re.findall(r"(\w+)=(\S*)", facts)) for pool, facts in _POOL.findall(names)}


def _shortened(value: str) -> str:
    """Return a short value without spaces or quotes as it is, and any other as its start and a digest."""
    plain = re.sub(r"[^\w.,:+/@{}\[\]-]", "_", value, flags=re.ASCII)
    if plain == value and len(value) <= _LONGEST_VALUE:
        return value
    return f"{plain[: _LONGEST_VALUE - 13]}~{digest(value.encode(errors='backslashreplace'))}"
