"""Two loss curves, drawn in text."""

import itertools
import math
import statistics

_WIDTH, _HEIGHT = 60, 14


def _resample(losses: list[float]) -> list[float]:
    edges = [column * len(losses) // _WIDTH for column in range(_WIDTH + 1)]
    return [statistics.fmean(losses[start : max(end, start + 1)]) for start, end in itertools.pairwise(edges)]


def chart(wide_name: str, wide: list[float], fp8: list[float]) -> str:
    curves = {"o": _resample(wide), "x": _resample(fp8)}
    finite = [value for curve in curves.values() for value in curve if math.isfinite(value)] or [0.0]
    top = max(finite)
    row_height = (top - min(finite)) / (_HEIGHT - 1) or 1.0
    grid = [[" "] * _WIDTH for _ in range(_HEIGHT)]
    for mark, curve in curves.items():
        for column, value in enumerate(curve):
            if math.isfinite(value):
                row = grid[round((top - value) / row_height)]
                row[column] = mark if row[column] == " " else "*"
    lines = [f"{top - index * row_height:7.3f} |{''.join(row)}".rstrip() for index, row in enumerate(grid)]
    axis = [f"{'+':>9}{'-' * _WIDTH}", f"{'step 1':>15}{len(wide):>{_WIDTH - 6}}"]
    return "\n".join([f"Training loss (o {wide_name}, x FP8, * both)", *lines, *axis])
