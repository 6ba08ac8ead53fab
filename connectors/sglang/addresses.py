"""Chooses where a server's nodes listen."""

# SGLang is not a dependency, so its types are unknown here.
# pyright: basic, reportPrivateUsage=error, reportMissingImports=false

import os
from ipaddress import ip_address

from msgspec.structs import replace
from sglang.srt.runtime_context import get_disagg, get_parallel, get_serving
from sglang.srt.utils.network import get_local_ip_auto

from ..common.addresses import tcp_address
from ..common.settings import Settings

_WILDCARDS = ("0.0.0.0", "::")


def own_host() -> str:
    """Return the host at which other servers reach this process."""
    host = get_serving().host
    is_chosen_by_sglang = os.environ.get("SGLANG_HOST_IP") or host in _WILDCARDS or get_parallel().nnodes > 1
    return get_local_ip_auto() if is_chosen_by_sglang else host


def http_host(first_host: str) -> str:
    """Return the host at which the server answers HTTP, given the `own_host` of its first rank."""
    host = get_serving().host
    return first_host if host in _WILDCARDS or get_parallel().node_rank else host


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def at_bootstrap_port(settings: Settings) -> Settings:
    """Return the settings of a prefill server's first node, which routers name by the server's bootstrap port."""
    host, port = own_host(), get_disagg().disaggregation_bootstrap_port
    # A router gives the host at which it reaches the server's HTTP port, which may be any of this machine's.
    is_only_host = is_loopback(host) or host == get_serving().host
    wildcard = "::" if ":" in host else "0.0.0.0"
    listen = settings.listen or tcp_address(host if is_only_host else wildcard, port)
    advertise = settings.advertise or settings.listen or tcp_address(host, port)
    listen, advertise = (f"{address.rpartition(':')[0]}:{port}" for address in (listen, advertise))
    return replace(settings, listen=listen, advertise=advertise)
