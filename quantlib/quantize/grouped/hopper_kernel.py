"""`gather_kernel` on Hopper, in Gluon, for where `suits_hopper` says that it is faster."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.jit.gluon_fp8 import LOADED, quantize_tile
from quantlib.quantize.grouped.kernel import gathered_rows


@dependent_launch
@gluon.jit(do_not_specialize=["count", "column_groups", "row_stride_groups", "height"])
def hopper_gather_kernel(
    source: gl.tensor, blocks: gl.tensor, order: gl.tensor,
    data: gl.tensor, scales: gl.tensor, data_t: gl.tensor, scales_t: gl.tensor, sums: gl.tensor,
    count: gl.tensor, column_groups: gl.tensor, row_stride_groups: gl.tensor, height: gl.tensor,
    REPEATS: gl.constexpr, SHARING: gl.constexpr, SHARING_T: gl.constexpr,
) -> None:  # fmt: skip
    """The width and the row stride come in groups of 16."""
    wait_for_previous_kernel()
    within, sizes = gl.arange(0, 128, gl.SliceLayout(1, LOADED)), (count, gl.cdiv(column_groups, 8), height)
    row, kept, row_block, column_block = gathered_rows(blocks, order, within, sizes, REPEATS)
    columns = column_groups.to(gl.int64) * 16
    column = column_block * 128 + gl.arange(0, 128, gl.SliceLayout(0, LOADED))[None, :]
    x = gl.load(source + (row * row_stride_groups * 16)[:, None] + column, kept[:, None] & (column < columns), 0.0)
    place = row_block, column_block, count.to(gl.int64) * 128, columns
    quantize_tile(x, (data, scales, data_t, scales_t, sums), place, SHARING, SHARING_T)
