"""`gradient_kernel` in FP8 on Hopper, in Gluon: without label smoothing, a softcap or a bias's gradient."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantlib.jit.fp8 import ROW_MULTIPLE, round_up
from quantlib.jit.gluon import barrier
from quantlib.jit.gluon_fp8 import LOADED, SHARED, store_tile
from quantlib.ops.cross_entropy.kernels import exp
from quantlib.ops.linear_cross_entropy.triton.storage import grouped

_VECTOR = gl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))


@gluon.jit(do_not_specialize=["rows", "classes"])
def hopper_gradient_kernel(
    stored: gl.tensor, stored_t: gl.tensor, live: gl.tensor, block_lse: gl.tensor, results: gl.tensor,
    data: gl.tensor, scales: gl.tensor, data_t: gl.tensor, scales_t: gl.tensor, column_sums: gl.tensor,
    rows: gl.tensor, classes: gl.tensor,
) -> None:  # fmt: skip
    row_blocks, column_blocks = rows // 128, gl.cdiv(classes, 128)
    row_block, column_block = grouped(gl.program_id(0), row_blocks, column_blocks, 16)
    row_block, column_block = row_block.to(gl.int64), column_block.to(gl.int64)
    row, column = gl.arange(0, 128, gl.SliceLayout(1, LOADED)), gl.arange(0, 128, gl.SliceLayout(0, LOADED))
    index = gl.arange(0, 128, _VECTOR)
    left = stored + (row_block * 128 * column_blocks + column_block) * 64
    right = stored_t + (column_block * 128 * row_blocks + row_block) * 64
    if row_block * 128 >= gl.load(live):  # As in `clear_transposed`
        gl.store(right + (row * row_blocks * 64)[:, None] + column[None, :], 0.0, (column < 64)[None, :])
        padded, own = round_up(classes, ROW_MULTIPLE), column_block * 128 + index
        gl.store(scales_t + row_block * padded + own, 1.0, own < padded)
    else:
        lines = gl.where(column < 64, column_blocks, row_blocks)[None, :] * row[:, None]
        pointers = (gl.where(column < 64, left, right) + column % 64)[None, :] + lines.to(gl.int64) * 64
        log2_p = gl.load(gl.max_contiguous(gl.multiple_of(pointers, [2, 16]), [1, 64]))  # Triton 3.9 cannot tell.
        sums, of_rows = block_lse + column_block * rows + row_block * 128 + index, results + row_block * 128 + index
        mass = gl.load(of_rows + 2 * rows)  # 0 for a row that is ignored
        factor = gl.where(mass == 0, 0.0, mass * exp(gl.load(sums) - gl.load(of_rows + rows)))
        grad = gl.exp2(log2_p.to(gl.float32)) * gl.convert_layout(factor, row.type.layout)[:, None]
        tile = gl.allocate_shared_memory(gl.bfloat16, [128, 128], SHARED, grad.to(gl.bfloat16))
        of_columns = column_block * 128 + column
        gl.store(column_sums + row_block * classes + of_columns, gl.sum(grad, 0), of_columns < classes)
        barrier()  # All of the tile is read before any of it is overwritten.
        gl.store(sums, factor)
        place = row_block, column_block, rows.to(gl.int64), classes.to(gl.int64)
        store_tile(tile, (data, scales, data_t, scales_t, None), place, "none", "none")
