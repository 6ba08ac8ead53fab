"""Wrappers for the pyverbs objects that the RDMA transport uses. No other module imports pyverbs."""

# pyverbs is a system package, without types.
# pyright: basic, reportPrivateUsage=error, reportMissingImports=false

import errno
import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from pyverbs.addr import GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ, CompChannel, cqe_status_to_str
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsError
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, SendWR

from ..devices import Port, memlock_advice, peer_memory_advice
from ..memory import Memory
from ..plugin import UnavailableError
from .protocol import Keys, QueuePairInfo

DEPTH = 1024
"""The most pieces that may be in flight on one queue pair."""

# These constants are copied from verbs.h, because pyverbs moves them between modules from release to release.
_RELIABLE, _STATE, _RESET, _ERR = 2, 1, 0, 6
_WRITABLE = 1 | 2
_WRITE, _SIGNALLED = 0, 2

_ACK_TIMEOUT = 16
"""Each try of a packet waits 4.096 µs * 2**16 for its acknowledgement, about a quarter of a second."""
_RETRIES, _SOFT_ROCE_RETRIES = 7, 3
"""Real cards get the most that verbs allow, to ride out congestion. With that many, Soft-RoCE never reports a death."""
_SOFT_ROCE_VENDOR = 0xFFFFFF

_descriptor_search_lock = threading.Lock()


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Raise pyverbs' errors as `OSError`, with advice if the limit on locked memory may be the cause."""
    try:
        yield
    except PyverbsError as error:
        lacks_memory = getattr(error, "error_code", None) in (errno.ENOMEM, errno.EPERM)
        advice = memlock_advice() if lacks_memory else None
        raise OSError(f"{error}; {advice}" if advice else str(error)) from None


class Card:
    """An open RDMA device and its protection domain. The constructor raises `UnavailableError` if it cannot be used."""

    def __init__(self, port: Port, traffic_class: int) -> None:
        self.port, self.traffic_class = port, traffic_class
        try:
            with _as_os_error():
                self.context = Context(name=port.device)
                self.domain = PD(self.context)
                is_software = self.context.query_device().vendor_id == _SOFT_ROCE_VENDOR
                self.retries = _SOFT_ROCE_RETRIES if is_software else _RETRIES
            QueuePair(self).close()  # A queue pair locks memory too, so check now that one can be made.
        except OSError as error:
            raise UnavailableError(
                f"cannot use {port}: {error}. Its driver must be installed (Debian's ibverbs-providers) and"
                " /dev/infiniband readable, and pyverbs must be the system's, since PyPI's sees no device"
            ) from None

    def close(self) -> None:
        """Close the device, with all its queue pairs and memory regions."""
        self.context.close()


class Registration:
    """The pinned memory regions of one pool, and their keys."""

    def __init__(self, card: Card, memory: Memory) -> None:
        regions = memory.regions()
        self._memory = memory  # Keep the pool allocated until it is unpinned.
        self._regions = []
        try:
            with _as_os_error():
                for address, length in regions:
                    self._regions.append(MR(card.domain, length, _WRITABLE, address=address))
        except OSError as error:
            self.close()
            size = sum(length for _, length in regions)
            why = str(error)
            if memory.gpu is not None and (advice := peer_memory_advice()):
                why = f"{advice} ({why})"
            raise UnavailableError(f"cannot pin the {size:,} bytes of pool {memory.name!r}: {why}") from None
        pinned = list(zip(regions, self._regions, strict=True))
        self.local_keys: Keys = [(address, region.lkey) for (address, _), region in pinned]
        self.remote_keys: Keys = [(address, region.rkey) for (address, _), region in pinned]

    def close(self) -> None:
        for region in self._regions:
            region.close()


