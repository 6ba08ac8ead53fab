"""Checks that a sender has what its receivers asked for. A mismatch fails the room."""

from functools import lru_cache

from ...events.event import Failure
from .protocol import BlockRange, Join, RoomConfig
from .sharding import PoolLayout, RankLayout, describe_difference


def find_config_mismatch(ours: RoomConfig, join: Join, first_join: Join) -> Failure | None:
    """Return why this receiver's options conflict with the sender's or with the lowest joined rank's, or None."""
    theirs = join.terms
    for other, who in ((ours, "the sender"), (first_join.terms, "another receiving rank")):
        if other.request != theirs.request and None not in (other.request, theirs.request):
            message = f"{who} opened it for request {other.request!r}, the receiver for {theirs.request!r}"
            return Failure("request_mismatch", message, join.sender)
    if ours.transport != theirs.transport:
        message = f"transport is {ours.transport!r} on the sender and {theirs.transport!r} on the receiver"
    elif join.ranks != first_join.ranks:
        message = f"the receiving ranks disagree on which of them take part: {first_join.ranks} or {join.ranks}"
    else:
        message = _describe_pool_differences(ours.layouts, ours.place, theirs.layouts, theirs.place)
    return Failure("layout_mismatch", message, join.sender) if message else None


@lru_cache(maxsize=1024)
def _describe_pool_differences(
    ours: tuple[PoolLayout, ...], our_place: RankLayout, theirs: tuple[PoolLayout, ...], their_place: RankLayout
) -> str:
    """Return why the sender's pools cannot fill the receiver's, or an empty string if they can."""
    our_names, their_names = [layout.pool for layout in ours], [layout.pool for layout in theirs]
    if our_names != their_names:
        return f"the pools are {our_names} on the sender and {their_names} on the receiver"
    found = ((a.pool, describe_difference(a, our_place, b, their_place)) for a, b in zip(ours, theirs, strict=True))
    return "; ".join(f"pool {name!r}: {what}" for name, what in found if what)


def find_count_mismatch(
    layout: PoolLayout, want: BlockRange, sent: tuple[int, ...], rows: tuple[int, ...], last: bool
) -> Failure | None:
    """Return why the sender has too few or too many blocks of one pool for a receiver, or None.

    Args:
        layout: The pool.
        want: What the receiver wants of that pool.
        sent: For each layer, how many blocks the owner has given so far.
        rows: The lengths of the row ranges among those blocks.
        last: Whether the owner has given the final chunk.
    """
    if (rows or want.rows is not None) and not _rows_fit(want, sent[0], rows, last):
        ours, theirs = list(rows) or sent[0], list(want.rows or ()) or want.start + want.count
        message = f"pool {layout.pool!r}: the sender has {ours} rows, and the receiver expects {theirs}"
        return Failure("shape_mismatch", message)
    if last and want.count and min(sent) < want.start + want.count:
        layer = "" if min(sent) == max(sent) else f" of layer {sent.index(min(sent))}"
        message = (
            f"pool {layout.pool!r}: the receiver wants the first {want.start + want.count} blocks,"
            f" and only {min(sent)}{layer} were sent. If more were to follow, pass last=False to send"
        )
        return Failure("too_few_blocks", message)
    if want.ends_request and max(sent) > want.start + want.count:
        message = (
            f"pool {layout.pool!r}: the sender has {'' if last else 'at least '}{max(sent)} blocks, and the receiver"
            f" named {want.count} from start={want.start}. If it has the first blocks already, give their count as"
            " start=; if it does not want the last ones, pass partial=True"
        )
        if min(sent) < max(sent):
            message += f". Or layer {sent.index(max(sent))} was sent twice"
        return Failure("too_many_blocks", message)
    return None


def _rows_fit(want: BlockRange, total: int, rows: tuple[int, ...], last: bool) -> bool:
    """Return whether the rows given so far agree with the receiver's row ranges.

    Unlike KV blocks, a part of an embedding is useless, so a row too many is as wrong as a row too few.
    """
    if rows and want.rows is not None and rows != (want.rows if last else want.rows[: len(rows)]):
        return False
    return total == want.start + want.count if last else total <= want.start + want.count
