"""Gives each sample of a request with `n` above 1 a room of its own.

SGLang sends its scheduler the prompt once to fill the cache, and then once for each sample, all under the same room.
So it refuses such requests on disaggregated servers. Both servers send the copies in the same order, which lets each
derive the same new rooms from the first.
"""

# SGLang is not a dependency, so its types are unknown here.
# pyright: basic, reportPrivateUsage=error, reportMissingImports=false

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from sglang.srt.runtime_context import get_disagg
from xxhash import xxh3_64_intdigest

from . import BACKEND

_COPIES = "kvratchet_copies"
_LARGEST_ROOM = 2**63 - 1


def allow_samples(shares_a_room: Callable[[Any, Any], bool], tokenizer_manager: Any, request: Any) -> bool:
    """Stand in for the check that would refuse the request."""
    is_refused = shares_a_room(tokenizer_manager, request)
    if not is_refused or get_disagg().disaggregation_transfer_backend != BACKEND:
        return is_refused
    for index in range(request.batch_size):
        setattr(request[index], _COPIES, count())  # SGLang copies these objects, and the copies share the counter.
    return False


def give_own_room(tokenizer_manager: Any, tokenized: Any) -> None:
    """Change the room of a copy that is about to go to the scheduler."""
    state = tokenizer_manager.rid_to_state.get(tokenized.rid)
    copies: Iterator[int] | None = getattr(state and state.obj, _COPIES, None)
    if copies is not None and tokenized.bootstrap_room is not None:
        number = xxh3_64_intdigest(b"%d/%d" % (tokenized.bootstrap_room, next(copies)))
        tokenized.bootstrap_room = 1 + number % _LARGEST_ROOM
