"""`gather_kernel` on Hopper, in Gluon, for where `suits_hopper` says that it is faster."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.jit.gluon import barrier, copy_to_shared
from quantlib.jit.gluon_fp8 import LOADED, SHARED, store_tile
from quantlib.quantize.grouped.kernel import gathered_rows


@gluon.jit
def _fetch(rows: gl.tuple, column_block: gl.tensor, columns: gl.tensor, room: gl.shared_memory_descriptor) -> None:
    starts, kept = rows
    column = column_block * 128 + gl.arange(0, 128, gl.SliceLayout(0, LOADED))[None, :]
    copy_to_shared(room, starts[:, None] + column, kept[:, None] & (column < columns))
    async_copy.commit_group()


@dependent_launch
@gluon.jit(do_not_specialize=["count", "column_groups", "row_stride_groups", "height"])
def hopper_gather_kernel(
    source: gl.tensor, blocks: gl.tensor, order: gl.tensor,
    data: gl.tensor, scales: gl.tensor, data_t: gl.tensor, scales_t: gl.tensor, sums: gl.tensor,
    count: gl.tensor, column_groups: gl.tensor, row_stride_groups: gl.tensor, height: gl.tensor,
    REPEATS: gl.constexpr, RUN: gl.constexpr, SHARING: gl.constexpr, SHARING_T: gl.constexpr,
) -> None:  # fmt: skip
    """A block takes a `RUN` of tiles, and loads one while it quantizes the last. Sizes of rows are in groups of 16."""
    wait_for_previous_kernel()
    within, steps = gl.arange(0, 128, gl.SliceLayout(1, LOADED)), gl.cdiv(column_groups, 8)
    row, kept, row_block, run = gathered_rows(blocks, order, within, (count, gl.cdiv(steps, RUN), height), REPEATS)
    rows, columns = (source + row * row_stride_groups * 16, kept), column_groups * 16
    tiles, first = gl.allocate_shared_memory(source.dtype.element_ty, [2, 128, 128], SHARED), run.to(gl.int32) * RUN
    _fetch(rows, first, columns, tiles.index(0))
    for step in range(first, gl.minimum(first + RUN, steps)):
        async_copy.wait_group(0)
        barrier()
        if step + 1 < gl.minimum(first + RUN, steps):
            _fetch(rows, step + 1, columns, tiles.index(~step & 1))
        place = row_block, gl.to_tensor(step).to(gl.int64), count.to(gl.int64) * 128, columns.to(gl.int64)
        store_tile(tiles.index(step & 1), (data, scales, data_t, scales_t, sums), place, SHARING, SHARING_T)
