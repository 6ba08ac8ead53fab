"""The decode side of a request, as SGLang's scheduler drives it."""

# SGLang is not a dependency, so its types are unknown here.
# pyright: basic, reportPrivateUsage=error, reportMissingImports=false

from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVReceiver, KVPoll

from ...runtime import Receiver, Status
from .manager import Manager
from .transfer import Transfer

_POLLS = {
    Status.FAILED: KVPoll.Failed,
    Status.BOOTSTRAPPING: KVPoll.Bootstrapping,
    Status.BOOTSTRAPPED: KVPoll.WaitingForInput,  # SGLang allocates the pages once it sees this.
    Status.WAITING_FOR_INPUT: KVPoll.Transferring,
    Status.TRANSFERRING: KVPoll.Transferring,
    Status.SUCCESS: KVPoll.Success,
}


class KVReceiver(Transfer[Receiver], BaseKVReceiver):
    """Receives a request's pages and its first token.

    After a failure, SGLang calls `ensure_abort_notified`, and then holds the pages until the manager lets it free them.
    """

    require_staging = False
    bootstrap_infos = ()

    def __init__(self, mgr: Manager, bootstrap_addr: str, bootstrap_room: int) -> None:
        super().__init__(mgr, bootstrap_room)
        self.abort_notified = False
        self._source = f"tcp://{bootstrap_addr}"
        self._row: int | None = None
        """The row of the first token's buffers, until it has been filled."""

    def open(self, req: Any, *, is_retracted: bool) -> None:
        if is_retracted:
            self._refusal = "kvratchet does not have prefill compute a retracted request again; send it again"
        else:
            group = req.disagg_prefill_dp_rank
            self._open(
                self.kv_mgr.node.receiver, req, source=self._source, source_group="by_id" if group is None else group
            )

    def init(self, prefill_dp_rank: int) -> None:
        pass

    def send_metadata(
        self, kv_indices: Any, aux_index: int, state_indices: list[Any] | None = None, decode_prefix_len: int = 0
    ) -> None:
        manager, self._row = self.kv_mgr, aux_index
        start = dict.fromkeys(manager.kv_pools(), int(decode_prefix_len // manager.kv_args.page_size))
        if self.room is not None:
            with self._failing_on_error():
                self.room.receive(manager.blocks_of(kv_indices.tolist(), state_indices), start=start)

    def poll(self) -> int:
        status = self._status()
        if status is Status.SUCCESS and self.room is not None and self._row is not None:
            self.kv_mgr.first_tokens.write(self._row, self.room.metadata or b"")
            self._row = None
        return _POLLS[status]

    def failure_exception(self) -> None:
        self._raise(*self._agree_on_failure())

    def ensure_abort_notified(self, *, force_arm: bool = False) -> None:
        self.abort()
        self.abort_notified = True
        if self.room is not None:
            self.kv_mgr.aborted[self.bootstrap_room].add(self.room)

    def clear(self) -> None:
        if self.room is not None:
            self.room.close()
            held = self.kv_mgr.aborted.pop(self.bootstrap_room, set()) - {self.room}
            if held:
                self.kv_mgr.aborted[self.bootstrap_room] = held
