"""One HTML file, with no script and nothing to fetch. It needs the `plan` extra."""

from .live import live_page
from .pages import run_page, sweep_page

__all__ = ["live_page", "run_page", "sweep_page"]
