"""Joins the backend to SGLang, which has no registry of backends and tells them little about its requests."""

# SGLang is not a dependency, so its types are unknown here.
# pyright: basic, reportPrivateUsage=error, reportMissingImports=false

import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.disaggregation.utils import KVClassType, TransferBackend
from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

from . import BACKEND
from .manager import Manager
from .receiver import KVReceiver
from .samples import allow_samples, give_own_room
from .sender import KVSender

# SGLang applies hooks once for each spelling of a target. The colons keep ours apart from those of other plugins.
_PREFILL = "sglang.srt.disaggregation.prefill:PrefillBootstrapQueue"
_DECODE = "sglang.srt.disaggregation.decode:DecodePreallocQueue"
_TOKENIZER = "sglang.srt.managers.tokenizer_manager:TokenizerManager"


class _NoBootstrapServer:
    """Stands in for SGLang's bootstrap server. The prefill server's first node listens at the bootstrap port."""

    def __init__(self, host: str, port: int) -> None:
        pass


_CLASSES = {
    KVClassType.MANAGER: Manager,
    KVClassType.SENDER: KVSender,
    KVClassType.RECEIVER: KVReceiver,
    KVClassType.BOOTSTRAP_SERVER: _NoBootstrapServer,
}


@cache
def join() -> None:
    """Add the backend to SGLang's enum, and wrap the functions that it needs to see. Raise if one is missing."""
    _add_member(TransferBackend, BACKEND)
    hooks = {
        "sglang.srt.disaggregation:utils.get_kv_class": (_class_of, HookType.AROUND),
        f"{_PREFILL}._init_kv_manager": (_start_manager, HookType.AFTER),
        f"{_DECODE}._init_kv_manager": (_start_manager, HookType.AFTER),
        f"{_PREFILL}.create_sender": (_open_sender, HookType.AFTER),
        f"{_DECODE}._create_receiver_and_enqueue": (_open_receiver, HookType.AFTER),
        "sglang.srt.managers.scheduler:Scheduler.get_internal_state": (_describe, HookType.AFTER),
        f"{_TOKENIZER}._shares_kv_handshake_room": (allow_samples, HookType.AROUND),
        f"{_TOKENIZER}._send_one_request": (give_own_room, HookType.BEFORE),
    }
    originals = {target: pkgutil.resolve_name(target) for target in hooks}
    for target, (hook, kind) in hooks.items():
        HookRegistry.register(target, hook, kind, source=HookSource(BACKEND, BACKEND))
    HookRegistry.apply_hooks()
    for target, original in originals.items():
        if pkgutil.resolve_name(target) is original:  # SGLang only logs a hook that it cannot apply.
            raise RuntimeError(f"kvratchet's transfer backend could not wrap {target}")


def _add_member(enum: Any, value: str) -> None:
    """Make `enum(value)` return a new member. `Enum` has no way to add one, but it does ask `_missing_`."""
    member: Any = object.__new__(enum)
    vars(member).update(_name_=value.upper(), _value_=value)
    enum._missing_ = classmethod(lambda _, asked: member if asked == value else None)


def _class_of(original: Callable[..., Any], transfer_backend: Any, class_type: Any) -> Any:
    is_ours = transfer_backend.value == BACKEND and class_type in _CLASSES
    return _CLASSES[class_type] if is_ours else original(transfer_backend, class_type)


def _start_manager(manager: Any, queue: Any) -> None:
    if isinstance(manager, Manager):
        manager.start(queue)


def _open_sender(_: None, queue: Any, req: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(req.disagg_kv_sender, KVSender):  # Health checks have SGLang's fake sender.
        req.disagg_kv_sender.open(req)


def _open_receiver(queued: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(queued.kv_receiver, KVReceiver):
        queued.kv_receiver.open(queued.req, is_retracted=queued.is_rebootstrap)


def _describe(answer: Any, scheduler: Any, *args: Any) -> None:
    """Add what a gateway needs to know to the server's `/server_info`."""
    queue = scheduler.disagg_prefill_bootstrap_queue or scheduler.disagg_decode_prealloc_queue
    if queue is not None and isinstance(queue.kv_manager, Manager):
        penalty = scheduler.model_config.get_default_sampling_params().get("repetition_penalty", 1)
        answer.internal_state[BACKEND] = queue.kv_manager.description() | {"chat_repetition_penalty": penalty}
