"""Runs the examples of the guide's pages."""

import re

from tests.support.process import ROOT


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / f"docs/guide/{page}.md").read_text(), re.DOTALL)


def run(code, names=None):
    """The names that the code leaves, beside those that it was given."""
    exec(code, names := {"__name__": "example"} | (names or {}))
    return names
