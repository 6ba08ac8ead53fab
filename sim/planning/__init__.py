"""Capacity planning: simulate a trace on a cluster that you do not have.

`simulate` and `sweep` return what the commands print with `--json`.

- `scenario.py`, `scenario_file.py`: the description of a cluster, and its TOML file.
- `estimating.py`: fills in timings and KV capacity from a model and a GPU.
- `measured_runs.py`, `fitting.py`: read measured runs, and fit the estimates' constants to them.
- `paths.py`: runs one simulation, on the direct path (`direct_cluster.py`) or with the full protocol (`cluster.py`).
- `deployment.py`, `clients.py`, `runs.py`: the settings, the clients and the result, which both paths share.
- `arrivals.py`: decides when each request is sent.
- `timeline.py`: samples the queues of a full run.
- `memory.py`: refuses a simulation that would not fit in memory.
- `targets.py`, `summary.py`: latency targets, and the results of a run.
- `descriptions.py`: puts scenarios, and the answers of plans and sweeps, into words.
- `simulating.py`, `sweeping.py`: `simulate` and `sweep`.
- `calibration.py`, `capacity.py`: fit timings to a measured run, after checking that the scenario could serve it.

This package may import the top of `sim`, its `audit`, `direct`, `engines`, `estimates` and `traces`, and every layer
below `sim`.
"""

from ..inputs import InputError
from ..traces.reader import read_trace
from .scenario_file import read_scenario
from .simulating import simulate
from .sweeping import sweep

__all__ = ["InputError", "read_scenario", "read_trace", "simulate", "sweep"]
