"""Makes a venv with SGLang and its router, on the CPU build of torch, and with this project.

    python tests/sglang/install.py .venv-sglang

SGLang declares gigabytes of CUDA packages that no test here needs, so its other requirements are installed by name.
"""

import subprocess
import sys
import venv
from pathlib import Path

WITHOUT_REQUIREMENTS = "sglang==1.0.1 sglang-router==0.3.2 torchvision==0.29.1 triton==3.9.0 xgrammar==0.2.9"
NEEDED = """
    torch==2.13.0 aiohttp anthropic apache-tvm-ffi==0.1.11 blake3 compressed-tensors==0.18.0 dill distro einops fastapi
    gguf interegular IPython jsonschema llguidance<2 meteorjson<4 msgspec nvidia-ml-py openai==2.8.0
    openai-harmony==0.0.4 orjson partial_json_parser pillow<13 prometheus-client protobuf psutil pybase64
    python-multipart pyzmq requests scipy sentencepiece setproctitle soundfile tiktoken transformers==5.19.0 uvicorn
    uvloop watchfiles xxhash zstandard pytest pytest-timeout
"""
WITHOUT_KERNELS = '''"""Stands in for SGLang's compiled kernels, which it imports and never calls in these tests."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not installed")

    return missing
'''


def main(folder):
    venv.create(folder, with_pip=True, clear=True)

    def install(*arguments):
        subprocess.run([Path(folder, "bin/pip"), "install", "--quiet", "--no-compile", *arguments], check=True)

    install(*NEEDED.split(), "--editable", f"{Path(__file__).resolve().parents[2]}[gateway]")
    install("--no-deps", *WITHOUT_REQUIREMENTS.split())
    [packages] = Path(folder).glob("lib/*/site-packages")
    # This module registers operators that torchvision's CUDA build cannot load beside the CPU build of torch.
    (packages / "torchvision/_meta_registrations.py").write_text("")
    (packages / "sgl_kernel").mkdir()
    for module in ("__init__", "mamba"):
        (packages / f"sgl_kernel/{module}.py").write_text(WITHOUT_KERNELS)


if __name__ == "__main__":
    main(*sys.argv[1:])
