"""The queue of control messages that wait to be sent to one peer."""

from collections import OrderedDict
from typing import NamedTuple

from ...events.codec import encode
from .connection import BUNDLE_MESSAGES

FRAME_BYTES = 2**18
"""Messages are bundled up to this size. A larger one has a frame to itself."""
_OVERHEAD_BYTES = 256
"""About what Python needs to keep one message, besides its bytes."""


class Outgoing(NamedTuple):
    """An encoded control message, and the peer id or bare address that it is for."""

    to: str
    data: bytes
    identity: int
    """A number that a message shares with its re-sends."""
    is_heartbeat: bool = False
    is_for_gone_peer: bool = False
    """Whether the node has given up on the recipient, so that only one attempt is made to connect."""


def queued_size(message: Outgoing) -> int:
    """Return how many bytes a queued message counts for against the limits."""
    return len(message.data) + _OVERHEAD_BYTES


class Backlog:
    """A queue that holds each message once. Heartbeats are sent first, and do not count towards `size`."""

    def __init__(self) -> None:
        self.size = 0
        self._heartbeats: dict[int, bytes] = {}
        self._messages: OrderedDict[int, Outgoing] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._messages or self._heartbeats)

    def __contains__(self, message: Outgoing) -> bool:
        return message.identity in self._messages

    def add(self, message: Outgoing) -> None:
        """Add a message. A re-send replaces the copy that is still queued."""
        if message.is_heartbeat:
            self._heartbeats[message.identity] = message.data
            return
        earlier = self._messages.get(message.identity)
        self.size += queued_size(message) - (queued_size(earlier) if earlier else 0)
        self._messages[message.identity] = message

    def take_frame(self) -> bytes:
        """Remove the heartbeats and as many of the oldest messages as fit, and return them as one frame."""
        bundle, bytes_left, messages = list(self._heartbeats.values()), FRAME_BYTES, self._messages
        self._heartbeats.clear()
        while messages and len(bundle) < BUNDLE_MESSAGES:
            message = next(iter(messages.values()))
            if bundle and len(message.data) > bytes_left:
                break
            del messages[message.identity]
            bundle.append(message.data)
            bytes_left -= len(message.data)
            self.size -= queued_size(message)
        return encode(bundle)

    def shrink(self, size: int) -> None:
        """Drop the newest messages until at most `size` bytes are queued."""
        while self.size > size:
            self.size -= queued_size(self._messages.popitem()[1])

    def keep_only(self, to: str) -> None:
        """Drop all heartbeats, and every message that is not addressed to `to`."""
        self._heartbeats.clear()
        self._messages = OrderedDict((key, message) for key, message in self._messages.items() if message.to == to)
        self.size = sum(map(queued_size, self._messages.values()))
