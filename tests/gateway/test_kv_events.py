"""An engine's KV events, as its worker's cache."""

import random
import time

import msgspec
import pytest
import zmq
from gateways import Gateway, streamed

from kvratchet.connectors.common.kv_events import CacheMirror
from kvratchet.connectors.common.prefixes import chained_hashes, packed, seed_of


def stored(tokens, size, first=0, **fields):
    """Return the event that stores a prompt's blocks from `first` on. An engine's hash stands for a prefix."""
    ends = range(size, len(tokens) + 1, size)
    hashes = [repr((tokens[:end], fields.get("lora_name"))).encode() for end in ends]
    parent = hashes[first - 1] if first else None
    blocks = {
        "block_hashes": hashes[first:],
        "token_ids": tokens[first * size : len(hashes) * size],
        "block_size": size,
    }
    return {"type": "BlockStored", "parent_block_hash": parent, "medium": "GPU", **blocks, **fields}


def removed(event, first=0):
    return {"type": "BlockRemoved", "block_hashes": event["block_hashes"][first:], "group_idx": event.get("group_idx")}


class Reports:
    """Stands for a worker, and for the engine that publishes to its mirror."""

    def __init__(self):
        self.cached, self.serial, self.mirror = set(), 0, CacheMirror(self, 1000)

    def report_cache(self, stored=(), evicted=()):
        self.cached = self.cached - set(evicted) | set(stored)

    def estimate_cache(self, tokens):
        assert tokens == 1000

    def after(self, *events):
        self.mirror.apply(self.serial, msgspec.msgpack.encode([0.0, events, 0]))
        self.serial += 1
        return self.cached


def hashes_of(tokens, *salts):
    return set(chained_hashes(packed(tokens), seed_of(salts)))


TOKENS = random.Random(0).choices(range(50_000), k=240)


@pytest.mark.parametrize("size", [1, 8, 16, 24, 48, 120])
def test_blocks_of_any_size_give_the_gateways_hashes(size):
    reports, half = Reports(), 120 // size
    assert reports.after(stored(TOKENS[:120], size), rest := stored(TOKENS, size, half)) == hashes_of(TOKENS)
    assert reports.after(removed(rest)) == hashes_of(TOKENS[: half * size])


def test_an_adapter_or_a_salt_makes_other_hashes():
    salted = stored(TOKENS, 16, lora_name="lora", extra_keys=[["lora", ["picture", 3], "salt"]] + [["lora"]] * 14)
    assert Reports().after(salted) == hashes_of(TOKENS, "lora", "salt") != hashes_of(TOKENS)


def test_a_block_that_the_engine_has_twice_stays_until_both_are_removed():
    reports, event = Reports(), stored(TOKENS, 16)
    assert reports.after(event, event, removed(event)) == hashes_of(TOKENS) and not reports.after(removed(event))


def test_only_the_device_and_one_group_of_full_attention_count():
    window, full = (
        stored(TOKENS, 16, group_idx=i, kv_cache_spec_kind=k)
        for i, k in enumerate(["sliding_window", "full_attention"])
    )
    assert not Reports().after(window, stored(TOKENS, 16, medium="CPU"), stored(TOKENS, 16, first=3))
    assert Reports().after(window, full, removed(window)) == hashes_of(TOKENS)


def test_a_reset_or_a_missed_batch_drops_all_that_was_known():
    assert not Reports().after(stored(TOKENS, 16), {"type": "AllBlocksCleared"})
    (reports := Reports()).after(stored(TOKENS, 16))
    reports.serial += 1
    assert not reports.after()


def test_the_gateway_routes_by_what_engines_say_that_they_have_stored_and_evicted(engine, tmp_path):
    def home_of(prompt):
        return gateway.line_of(streamed(gateway.client, {"prompt": prompt, "max_tokens": 1}).id)["workers"][0]

    def publish(index, serial, event):
        sockets[index].send_multipart([b"kv", serial.to_bytes(8), msgspec.msgpack.encode([0.0, [event], 0])])

    engines, prompt = [engine(), engine()], "Words that the gateway has never seen. " * 9
    event = stored(list(prompt.encode()), 32)
    with zmq.Context() as context, context.socket(zmq.XPUB) as one, context.socket(zmq.XPUB) as other:
        for each, socket in zip(engines, sockets := (one, other), strict=True):
            port = socket.bind_to_random_port("tcp://127.0.0.1")
            each.event_sources = {"0": {"endpoint": f"tcp://*:{port}", "topic": "kv"}}
        with Gateway(tmp_path, union=engines) as gateway:
            assert all(socket.poll(30_000) for socket in sockets) and gateway.wait_for(2)
            holder = [each.name for each in engines].index(home_of(prompt))
            assert {home_of(prompt) for _ in range(3)} == {engines[holder].name}
            publish(holder, 0, event), publish(holder, 1, removed(event)), publish(1 - holder, 0, event)
            time.sleep(1)  # A request now would put the prompt back into the first engine's cache.
            assert {home_of(prompt) for _ in range(3)} == {engines[1 - holder].name}
