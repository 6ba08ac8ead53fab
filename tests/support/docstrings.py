"""Finds the public Python items that `tests/surface.txt` lists, and their docstrings, for a test and for Sphinx."""

import ast
import inspect
import re
import sys
import textwrap
from functools import cache
from importlib import import_module
from itertools import pairwise
from typing import NamedTuple

from helpers import ROOT
from surface import PACKAGES, RETURNED

RETURNED_PACKAGE = "returned"
"""Stands for the package of a class that calls return but no package exports."""


class PublicName(NamedTuple):
    """A name that a package exports, or a class that a public call returns."""

    package: str
    name: str
    value: object
    members: list[str]


def public_names():
    listed = (ROOT / "tests/surface.txt").read_text()

    def members(path):
        return re.findall(rf"(?m)^{re.escape(path)}\.([A-Za-z]\w*)(?:$|\(| = )", listed)

    for package in PACKAGES:
        module = import_module(f"kvratchet.{package}")
        for name in sorted(module.__all__):
            yield PublicName(package, name, getattr(module, name), members(f"{package}.{name}"))
    for kind in RETURNED:
        yield PublicName(RETURNED_PACKAGE, kind.__name__, kind, members(f"{RETURNED_PACKAGE} {kind.__name__}"))


def is_constant(value):
    """Type aliases count as constants: neither can carry a `__doc__` of its own."""
    return not inspect.isclass(value) and not inspect.isroutine(value)


def docstring(public):
    """Return the docstring that the source gives the name. One that Python generates or inherits does not count."""
    if inspect.isclass(public.value):
        return ast.get_docstring(_parse(public.value).body[0]) or ""
    if not is_constant(public.value):
        return public.value.__doc__ or ""
    for name, module in list(sys.modules.items()):
        is_ours = name.startswith("kvratchet.") and vars(module).get(public.name) is public.value
        if is_ours and (found := _assignment_docstrings(_parse(module).body).get(public.name)):
            return found
    return ""


def member_docstring(kind, name):
    """Return the docstring of a method, property or field, from the class or the nearest base that has one."""
    for base in kind.__mro__:
        if base.__module__.startswith("kvratchet") and (found := _member_docstrings(base).get(name)):
            return found
    return ""


@cache
def _parse(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing)))


@cache
def _member_docstrings(kind):
    body = _parse(kind).body[0].body
    found = _assignment_docstrings(body)
    for method in body:
        if isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef):
            if text := ast.get_docstring(method):
                found[method.name] = text
            if method.name == "__init__":
                found |= _assignment_docstrings(method.body)
    return found


def _assignment_docstrings(statements):
    found = {}
    for statement, following in pairwise(statements):
        match statement, following:
            case (
                ast.Assign(targets=[target]) | ast.AnnAssign(target=target),
                ast.Expr(value=ast.Constant(value=str(text))),
            ):
                found[ast.unparse(target).removeprefix("self.")] = inspect.cleandoc(text)
    return found
