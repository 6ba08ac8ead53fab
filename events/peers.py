"""Builds and takes apart peer ids.

A peer is one incarnation (one start) of a named node: `prefill-0#17`. An incarnation never changes its address, so its
id includes the address, `prefill-0#17@tcp://127.0.0.1:7000`, and no node needs a directory. A later node that listens
at the same address is a different peer. If a node has several ranks, each rank is a peer, with the rank in its name:
`prefill-0:1#17`.
"""

import re
from functools import lru_cache

_NAME = re.compile(r"[\w.-]{1,128}")


def check_name(name: object, owner: str = "a node") -> str:
    """Return `name` as plain text. If it is not valid, raise a `ValueError` that says it was meant for `owner`."""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ValueError(f"{owner}'s name is 1 to 128 letters, digits, '.', '_' or '-', not {name!r}")
    return str.__str__(name)


def rank_name(name: str, rank: int, world_size: int) -> str:
    """Return the name of one rank of a node. A node with a single rank keeps its plain name."""
    return name if world_size == 1 else f"{name}:{rank}"


def peer_id(name: str, incarnation: int, address: str) -> str:
    return f"{name}#{incarnation}@{address}"


def is_peer(peer_or_address: str) -> bool:
    """Return whether the text is a peer id rather than a bare address."""
    return "@" in peer_or_address


def is_name(target: str) -> bool:
    """Return whether a destination is a node's name rather than an address or a peer id."""
    return "/" not in target and _NAME.fullmatch(target) is not None


def name_of(peer: str) -> str:
    """Return a peer's name, with its rank if it has one: `prefill-0:1`."""
    return peer.partition("#")[0]


def node_name_of(peer: str) -> str:
    """Return a peer's name without its rank: `prefill-0`."""
    return name_of(peer).partition(":")[0]


def is_rank(peer: str) -> bool:
    """Return whether the peer is one of several ranks of a node."""
    return ":" in name_of(peer)


@lru_cache(maxsize=4096)
def incarnation_of(peer: str) -> str:
    """Return a peer id without its address: `prefill-0#17`. Records name their writer in this form."""
    return peer.partition("@")[0]


@lru_cache(maxsize=4096)
def address_of(peer_or_address: str) -> str:
    return peer_or_address.rpartition("@")[2]
