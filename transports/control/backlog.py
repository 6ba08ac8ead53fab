"""The messages that wait for one peer."""

from collections import OrderedDict
from typing import NamedTuple

from ...events.codec import encode
from .connection import BUNDLE_MESSAGES

FRAME_BYTES = 2**18
"""Messages are bundled up to this size. A larger one has a frame to itself."""
_OVERHEAD_BYTES = 256
"""About what Python needs to keep one message, besides its bytes."""


class Outgoing(NamedTuple):
    to: str
    data: bytes
    identity: int
    """Equal for a message and its re-sends."""
    is_heartbeat: bool = False
    is_for_gone_peer: bool = False


def weight(message: Outgoing) -> int:
    """Returns the bytes that a message counts for while it waits."""
    return len(message.data) + _OVERHEAD_BYTES


class Backlog:
    """A queue that holds each message once. Heartbeats leave first, and do not count towards its size."""

    def __init__(self) -> None:
        self.size = 0
        self._heartbeats: dict[int, bytes] = {}
        self._messages: OrderedDict[int, Outgoing] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._messages or self._heartbeats)

    def __contains__(self, message: Outgoing) -> bool:
        return message.identity in self._messages

    def add(self, message: Outgoing) -> None:
        """Adds a message. A re-send takes the place of the copy that still waits."""
        if message.is_heartbeat:
            self._heartbeats[message.identity] = message.data
            return
        earlier = self._messages.get(message.identity)
        self.size += weight(message) - (weight(earlier) if earlier else 0)
        self._messages[message.identity] = message

    def take_frame(self) -> bytes:
        """Removes the messages whose turn it is, and returns them as one frame."""
        bundle, room, messages = list(self._heartbeats.values()), FRAME_BYTES, self._messages
        self._heartbeats.clear()
        while messages and len(bundle) < BUNDLE_MESSAGES:
            message = next(iter(messages.values()))
            if bundle and len(message.data) > room:
                break
            del messages[message.identity]
            bundle.append(message.data)
            room -= len(message.data)
            self.size -= weight(message)
        return encode(bundle)

    def shrink(self, size: int) -> None:
        """Drops the newest messages until no more than `size` bytes wait."""
        while self.size > size:
            self.size -= weight(self._messages.popitem()[1])

    def keep_only(self, to: str) -> None:
        """Drops every message that is not addressed to `to`."""
        self._heartbeats.clear()
        self._messages = OrderedDict((key, message) for key, message in self._messages.items() if message.to == to)
        self.size = sum(map(weight, self._messages.values()))
