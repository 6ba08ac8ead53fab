"""Checks of users' arguments, which run before anything changes.

Each returns its argument in a plain form, or raises `TypeError` or `ValueError`. `what` names it in the message.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from operator import index
from typing import Any

from ...events.real_numbers import is_number

MAX_ID_CHARACTERS = 1024
MAX_ALIASES = 64
MAX_ATTACHED_BYTES = 8 * 2**20
MAX_BLOCK_HASHES = 500_000
MAX_NAMED_BLOCKS = 5_000_000
"""How many blocks one call may name, unless the pool has more. A sender may name a block more than once."""
_MAX_NUMBERS = 65_536
"""How many layers, ranks or aliases are read from one argument."""


def check_length(given: Any, limit: int, what: str) -> tuple[Any, ...]:
    """Return the items of `given`. If there are too many, raise `ValueError` without reading them all."""
    try:
        size = len(given) if hasattr(given, "__len__") else None
    except OverflowError:  # A range may be longer than `len` can say.
        size = None
    if size is not None and size > limit:
        raise ValueError(f"{what} has {size:,} entries; the limit is {limit:,}")
    items = tuple[Any, ...](islice(given, limit + 1)) if size is None else tuple(given)
    if len(items) > limit:
        raise ValueError(f"{what} has more than the limit of {limit:,} entries")
    return items


def check_id(id: object, what: str, limit: int = MAX_ID_CHARACTERS) -> str:
    """Return an id, which is an int or a str, as plain text."""
    try:
        text = id if isinstance(id, str) else str(index(id))  # pyright: ignore[reportArgumentType]
    except TypeError:
        raise TypeError(f"{what} is an int or a str, not {type(id).__name__}") from None
    if not 0 < len(text) <= limit:
        raise ValueError(f"{what} has 1 to {limit} characters, not {len(text)}")
    if not (text.isascii() or text == text.encode(errors="replace").decode()):
        raise ValueError(f"{what} is valid text, not {text!r}")
    return str.__str__(text)


def check_aliases(aliases: Any) -> tuple[str, ...]:
    return check_ids(aliases, "aliases", MAX_ALIASES)


def check_ids(ids: Any, what: str, limit: int) -> tuple[str, ...]:
    """Return a list of ids as texts, without repeats."""
    if isinstance(ids, str | bytes) or not hasattr(ids, "__iter__"):
        raise TypeError(f"{what} is a list of ids, not {ids!r:.100}")
    texts = tuple(dict.fromkeys([check_id(id, f"each of {what}") for id in check_length(ids, _MAX_NUMBERS, what)]))
    if len(texts) > limit:
        raise ValueError(f"{what} has {len(texts):,} entries; the limit is {limit:,}")
    return texts


def check_int(value: Any, what: str, minimum: int = 0) -> int:
    try:
        number = index(value)
    except TypeError:
        raise TypeError(f"{what} is a whole number, not {value!r}") from None
    if not minimum <= number < 2**53:
        raise ValueError(f"{what} must be at least {minimum} and below 2**53, not {number}")
    return number


def check_seconds(value: Any, what: str) -> float:
    if not (is_number(value) and float(value) > 0):
        raise ValueError(f"{what} must be a positive number of seconds, not {value!r}")
    return float(value)


def check_sleep(seconds: Any) -> float:
    if not (is_number(seconds) and float(seconds) >= 0):
        raise ValueError(f"sleep length must be a non-negative number of seconds, not {seconds!r}")
    return float(seconds)


def check_hashes(given: Any, what: str, limit: int) -> tuple[int, ...]:
    """Return a sequence of 64-bit hashes, signed or not, as a tuple."""
    try:
        hashes = tuple(map(index, check_length(given, limit, what)))
    except TypeError as error:
        raise TypeError(f"{what} is a sequence of whole numbers: {error}") from None
    if hashes and (min(hashes) < -(2**63) or max(hashes) >= 2**64):
        raise ValueError(f"each of {what} must fit in 64 bits")
    return hashes


def check_chained_hashes(given: Any) -> tuple[int, ...]:
    """Return a prompt's block hashes. Each covers all the tokens before it, so a repeat is refused."""
    hashes = check_hashes(given, "hashes", MAX_BLOCK_HASHES)
    if len(set(hashes)) < len(hashes):
        raise ValueError("hashes has a repeat, so they are not chained: make them with block_hashes()")
    return hashes


def check_ints(given: Any, what: str) -> tuple[int, ...]:
    """Return one whole number or several as a tuple, in rising order and without repeats."""
    given = given.tolist() if hasattr(given, "tolist") else given
    several: Iterable[Any] = check_length(given, _MAX_NUMBERS, what) if hasattr(given, "__iter__") else [given]
    return tuple(sorted({check_int(number, f"each of {what}") for number in several}))


def block_indices(blocks: Any, pool: str, total: int) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """Return the indices of some of a pool's `total` blocks, and if they came as ranges, the length of each."""
    as_list = getattr(blocks, "tolist", None)  # This is far quicker than iterating over a tensor.
    try:
        if isinstance(blocks, set | frozenset):
            raise TypeError("a set has no order")
        if type(blocks) is range:
            _check_in_pool([*blocks[:1], *blocks[-1:]], pool, total)  # Check the ends before the range is expanded.
        limit = max(total, MAX_NAMED_BLOCKS)
        given: Any = check_length(blocks if as_list is None else as_list(), limit, "blocks")
        if given and type(given[0]) is not int:
            if isinstance(given[0], bool) or "bool" in str(getattr(given[0], "dtype", "")):
                raise TypeError("this is a mask")
            if all(type(run) is range for run in given):
                for run in given:
                    _check_in_pool([*run[:1], *run[-1:]], pool, total)
                if (named := sum(map(len, given))) > limit:
                    raise ValueError(f"blocks has {named:,} entries; the limit is {limit:,}")
                return tuple(chain.from_iterable(given)), tuple(map(len, given))
        indices = tuple(map(index, given))
    except TypeError as error:
        raise TypeError(f"blocks are a sequence of whole numbers, or a list of ranges: {error}") from None
    _check_in_pool(indices, pool, total)
    return indices, None


def _check_in_pool(indices: Sequence[int], pool: str, total: int) -> None:
    if indices and (min(indices) < 0 or max(indices) >= total):
        outside = next(block for block in indices if not 0 <= block < total)
        has = f"blocks 0 to {total - 1}" if total else "no layers on this stage"
        raise ValueError(f"block {outside} is outside pool {pool!r}, which has {has}")


def layer_indices(layers: Any, total: int) -> tuple[int, ...]:
    """Return the numbers of one or more of a rank's `total` layers, in rising order."""
    indices = check_ints(layers, "layers")
    if not indices or indices[-1] >= total:
        raise ValueError(f"layers must be some of this rank's own, 0 to {total - 1}, not {layers!r}")
    return indices


def check_bytes(value: object, what: str) -> bytes:
    if not isinstance(value, (bytes, bytearray, memoryview)):
        raise TypeError(f"{what} is bytes, not {type(value).__name__}")
    data = bytes(value)  # pyright: ignore[reportUnknownArgumentType]
    if len(data) > MAX_ATTACHED_BYTES:
        raise ValueError(f"{what} has {len(data):,} bytes; the limit is {MAX_ATTACHED_BYTES:,}")
    return data
