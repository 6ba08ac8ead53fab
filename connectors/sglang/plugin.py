"""The entry point that SGLang calls in each of its processes, whichever backend the server will use.

It only offers the backend. Nothing more is imported or changed unless the server's settings choose it.
"""

# SGLang is not a dependency, so its types are unknown here.
# pyright: basic, reportPrivateUsage=error, reportMissingImports=false

import logging
import sys
from collections.abc import Callable
from typing import Any

from . import BACKEND

SERVED_VERSION = "1.0.1"
"""The backend relies on when SGLang's scheduler frees pages, which is not part of any interface."""


def install() -> None:
    """Offer the backend, or say why this SGLang cannot have it."""
    from sglang.version import __version__ as version

    if version.partition("+")[0].partition(".post")[0] != SERVED_VERSION:
        return _refuse(f"kvratchet's transfer backend needs SGLang {SERVED_VERSION}, and this is {version}")

    from sglang.srt.arg_groups.choices import add_disagg_transfer_backend_choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    add_disagg_transfer_backend_choices([BACKEND])
    register_resolution_hook("handle_pd_disaggregation")(_before_resolving)
    HookRegistry.register("sglang.srt.runtime_context.publish", _after_publishing, HookType.AFTER)
    return None


def _refuse(message: str) -> None:
    arguments = " ".join(sys.argv).replace("=", " ")
    if f"-backend {BACKEND}" in arguments:
        raise SystemExit(message)  # SGLang would only log an `Exception`, and go on.
    logging.getLogger("kvratchet").warning("%s, so it is not offered", message)


def _before_resolving(server_args: Any, resolve: Callable[[Any], None]) -> None:
    """Join SGLang in the process that parses the command line."""
    _join_if_chosen(server_args)
    resolve(server_args)


def _after_publishing(_: Any, server_args: Any, *, role: str, **__: Any) -> None:
    """Join SGLang in a process that has just got its settings. The first such process also checks them."""
    if _join_if_chosen(server_args) and role == "tokenizer":
        from .limits import check_server

        check_server()


def _join_if_chosen(server_args: Any) -> bool:
    if is_chosen := getattr(server_args, "disaggregation_transfer_backend", None) == BACKEND:
        from .hooks import join

        join()
    return is_chosen
