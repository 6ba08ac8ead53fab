"""A node in a process of its own, which runs the lines that a test gives it."""

import ast
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

SERVE = """
import gc, os, sys, threading, time, numpy as np
from kvratchet.runtime import *

def resources():
    gc.collect()
    pages = int(open("/proc/self/statm").read().split()[1])
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), pages * os.sysconf("SC_PAGESIZE")

for line in sys.stdin:
    statements, _, result = eval(line).rpartition("\\n")
    exec(statements)
    print(repr(eval(result)), flush=True)
"""


class Remote:
    def __init__(self, prefix=()):
        command = [*prefix, sys.executable, "-c", SERVE]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __call__(self, *lines):
        """Returns the value of the last line."""
        print(repr("\n".join(lines)), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, f"the process ended on {lines}"
        return ast.literal_eval(answer)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


class Host:
    """A network namespace that lasts as long as `holder`."""

    def __init__(self, holder):
        self.pid = holder.process.pid
        holder("None")  # once it answers, it has its namespace
        self.prefix = ["nsenter", f"--target={self.pid}", "--user", "--net", "--preserve-credentials"]

    def run(self, *commands):
        for command in commands:
            subprocess.run([*self.prefix, *command.split()], check=True, env={"PATH": f"{os.defpath}:/usr/sbin:/sbin"})


@contextmanager
def two_hosts():
    """Joined by one link, `v0` on each, as 10.9.0.1 and 10.9.0.2, and fd09::1 and fd09::2. They reach nothing else."""
    unshare = ["unshare", "--map-root-user", "--net"]
    probe = f"PATH=$PATH:/usr/sbin:/sbin {' '.join(unshare)} ip link add type veth"
    if subprocess.run(probe, shell=True, capture_output=True, check=False).returncode:
        pytest.skip("it takes iproute2, and leave to make network namespaces")
    with Remote(unshare) as first_holder:
        first = Host(first_holder)
        with Remote([*first.prefix, "unshare", "--net"]) as second_holder:
            second = Host(second_holder)
            first.run(f"ip link add v0 type veth peer name v0 netns {second.pid}")
            for number, host in enumerate((first, second), 1):
                host.run(f"ip address add 10.9.0.{number}/24 dev v0", f"ip address add fd09::{number}/64 dev v0 nodad")
                host.run("ip link set lo up", "ip link set v0 up")
            yield first, second
