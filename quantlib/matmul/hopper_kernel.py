"""The kernel of the "hopper" backend, in Gluon.

Each block stays on its SM and works through 256x128 tiles of the output. One warp loads 128-term steps into a ring of
stages. Two warpgroups own 128 rows each, in two halves of 64, and take turns: while one scales a partial product and
adds it to its total, the tensor cores work for the other.

Speed depends on how soon a warpgroup issues its next product, and on how early a stage is freed. Moving the barriers
or the loads of the scales can cost 15%, so measure any change to `_multiply`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

STAGES = gl.constexpr(4)
# Rows of tiles that sweep the columns together, so that one wave of tiles covers a square of the output.
GROUP = gl.constexpr(8)

barrier = gl.thread_barrier if hasattr(gl, "thread_barrier") else gl.barrier  # Renamed after Triton 3.6.

_PRODUCT = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 32]))
# A few shuffles from `_PRODUCT`, with four neighbours in each thread: 16-bit stores then fill whole 32-byte sectors.
SECTORS = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 16], [8, 0], [0, 32], [0, 64]],
        lane_bases=[[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 128],
    )
)


@gluon.jit
def _tile_count(m: gl.tensor, n: gl.tensor, batch: gl.tensor) -> gl.tensor:
    tiles = gl.cdiv(m, 256) * gl.cdiv(n, 128)
    return tiles if batch is None else batch * tiles


@gluon.jit
def _corner(tile: gl.tensor, m: gl.tensor, n: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    per_group = GROUP * gl.cdiv(n, 128)
    first, within = tile // per_group * GROUP, tile % per_group
    height = gl.minimum(gl.cdiv(m, 256) - first, GROUP)
    return (first + within % height) * 256, within // height * 128


@gluon.jit
def _place(tile: gl.tensor, m: gl.tensor, n: gl.tensor, batch: gl.tensor) -> gl.tuple:
    """A tile's first row and column in the result, its first row in `b`, and the row at which its matrix ends."""
    if batch is None:
        row, column = _corner(tile, m, n)
        place = row, column, column, m
    else:
        index = tile // _tile_count(m, n, None)
        row, column = _corner(tile % _tile_count(m, n, None), m, n)
        place = index * m + row, column, index * n + column, index * m + m
    return place


