"""`torch.ops.quantlib.plan_groups`: turns a grouped matrix's offsets into the tables that its kernels read.

A matrix is *packed* if its groups follow each other, as the offsets say. It is *aligned* if each group starts at a
multiple of 128 rows and is padded with zeros, so that no block of scales spans two groups. Only the device knows the
groups' lengths, so an aligned matrix has the most rows that any offsets could need.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib._compat.dispatch import assert_async
from quantlib.custom_ops import direct_op, empty_buffers
from quantlib.errors import UnsupportedError
from quantlib.formats import BLOCK, Layout, round_up
from quantlib.launch import REMEMBERED_LAUNCHES, Launch, allocate
from quantlib.quantize.op import check_target
from quantlib.target import Target, target_of
from quantlib.tuning import Config

TILE_ROWS = 128
# TMA reads 1x128 scales from addresses that are multiples of 16 bytes, so a tile may start a little before its group.
TILE_START = 4
TABLE_WIDTH = 8
# The columns of `GroupMetadata.groups`. LONGEST lists the groups by falling length, and is not about its own row.
ROW, LENGTH, FIRST_BLOCK, LONGEST, A_ROW, OUT_ROW, OUT_END = range(7)

_LARGEST = 2**31 - 2**20
_CONFIG = Config(warps=4)


class GroupMetadata(NamedTuple):
    """int32 tables, for GEMMs that read `a` and write their result in the layouts that they were made for.

    `groups` has a last row for the rows past the last offset. `blocks` has, for each 128 aligned rows, the first packed
    row and the number of rows that its group has from there on. `tiles` starts with a row that holds their count and
    that of their pairs, in which a group's last tile may be alone. Each row then has a tile's group or -1, its first
    row in `a` and in the result, and the result's rows that its group has; and a pair's group, first row and that end.
    """

    groups: Tensor
    blocks: Tensor
    tiles: Tensor
    rows: int
    out_rows: int

    @property
    def group_count(self) -> int:
        return self.groups.shape[0] - 1

    @property
    def aligned_rows(self) -> int:
        return self.blocks.shape[0] * BLOCK


def check_offsets(caller: str, offsets: object, device: torch.device, groups: int | None = None) -> None:
    if not isinstance(offsets, Tensor) or offsets.dtype not in (torch.int32, torch.int64):
        found = offsets.dtype if isinstance(offsets, Tensor) else f"a {type(offsets).__name__}"
        raise TypeError(f"{caller}: offsets is {found}. Pass an int32 or int64 tensor, such as lengths.cumsum(0).")
    if offsets.ndim != 1 or offsets.shape[0] == 0 or (groups is not None and offsets.shape[0] != groups):
        raise ValueError(
            f"{caller}: offsets has shape {tuple(offsets.shape)}, but must be ({groups or 'groups'},): the row at "
            "which each group ends, with no leading 0."
        )
    if offsets.device != device:
        raise ValueError(f"{caller}: offsets is on {offsets.device} and the rows are on {device}. Move it there.")


def _most_filled(count: int, rows: int) -> Any:
    return torch.sym_min(count, rows)


def _aligned_rows(rows: int, count: int) -> int:
    return round_up(rows + (BLOCK - 1) * _most_filled(count, rows), BLOCK)


def _layout(count: int, rows: int, aligned_out: bool) -> Layout:
    aligned = _aligned_rows(rows, count)
    partial = (TILE_ROWS + TILE_START) * (_most_filled(count, rows) + 1)
    tiles = ((aligned if aligned_out else rows) + partial) // TILE_ROWS
    shapes = (count + 1, TABLE_WIDTH), (aligned // BLOCK, 2), (tiles + 1, TABLE_WIDTH)
    return [(shape, torch.int32) for shape in shapes]


def reference(ends: list[int], rows: int, aligned_a: bool, aligned_out: bool) -> list[Tensor]:
    """The tables for valid offsets. What the kernel leaves unwritten is 0."""
    count, layout = len(ends), _layout(len(ends), rows, aligned_out)
    bounds = list(itertools.pairwise([0, *ends, rows]))
    longest = sorted(range(count), key=lambda group: bounds[group][0] - bounds[group][1])
    groups, blocks, tiles, pairs = (list[list[int]]() for _ in range(4))
    for group, (start, end) in enumerate(bounds):
        tail, slot = group == count, len(blocks) * BLOCK
        a_row, out_row, out_end = slot if aligned_a else start, start, end
        if aligned_out:
            out_row, out_end = slot, _aligned_rows(rows, count) if tail else slot + round_up(end - start, BLOCK)
        groups.append([start, end - start, len(blocks), 0 if tail else longest[group], a_row, out_row, out_end, 0])
        blocks += [] if tail else [[first, end - first] for first in range(start, end, BLOCK)]
        shifts = range(-(a_row % TILE_START), out_end - out_row, TILE_ROWS) if out_end > out_row else ()
        tiles += [[-1 if tail else group, a_row + shift, out_row + shift, out_row, out_end] for shift in shifts]
        pairs += [[-1 if tail else group, out_row + shift, out_end] for shift in shifts[::2]]
    tiles = [
        [len(tiles), len(pairs)] + [0] * 6,
        *(a + b for a, b in itertools.zip_longest(tiles, pairs, fillvalue=[0] * 3)),
    ]
    tables = [torch.zeros(shape, dtype=dtype, device="cpu") for shape, dtype in layout]
    for table, entries in zip(tables, (groups, blocks, tiles), strict=True):
        table[: len(entries)] = torch.tensor(entries, device="cpu").view(len(entries), table.shape[1])
    return tables


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _launch(
    count: int, rows: int, dtype: torch.dtype, aligned: tuple[bool, bool], target: Target
) -> tuple[Layout, Launch]:
    """The layout of the tables and of the verdict on the offsets, and the launch. `dtype` is only for the cache."""
    check_target(target)
    from quantlib.quantize.grouped.metadata_kernel import plan_kernel  # Triton may be absent.

    launch = Launch(plan_kernel, count + 1, (count, rows, _aligned_rows(rows, count) // BLOCK, *aligned), _CONFIG)
    return [*_layout(count, rows, aligned[1]), ((1, 1), torch.int32)], launch


def offsets_rule(rows: int) -> str:
    return f"must not be negative, decrease or pass the {rows} rows. Pass the cumulative sum of the groups' lengths."


def check_ends(ends: list[int], rows: int) -> None:
    if sorted([0, *ends, rows]) != [0, *ends, rows]:
        raise ValueError(f"offsets is {ends!s:.200}, but {offsets_rule(rows)}")


def _run(offsets: Tensor, rows: int, aligned_a: bool, aligned_out: bool) -> list[Tensor]:
    target, count = target_of(offsets.device), offsets.shape[0]
    if rows + BLOCK * count > _LARGEST:
        raise UnsupportedError(f"{rows:,} rows in {count:,} groups are too many for 32-bit offsets. Split the batch.")
    if not offsets.is_cuda:
        check_ends(offsets.tolist(), rows)
    if target.vendor == "cpu":
        return reference(offsets.tolist(), rows, aligned_a, aligned_out)
    layout, launch = _launch(count, rows, offsets.dtype, (aligned_a, aligned_out), target)
    *tables, valid = allocate(layout, offsets.device)
    launch(offsets.contiguous(), *tables, valid)
    if offsets.is_cuda:
        assert_async(valid, f"offsets {offsets_rule(rows)}")
    return tables


def _fake(offsets: Tensor, rows: int, aligned_a: bool, aligned_out: bool) -> list[Tensor]:
    return empty_buffers(offsets, _layout(offsets.shape[0], rows, aligned_out))


_op = direct_op("plan_groups(Tensor offsets, SymInt rows, bool aligned_a, bool aligned_out) -> Tensor[]", _run, _fake)


def plan_groups(offsets: Tensor, rows: int, aligned_a: bool = True, aligned_out: bool = False) -> GroupMetadata:
    """Build the tables. Bad offsets raise, on CUDA by a device-side assert, and leave every group empty."""
    groups, blocks, tiles = _op(offsets, rows, aligned_a, aligned_out)
    return GroupMetadata(groups, blocks, tiles, rows, blocks.shape[0] * BLOCK if aligned_out else rows)
