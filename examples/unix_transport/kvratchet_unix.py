"""An example transport that moves blocks over Unix sockets on one Linux host. It favours clarity over speed."""

import secrets
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from kvratchet.transports import REVOKED, Listener, Site, Target, Transport, WriteOrder, land_write, pack_write

NAME_BYTES = 16
TIMEOUT_S = 30


class UnixTransport(Transport):
    """Sends each write on a new connection, as the grant's token followed by the packed write."""

    name = "unix"
    fences = True  # The receiver does the copying, so it can refuse a late write.

    def start(self, site: Site, listener: Listener) -> None:
        self._listener = listener
        self._lock = threading.Lock()
        self._tokens: dict[int, bytes] = {}
        self._grants: dict[bytes, Sequence[Target]] = {}
        self._writers: dict[str, ThreadPoolExecutor] = {}
        self._address = b"\0" + secrets.token_bytes(NAME_BYTES - 1)  # An abstract address leaves no file.
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind(self._address)
        self._server.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._grants.clear()
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        for writer in self._writers.values():
            writer.shutdown(cancel_futures=True)

    # Receiving

    def grant(self, ticket: int, targets: Sequence[Target]) -> bytes:
        """Return our address and a new token. Only the sender learns the token, so nobody else can write."""
        token = self._tokens[ticket] = secrets.token_bytes(NAME_BYTES)
        self._grants[token] = targets
        return self._address + token

    def revoke(self, ticket: int) -> None:
        with self._lock:  # The lock waits for any copy that is in progress.
            self._grants.pop(self._tokens.pop(ticket, b""), None)
        self._listener.fenced(ticket)

    def _accept(self) -> None:
        with suppress(OSError):  # `accept` raises once the server is closed.
            while True:
                threading.Thread(target=self._receive, args=[self._server.accept()[0]], daemon=True).start()

    def _receive(self, connection: socket.socket) -> None:
        with suppress(OSError), connection, connection.makefile("rb") as stream:
            connection.settimeout(TIMEOUT_S)
            token = stream.read(NAME_BYTES)
            connection.sendall(self._land(token, stream.read()).encode())

    def _land(self, token: bytes, packed: bytes) -> str:
        """Copy a write into its blocks. Return the answer for the sender: "landed", or why it was refused."""
        with self._lock:
            if token not in self._grants:
                return REVOKED
            try:
                land_write(self._grants[token], packed)
            except ValueError as error:
                return str(error)
            return "landed"

    # Sending

    def write(self, order: WriteOrder) -> None:
        if order.peer not in self._writers:  # Each peer has its own thread, so a frozen peer delays no other.
            self._writers[order.peer] = ThreadPoolExecutor(1)
        self._writers[order.peer].submit(self._write, order)

    def _write(self, order: WriteOrder) -> None:
        try:
            answer = self._send(order.grant[:NAME_BYTES], order.grant[NAME_BYTES:], pack_write(order))
        except (OSError, ValueError) as error:
            answer = str(error)
        if answer == "landed":
            self._listener.landed(order)
        else:
            self._listener.failed(order, answer or "the receiver hung up", in_doubt=True)

    def _send(self, address: bytes, token: bytes, packed: bytes) -> str:
        """Send one write, and return the receiver's answer."""
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile() as answer:
            connection.settimeout(TIMEOUT_S)
            connection.connect(address)
            connection.sendall(token + packed)
            connection.shutdown(socket.SHUT_WR)
            return answer.read()
