"""Sphinx's settings. `make docs` builds the manual and the API reference into build/docs.

The Markdown pages hold no Sphinx markup, so that they read well in the repository. This file adds the tables of
contents as Sphinx reads the pages, and writes the API pages into docs/api, which git ignores.
"""

import inspect
import re
import sys
import textwrap
from enum import Enum
from itertools import groupby
from pathlib import Path

from sphinx.util.typing import get_type_hints, stringify_annotation

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS.parent / "tests/support"))

from docstrings import RETURNED_PACKAGE, docstring, is_constant, member_docstring, public_names  # noqa: E402

project = "kvratchet"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxcontrib.mermaid"]

# The source folder is the repository's root, because the README and the changelog are part of the manual.
root_doc = "docs/README"
include_patterns = ["*.md", "docs/**"]
exclude_patterns = [".*", "build"]
default_role = "code"

myst_heading_anchors = 4
myst_fence_as_directive = ["mermaid"]
mermaid_height = "auto"

autodoc_typehints = "signature"
python_maximum_signature_line_length = 100
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "kvratchet"
html_show_copyright = False
html_copy_source = False


def setup(app):
    app.connect("builder-inited", write_api_pages)
    app.connect("source-read", add_tables_of_contents)
    app.connect("autodoc-process-signature", hide_private_parameters)
    app.connect("autodoc-process-docstring", escape_docstring)
    app.connect("build-finished", write_front_page)


def write_api_pages(app):
    """Write one page for each public package, with exactly the names and members that tests/surface.txt lists."""
    (DOCS / "api").mkdir(exist_ok=True)
    for package, names in groupby(public_names(), lambda public: public.package):
        if package == RETURNED_PACKAGE:
            title, introduction = "Returned classes", "Public calls return these classes. No package exports them."
        else:
            title, introduction = f"kvratchet.{package}", f".. py:module:: kvratchet.{package}"
        parts = [f"{title}\n{'=' * len(title)}", introduction, *map(directive_for, names)]
        (DOCS / f"api/{package}.rst").write_text("\n\n".join(parts) + "\n")


def directive_for(public):
    if is_constant(public.value):
        return directive(f"py:data:: {public.name}", value_option(public.value), escape_suffixes(docstring(public)))
    if not inspect.isclass(public.value):
        return directive(f"autofunction:: {public.name}")
    kind = public.value
    options = [":class-doc-from: both"] if member_docstring(kind, "__init__") else []
    fields_first = sorted(public.members, key=lambda name: inspect.isroutine(getattr(kind, name, None)))
    members = "\n\n".join(member_directive(kind, name) for name in fields_first)
    if issubclass(kind, Exception):
        return directive(f"autoexception:: {public.name}", [*options, ":show-inheritance:"], members)
    module = f".. py:currentmodule:: {kind.__module__}\n\n" if public.package == RETURNED_PACKAGE else ""
    return module + directive(f"autoclass:: {public.name}", options, members)


def member_directive(kind, name):
    member = getattr(kind, name, None)
    if isinstance(member, property):
        return directive(f"autoproperty:: {name}")
    if inspect.isfunction(member) or inspect.ismethod(member):
        return directive(f"automethod:: {name}")
    # Autodoc misses a field that a base class sets in `__init__`, so fields are described here.
    annotation = get_type_hints(kind).get(name)
    options = [f":type: {stringify_annotation(annotation, 'smart')}"] if annotation else []
    text = escape_suffixes(member_docstring(kind, name))
    return directive(f"py:attribute:: {name}", options + value_option(member), text)


def value_option(value):
    value = value.value if isinstance(value, Enum) else value
    return [f":value: {value!r}"] if isinstance(value, str | int | float) else []


def directive(heading, options=(), body=""):
    return f".. {heading}\n" + textwrap.indent("\n".join([*options, "", body]), "   ")


def add_tables_of_contents(app, page, source):
    """Build the sidebar from the index's lists of links, and list the API pages on the page that introduces them."""
    if page == root_doc:
        for section in source[0].split("\n## ")[1:]:
            pages = re.findall(r"(?m)^- \[.*?\]\((.*?)\.md\)", section)
            source[0] += toctree(":hidden:", f":caption: {section.splitlines()[0]}", "", *pages)
    elif page == "docs/reference/api":
        packages = dict.fromkeys(public.package for public in public_names())
        source[0] += "\n## Contents\n" + toctree(":maxdepth: 1", "", *(f"../api/{package}" for package in packages))


def toctree(*lines):
    return "\n".join(["", "```{toctree}", *lines, "```", ""])


def hide_private_parameters(app, kind, name, thing, options, signature, returns):
    """Hide the parameters that begin with an underscore, and the constructors that only the library calls."""
    if not signature:
        return None
    if kind in ("class", "exception") and not has_public_constructor(thing):
        return "", None
    # Annotations and defaults may hold commas, so a parameter ends only at a comma outside all brackets.
    parameters, depth = [""], 0
    for character in signature[1:-1]:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0:
            parameters.append("")
        else:
            parameters[-1] += character
    shown = ",".join(parameter for parameter in parameters if not parameter.strip().startswith("_"))
    return f"({shown.removesuffix(', *').strip()})", returns


def has_public_constructor(kind):
    return f".{kind.__name__}(" in (DOCS.parent / "tests/surface.txt").read_text()


def escape_docstring(app, kind, name, thing, options, lines):
    lines[:] = map(escape_suffixes, lines)


def escape_suffixes(text):
    """Escape a letter that directly follows a code span, as in a plural. reStructuredText would refuse it."""
    return re.sub(r"(``?[^`]+``?)(\w?)", lambda match: f"{match[1]}\\ {match[2]}" if match[2] else match[1], text)


def write_front_page(app, error):
    redirect = f'<!DOCTYPE html><meta http-equiv="refresh" content="0; url={root_doc}.html">\n'
    Path(app.outdir, "index.html").write_text(redirect)
