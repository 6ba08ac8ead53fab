"""`kvratchet doctor`: moves blocks with each transport, and says why those that fail cannot work.

- `checks.py`: the transfers, within this process or between two hosts.
- `blocks.py`: the blocks that they move.

Like the other commands, it may import any part of kvratchet.
"""

import os
from argparse import Namespace
from typing import Any

from ...events.text import printable
from ...runtime import TransferError
from ...transports import MooncakeTransport, RdmaTransport, Transport, UnavailableError
from ...transports.address import make_site, split_address
from ...transports.nixl.paths import active_cards
from ...transports.plugin import installed_transports, load_transport
from ..output import UsageError, print_json
from .blocks import check_gpu
from .checks import check_between_hosts, check_in_process

_DEFAULT_MIB, _DEFAULT_BLOCK_KIB = 512, 32


def run(arguments: Namespace) -> int:
    names = _check_arguments(arguments)
    os.environ.setdefault("UCX_LOG_FILE", "stderr")  # NIXL's UCX would print among the findings.
    findings = {name: _try_transport(name, arguments) for name in names}
    if arguments.json:
        print_json({"transports": findings})
    else:
        for name, finding in findings.items():
            first, *rest = _lines(name, finding)
            width = max(map(len, findings))
            for label, line in ((name, first), *(("", line) for line in rest)):
                print(printable(f"{label:{width}}  {line}"))
    is_named = arguments.transports or arguments.listen
    return 1 if is_named and not all(finding["works"] for finding in findings.values()) else 0


def _check_arguments(arguments: Namespace) -> list[str]:
    """Return the transports to try, and fill in the default sizes. Raise `UsageError` if the arguments do not fit."""
    installed = installed_transports()
    names: list[str] = arguments.transports or (["tcp"] if arguments.listen else installed)
    if unknown := [name for name in names if name not in installed]:
        raise UsageError(f"no transport named {unknown[0]!r} is installed; there is {', '.join(installed)}")
    if arguments.device and not set(names) <= {"rdma", "nixl", "mooncake"}:
        raise UsageError("--device is for rdma, nixl and mooncake; name the transport")
    if arguments.gid_index is not None and names != ["rdma"]:
        raise UsageError("--gid-index is for rdma; name only that transport")
    if not arguments.listen and (arguments.source or arguments.advertise or arguments.mib or arguments.block_kib):
        raise UsageError("a check between two hosts needs --listen with this host's address")
    arguments.mib, arguments.block_kib = arguments.mib or _DEFAULT_MIB, arguments.block_kib or _DEFAULT_BLOCK_KIB
    if arguments.block_kib > arguments.mib * 1024:
        raise UsageError("--block-kib is more than all of --mib")
    if arguments.listen:
        _check_addresses(arguments, names)
    if arguments.gpu is not None:
        check_gpu(arguments.gpu)
    return names


def _check_addresses(arguments: Namespace, names: list[str]) -> None:
    if len(names) > 1:
        raise UsageError("a check between two hosts takes one transport")
    try:
        make_site(arguments.listen, arguments.advertise, 0, None, arguments.insecure)
    except ValueError as error:
        raise UsageError(_text_of(error)) from None
    try:
        if arguments.source:
            split_address(arguments.source)
    except ValueError as error:
        raise UsageError(f"--source: {error}") from None


def _try_transport(name: str, arguments: Namespace) -> dict[str, Any]:
    """Return whether the transport works, with its description of itself or the reason why it does not."""
    check = check_between_hosts if arguments.listen else check_in_process
    try:
        return {"works": True} | check(lambda: _make_transport(name, arguments), arguments)
    except (UnavailableError, TransferError) as error:
        why = _text_of(error)
    except Exception as error:  # A third-party plugin may raise any exception.
        why = f"{type(error).__name__}: {error}"
    return {"works": False, "detail": why}


def _make_transport(name: str, arguments: Namespace) -> Transport:
    if name == "rdma":
        return RdmaTransport(device=arguments.device, gid_index=arguments.gid_index)
    if name == "mooncake":
        return MooncakeTransport(devices=arguments.device)
    if name == "nixl" and arguments.device:
        os.environ["UCX_NET_DEVICES"] = arguments.device
    elif name == "nixl" and not arguments.listen and (cards := active_cards()):
        os.environ.setdefault("UCX_NET_DEVICES", ",".join(cards))  # Its nodes are on loopback, and would use none.
    return load_transport(name)


def _text_of(error: Exception) -> str:
    return error.failure.message if isinstance(error, TransferError) else str(error)


def _lines(name: str, finding: dict[str, Any]) -> list[str]:
    detail = finding["detail"]
    if not finding["works"]:
        return [f"does not work: {detail}"]
    lines = ["works" if detail == name else f"works, on {detail}"]
    if "carried_by" in finding:
        checked = f"{finding['checked_bytes'] / 2**20:,.0f} MiB"
        lines.append(f"carried by {', '.join(finding['carried_by']) or 'no network card'}")
        if finding["gib_per_s"] is None:
            lines.append(f"sent {checked} from {finding['memory']} memory, and the other host found every byte right")
        else:
            lines.append(f"received {checked} into {finding['memory']} memory, and every byte is right")
            lines.append(f"{finding['gib_per_s']:.3g} GiB/s")
    return lines
