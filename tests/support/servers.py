"""Real etcd and PostgreSQL servers for tests. Each has a folder of its own, and is killed when the tests end."""

import os
import shutil
import signal
import subprocess
import tempfile
from glob import glob
from itertools import count
from pathlib import Path

import psycopg
from helpers import eventually, free_address

DIES_WITH_US = ["setpriv", "--pdeathsig", "KILL"]
NOT_AS_ROOT = ["unshare", "--map-user=1000", "--map-group=1000"]
"""PostgreSQL refuses to run as root, and a test is root inside its namespaces."""


def free_port():
    return int(free_address().rpartition(":")[2])


class Server:
    """A server process that runs for the length of a `with` block."""

    process = None

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="kvr"))  # pytest's own paths are too long for a Unix socket.

    def launch(self, command):
        with open(self.folder / "output", "ab") as output:
            self.process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)

    def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        self.process.wait(30)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGCONT)
        self.stop()
        shutil.rmtree(self.folder)


class Postgres(Server):
    PASSWORD = "p@ss/w0rd"

    def __init__(self, host=None, replica_of=None):
        super().__init__()
        self.ip, self.port = host.ip if host else "127.0.0.1", free_port()
        self._prefix = [
            *(host.prefix if host else ()),
            *(NOT_AS_ROOT if host or not os.geteuid() else ()),
            *DIES_WITH_US,
        ]
        self._bin = Path(shutil.which("initdb") or max(glob("/usr/lib/postgresql/*/bin/initdb"))).resolve().parent
        self._schemas = count()
        (self.folder / "password").write_text(self.PASSWORD)
        make = [self._bin / "initdb", "-U", "kv", "--auth-host=scram-sha-256", "--auth-local=trust", "--no-sync"]
        make += ["--pwfile", self.folder / "password", self.folder / "data"]
        if replica_of:
            make = [self._bin / "pg_basebackup", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
            make += ["--dbname", replica_of.url, "--pgdata", self.folder / "data"]
        subprocess.run([*self._prefix, *make], check=True, capture_output=True)
        with open(self.folder / "data/pg_hba.conf", "a") as rules:
            rules.write("host all all 10.9.0.0/24 scram-sha-256\n")
        self.url = f"postgresql://kv:p%40ss%2Fw0rd@{self.ip}:{self.port}/postgres"
        self.local_url = f"postgresql:///postgres?user=kv&host={self.folder}&port={self.port}"
        """A URL through the server's Unix socket, which works from any network namespace."""

    def start(self):
        where = ["-h", self.ip, "-p", self.port, "-k", self.folder]
        self.launch([*self._prefix, self._bin / "postgres", "-D", self.folder / "data", *where])
        eventually(self._answers, 60)

    def stop(self, how=signal.SIGQUIT):
        """Stop the server at once, so that its next start is a recovery from a crash."""
        super().stop(how)

    def new_url(self):
        """Return the URL of a new, empty log, which has a schema of its own."""
        return f"{self.url}?schema=log{next(self._schemas)}"

    def query(self, statement, url=None):
        schema = url.rpartition("=")[2] if url else "kvratchet"
        with psycopg.connect(self.local_url, options=f"-c search_path={schema}", autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "output").read_text()
        try:
            return self.query("SELECT 1")
        except psycopg.OperationalError:
            return False


class Etcd(Server):
    def __init__(self, host=None, certificates=None):
        super().__init__()
        self.ip, self._prefix = host.ip if host else "127.0.0.1", [*(host.prefix if host else ()), *DIES_WITH_US]
        self.endpoint, self.peer = f"{self.ip}:{free_port()}", f"http://{self.ip}:{free_port()}"
        self.members = [self]
        self.url = f"etcd://{self.endpoint}"
        self._certificates = certificates

    def start(self, wait=True):
        clients = f"{'https' if self._certificates else 'http'}://{self.endpoint}"
        flags = {"name": self.folder.name, "data-dir": self.folder / "data"}
        flags |= {"listen-client-urls": clients, "advertise-client-urls": clients}
        flags |= {"listen-peer-urls": self.peer, "initial-advertise-peer-urls": self.peer}
        flags["initial-cluster"] = ",".join(f"{member.folder.name}={member.peer}" for member in self.members)
        if folder := self._certificates:
            flags |= {"cert-file": folder / "cert.pem", "key-file": folder / "key.pem"}
            flags |= {"trusted-ca-file": folder / "ca.pem", "client-cert-auth": "true"}
        (self.folder / "output").unlink(missing_ok=True)
        self.launch([*self._prefix, "etcd", *(f"--{flag}={value}" for flag, value in flags.items())])
        if wait:
            self.wait_ready()

    def wait_ready(self):
        def is_ready():
            assert self.process.poll() is None, (self.folder / "output").read_text()
            return "ready to serve client requests" in (self.folder / "output").read_text()

        eventually(is_ready, 60)
