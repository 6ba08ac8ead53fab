import os

import pytest

if "KVRATCHET_GUEST" not in os.environ:
    pytest.exit("Mooncake listens on every address, so these tests run only in the guest: use make test-rdma")

# Once, and not in each forked process: emulation makes imports slow.
import kvratchet.transports.rdma.verbs  # noqa: F401
