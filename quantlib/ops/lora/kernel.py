"""The kernel of `stack_factors`. A program writes `SPAN` neighbouring values."""

import triton
import triton.language as tl

from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel


@triton.jit
def _load(part: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    matrix, row_stride, column_stride, scale = part
    return tl.load(matrix + row * row_stride + column * column_stride, inside, 0.0).to(tl.float32) * scale


@dependent_launch
@triton.jit(do_not_specialize=["first_end", "second_end", "rows"])
def stack_factors_kernel(
    first: tl.tensor, second: tl.tensor, third: tl.tensor, out: tl.tensor,
    first_end: tl.tensor, second_end: tl.tensor, rows: tl.tensor,
    row_stride_0: tl.tensor, column_stride_0: tl.tensor, scale_0: tl.tensor,
    row_stride_1: tl.tensor, column_stride_1: tl.tensor, scale_1: tl.tensor,
    row_stride_2: tl.tensor, column_stride_2: tl.tensor, scale_2: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    index = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    row, column = index // PADDED, index % PADDED
    real = column < WIDTH
    values = _load((first, row_stride_0, column_stride_0, scale_0), row, column, real & (row < first_end))
    if second is not None:
        inside = real & (row >= first_end) & (row < second_end)
        own = _load((second, row_stride_1, column_stride_1, scale_1), row - first_end, column, inside)
        values = tl.where(inside, own, values)
    if third is not None:
        inside = real & (row >= second_end) & (row < rows)
        own = _load((third, row_stride_2, column_stride_2, scale_2), row - second_end, column, inside)
        values = tl.where(inside, own, values)
    tl.store(out + index, tl.where(real, values, 0.0), row < rows)
