import os

import pytest

if "KVRATCHET_GUEST" not in os.environ:
    pytest.exit("Mooncake listens on every address, so these tests run only in the guest: use make test-rdma")

# Imports are slow under emulation, so import this once here and not in each forked process.
import kvratchet.transports.rdma.verbs  # noqa: F401
