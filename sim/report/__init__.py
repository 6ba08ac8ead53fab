"""HTML reports of simulations, sweeps, plans and real runs. This package needs the `plan` extra.

A report is one file, with no script and nothing to fetch.

- `pages.py` and the `.html` templates: the reports of a simulation, a sweep and a plan.
- `live.py`: the report of a run that is known only from its logs.
- `history.py`: how long requests and rooms spent in each state.
- `charts.py`: the charts.

This package may import the top of `sim`, its `planning` and `traces`, and every layer below `sim`.
"""

from .live import live_page
from .pages import plan_page, run_page, sweep_page

__all__ = ["live_page", "plan_page", "run_page", "sweep_page"]
