import socket
from contextlib import ExitStack

import pytest
from sglang_servers import Servers


@pytest.fixture(autouse=True, scope="session")
def _on_loopback_only():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "SGLang listens widely: use `make test-sglang`"


@pytest.fixture
def servers(tmp_path):
    with ExitStack() as stack:
        yield Servers(stack, tmp_path)
