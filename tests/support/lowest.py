"""Prints what `make test-lowest` installs: each dependency and extra at the lowest version that pyproject.toml allows.

The test tools keep their versions from constraints.txt. So does torch, whose other builds bring gigabytes of CUDA.
"""

import re
import tomllib
from pathlib import Path

_AS_CONSTRAINED = ("pytest", "pytest-timeout", "pytest-xdist", "pyyaml", "torch", "trio")


def lowest_requirements(pyproject: str, constraints: str) -> list[str]:
    project = tomllib.loads(pyproject)["project"]
    extras = [requirements for name, requirements in project["optional-dependencies"].items() if name != "dev"]
    pins = {line for line in constraints.splitlines() if line.partition("==")[0] in _AS_CONSTRAINED}
    for requirement in (each for requirements in (project["dependencies"], *extras) for each in requirements):
        bound = re.fullmatch(r"([\w.-]+)(\[.*\])?\s*>=\s*([\w.]+)[^;]*(;.*)?", requirement)
        if bound is None:
            raise ValueError(f"pyproject.toml: {requirement} must begin with a lower bound, as in name>=1.2")
        name, its_extras, version, marker = bound.groups("")
        if name not in _AS_CONSTRAINED:
            pins.add(f"{name}{its_extras}=={version}{marker}")
    return sorted(pins)


if __name__ == "__main__":
    print(*lowest_requirements(Path("pyproject.toml").read_text(), Path("constraints.txt").read_text()), sep="\n")
