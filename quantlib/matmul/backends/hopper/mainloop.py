"""The tall kernel's ring of stages, and a warpgroup's loop over the K blocks of one tile.

Speed depends on how soon a warpgroup issues its next MMA, and on how early a stage is freed. Moving the barriers
or the loads of the scales can cost 15%, so measure any change to `_step`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from quantlib.jit.gluon import barrier
from quantlib.matmul.backends.hopper.epilogue import MMA

STAGES = gl.constexpr(4)


@gluon.jit
def slot(count: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The stage of a block's `count`-th step, and the phase in which that stage's barriers then are."""
    return count & (STAGES - 1), (count & STAGES) // STAGES


@gluon.jit
def claim(
    full: gl.shared_memory_descriptor, empty: gl.shared_memory_descriptor, count: gl.tensor, BYTES: gl.constexpr
) -> gl.tuple:
    """Wait until a stage is free. Returns it, and the barrier that its loads complete."""
    stage, phase = slot(count)
    mbarrier.wait(empty.index(stage), phase ^ 1)
    mbarrier.expect(full.index(stage), BYTES)
    return stage, full.index(stage)


# Keeping the total in units of a power-of-two scale would gain at most 3%, and can overflow.
@gluon.jit
def promote(partial: gl.tensor, rows: gl.tensor, columns: gl.tensor, total: gl.tensor) -> gl.tensor:
    """`total + partial * rows * columns`, in cuBLASLt's order. Multiplying two vectors of scales first is 10% slower.

    Impure assembly, so that the compiler cannot sink it past the next MMA: that keeps two partials and spills.
    """
    if len(rows.shape) + len(columns.shape) == 1:
        scale = (rows * columns)[:, None] if len(rows.shape) == 1 else (rows * columns)[None, :]
        operands = partial, scale, total
        total = gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, False, 1)
    else:
        CODE: gl.constexpr = "{ .reg .f32 t; mul.rn.f32 t, $1, $2; fma.rn.f32 $0, t, $3, $4; }"
        factors = partial, rows[:, None], columns[None, :], total
        total = gl.inline_asm_elementwise(CODE, "=f,f,f,f,f", factors, gl.float32, False, 1)
    return total


@gluon.jit
def _step(
    ring: gl.tuple, sums: gl.tuple, row_scale: gl.tensor, column_scale: gl.tensor, count: gl.tensor, more: gl.tensor,
    FIRST: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The new `sums`. Each scale is that of all the rows or all the columns, or None if the stage has one for each."""
    a_tiles, b_tiles, row_scales, column_scales, full, empty = ring
    partial, top, bottom = sums
    stage = slot(count)[0]
    a, b = a_tiles.index(stage), b_tiles.index(stage).permute((1, 0))

    pending = warpgroup_mma(a.slice(FIRST, 64), b, partial, use_acc=False, is_async=True)
    rows = row_scales.index(stage).slice(FIRST, 64).load(gl.SliceLayout(1, MMA)) if row_scale is None else row_scale
    columns = column_scales.index(stage).load(gl.SliceLayout(0, MMA)) if column_scale is None else column_scale
    partial = warpgroup_mma_wait(0, deps=[pending])
    top = promote(partial, rows, columns, top)

    pending = warpgroup_mma(a.slice(FIRST + 64, 64), b, partial, use_acc=False, is_async=True)
    if row_scale is None:
        rows = row_scales.index(stage).slice(FIRST + 64, 64).load(gl.SliceLayout(1, MMA))
    # Wait for the next stage while the tensor cores are busy, not at the top of the loop.
    next_stage, next_phase = slot(count + 1)
    mbarrier.wait(full.index(next_stage), next_phase, pred=more)
    partial = warpgroup_mma_wait(0, deps=[pending])
    barrier()  # One thread frees the stage for all four warps.
    mbarrier.arrive(empty.index(stage))
    return partial, top, promote(partial, rows, columns, bottom)


@gluon.jit
def multiply_tile(
    ring: gl.tuple, a_scales: gl.tensor, b_scales: gl.tensor, count: gl.tensor, steps: gl.tensor, FIRST: gl.constexpr
) -> gl.tuple:
    """The two halves of the tile's 128 rows that start at `FIRST`, and the new count of steps.

    An operand with 128x128 scales has a pointer to the tile's first, and any other has None.
    """
    zeros = gl.zeros((64, 128), gl.float32, MMA)
    sums, stage, phase = (zeros, zeros, zeros), slot(count)[0], slot(count)[1]
    mbarrier.wait(ring[4].index(stage), phase)
    for step in range(steps):
        rows = None if a_scales is None else gl.load(a_scales + step)
        columns = None if b_scales is None else gl.load(b_scales + step)
        sums = _step(ring, sums, rows, columns, count, step + 1 < steps, FIRST)
        count += 1
    return sums[1], sums[2], count
