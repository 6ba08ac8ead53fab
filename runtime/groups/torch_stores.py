"""Keeps the stores that `torch.distributed` starts in a launched rank from listening on every address."""

import errno
import socket
import sys
from typing import Any

from ...transports.address import family_of, resolve

_TORCH_STORES = "torch.distributed.constants"
"""A module that `torch.distributed` imports as soon as its stores exist."""


def confine_once_imported() -> None:
    if _TORCH_STORES in sys.modules:
        _confine_torch_stores()
    else:
        sys.meta_path.insert(0, _TorchWatcher())


class _TorchWatcher:
    """Confines torch's stores when the rank imports torch. Importing it here would slow down ranks that need none."""

    def find_spec(self, fullname: str, path: object, target: object = None) -> None:
        if fullname == _TORCH_STORES:
            _confine_torch_stores()


def _confine_torch_stores() -> None:
    """Makes each `TCPStore` server listen on the address that it is given. Torch would listen on every address."""
    store: Any = getattr(sys.modules.get("torch._C._distributed_c10d"), "TCPStore", None)
    if store is None:
        return
    construct = store.__init__

    def confined(self: object, host_name: str, port: int, *more: Any, **options: Any) -> None:
        is_server = more[1] if len(more) > 1 else options.get("is_master")
        has_socket = (more[5] if len(more) > 5 else options.get("master_listen_fd")) is not None
        if is_server and not has_socket and (listener := _listen(host_name, port)):
            port, descriptor = listener.getsockname()[1], listener.detach()
            if len(more) > 5:
                more = (*more[:5], descriptor, *more[6:])
            else:
                options["master_listen_fd"] = descriptor
        construct(self, host_name, port, *more, **options)

    store.__init__ = confined


def _listen(host: str, port: int) -> socket.socket | None:
    """Returns None to leave the listening to torch.

    That is for a port in use, where torch shares the server that it has or reports the error, and for an outside
    address that is forwarded to this host.
    """
    ip = resolve(host or "0.0.0.0")
    try:
        return socket.create_server((str(ip), port), family=family_of(ip), backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno == errno.EADDRINUSE or (error.errno == errno.EADDRNOTAVAIL and not ip.is_loopback):
            return None
        raise
