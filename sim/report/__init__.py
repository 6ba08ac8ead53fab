"""One HTML file, with no script and nothing to fetch. It needs the `plan` extra."""

from .pages import run_page, sweep_page

__all__ = ["run_page", "sweep_page"]
