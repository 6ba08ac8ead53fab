"""The prefill side of a request, as SGLang's scheduler drives it."""

# SGLang is not a dependency, so its types are unknown here.
# pyright: basic, reportPrivateUsage=error, reportMissingImports=false

import time
from contextlib import suppress
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVSender, KVPoll, KVTransferMetric
from sglang.srt.disaggregation.utils import ABORT_REASON_DECODE, ABORT_REASON_REQUEST
from sglang.srt.runtime_context import get_parallel

from ...runtime import Sender, Status
from .manager import Manager
from .transfer import ABORTED_BY, Transfer

_POLLS = {
    Status.FAILED: KVPoll.Failed,
    Status.BOOTSTRAPPING: KVPoll.Bootstrapping,
    Status.BOOTSTRAPPED: KVPoll.Bootstrapping,
    Status.WAITING_FOR_INPUT: KVPoll.WaitingForInput,
    Status.TRANSFERRING: KVPoll.Transferring,
    Status.SUCCESS: KVPoll.Success,
}
_ABORT_REASONS = {ABORTED_BY["prefill"]: ABORT_REASON_REQUEST, ABORTED_BY["decode"]: ABORT_REASON_DECODE}
"""SGLang knows a requested abort from a failure by its text."""
_PADDING_PAGE = 0
"""SGLang never gives this page to a request."""
_POLL_S = 0.0002


class KVSender(Transfer[Sender], BaseKVSender):
    """Sends a request's pages, chunk by chunk.

    SGLang reuses the pages once it has called `clear` or `failure_exception`, so both wait until nothing reads them.
    """

    def __init__(
        self, mgr: Manager, bootstrap_addr: str, bootstrap_room: int, req_has_disagg_prefill_dp_rank: bool = False
    ) -> None:
        super().__init__(mgr, bootstrap_room)
        self._next_send_wait_event: Any = None
        """SGLang sets this if the GPU may still be computing the next chunk."""
        self._skipped_pages = self._pages_left = self._row = self._bytes = 0
        self._has_sent = self._has_sent_all = False

    def open(self, req: Any) -> None:
        manager, named = self.kv_mgr, req.disagg_prefill_dp_rank
        expected = (self.bootstrap_room or 0) % get_parallel().num_dp_ranks if named is None else named
        if manager.replica != expected:
            self._refusal = (
                "decode will ask another rank: give routed_dp_rank and disagg_prefill_dp_rank the same value"
            )
        else:
            self._open(manager.node.sender, req)

    def poll(self) -> int:
        status = self._status()
        if status is Status.FAILED and self.room is not None and not self.room.releasable and self._has_sent:
            return KVPoll.Transferring  # This lets the scheduler go on with other requests meanwhile.
        return _POLLS[status]

    # Every receiving rank joins each pipeline stage, so the first stage's rooms succeed or fail with them all.
    poll_pp_consensus = poll_pp_release = poll

    def pop_decode_prefix_len(self) -> int:
        """Return how many of the prompt's tokens decode already has."""
        # A later pipeline stage gets here once the first has heard from decode. Its own message is then under way.
        while self.poll() == KVPoll.Bootstrapping:
            self.kv_mgr.scheduler.feed_watchdog()
            time.sleep(_POLL_S)
        wanted, pools = self.room.wanted if self.room else None, self.kv_mgr.kv_pools()
        if wanted is not None and pools:
            self._skipped_pages = (wanted[pools[0]] if isinstance(wanted, dict) else wanted).start
        return self._skipped_pages * self.kv_mgr.kv_args.page_size

    def init(self, num_kv_indices: int, aux_index: int) -> None:
        self._pages_left, self._row = num_kv_indices, aux_index

    def send(self, kv_indices: Any, state_indices: list[Any] | None = None, num_kv_tokens: int | None = None) -> None:
        if self.room is None:
            return
        manager, parallel = self.kv_mgr, get_parallel()
        # A room counts from the request's first page, and reads none of those that decode has.
        skipped = [] if self._has_sent else [_PADDING_PAGE] * self._skipped_pages
        blocks = manager.blocks_of(skipped + kv_indices.tolist(), state_indices)
        self._pages_left -= len(kv_indices)
        self._has_sent, self._has_sent_all = True, self._pages_left <= 0
        has_token = self._has_sent_all and parallel.pp_rank == parallel.pp_size - 1
        first_token = manager.first_tokens.read(self._row) if has_token else None
        after, self._next_send_wait_event = self._next_send_wait_event, None
        with self._failing_on_error():
            self.room.send(blocks, last=self._has_sent_all, metadata=first_token, after=after)
        self._bytes += manager.pools.bytes_of(blocks) - manager.pools.bytes_of(manager.blocks_of(skipped, None))

    def get_transfer_metric(self) -> Any:
        return KVTransferMetric(transfer_total_bytes=self._bytes)

    def failed_by_requested_abort(self) -> bool:
        failure = self.room and self.room.failure
        return failure is not None and failure.message in _ABORT_REASONS

    def failure_exception(self) -> None:
        cause, is_from_another_rank = self._agree_on_failure()
        self.clear()
        self._raise(_ABORT_REASONS.get(cause.removeprefix("aborted: "), cause), is_from_another_rank)

    def clear(self) -> None:
        """Wait until nothing reads the pages. Over TCP that takes milliseconds, even if decode is frozen."""
        if self.room is None:
            return
        if not self._has_sent_all:
            self.abort()
        while not self.room.releasable:
            self.kv_mgr.scheduler.feed_watchdog()
            with suppress(TimeoutError):
                self.room.wait_releasable(timeout=1)
        # A later pipeline stage may learn of the success before its own room does. That room ends by itself.
        if self.room.poll() in (Status.SUCCESS, Status.FAILED):
            self.room.close()
