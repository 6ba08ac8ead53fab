"""Peer ids.

A peer is one incarnation of a named node: `prefill-0#17`. An incarnation never changes its address,
so the id that travels carries it as a hint, `prefill-0#17@tcp://127.0.0.1:7000`, and no node needs a
directory. Whoever else comes to listen at that address is a different peer. Where a node has several
ranks, each is a peer, with its rank in its name: `prefill-0:1#17`.
"""

import re
from functools import lru_cache

_NAME = re.compile(r"[\w.-]{1,128}")


def check_name(name: object, whose: str = "a node") -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ValueError(f"{whose}'s name is 1 to 128 letters, digits, '.', '_' or '-', not {name!r}")
    return name


def rank_name(name: str, rank: int, world_size: int) -> str:
    return name if world_size == 1 else f"{name}:{rank}"


def peer_id(name: str, incarnation: int, address: str) -> str:
    return f"{name}#{incarnation}@{address}"


def is_peer(peer_or_address: str) -> bool:
    return "@" in peer_or_address


def is_name(target: str) -> bool:
    """Where an address or a peer could stand, too."""
    return "/" not in target and _NAME.fullmatch(target) is not None


def name_of(peer: str) -> str:
    return peer.partition("#")[0]


def node_name_of(peer: str) -> str:
    """Without the rank."""
    return name_of(peer).partition(":")[0]


def is_rank(peer: str) -> bool:
    return ":" in name_of(peer)


@lru_cache(maxsize=4096)
def incarnation_of(peer: str) -> str:
    """`name#number`, as records name their writer."""
    return peer.partition("@")[0]


@lru_cache(maxsize=4096)
def address_of(peer_or_address: str) -> str:
    return peer_or_address.rpartition("@")[2]
