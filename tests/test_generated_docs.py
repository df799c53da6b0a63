"""The generated pages are current, and the docstrings behind the API page cover the public interface."""

import ast
import re

import pytest

import quantlib as ql
from docs.generate import PAGES, ROOT, api, cli

ENTRIES = [entry for group in api.entries().values() for entry in group]
ENTRIES_AND_MEMBERS = [member for entry in ENTRIES for member in (entry, *entry.members)]


@pytest.mark.parametrize("path", PAGES)
def test_the_page_is_current(path):
    assert (ROOT / path).read_text(encoding="utf-8") == PAGES[path](), "run `python -m docs.generate`"


def exported_by(path):
    assignments = [node for node in ast.parse(path.read_text(encoding="utf-8")).body if isinstance(node, ast.Assign)]
    return next((ast.literal_eval(a.value) for a in assignments if ast.unparse(a.targets[0]) == "__all__"), [])


def test_the_api_page_has_every_public_name():
    modules = (ROOT / "quantlib").glob("[a-z]*.py")
    public = {f"quantlib.{path.stem}.{name}" for path in modules for name in exported_by(path)}
    public |= {f"quantlib.{name}" for name in ql.__all__}
    assert public - {entry.path for entry in ENTRIES} == set(), "add these to a task in docs/generate/api.py"


def test_every_public_name_has_a_docstring():
    assert [entry.name for entry in ENTRIES_AND_MEMBERS if not entry.docstring.description] == []


def test_each_docstring_has_its_signatures_arguments_in_order():
    documented = {e.name: [name for name, _ in e.docstring.items("Args")] for e in ENTRIES_AND_MEMBERS}
    declared = {e.name: [p.partition("=")[0] for p in e.parameters or () if p != "*"] for e in ENTRIES_AND_MEMBERS}
    assert documented == declared


def test_each_docstring_of_a_result_has_its_fields():
    results = [entry for entry in ENTRIES if entry.parameters is None]
    documented = {entry.name: tuple(name for name, _ in entry.docstring.items("Attributes")) for entry in results}
    assert documented == {entry.name: entry.fields for entry in results}


def test_the_command_lines_page_has_every_environment_variable():
    files = [path for folder in ("quantlib", "modules", "recipes") for path in (ROOT / folder).rglob("*.py")]
    source = "".join(path.read_text(encoding="utf-8") for path in files)
    read = {*re.findall(r'"(QUANTLIB_\w+)"', source), *re.findall(r'os\.environ(?:\.get\(|\[)"(\w+)"', source)}
    assert "QUANTLIB_DISABLE" in read
    assert read - set(re.findall(r"`(\w+)`", cli.page())) == set()
