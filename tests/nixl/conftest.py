import socket

import pytest

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    pytest.exit("UCX has no authentication, so these tests run only in a network namespace: use make test-nixl")

# Import NIXL once here, and not in each forked process.
from kvratchet.transports.nixl.agent import import_bindings

import_bindings()
