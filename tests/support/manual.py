"""Reads the manual's samples, and follows a page in a shell as a reader would."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL

from helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
HOSTS = " && ".join(f"ip address add 10.0.0.{number}/32 dev lo" for number in range(1, 10))
IN_A_NAMESPACE = ["unshare", "--map-root-user", "--net", "sh", "-c", f'ip link set lo up && {HOSTS} && exec "$@"', "sh"]


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)


def samples(page, language):
    return [code for kind, code in blocks(page) if kind == language]


def file_name(code):
    """Return the file name in a sample's first line, if any. Such a sample is saved for later samples to use."""
    return (match := re.match(r"# (\w+\.\w+)\n", code)) and match[1]


def as_script(shell):
    """Return a shell sample as a script that ends by itself.

    Lines marked `# on HOST` run at the same time. A line marked `# until interrupted` passes if it is still running
    after 8 s.
    """
    shell = re.sub(r"(?m)^(.*?) +# on 10\.0\.0\.\d.*", r"\1 & hosts+=($!)", shell)
    shell = re.sub(
        r"(?m)^(.*?) +# until interrupted.*", r"status=0; timeout 8 \1 || status=$?; test $status = 124", shell
    )
    return shell + 'for host in "${hosts[@]}"; do wait "$host"; done; hosts=()\n'


def follow(page, folder, before=""):
    """Save a page's files, run its shell samples in one shell, and check that its `text` samples were printed."""
    for shared in ("examples", "benchmarks"):
        (folder / shared).symlink_to(ROOT / shared)
    script = before
    for language, code in blocks(page):
        if name := file_name(code):
            (folder / name).write_text(code)
        elif language == "sh":
            script += as_script(code)
    output = run_shell(script, folder, IN_A_NAMESPACE)
    for line in "".join(samples(page, "text")).splitlines():
        assert line == "..." or line in output, f"{line!r} is not in:\n{output}"
    return output


def with_our_programs():
    return os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def run_shell(script, folder, prefix=()):
    with (folder / "output").open("w+") as output:
        command = [*prefix, "bash", "-eo", "pipefail", "-c", script]
        shell = subprocess.Popen(
            command, cwd=folder, env=with_our_programs(), stdout=output, stderr=output, start_new_session=True
        )
        try:
            shell.wait()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, SIGKILL)
    printed = (folder / "output").read_text()
    assert shell.returncode == 0, printed
    return printed
