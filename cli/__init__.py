"""The `kvratchet` command. Its modules parse arguments, call the library and print.

This is the top layer, so it may import any other package.

- `main.py`: all arguments, and the exit statuses. It runs a command by calling `run(arguments)` in the module of the
  same name, which returns the exit status.
- `story.py`, `stuck.py`, `state.py`, `records.py`, `replay.py`, `report.py`: the commands that read logs. They share
  `logs.py`.
- `plan.py`, `sim.py`, `sweep.py`, `trace.py`, `calibrate.py`, `fit.py`: the commands for capacity planning. They
  share `planning.py`.
- `result_files.py`: writes scenarios, reports and other results, and never over the user's work.
- `coordinator.py`, `doctor/`, `fuzz.py`, `diagram.py`, `demo/`: the other commands.
- `lookup.py`: finds the machine or policy that an argument names.
- `output.py`: prints tables, JSON and errors.
"""

from .main import main

__all__ = ["main"]
