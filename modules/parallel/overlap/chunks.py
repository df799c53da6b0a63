"""How the rows of a sequence that is sharded over ranks are cut into chunks.

Each rank has `outer` sequences of `length` rows, and a chunk is the same range of those rows on every rank. A
collective lays a chunk out rank by rank, so the *transfer* order is (chunk, rank, row). The *layer's* order is
(sequence, rank, row).
"""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from quantlib.formats import ROW_MULTIPLE, ceil_div, round_up
from quantlib.matmul.problem import RANGE_ROWS
from quantlib.matmul.row_remap import RowRange, RowRemap, can_remap, make_row_remap


class Chunks(NamedTuple):
    """The cut. `inward` remaps each chunk to the layer's order and `outward` the reverse; or both are empty."""

    ranks: int
    edges: tuple[int, ...]  # in a rank's own rows
    in_order: bool  # whether the two orders are one
    inverse: Tensor  # each transferred row's place in the layer
    order: Tensor  # the inverse
    senders: tuple[Tensor, Tensor]  # each transferred row's rank and row there, padded as an operand's rows are
    inward: tuple[RowRemap, ...]
    outward: tuple[RowRemap, ...]

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.edges) - 1

    def own(self, chunk: int) -> slice:
        return slice(self.edges[chunk], self.edges[chunk + 1])

    def transfer_rows(self, chunk: int) -> slice:
        return slice(self.ranks * self.edges[chunk], self.ranks * self.edges[chunk + 1])


def edges_of(rows: int, count: int) -> tuple[int, ...]:
    """The edges of at most `count` chunks, of whole GEMM tiles if there are enough."""
    count, unit = max(min(count, rows), 1), RANGE_ROWS if rows >= count * RANGE_ROWS else 1
    return tuple(min(ceil_div(rows, unit) * chunk // count * unit, rows) for chunk in range(count + 1))


def _row_ranges(start: int, end: int, length: int, ranks: int) -> list[RowRange]:
    cuts = [start, *range(start - start % length + length, end, length), end]
    ranges: list[RowRange] = []
    for rank, (first, last) in itertools.product(range(ranks), itertools.pairwise(cuts)):
        source = ranks * start + rank * (end - start) + first - start
        part = RowRange(source, (first // length * ranks + rank) * length + first % length, last - first)
        if ranges and ranges[-1].destination + ranges[-1].length == part.destination:
            part = ranges[-1]._replace(length=ranges.pop().length + part.length)
        ranges.append(part)
    return ranges


@functools.lru_cache(maxsize=256)
def chunks_of(outer: int, length: int, ranks: int, count: int, device: torch.device) -> Chunks:
    """Cut at least one row. The first call with these sizes copies its tables to the device."""
    edges = edges_of(outer * length, count)
    pairs = list(itertools.pairwise(edges))
    with torch.device("cpu"):
        row = torch.cat([torch.arange(start, end).repeat(ranks) for start, end in pairs])
        rank = torch.cat([torch.arange(ranks).repeat_interleave(end - start) for start, end in pairs])
        inverse = (row // length * ranks + rank) * length + row % length
        padded = torch.arange(round_up(len(row), ROW_MULTIPLE)).clamp(max=len(row) - 1)
    inward = [_row_ranges(start, end, length, ranks) for start, end in pairs]
    outward = [[RowRange(part.destination, part.source, part.length) for part in ranges] for ranges in inward]
    remapped = all(can_remap(ranges) for ranges in inward + outward)
    return Chunks(
        ranks,
        edges,
        all(part.source == part.destination for ranges in inward for part in ranges),
        inverse.to(device),
        inverse.argsort().to(device),
        (rank[padded].to(device), row[padded].to(device)),
        tuple(make_row_remap(ranges, device) for ranges in inward if remapped),
        tuple(make_row_remap(ranges, device) for ranges in outward if remapped),
    )
