"""A GEMM that reads ranges of rows from anywhere in `a`, and writes each to a range of its own in the result.

It is the grouped GEMM with one matrix for every group, so reordering rows costs no pass over them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.formats import BLOCK, ceil_div, round_up
from quantlib.launch import count_gemm
from quantlib.matmul.backends.hopper import launch as hopper
from quantlib.matmul.dispatch import GROUPED_BACKENDS, select
from quantlib.matmul.epilogues import NO_EPILOGUE, EpilogueArgs
from quantlib.matmul.problem import RANGE_ROWS, Grouping, StridedRanges, describe
from quantlib.quantize.grouped.metadata import TABLE_WIDTH, TILE_ROWS, TILE_START
from quantlib.target import target_of
from quantlib.tensor import QuantizedTensor

# Below this share of useful rows in its tiles, a dense GEMM and a copy are faster.
_LEAST_FILL = 0.85
# A persistent kernel's blocks hold their SMs to the end. Twice as many, of half the work, let a collective in halfway.
# With a shorter K, starting them costs more than that gains.
_LONG_TILES_K = 2048


class RowRange(NamedTuple):
    source: int
    destination: int
    length: int


class RowRemap(NamedTuple):
    """The ranges of one launch. `tiles` is as in `GroupMetadata`."""

    ranges: Sequence[RowRange]
    tiles: Tensor
    strided: StridedRanges | None


def can_remap(ranges: Sequence[RowRange]) -> bool:
    room, rows = sum(round_up(part.length, TILE_ROWS) for part in ranges), sum(part.length for part in ranges)
    return all(part.source % TILE_START == 0 for part in ranges) and 0 < _LEAST_FILL * room <= rows


def _as_strided(ranges: Sequence[RowRange]) -> StridedRanges | None:
    (source, destination, length), second = ranges[0], ranges[min(1, len(ranges) - 1)]
    pitches = second.source - source, second.destination - destination
    even = [
        RowRange(source + index * pitches[0], destination + index * pitches[1], length) for index in range(len(ranges))
    ]
    if length % RANGE_ROWS or list(ranges) != even:
        return None
    return StridedRanges(len(ranges), length, source, pitches[0], destination, pitches[1])


def make_row_remap(ranges: Sequence[RowRange], device: torch.device) -> RowRemap:
    """The tables for ranges that `can_remap` accepts."""
    tiles = [
        [0, source + TILE_ROWS * tile, first + TILE_ROWS * tile, first, first + length]
        for source, first, length in ranges
        for tile in range(ceil_div(length, TILE_ROWS))
    ]
    rows = [row + [0] * (TABLE_WIDTH - len(row)) for row in ([len(tiles)], *tiles)]
    return RowRemap(ranges, torch.tensor(rows, dtype=torch.int32, device=device), _as_strided(ranges))


def remapped_gemms(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: Tensor | None,
    remaps: Sequence[RowRemap],
    out: Tensor,
    requested: str | None = None,
) -> Callable[[int], None]:
    """A function that launches the GEMM for one of the `remaps`, and leaves other rows of `out` as they are.

    `a` has 1x128 scales and `b` 128x128 ones, and neither is empty. The launches are meant to run side by side, so the
    backend is the one that suits all their tiles together. Rows of `a` are not read before their launch.
    """
    (m, n), target, counts = out.shape, target_of(a.device), [len(remap.tiles) - 1 for remap in remaps]
    grouping = Grouping(1, round_up(n, BLOCK), sum(counts), (a._scale.shape[1], b._scale.shape[1]))
    problem = describe(a, b, NO_EPILOGUE if bias is None else EpilogueArgs("Bias", bias=bias), out.dtype)
    backend = select(problem._replace(m=m, grouping=grouping), a.device, requested)
    problem = problem._replace(m=m, grouping=grouping._replace(tiles=max(counts)))
    if problem.k >= _LONG_TILES_K:
        target = target._replace(sms=2 * target.sms)
    run: Any = functools.partial(_reference, a, b, bias, out)
    tables: Sequence[Any] = remaps
    if backend == "hopper" and all(remap.strided for remap in remaps):
        run, tables = hopper.grouped_launcher(problem, a, b, bias, out, target), [w.strided for w in remaps]
    elif backend != "reference":
        launcher = GROUPED_BACKENDS[backend].grouped_launcher
        run, tables = launcher(problem, a, b, bias, out, target), [remap.tiles for remap in remaps]

    def launch(index: int) -> None:
        count_gemm(backend)
        run(tables[index])

    return launch


def _reference(a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None, out: Tensor, remap: RowRemap) -> None:
    left, right = a.dequantize(torch.float64), b.dequantize(torch.float64)
    for source, first, length in remap.ranges:
        result = left[source : source + length] @ right.t()
        out[first : first + length] = result if bias is None else result + bias
