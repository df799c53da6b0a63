"""Jit helpers that quantize 1x128 blocks without a whole tile in registers, which is faster for few rows.

A *strip* is `STRIP_ROWS` rows of 128 values. Strips also cover the buffers' padding.
"""

import triton
import triton.language as tl

from quantlib import formats
from quantlib.formats import BLOCK, ceil_div, round_up
from quantlib.jit import fp8
from quantlib.tuning import Config

STRIP_ROWS = tl.constexpr(8)
STRIP_CONFIG = Config(warps=4)


def strip_count(rows: int, columns: int) -> int:
    return round_up(rows, formats.ROW_MULTIPLE) // STRIP_ROWS.value * ceil_div(columns, BLOCK)


@triton.jit
def locate_strip(rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """This program's rows, its step along them, its columns, and which of its values lie in the matrix."""
    steps = tl.cdiv(columns, 128).to(tl.int32)
    row = (tl.program_id(0) // steps).to(tl.int64) * STRIP_ROWS + tl.arange(0, STRIP_ROWS)
    step = (tl.program_id(0) % steps).to(tl.int64)
    column = step * 128 + tl.arange(0, 128)[None, :]
    return row, step, column, (row[:, None] < rows) & (column < columns)


@triton.jit
def store_blocks(
    x: tl.tensor, data: tl.tensor, scales: tl.tensor, row: tl.tensor, step: tl.tensor, rows: tl.tensor,
    columns: tl.tensor, POW2: tl.constexpr, VIA_FP16: tl.constexpr,
) -> None:  # fmt: skip
    """Quantize each row of `x` as block (`row`, `step`) of a `rows` x `columns` matrix. Padding must hold zeros."""
    FP8: tl.constexpr = data.dtype.element_ty
    padded_rows, steps = fp8.round_up(rows.to(tl.int64), fp8.ROW_MULTIPLE), (columns + 127) // 128
    stored, scale = (row < padded_rows) & (step < steps), fp8.block_scale(fp8.amax_bits(x), FP8, POW2)
    tl.store(scales + (step * padded_rows + row), scale, stored)
    pointers = data + ((row * steps + step) * 128)[:, None] + tl.arange(0, 128)[None, :]
    tl.store(pointers, fp8.to_fp8(x, scale[:, None], FP8, POW2, VIA_FP16), stored[:, None])
