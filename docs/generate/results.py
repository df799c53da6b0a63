"""Reads the output of `python -m quantlib bench SUITE --json`, which docs/results holds."""

import functools
import json
import re
from pathlib import Path
from typing import Any

from quantlib.cli.bench.driver import Measurement

RESULTS = Path(__file__).parents[1] / "results"


@functools.cache
def _saved(suite: str) -> Any:
    return json.loads((RESULTS / f"{suite}.json").read_text(encoding="utf-8"))


def card(suite: str) -> str:
    return _saved(suite)["system"]["gpu"].split()[1]  # "NVIDIA H100 80GB HBM3"


def measurements(suite: str, cases: str, candidates: str = ".*") -> list[Measurement]:
    """The rows whose case and candidate match those regular expressions."""
    rows = [Measurement(**row) for row in _saved(suite)["suites"][suite]]
    rows = [row for row in rows if re.fullmatch(cases, row.case) and re.fullmatch(candidates, row.candidate)]
    if not rows:
        raise ValueError(f"docs/results/{suite}.json has no case {cases!r} with a candidate {candidates!r}")
    return rows
