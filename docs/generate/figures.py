"""Fills a page's figures in from the saved results.

A page marks each place as `<!-- KIND SUITE :: ARGUMENT :: ... -->`, the text to replace, and `<!-- end -->`. The kinds
are the functions in `_KINDS`. Cases and candidates are chosen by regular expressions.
"""

import functools
import re
import statistics
from collections.abc import Callable

from docs.generate.markdown import table
from docs.generate.results import card, measurements
from quantlib.cli.bench.driver import Measurement

_PLACE = re.compile(r"(<!-- (?!end)(\w+) (.*?) -->).*?(<!-- end -->)", re.DOTALL)


def _value(row: Measurement) -> str:
    assert row.value is not None
    digits = f"{row.value:,.0f}" if row.value >= 99.95 else f"{row.value:#.3g}"
    return f"{digits}{'' if row.unit == '%' else ' '}{row.unit}"


def _ratio(row: Measurement) -> str:
    return f"{row.ratio:.2f}x"


def _figure(suite: str, cases: str, candidates: str) -> str:
    """A ratio, or the range of several."""
    rows = sorted(measurements(suite, cases, candidates), key=lambda row: row.ratio)
    return " to ".join(dict.fromkeys(map(_ratio, (rows[0], rows[-1]))))


def _mean(suite: str, cases: str, candidate: str) -> str:
    return f"{statistics.geometric_mean(row.ratio for row in measurements(suite, cases, candidate)):.2f}x"


def _lead(suite: str, case: str, candidate: str) -> str:
    """A candidate's speed over the fastest of the others."""
    ratios = {row.candidate: row.ratio for row in measurements(suite, case)}
    return f"{ratios.pop(candidate) / max(ratios.values()):.2f}x"


def _table(
    suite: str,
    cases: str,
    title: str,
    candidates: str = ".*",
    cell: Callable[[Measurement], str] = _ratio,
    transposed: bool = False,
) -> str:
    """A row for each text of the first group in `cases`, and a column for each candidate and text of a second group.

    The cells of the first candidate, which the ratios are over, always have its value.
    """
    baseline, rows, cells = measurements(suite, cases)[0].candidate, measurements(suite, cases, candidates), {}
    several = len({row.candidate for row in rows}) > 1
    for row in rows:
        name, *kind = next(re.finditer(f"^(?:{cases})$", row.case)).groups()
        place = name, ": ".join([*(text[0].upper() + text[1:] for text in kind), *[row.candidate] * several])
        has_value = row.candidate == baseline and row.value is not None
        cells[place[::-1] if transposed else place] = _value(row) if has_value else cell(row)
    names, columns = (list(dict.fromkeys(labels)) for labels in zip(*cells, strict=True))
    names.sort(key=lambda name: int(name) if name.isdigit() else 0)
    body = ([name, *(cells.get((name, column), "") for column in columns)] for name in names)
    return f"\n\n{table([title, *columns], body)}\n\n"


_KINDS: dict[str, Callable[..., str]] = {
    "card": card,
    "figure": _figure,
    "mean": _mean,
    "lead": _lead,
    "table": _table,
    "transposed": functools.partial(_table, transposed=True),
    "values": functools.partial(_table, cell=_value),
}


def filled(page: str) -> str:
    return _PLACE.sub(lambda place: place[1] + _KINDS[place[2]](*place[3].split(" :: ")) + place[4], page)
