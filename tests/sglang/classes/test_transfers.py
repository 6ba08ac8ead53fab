"""The manager, the sender and the receiver, with a model that the CPU cannot run: linear attention and a draft."""

import time
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from caches import Family, Rank
from helpers import eventually, free_address
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.mode import DisaggregationMode
from sglang.srt.disaggregation.utils import MetadataBuffers
from sglang.srt.runtime_context import get_parallel, get_server_args

from kvratchet.connectors.sglang.manager import Manager
from kvratchet.connectors.sglang.receiver import KVReceiver
from kvratchet.connectors.sglang.sender import KVSender

FAMILY = Family(recurrent="gdn", draft_heads=4)
REQUEST = SimpleNamespace(
    rid="r", origin_input_ids=[1] * 10, origin_input_ids_unpadded=[1] * 10, lora_id=None, disagg_prefill_dp_rank=None
)


class Side:
    """A rank with its manager, started as SGLang's queue starts it."""

    def __init__(self, stack, role):
        self.rank, self.buffers = Rank(FAMILY), MetadataBuffers(4, 256, torch.bfloat16, 16)
        args = self.rank.kv_args()
        args.aux_data_ptrs, args.page_size = self.buffers.get_buf_infos()[0], FAMILY.page_size
        scheduler = SimpleNamespace(
            tp_worker=SimpleNamespace(model_runner=SimpleNamespace(model=self.rank.module)), max_total_num_tokens=32,
            model_config=ModelConfig.from_server_args(get_server_args()), server_args=get_server_args(),
            req_to_token_pool=SimpleNamespace(mamba_pool=self.rank.mamba), feed_watchdog=lambda: None,
        )  # fmt: skip
        queue = SimpleNamespace(
            scheduler=scheduler, metadata_buffers=self.buffers, token_to_kv_pool=self.rank.pool,
            draft_token_to_kv_pool=self.rank.draft, transfer_queue=SimpleNamespace(),
        )  # fmt: skip
        self.manager = Manager(args, DisaggregationMode(role), get_server_args())
        self.manager.start(queue)
        stack.enter_context(self.manager.node)


@pytest.fixture
def pair(publish, monkeypatch, model_folder):
    """Return both sides, and a sender and a receiver that have met. Decode has the prompt's first page."""
    address = free_address().removeprefix("tcp://")
    publish(
        f"--disaggregation-bootstrap-port {address.partition(':')[2]} --speculative-draft-model-path {model_folder}"
    )
    monkeypatch.setenv("KVRATCHET_SGLANG", '{"log": null}')
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    group = SimpleNamespace(world_size=1, rank_in_group=0, cpu_group=None)
    ranks = dict.fromkeys(("tp_rank", "attn_tp_rank", "attn_dp_rank", "pp_rank"), 0)
    with ExitStack() as stack, get_parallel().override(**ranks, dp_rank=None, world_group=group, attn_tp_group=group):
        prefill, decode = Side(stack, "prefill"), Side(stack, "decode")
        sender, receiver = KVSender(prefill.manager, address, 7), KVReceiver(decode.manager, address, 7)
        sender.open(REQUEST), receiver.open(REQUEST, is_retracted=False)
        eventually(lambda: receiver.poll() == KVPoll.WaitingForInput)
        assert sender.poll() == KVPoll.Bootstrapping
        receiver.send_metadata(np.array([6, 5]), 2, [[np.array(1)]], decode_prefix_len=4)
        assert sender.pop_decode_prefix_len() == 4  # As on a later pipeline stage, this comes before any poll.
        sender.init(2, 3)
        yield prefill, decode, sender, receiver


def test_pages_state_and_the_drafts_hidden_state_are_in_place_at_success(pair):
    prefill, decode, sender, receiver = pair
    for view, contents in prefill.rank.contents({"kv": [3, 7], "mamba": [4]}):
        view.copy_(contents)
    prefill.buffers.output_ids[3], prefill.buffers.output_hidden_states[3] = 42, torch.randn(256)
    sender.send(np.array([3]))
    sender.send(np.array([7]), [[np.array(4)]])
    eventually(lambda: receiver.poll() == sender.poll() == KVPoll.Success)
    expected = list(decode.rank.contents({"kv": [6, 5], "mamba": [1]}))
    assert all(torch.equal(view, contents) for view, contents in expected)
    assert sender.get_transfer_metric().transfer_total_bytes == sum(view.numel() for view, _ in expected)
    assert decode.buffers.output_ids[:, 0].tolist() == [0, 0, 42, 0]
    assert torch.equal(decode.buffers.output_hidden_states[2], prefill.buffers.output_hidden_states[3])


def test_a_chunk_is_read_only_after_the_event_that_sglang_has_set(pair):
    _, _, sender, receiver = pair
    event = sender._next_send_wait_event = SimpleNamespace(query=lambda: False)
    sender.send(np.array([3, 7]), [[np.array(4)]])
    time.sleep(0.3)
    assert receiver.poll() == KVPoll.Transferring
    event.query = lambda: True
    eventually(lambda: receiver.poll() == KVPoll.Success)


def test_an_abort_on_decode_is_known_to_prefill_as_requested(pair):
    _, decode, sender, receiver = pair
    sender.send(np.array([3]))
    receiver.ensure_abort_notified()
    eventually(lambda: sender.poll() == KVPoll.Failed and decode.manager.is_abort_release_safe(7, 0))
    with pytest.raises(KVTransferError, match="Aborted by decode-side"):
        sender.failure_exception()
    receiver.clear()
    assert sender.failed_by_requested_abort() and sender.room.releasable and not decode.manager.aborted