@gluon.jit
def _slot(count: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The stage of a block's `count`-th step, and the phase in which that stage's barriers then are."""
    return count & (STAGES - 1), (count & STAGES) // STAGES


@gluon.jit
def _load(sources: gl.tuple, ring: gl.tuple, sizes: gl.tuple, batch: gl.tensor, TILED: gl.constexpr) -> None:
    a, b, a_scales, b_scales = sources
    a_tiles, b_tiles, row_scales, column_scales, full, empty = ring
    m, n, steps, a_stride, b_stride = sizes
    count = 0
    for tile in range(gl.program_id(0), _tile_count(m, n, batch), gl.num_programs(0)):
        row, _, column, _ = _place(tile, m, n, batch)
        for step in range(steps):
            stage, phase = _slot(count)
            mbarrier.wait(empty.index(stage), phase ^ 1)
            arrived = full.index(stage)
            mbarrier.expect(arrived, (256 + 128) * 128 + (256 if TILED else 256 + 128) * 4)
            # Past an edge, data reads as zeros and scales as those of the next step. No such row or column is stored.
            tma.async_copy_global_to_shared(a, [row, step * 128], arrived, a_tiles.index(stage))
            tma.async_copy_global_to_shared(b, [column, step * 128], arrived, b_tiles.index(stage))
            tma.async_copy_global_to_shared(a_scales, [step * a_stride + row], arrived, row_scales.index(stage))
            if not TILED:
                tma.async_copy_global_to_shared(
                    b_scales, [step * b_stride + column], arrived, column_scales.index(stage)
                )
            count += 1


@gluon.jit
def _promote(
    partial: gl.tensor, rows: gl.tensor, columns: gl.tensor, total: gl.tensor, TILED: gl.constexpr
) -> gl.tensor:
    """`total + partial * rows * columns`, in cuBLASLt's order. Multiplying two vectors of scales first is 10% slower.

    Impure assembly, so that the compiler cannot sink it past the next product: that keeps two partials and spills.
    """
    if TILED:
        operands = partial, (rows * columns)[:, None], total
        total = gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, False, 1)
    else:
        CODE: gl.constexpr = "{ .reg .f32 t; mul.rn.f32 t, $1, $2; fma.rn.f32 $0, t, $3, $4; }"
        factors = partial, rows[:, None], columns[None, :], total
        total = gl.inline_asm_elementwise(CODE, "=f,f,f,f,f", factors, gl.float32, False, 1)
    return total


@gluon.jit
def _store(
    total: gl.tensor, out: gl.tensor, bias: gl.tensor, corner: gl.tuple, sizes: gl.tuple, ACCUMULATE: gl.constexpr
) -> None:
    first_row, first_column = corner
    m, n = sizes
    if bias is not None:
        index = first_column + gl.arange(0, 128, gl.SliceLayout(0, _PRODUCT))
        total += gl.load(bias + index, mask=index < n).to(gl.float32)[None, :]
    LAYOUT: gl.constexpr = _PRODUCT if out.dtype.element_ty == gl.float32 else SECTORS
    row = first_row + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None]
    column = first_column + gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))[None, :]
    pointers, inside = out + row.to(gl.int64) * n + column, (row < m) & (column < n)
    if ACCUMULATE:
        old = gl.load(pointers, mask=inside)
    # The branch also keeps ptxas from spreading those loads among their uses, which waits for memory many times.
    if first_row < m:
        if ACCUMULATE:
            total += gl.convert_layout(old, _PRODUCT).to(gl.float32)
        gl.store(pointers, gl.convert_layout(total.to(out.dtype.element_ty), LAYOUT), mask=inside)


@gluon.jit
def _multiply(
    out: gl.tensor,
    bias: gl.tensor,
    tile_scales: gl.tensor,
    ring: gl.tuple,
    sizes: gl.tuple,
    batch: gl.tensor,
    FIRST: gl.constexpr,
    ACCUMULATE: gl.constexpr,
) -> None:
    """One warpgroup's work: the 128 rows of each tile that start at `FIRST`."""
    TILED: gl.constexpr = tile_scales is not None
    a_tiles, b_tiles, row_scales, column_scales, full, empty = ring
    m, n, steps, _, b_stride = sizes
    count = 0
    for tile in range(gl.program_id(0), _tile_count(m, n, batch), gl.num_programs(0)):
        row, column, b_row, end = _place(tile, m, n, batch)
        partial = gl.zeros((64, 128), gl.float32, _PRODUCT)
        top, bottom = partial, partial
        stage, phase = _slot(count)
        mbarrier.wait(full.index(stage), phase)
        for step in range(steps):
            stage = _slot(count)[0]
            if TILED:
                columns = gl.load(tile_scales + (b_row // 128 * b_stride + step))
            a, b = a_tiles.index(stage), b_tiles.index(stage).permute((1, 0))

            pending = warpgroup_mma(a.slice(FIRST, 64), b, partial, use_acc=False, is_async=True)
            rows = row_scales.index(stage).slice(FIRST, 64).load(gl.SliceLayout(1, _PRODUCT))
            if not TILED:
                columns = column_scales.index(stage).load(gl.SliceLayout(0, _PRODUCT))
            partial = warpgroup_mma_wait(0, deps=[pending])
            top = _promote(partial, rows, columns, top, TILED)

            pending = warpgroup_mma(a.slice(FIRST + 64, 64), b, partial, use_acc=False, is_async=True)
            rows = row_scales.index(stage).slice(FIRST + 64, 64).load(gl.SliceLayout(1, _PRODUCT))
            count += 1
            # Wait for the next stage while the tensor cores are busy, not at the top of the loop.
            next_stage, next_phase = _slot(count)
            mbarrier.wait(full.index(next_stage), next_phase, pred=step + 1 < steps)
            partial = warpgroup_mma_wait(0, deps=[pending])
            barrier()  # One thread frees the stage for all four warps.
            mbarrier.arrive(empty.index(stage))
            bottom = _promote(partial, rows, columns, bottom, TILED)
        _store(top, out, bias, (row + FIRST, column), (end, n), ACCUMULATE)
        _store(bottom, out, bias, (row + FIRST + 64, column), (end, n), ACCUMULATE)


@gluon.jit(do_not_specialize=["m", "steps", "a_stride", "b_stride", "batch"])
def gemm_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    a_scales: tma.tensor_descriptor,
    b_scales: tma.tensor_descriptor,
    out: gl.tensor,
    bias: gl.tensor,
    tile_scales: gl.tensor,
    live_rows: gl.tensor,
    live_terms: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    steps: gl.tensor,
    a_stride: gl.tensor,
    b_stride: gl.tensor,
    batch: gl.tensor,
    ACCUMULATE: gl.constexpr,
) -> None:
    """The first four are TMA descriptors. B's scales come as `b_scales` if 1x128, and else as `tile_scales`."""
    if live_rows is not None:
        m = gl.minimum(m, gl.load(live_rows))
    if live_terms is not None:
        live_steps = gl.load(live_terms) // 128
        steps = gl.minimum(steps, gl.maximum(live_steps, 1))
        if ACCUMULATE:
            m = gl.where(live_steps > 0, m, 0)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=2)
    ring = (
        gl.allocate_shared_memory(a.dtype, [STAGES, 256, 128], a.layout),
        gl.allocate_shared_memory(b.dtype, [STAGES, 128, 128], b.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES, 256], a_scales.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES, 128], a_scales.layout),
        full,
        empty,
    )
    sizes = m, n, steps, a_stride, b_stride
    gl.warp_specialize(
        [
            (_multiply, (out, bias, tile_scales, ring, sizes, batch, 0, ACCUMULATE)),
            (_multiply, (out, bias, tile_scales, ring, sizes, batch, 128, ACCUMULATE)),
            (_load, ((a, b, a_scales, b_scales), ring, sizes, batch, tile_scales is not None)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )
