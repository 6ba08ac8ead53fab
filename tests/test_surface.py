"""Whatever a release has made public stays, and is documented. CONTRIBUTING.md says how `surface.txt` may change."""

import inspect
import re

import pytest
from docstrings import docstring, member_docstring, public_names
from helpers import ROOT
from manual import PAGES
from surface import surface

LISTED = (ROOT / "tests/surface.txt").read_text().splitlines()


def test_nothing_has_left_or_changed_and_nothing_is_public_by_accident():
    found = surface()
    assert [line for line in LISTED if line not in found] == [], "programs that use these would break"
    assert [line for line in found if line not in LISTED] == [], "make these private, or list them for good"


@pytest.mark.parametrize("kind", ["scenario ", "kv_", "metric ", "failure code ", "environment "])
def test_the_manual_names_all_that_has_no_docstring(kind):
    manual = words("".join(page.read_text() for page in PAGES))
    lines = [re.sub(r"=.*|: .*|^metric kvratchet_", "", line) for line in LISTED if line.startswith(kind)]
    missing = {name for name in words(" ".join(lines)) if not {name, f"{name}_total"} & manual}
    assert lines and sorted(missing) == []


def test_every_public_python_item_has_a_docstring():
    missing = []
    for public in public_names():
        missing += [] if docstring(public) else [public.name]
        missing += [f"{public.name}.{name}" for name in public.members if not member_docstring(public.value, name)]
    assert not missing, " ".join(missing)


def test_every_public_parameter_is_named_in_a_docstring():
    missing = []
    for public in public_names():
        path = f"{public.package}.{public.name}"
        text, documented_members = docstring(public), set()
        if inspect.isclass(public.value):
            text += " " + member_docstring(public.value, "__init__")
            # A struct's parameters are its fields, which have docstrings of their own.
            documented_members = {name for name in public.members if member_docstring(public.value, name)}
        missing += [f"{public.name}({name})" for name in parameters_of(path) - words(text) - documented_members]
        for member in public.members:
            # An awaitable method may leave its parameters to the blocking method that it mirrors.
            blocking = "close" if member == "aclose" else member.removesuffix("_async")
            named = words(" ".join([text, *(member_docstring(public.value, each) for each in (member, blocking))]))
            missing += [f"{public.name}.{member}({name})" for name in parameters_of(f"{path}.{member}") - named]
    assert not missing, " ".join(missing)


def words(text):
    return set(re.findall(r"\w+", text))


def parameters_of(path):
    """Return the names of the parameters that `surface.txt` lists for a callable."""
    signature = next((line.removeprefix(path) for line in LISTED if line.startswith(f"{path}(")), "")
    return set(re.findall(r"(?:^\(|, )\**([a-z]\w*)", signature))
