"""The pages that are generated. `python -m docs.generate` writes them, and a test fails if one is stale."""

from collections.abc import Callable
from pathlib import Path

from docs.generate import api, chart, cli, figures, support

ROOT = Path(__file__).parents[2]


def _with_figures(path: str) -> Callable[[], str]:
    return lambda: figures.filled((ROOT / path).read_text(encoding="utf-8"))


# Each page's path from the root, and the function that returns its text. That text may not depend on the versions of
# Python and PyTorch, on optional packages, on the GPU or on the terminal.
PAGES: dict[str, Callable[[], str]] = {
    "docs/reference/api.md": api.page,
    "docs/reference/cli.md": cli.page,
    "docs/reference/support.md": support.page,
    "docs/results/models.svg": chart.page,
    **{path: _with_figures(path) for path in ("README.md", "docs/benchmarks.md", "docs/reference/numerics.md")},
}
