"""Makes a venv with one build of vLLM, on the CPU build of torch, and with this project.

    python tests/vllm/install.py .venv-vllm vllm==0.35.0 [MORE PACKAGES]

vLLM declares gigabytes of CUDA packages that no test here needs, so its other requirements are installed by name.
"""

import re
import subprocess
import sys
import venv
from email import message_from_string
from pathlib import Path

FOR_A_GPU = re.compile(
    r"torch|triton|nvidia|flashinfer|tilelang|PyNvVideoCodec|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming"
)


def main(folder, build, *more):
    venv.create(folder, with_pip=True, clear=True)

    def install(*arguments):
        # The tests import few of these modules, so compiling them all would waste time.
        subprocess.run([Path(folder, "bin/pip"), "install", "--quiet", "--no-compile", *arguments], check=True)

    install("--no-deps", build)
    [metadata] = Path(folder).glob("lib/*/site-packages/vllm*.dist-info/METADATA")
    declared = message_from_string(metadata.read_text()).get_all("Requires-Dist")
    needed = [each for each in declared if not FOR_A_GPU.match(each) and "extra ==" not in each]
    project = Path(__file__).resolve().parents[2]
    install(
        "--no-warn-conflicts",
        "torch==2.13.0",
        *needed,
        "pytest",
        "pytest-timeout",
        *more,
        "--editable",
        f"{project}[gateway]",
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
