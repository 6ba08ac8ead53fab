"""The tests that every transport must pass.

- `suite.py`: the tests.
- `suite_base.py`: their settings and shared steps.
- `environments.py`: runs their nodes, in forked processes or in a simulated world.
- `node_harness.py`: the operations that a test can run on a node.

This package may import the top of `sim` and every layer below `sim`.
"""

from .suite import TransportSuite

__all__ = ["TransportSuite"]
