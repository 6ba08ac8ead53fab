from contextlib import closing

import pytest

from kvratchet.events import LogError
from kvratchet.events.log.locations import open_log


@pytest.mark.parametrize(("asked", "used"), [("off", "on"), ("local", "on"), ("remote_apply", "remote_apply")])
def test_a_commit_waits_for_synchronous_replicas_whatever_the_setting(url, monkeypatch, asked, used):
    monkeypatch.setenv("PGOPTIONS", f"-c synchronous_commit={asked}")
    with closing(open_log(url, "write")) as log:
        assert log._rows("SHOW synchronous_commit") == [(used,)]


def test_a_session_that_a_pooler_shares_between_clients_is_refused(url, monkeypatch):
    with closing(open_log(url, "write")) as log:
        [(mark,)] = log._rows("SHOW kvratchet.in_use")
    monkeypatch.setenv("PGOPTIONS", f"-c kvratchet.in_use={mark}")
    with pytest.raises(LogError, match="put the pooler in session mode"):
        open_log(url, "write")
