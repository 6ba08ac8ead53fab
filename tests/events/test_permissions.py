"""Logs hold prompts, so only their owner can open them."""

import os
import stat

import pytest
from lamp import LAMP, Installed

from kvratchet.events import LogError, read_log
from kvratchet.runtime import Node
from kvratchet.sim import World


@pytest.fixture(autouse=True)
def no_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def modes(folder):
    return {str(path.relative_to(folder)): stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")}


def test_logs_dumps_and_the_files_beside_them_are_private_from_their_creation(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "chmod")
    with Node("n", machines=[LAMP], log=tmp_path / "n.db", durable=True) as node, Node("m") as other:
        node.submit(LAMP, "k", Installed())
        other.dump_log(tmp_path / "dump.db")
        with World(log=tmp_path / "sim.db"):
            pass
        found = modes(tmp_path)
    assert found.keys() >= {"n.db", "n.db-wal", "n.db-shm", "n.db-n.lock", "dump.db", "sim.db"}
    assert set(found.values()) == {0o600}


def test_only_the_folders_that_we_create_are_private(tmp_path, monkeypatch):
    (tmp_path / "theirs").mkdir(0o755)
    monkeypatch.setenv("KVRATCHET_LOG_DIR", f"{tmp_path}/theirs/a/b/")
    Node("n").close()
    assert list(modes(tmp_path).values()) == [0o755, 0o700, 0o700, 0o600]


@pytest.mark.parametrize(("before", "after"), [(0o644, 0o600), (0o664, 0o660), (0o666, 0o660), (0o640, 0o640)])
def test_a_writer_restricts_a_log_that_all_can_read_and_a_reader_does_not(tmp_path, before, after, caplog):
    Node("n", log=(path := tmp_path / "n.db")).close()
    path.chmod(before)
    assert list(read_log(path)) == [] and modes(tmp_path)["n.db"] == before
    with Node("n", log=path):
        assert [modes(tmp_path)[f"n.db{suffix}"] for suffix in ("", "-wal", "-shm")] == [after] * 3
    Node("n", log=path).close()
    assert caplog.text.count("was open to all users") == (before != after)


@pytest.mark.parametrize("removed", ["n.db", "n.db-shm"])
def test_a_restored_log_keeps_its_mode_and_group(tmp_path, removed):
    group = 12345 if os.geteuid() == 0 else max([os.getegid(), *os.getgroups()])
    with Node("n", machines=[LAMP], log=(path := tmp_path / "n.db"), durable=True) as node:
        os.chown(path, -1, group)
        path.chmod(0o640)
        node.submit(LAMP, "k", Installed())
        (tmp_path / removed).unlink()
    assert (modes(tmp_path), path.stat().st_gid) == ({"n.db": 0o640}, group)


def test_a_file_that_is_no_log_keeps_its_mode(tmp_path):
    (tmp_path / "notes").write_text("some notes" * 100)
    with pytest.raises(LogError):
        Node("n", log=tmp_path / "notes")
    assert modes(tmp_path) == {"notes": 0o666}
