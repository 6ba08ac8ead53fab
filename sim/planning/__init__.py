"""Planning: a trace on a cluster that you do not have. The results are what the commands print with `--json`."""

from ..inputs import InputError
from ..traces.reader import read_trace
from .scenario_file import read_scenario
from .sweeping import simulate, sweep

__all__ = ["InputError", "read_scenario", "read_trace", "simulate", "sweep"]
