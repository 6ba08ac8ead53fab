"""Runs the command line as `python -m kvratchet.cli`."""

import sys

from .main import main

sys.exit(main())
