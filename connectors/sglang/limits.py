"""Reads the backend's settings, and refuses a server that the backend cannot serve before it loads its model."""

# SGLang is not a dependency, so its types are unknown here.
# pyright: basic, reportPrivateUsage=error, reportMissingImports=false

import os

import msgspec
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg, get_parallel, get_server_args, get_serving

from ..common.settings import Settings, read_settings
from .addresses import is_loopback, own_host

VARIABLE = "KVRATCHET_SGLANG"

_MUST_BE = {
    "attn_cp_size": 1,
    "dcp_size": 1,
    "enable_kv_cache_sharding": False,
    "enable_hisparse": False,
    "enable_unified_memory": False,
    "enable_memory_saver": False,
    "enable_pd_role_switch": False,
    "elastic_ep_backend": None,
    "disaggregation_decode_host_receive_threshold": 1,
}
"""SGLang's settings with which pages are split by token, are moved or unmapped, or change their owner."""


def settings() -> Settings:
    """Return the settings in `KVRATCHET_SGLANG`. Raise `ValueError` if they are not valid."""
    try:
        given = msgspec.json.decode(os.environ.get(VARIABLE) or "{}", type=dict)
    except msgspec.DecodeError as error:
        raise ValueError(f"{VARIABLE} is not a JSON object: {error}") from None
    return read_settings({"port": get_serving().port, **given}, VARIABLE)


def check_server() -> None:
    """Raise `ValueError`, naming the setting, if the server's published settings are not supported."""
    if get_disagg().disaggregation_mode == "null":
        return
    given, parallel, ours = get_server_args().resolved_dict(), get_parallel(), settings()
    problems = [_flag(name, given[name]) for name, needed in _MUST_BE.items() if given[name] != needed]
    if given["device"] not in ("cuda", "cpu"):
        problems.append(_flag("device", given["device"]))
    if parallel.dp_size > 1 and parallel.attn_dp_size > 1:
        problems.append("--dp-size together with --attn-dp-size")
    # Decode finds a request's data-parallel rank from its room, unless the router has named one.
    is_prefill, balancing = given["disaggregation_mode"] == "prefill", given["load_balance_method"]
    if is_prefill and parallel.num_dp_ranks > 1 and balancing != "follow_bootstrap_room":
        problems.append(f"{_flag('load_balance_method', balancing)} on a prefill server")
    if given["disaggregation_ib_device"]:
        problems.append(f"--disaggregation-ib-device (set transport and transport_options in {VARIABLE})")
    if envs.SGLANG_RUST_SERVER.get():
        problems.append("SGLANG_RUST_SERVER")
    if problems:
        raise ValueError(f"kvratchet's transfer backend does not support {', '.join(problems)}")
    if not (is_loopback(host := own_host()) or ours.listen or ours.insecure or os.environ.get("KVRATCHET_SECRET")):
        raise ValueError(f"kvratchet listens at {host}, so export the same KVRATCHET_SECRET for every server")


def _flag(name: str, value: object) -> str:
    return f"--{name.replace('_', '-')}" + f" {value}" * (value is not True)
