import pytest
from planted import BUGS
from room_search import Search


@pytest.mark.parametrize("fences", [True, False], ids=["fenced", "one-sided"])
def test_no_order_loss_or_repetition_of_messages_breaks_a_room(fences):
    search = Search(fences, chunks=2)
    search.run()
    reached = {(machine, entity.state) for node in search.nodes for machine, _, entity in node.entities}
    assert {("sender", "parked"), ("sender", "between_chunks"), ("receiver", "success")} <= reached
    assert ("hold", "quarantined") in reached and any(node.floors[0] and node.openings == 2 for node in search.nodes)


@pytest.mark.parametrize(
    ("name", "complaint"),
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
def test_the_search_finds_a_planted_bug(name, complaint, monkeypatch):
    BUGS[name][0](monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        Search(fences=False, chunks=1).run()
