"""Fills a page's figures in from the output of `python -m quantlib bench SUITE --json`, which docs/results holds.

A page marks each place as `<!-- KIND SUITE :: ARGUMENT :: ... -->`, the text to replace, and `<!-- end -->`. The kinds
are the functions in `_KINDS`.
"""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from docs.generate.markdown import table
from quantlib.cli.bench.driver import Measurement

RESULTS = Path(__file__).parents[1] / "results"

_PLACE = re.compile(r"(<!-- (?!end)(\w+) (.*?) -->).*?(<!-- end -->)", re.DOTALL)


@functools.cache
def _saved(suite: str) -> Any:
    return json.loads((RESULTS / f"{suite}.json").read_text(encoding="utf-8"))


def _rows(suite: str, cases: str) -> list[Measurement]:
    """The rows whose case matches that regular expression."""
    rows = [Measurement(**row) for row in _saved(suite)["suites"][suite] if re.fullmatch(cases, row["case"])]
    if not rows:
        raise ValueError(f"docs/results/{suite}.json has no case that matches {cases!r}")
    return rows


def _value(row: Measurement) -> str:
    assert row.value is not None
    digits = f"{row.value:,.0f}" if row.value >= 99.95 else f"{row.value:#.3g}"
    return f"{digits}{'' if row.unit == '%' else ' '}{row.unit}"


def _ratio(row: Measurement) -> str:
    return f"{row.ratio:.2f}x"


def _card(suite: str) -> str:
    return _saved(suite)["system"]["gpu"].split()[1]  # "NVIDIA H100 80GB HBM3"


def _figure(suite: str, cases: str, candidate: str) -> str:
    """A candidate's ratio, or the range of its ratios in several cases."""
    rows = sorted((row for row in _rows(suite, cases) if row.candidate == candidate), key=lambda row: row.ratio)
    return " to ".join(dict.fromkeys(map(_ratio, (rows[0], rows[-1]))))


def _table(suite: str, cases: str, title: str, cell: Callable[[Measurement], str] = _ratio) -> str:
    """A row for each text of the first group in `cases`, and a column for each candidate and text of a second group.

    The first candidate's cells always have its value.
    """
    rows, cells = _rows(suite, cases), {}
    for row in rows:
        name, *kind = next(re.finditer(f"^(?:{cases})$", row.case)).groups()
        is_baseline = row.candidate == rows[0].candidate and row.value is not None
        cells[name, ": ".join([*map(str.capitalize, kind), row.candidate])] = _value(row) if is_baseline else cell(row)
    names, columns = (list(dict.fromkeys(labels)) for labels in zip(*cells, strict=True))
    names.sort(key=lambda name: int(name) if name.isdigit() else 0)
    body = ([name, *(cells.get((name, column), "") for column in columns)] for name in names)
    return f"\n\n{table([title, *columns], body)}\n\n"


_KINDS: dict[str, Callable[..., str]] = {
    "card": _card,
    "figure": _figure,
    "table": _table,
    "values": functools.partial(_table, cell=_value),
}


def filled(page: str) -> str:
    return _PLACE.sub(lambda place: place[1] + _KINDS[place[2]](*place[3].split(" :: ")) + place[4], page)
