"""The result of replaying a trace, which is the same on the direct path and on the full one."""

from dataclasses import dataclass
from typing import Literal

from ...analysis.replay import Outcomes
from ..audit.safety import Violation
from ..traces.trace import Trace
from .clients import Served
from .scenario import Scenario
from .targets import Gaps


@dataclass
class Run:
    """The result of replaying a trace on a cluster."""

    scenario: Scenario
    trace: Trace
    served: Served
    gaps: Gaps
    started_at: float
    """When the trace began, on the world's clock, which faults use too."""
    violations: list[Violation]
    digest: str
    """A hash of all the records of the run. The direct path has no records, so it hashes the requests' outcomes."""
    outcomes: Outcomes
    """The entities by machine and state. The direct path counts only requests."""
    path: Literal["direct", "full"]
    why_full: str | None = None
    """Why the direct path was not taken."""
