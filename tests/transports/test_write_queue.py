"""The order in which the parts of writes are sent."""

from kvratchet.transports.write_queue import WriteQueue


def queue_of(**parts):
    """Return a queue in which each named write is a room of its own, with that many parts of one byte."""
    queue = WriteQueue()
    for ticket, (write, count) in enumerate(parts.items()):
        queue.add(write, ticket, [(None, 1)] * count)
    return queue


def order_of(queue):
    return "".join(write for write, _ in iter(queue.take, None))


def test_rooms_of_one_size_go_one_after_another():
    assert order_of(queue_of(a=3, b=3, c=3)) == "aaabbbccc"


def test_a_smaller_room_gets_half_of_the_bytes():
    assert order_of(queue_of(a=5, b=3, c=1)) == "cabababaa"


def test_a_stream_of_small_rooms_does_not_starve_a_large_one():
    queue, taken = queue_of(large=10), []
    for ticket in range(1, 21):
        queue.add(f"small {ticket}", ticket, [(None, 1)])
        taken.append(queue.take()[0])
    assert taken.count("large") == 10


def test_a_large_room_of_many_small_writes_counts_as_large():
    queue = WriteQueue()
    assert [queue.add(layer, 1, [(None, 10)]) for layer in "abcd"] == [10, 20, 30, 40]
    queue.add("s", 2, [(None, 15)])
    assert [write for write, _ in iter(lambda: queue.take_small(15), None)] == ["a", "s"]
    assert order_of(queue) == "bcd"


def test_nothing_is_kept_of_writes_that_have_left():
    queue = queue_of(first=1)
    for ticket in range(1, 1000):
        queue.add(ticket, ticket, [(None, 5), (None, 5)])
        queue.discard(ticket)
    assert (queue.parts, queue.bytes, len(queue._room_bytes)) == (1, 1, 1) and len(queue._by_size) <= 2
