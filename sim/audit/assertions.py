"""Reports the assertions that fail in users' effect handlers and machines, where a node only fails the entity."""

import traceback
from typing import Any

from ...events.text import failure_from
from ...fsm import Entity
from ...fsm.engine import Engine
from .safety import SafetyChecker


def report_failed_assertion(checker: SafetyChecker, node: str, engine: Engine, entity: Entity[Any] | None) -> None:
    """Report the engine's latest exception if it is an `AssertionError`. Other exceptions are how handlers fail.

    Args:
        entity: The entity that has just changed, if any. The report has its story if the assertion has failed it.
    """
    if isinstance(error := engine.last_error, AssertionError) and engine.user_stores:
        engine.last_error = None
        key = entity.key if entity and entity.failure == failure_from(error) else ""
        trace = "".join(traceback.format_exception(error)).rstrip()
        checker.report("lost_exception", node, key, f"an assertion failed in an effect handler or a machine:\n{trace}")