class QueuePair:
    """A reliable queue pair, which either posts writes or accepts them. Every method raises `OSError` on failure."""

    @_as_os_error()
    def __init__(self, card: Card, *, writes: bool = True) -> None:
        self._card, depth = card, DEPTH if writes else 1
        self._is_fenced = False
        with ExitStack() as parts:
            self._channel, self.descriptor = _open_channel(card.context) if writes else (None, -1)
            if self._channel is not None:
                parts.callback(self._channel.close)
            self._completions = CQ(card.context, depth, None, self._channel, 0)
            parts.callback(self._completions.close)
            if writes:
                self._completions.req_notify()
            self._attributes = attributes = QPAttr(port_num=card.port.number)
            attributes.qp_access_flags = 0 if writes else _WRITABLE
            sizes = QPCap(max_send_wr=depth, max_recv_wr=1, max_send_sge=1, max_recv_sge=1)
            kind = QPInitAttr(qp_type=_RELIABLE, scq=self._completions, rcq=self._completions, cap=sizes, sq_sig_all=0)
            self._pair = QP(card.domain, kind, attributes)
            parts.callback(self._pair.close)
            link = card.context.query_port(card.port.number)
            self.end = QueuePairInfo(
                self._pair.qp_num, secrets.randbits(24), card.port.gid.exploded, link.lid, link.active_mtu
            )
            self._parts = parts.pop_all()

    @_as_os_error()
    def connect(self, other: QueuePairInfo) -> None:
        port, attributes = self._card.port, self._attributes
        route = GlobalRoute(
            dgid=GID(other.gid), sgid_index=port.gid_index, hop_limit=64, traffic_class=self._card.traffic_class
        )
        attributes.ah_attr = AHAttr(dlid=other.lid, port_num=port.number, is_global=1, gr=route)
        attributes.dest_qp_num, attributes.path_mtu = other.number, min(self.end.mtu, other.mtu)
        attributes.rq_psn, attributes.sq_psn = other.first_packet, self.end.first_packet
        attributes.timeout, attributes.retry_cnt = _ACK_TIMEOUT, self._card.retries
        self._pair.to_rts(attributes)

    @_as_os_error()
    def post(self, pieces: Sequence[Sequence[int]]) -> None:
        """Post a batch of writes. It yields one completion, for its last piece, unless a piece fails.

        Each piece is a source address, a target address, a length, a local key and a remote key.
        """
        chain, flags = [], _SIGNALLED
        for source, target, length, local_key, remote_key in reversed(pieces):
            request = SendWR(opcode=_WRITE, num_sge=1, sg=[SGE(source, length, local_key)], send_flags=flags)
            request.set_wr_rdma(remote_key, target)
            if chain:
                request.next_wr = chain[-1]
            chain.append(request)  # `next_wr` holds no reference, so the list keeps the requests alive.
            flags = 0
        self._pair.post_send(chain[-1])

    @_as_os_error()
    def take_completions(self) -> list[str | None]:
        """Return the completions in order: None for a batch that landed, or else the error.

        Call this only when `descriptor` is readable.
        """
        assert self._channel is not None
        self._channel.get_cq_event(self._completions)
        self._completions.ack_events(1)
        self._completions.req_notify()  # Do this before polling, or a completion in between would be missed.
        _, completions = self._completions.poll(DEPTH)
        return [cqe_status_to_str(done.status) if done.status else None for done in completions]

    @_as_os_error()
    def fence(self) -> None:
        """Stop accepting writes. The pair stays allocated, so that no new pair gets its number and its late packets."""
        if not self._is_fenced:
            self._pair.modify(QPAttr(qp_state=_ERR), _STATE)
            # On Soft-RoCE, only a reset waits for a packet that another core is still processing.
            self._pair.modify(QPAttr(qp_state=_RESET), _STATE)
            self._is_fenced = True

    @_as_os_error()
    def close(self) -> None:
        self._parts.close()


def _open_channel(context: Context) -> tuple[CompChannel, int]:
    """Open a completion channel, and return it with its descriptor.

    We wait on the descriptor because pyverbs' own wait holds the GIL. Older releases do not expose the descriptor, so
    it is found by comparing the process's open files before and after.
    """
    if hasattr(CompChannel, "fd"):
        channel = CompChannel(context)
        return channel, channel.fd
    with _descriptor_search_lock:
        for _ in range(10):
            before, channel = _channel_descriptors(), CompChannel(context)
            if len(new := _channel_descriptors() - before) == 1:
                return channel, new.pop()
            channel.close()  # Another library opened or closed a channel at the same time.
    raise OSError("cannot find a completion channel's descriptor in /proc/self/fd")


def _channel_descriptors() -> set[int]:
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}") == "anon_inode:[infinibandevent]":
                found.add(int(name))
    return found
