"""Exhaustive searches of the room protocol, and checks that the search finds planted bugs."""

import pytest
from mutations import BUGS
from room_search import Search

from kvratchet.fsm.room.protocol import AbortHeard, Met, Received, Writing


@pytest.mark.parametrize(
    "fences",
    [pytest.param(True, marks=pytest.mark.slow), False, pytest.param("peer", marks=pytest.mark.slow)],
    ids=["fenced", "one-sided", "peer-fenced"],
)
def test_no_order_loss_or_repetition_of_messages_breaks_a_room(fences):
    search = Search(fences, chunks=2)
    search.run()
    reached = {(machine, entity.state) for node in search.nodes for machine, _, entity in node.entities}
    assert {("sender", "parked"), ("sender", "between_chunks"), ("receiver", "success")} <= reached
    assert ("hold", "quarantined") in reached and any(
        node.filter_state[0] and node.openings == 2 for node in search.nodes
    )


@pytest.mark.slow
@pytest.mark.parametrize(("senders", "receivers", "faults"), [(2, 1, 1), (1, 2, 1), (2, 2, 0)])
def test_no_order_of_messages_breaks_a_room_of_several_ranks(senders, receivers, faults):
    search = Search(fences=False, chunks=1, senders=senders, receivers=receivers, faults=faults)
    search.run(owners_first=senders == receivers)
    ended = {node.name for node in search.nodes for *_, entity in node.entities if entity.state == "success"}
    assert len(ended) == senders + receivers


@pytest.mark.slow
@pytest.mark.parametrize("aborter", ["p:0#1", "d:0#1"])
def test_an_abort_is_safe_with_two_ranks_on_each_side(aborter):
    """Messages that only save a re-send or report progress are dropped, since they would make the search too large."""
    search = Search(False, 1, 2, 2, faults=1, always_lost=(AbortHeard, Met, Writing, Received), aborter=aborter)
    search.run(owners_first=True)
    assert len({node.name for node in search.nodes for *_, entity in node.entities if entity.state == "failed"}) == 4


def test_the_search_finds_a_bug_that_needs_two_ranks(monkeypatch):
    BUGS["one_sending_rank_is_enough"][0](monkeypatch)
    Search(fences=False, chunks=1, faults=0).run()
    with pytest.raises(AssertionError, match=r"reuse|false success"):
        Search(fences=False, chunks=1, senders=2, receivers=2, faults=0).run(owners_first=True)


@pytest.mark.parametrize(
    ("name", "violation"),
    [
        ("free_on_timeout", "reuse"),
        ("free_the_source_under_a_write", "reuse"),
        ("a_failed_write_counts_as_drained", "reuse"),
        ("no_tombstone", "reuse|leak"),
        ("no_ticket_floor", "reuse"),
        ("success_before_the_last_byte", "reuse|false success"),
        ("a_drain_is_not_heard", "leak"),
        ("a_missing_deadline", "leak"),
        ("a_late_success_lifts_failed", "fell from failed"),
    ],
)
def test_the_search_finds_a_planted_bug(name, violation, monkeypatch):
    BUGS[name][0](monkeypatch)
    with pytest.raises(AssertionError, match=violation):
        Search(fences=False, chunks=1).run()
