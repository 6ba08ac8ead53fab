import ctypes
import os

import pytest

if "KVRATCHET_GUEST" not in os.environ:
    pytest.exit("Mooncake listens on every address, so these tests run only in the guest: use make test-rdma")

# Imports are slow under emulation, so import these once here and not in each forked process.
import kvratchet.transports.rdma.verbs  # noqa: F401
from kvratchet.transports.nixl.agent import import_bindings

import_bindings()
# The libibverbs in NIXL's wheel has no driver for Soft-RoCE. This makes UCX use the system's.
ctypes.CDLL("libibverbs.so.1", ctypes.RTLD_GLOBAL)
