"""Blocks over TCP, gathered from and scattered into the pools with no copy in between."""

import socket
from collections.abc import Sequence

from ..plugin import Listener, WriteOrder
from ..pool import Pool
from .inbound import Inbound
from .outbound import Outbound


class TcpTransport:
    name = "tcp"
    fences = True

    def start(self, ip: str, listener: Listener) -> None:
        self._inbound = Inbound(socket.create_server((ip, 0)), listener)
        self._outbound = Outbound(listener)

    def register(self, pool: Pool) -> None:
        if not pool.is_backed:
            raise ValueError(f"pool {pool.name!r} has no memory, so it works only in a simulation")

    def grant(self, ticket: int, pool: Pool, blocks: Sequence[int]) -> bytes:
        return self._inbound.grant(ticket, pool, blocks)

    def revoke(self, ticket: int) -> None:
        self._inbound.revoke(ticket)

    def write(self, order: WriteOrder) -> None:
        self._outbound.write(order)

    def cancel(self, ticket: int) -> None:
        self._outbound.cancel(ticket)

    def close(self) -> None:
        self._outbound.close()
        self._inbound.close()
