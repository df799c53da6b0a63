"""The README's chart: each row of the `models` suite, in speed and memory over its fastest bf16 candidate."""

from collections.abc import Iterator
from html import escape

from docs.generate.results import card, measurements

_WIDTH, _TOP, _ROW, _BAR = 890, 64, 22, 14
_LABELS_END, _PIXELS_PER_UNIT = 270, 180
# Each panel's title, cases, left edge and colour.
_PANELS = (
    ("Speed (higher is better)", ".* tokens, over .*", 280, "#1f6fb2"),
    ("Peak memory without the weights", ".* tokens, peak over .*", 610, "#b8651b"),
)


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(text)}</text>'


def _panel(title: str, cases: str, left: int, colour: str) -> Iterator[str]:
    rows, baseline = measurements("models", cases, "quantlib"), left + _PIXELS_PER_UNIT
    bottom = _TOP + len(rows) * _ROW
    yield _text(left, _TOP - 12, title, ' font-weight="bold"')
    for index, row in enumerate(rows):
        y, length = _TOP + index * _ROW, row.ratio * _PIXELS_PER_UNIT
        yield f'<rect x="{left}" y="{y}" width="{length:.1f}" height="{_BAR}" fill="{colour}"/>'
        yield _text(max(left + length, baseline) + 6, y + _BAR - 2, f"{row.ratio:.2f}x")
    yield f'<path d="M{baseline} {_TOP - 4}V{bottom}" stroke="#111" stroke-dasharray="4 3"/>'
    yield _text(baseline, bottom + 14, "the best bf16", ' text-anchor="middle"')


def page() -> str:
    names = [row.case.partition(", over ")[0] for row in measurements("models", _PANELS[0][1], "quantlib")]
    height = _TOP + len(names) * _ROW + 26
    title = f"Forward and backward on an {card('models')}: quantlib's defaults, eager, over the fastest bf16 setup"
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" height="{height}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#111">',
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
        _text(_WIDTH / 2, 24, title, ' font-size="15" text-anchor="middle"'),
        *(_text(_LABELS_END, _TOP + i * _ROW + _BAR - 2, name, ' text-anchor="end"') for i, name in enumerate(names)),
        *(line for panel in _PANELS for line in _panel(*panel)),
        "</svg>",
    ]
    return "\n".join(lines) + "\n"
