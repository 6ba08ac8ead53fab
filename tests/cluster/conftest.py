"""These tests need etcd and PostgreSQL, which `make test-cluster` installs."""

import pytest
from servers import Etcd, Postgres


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def url(postgres):
    return postgres.new_url()


@pytest.fixture
def etcd():
    with Etcd() as server:
        yield server
