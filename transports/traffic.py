"""Reads how many bytes the host's network cards have carried, to tell which of them a transfer really used."""

from contextlib import suppress
from pathlib import Path

from .devices import port_folders, port_name

INTERFACES = Path("/proc/net/dev")
_PORT_COUNTERS = (
    ("counters/port_rcv_data", "counters/port_xmit_data", 4),
    ("hw_counters/rx_bytes", "hw_counters/tx_bytes", 1),
    ("hw_counters/rcvd_pkts", "hw_counters/sent_pkts", 4096),
)
"""The files that count an RDMA port's traffic, and their unit in bytes: most cards', EFA's and Soft-RoCE's.

Soft-RoCE counts only packets, so its figure is an upper bound.
"""


def carried_bytes() -> dict[str, int]:
    """Return the bytes received and sent so far, by names such as `RDMA on mlx5_0:1` and `IP on eth0`."""
    carried: dict[str, int] = {}
    for folder in port_folders():
        for received, sent, unit in _PORT_COUNTERS:
            with suppress(OSError, ValueError):
                count = int((folder / received).read_text()) + int((folder / sent).read_text())
                carried.setdefault(f"RDMA on {port_name(folder)}", count * unit)
    for line in INTERFACES.read_text().splitlines()[2:]:
        name, _, figures = line.partition(":")
        received, sent = figures.split()[::8]
        carried[f"IP on {name.strip()}"] = int(received) + int(sent)
    return carried
