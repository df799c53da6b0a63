"""Reads the manual. A page is named by its path from the repository's root."""

import re

from tests.support.process import ROOT

PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md"))]
GUIDE = [page for page in PAGES if page.startswith("docs/guide/")]

_FENCED = re.compile(r"^( *)(```|~~~)(.*?)\n(.*?)^\1\2$", re.DOTALL | re.MULTILINE)


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    """The page without its fenced blocks."""
    return _FENCED.sub("", text(page))


def fenced(page):
    """The language and the contents of each fenced block."""
    return [(language, re.sub(f"(?m)^{indent}", "", code)) for indent, _, language, code in _FENCED.findall(text(page))]


def blocks(page, language="python"):
    return [code for found, code in fenced(page) if found == language]
