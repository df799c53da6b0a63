"""The kernel of the "hopper" backend, in Gluon.

Each block stays on its SM and works through 256x128 tiles of the output. One warp loads K blocks of 128 into a ring of
stages. Two warpgroups own 128 rows each, in two halves of 64, and take turns: while one scales a partial product and
adds it to its total, the tensor cores work for the other.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.jit.gluon import async_load, barrier, barriers, buffers, reinterpret
from quantlib.matmul.backends.hopper.epilogue import MMA, finish, finish_group, load_bias, sum_rows
from quantlib.matmul.backends.hopper.mainloop import STAGES, claim, multiply_tile, slot
from quantlib.matmul.backends.hopper.scheduler import locate, tile_count

# The same registers as `MMA`, for 16-bit operands.
_MMA_16_BIT = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 16]))


@gluon.jit
def _room(
    a_tiles: gl.shared_memory_descriptor, aux_in: tma.tensor_descriptor, stage: gl.tensor, GROUP: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A warpgroup's rows of `a` in a stage, as a box of `aux_in`."""
    return reinterpret(a_tiles, aux_in.dtype, [2 * STAGES, 64, 128], aux_in.layout).index(2 * stage + GROUP)


@gluon.jit
def _factor_room(
    tiles: gl.shared_memory_descriptor, factors: tma.tensor_descriptor, stage: gl.tensor, PART: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A box of LowRank's factors, in a stage of either operand."""
    WIDTH: gl.constexpr = factors.block_shape[1]
    BOXES: gl.constexpr = tiles.shape[1] // (2 * WIDTH)
    return reinterpret(tiles, factors.dtype, [STAGES * BOXES, 128, WIDTH], factors.layout).index(stage * BOXES + PART)


@gluon.jit
def _add_low_rank(
    totals: gl.tuple, factors: tma.tensor_descriptor, ring: gl.tuple, count: gl.tensor, GROUP: gl.constexpr
) -> gl.tuple:
    """The totals with the factors' product, and the new count of steps."""
    a_tiles, b_tiles, _, _, full, empty = ring
    top, bottom = gl.convert_layout(totals[0], _MMA_16_BIT), gl.convert_layout(totals[1], _MMA_16_BIT)
    for _first in range(0, factors.shape[1], factors.block_shape[1]):
        stage, phase = slot(count)
        mbarrier.wait(full.index(stage), phase)
        left = _factor_room(a_tiles, factors, stage, GROUP)
        right = _factor_room(b_tiles, factors, stage, 0).permute((1, 0))
        first = warpgroup_mma(left.slice(0, 64), right, top, is_async=True)
        second = warpgroup_mma(left.slice(64, 64), right, bottom, is_async=True)
        top, bottom = warpgroup_mma_wait(0, deps=[first, second])
        barrier()
        mbarrier.arrive(empty.index(stage))
        count += 1
    return gl.convert_layout(top, MMA), gl.convert_layout(bottom, MMA), count


@gluon.jit
def _load(sources: gl.tuple, ring: gl.tuple, sizes: gl.tuple, split: gl.tuple, EPILOGUE: gl.constexpr) -> None:
    a, b, a_scales, b_scales, aux_in = sources
    a_tiles, b_tiles, row_scales, column_scales, full, empty = ring
    m, _, _, a_stride, b_stride, _ = sizes
    SCALES: gl.constexpr = (0 if a_scales is None else 256) + (0 if b_scales is None else 128)
    count = 0
    for tile in range(gl.program_id(0), tile_count(sizes, split), gl.num_programs(0)):
        row, column, a_step, b_step, steps = locate(tile, sizes, split)[0]
        for step in range(steps):
            stage, arrived = claim(full, empty, count, (256 + 128) * 128 + SCALES * 4)
            # Past an edge, data reads as zeros and scales as those of the next step. No such row or column is stored.
            async_load(a, [row, (a_step + step) * 128], arrived, a_tiles.index(stage))
            async_load(b, [column, (b_step + step) * 128], arrived, b_tiles.index(stage))
            fence_async_shared()  # Unlike the tiles, the stage's last scales were read by plain loads.
            if a_scales is not None:
                async_load(a_scales, [(a_step + step) * a_stride + row], arrived, row_scales.index(stage))
            if b_scales is not None:
                async_load(b_scales, [(b_step + step) * b_stride + column], arrived, column_scales.index(stage))
            count += 1
        if EPILOGUE == "LowRank":
            for first in range(0, aux_in.shape[1], aux_in.block_shape[1]):
                stage, arrived = claim(full, empty, count, (256 + 128) * 2 * aux_in.block_shape[1])
                for group in gl.static_range(2):
                    async_load(aux_in, [row + 128 * group, first], arrived, _factor_room(a_tiles, aux_in, stage, group))
                async_load(aux_in, [m + column, first], arrived, _factor_room(b_tiles, aux_in, stage, 0))
                count += 1
        elif aux_in is not None:
            # What the epilogue reads follows as two more steps, so that it arrives during the last MMAs.
            for half in range(2):
                stage, arrived = claim(full, empty, count, 256 * 128)
                for group in gl.static_range(2):
                    corner = row + 128 * group + 64 * half, column
                    async_load(aux_in, corner, arrived, _room(a_tiles, aux_in, stage, group))
                count += 1


@gluon.jit
def _pass_over(
    full: gl.shared_memory_descriptor, empty: gl.shared_memory_descriptor, count: gl.tensor, steps: gl.tensor
) -> gl.tensor:
    """Skip a tile's steps, for a warpgroup past the end of its group. The other one then has the tensor cores."""
    for _ in range(steps):
        stage, phase = slot(count)
        mbarrier.wait(full.index(stage), phase)
        barrier()
        mbarrier.arrive(empty.index(stage))
        count += 1
    return count


@gluon.jit
def _multiply(
    operands: gl.tuple,
    tensors: gl.tuple,
    boxes: gl.tuple,
    ring: gl.tuple,
    sizes: gl.tuple,
    split: gl.tuple,
    FIRST: gl.constexpr,
    A_TILED: gl.constexpr,
    B_TILED: gl.constexpr,
    EPILOGUE: gl.constexpr,
    TANH: gl.constexpr,
) -> None:
    """One warpgroup's work: the 128 rows of each tile that start at `FIRST`."""
    a_data, a_scales, b_scales, shared_scales, all_steps = operands
    a_tiles, _, _, _, full, empty = ring
    _, n, _, a_stride, b_stride, _ = sizes
    SHARED: gl.constexpr = shared_scales is not None
    GROUPED: gl.constexpr = split[1] is not None
    own, aux_in = (boxes[0], boxes[1], boxes[2].index(FIRST // 128)), boxes[3]
    # A loop halves a long epilogue's code, which runs too seldom to stay in the instruction cache. With pointers to
    # keep as well, it would spill.
    BY_TMA: gl.constexpr = own[0] is not None and (tensors[3] is None or own[1] is not None)
    LOOPED: gl.constexpr = (aux_in is not None and EPILOGUE != "LowRank") or (EPILOGUE == "Gelu" and BY_TMA)
    if EPILOGUE == "BiasGrad":
        sum_rows(a_data, a_scales, tensors[3], sizes, FIRST // 128 * gl.num_programs(0) + gl.program_id(0), A_TILED)
    if SHARED:
        b_scales, b_stride = shared_scales, all_steps
    count = 0
    for tile in range(gl.program_id(0), tile_count(sizes, split), gl.num_programs(0)):
        read_at, written_at = locate(tile, sizes, split)
        a_row, b_row, a_step, b_step, steps = read_at
        row, column, begin, end = written_at
        if GROUPED:  # noqa: SIM102
            if row + FIRST >= end:
                count, steps = _pass_over(full, empty, count, steps), 0
        rows = a_scales + ((a_row + gl.minimum(FIRST, end - 1 - row)) // 128 * a_stride + a_step) if A_TILED else None
        columns = b_scales + (b_row // 128 * b_stride + b_step) if B_TILED or SHARED else None
        top, bottom, count = multiply_tile(ring, rows, columns, count, steps, FIRST, GROUPED, SHARED)
        if EPILOGUE == "LowRank":
            top, bottom, count = _add_low_rank((top, bottom), aux_in, ring, count, FIRST // 128)
        if tensors[1] is not None:
            bias = load_bias(tensors[1], column, n)
            top, bottom = top + bias, bottom + bias
        if GROUPED:
            for half in range(2):
                finish_group(top, tensors[0], own, (row + FIRST + 64 * half, column, end, n), begin)
                top = bottom
        elif not LOOPED:
            finish(top, None, tensors, own, (row + FIRST, column, end, n), EPILOGUE, TANH)
            finish(bottom, None, tensors, own, (row + FIRST + 64, column, end, n), EPILOGUE, TANH)
        else:
            for half in range(2):
                loaded = None
                if aux_in is not None:
                    stage, phase = slot(count)
                    mbarrier.wait(full.index(stage), phase)
                    loaded = _room(a_tiles, aux_in, stage, FIRST // 128).load(MMA)
                    fence_async_shared()  # A barrier alone lets TMA overwrite what is still being read.
                    barrier()
                    mbarrier.arrive(empty.index(stage))
                    count += 1
                finish(top, loaded, tensors, own, (row + FIRST + 64 * half, column, end, n), EPILOGUE, TANH)
                top = bottom
    tma.store_wait(0)


@gluon.jit
def _work(
    sources: gl.tuple,
    operands: gl.tuple,
    tensors: gl.tuple,
    stores: gl.tuple,
    sizes: gl.tuple,
    split: gl.tuple,
    EPILOGUE: gl.constexpr,
    TANH: gl.constexpr,
) -> None:
    """A block's work. 128x128 scales have no descriptor, and nor has a matrix that TMA cannot take."""
    A_TILED: gl.constexpr = sources[2] is None
    B_TILED: gl.constexpr = sources[3] is None
    VECTOR: gl.constexpr = gl.NVMMASharedLayout(0, element_bitwidth=32, rank=1)
    ring = (
        buffers(sources[0], STAGES),
        buffers(sources[1], STAGES),
        gl.allocate_shared_memory(gl.float32, [STAGES, 256], VECTOR),
        gl.allocate_shared_memory(gl.float32, [STAGES, 128], VECTOR),
        barriers(STAGES, 1),
        barriers(STAGES, 2),
    )
    staging = gl.allocate_shared_memory(gl.float16, [2, 64, 64], gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2))
    boxes = stores[0], stores[1], staging, sources[4]
    gl.warp_specialize(
        [
            (_multiply, (operands, tensors, boxes, ring, sizes, split, 0, A_TILED, B_TILED, EPILOGUE, TANH)),
            (_multiply, (operands, tensors, boxes, ring, sizes, split, 128, A_TILED, B_TILED, EPILOGUE, TANH)),
            (_load, (sources, ring, sizes, split, EPILOGUE)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


@dependent_launch
@gluon.jit(do_not_specialize=["m", "steps", "a_stride", "b_stride", "group", "batch"])
def gemm_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    row_scales: tma.tensor_descriptor,
    column_scales: tma.tensor_descriptor,
    out_boxes: tma.tensor_descriptor,
    aux_out_boxes: tma.tensor_descriptor,
    aux_in_boxes: tma.tensor_descriptor,
    a_data: gl.tensor,
    a_scales: gl.tensor,
    b_scales: gl.tensor,
    shared_scales: gl.tensor,
    out: gl.tensor,
    bias: gl.tensor,
    aux_in: gl.tensor,
    aux_out: gl.tensor,
    live_rows: gl.tensor,
    live_k: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    steps: gl.tensor,
    a_stride: gl.tensor,
    b_stride: gl.tensor,
    group: gl.tensor,
    batch: gl.tensor,
    EPILOGUE: gl.constexpr,
    TANH: gl.constexpr,
) -> None:
    wait_for_previous_kernel()
    all_steps = steps
    if live_rows is not None:
        m = gl.minimum(m, gl.load(live_rows))
    if live_k is not None:
        live_steps = gl.load(live_k) // 128
        steps = gl.minimum(steps, gl.maximum(live_steps, 1))
        if EPILOGUE == "Accumulate":
            m = gl.where(live_steps > 0, m, 0)
    _work(
        (a, b, row_scales, column_scales, aux_in_boxes),
        (a_data, a_scales, b_scales, shared_scales, None if shared_scales is None else all_steps),
        (out, bias, aux_in, aux_out),
        (out_boxes, aux_out_boxes),
        (m, n, steps, a_stride, b_stride, group),
        (batch, None, None),
        EPILOGUE,
        TANH,
    )


@dependent_launch
@gluon.jit(do_not_specialize=["m", "steps", "a_stride", "b_stride", "group", "count"])
def grouped_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    row_scales: tma.tensor_descriptor,
    column_scales: tma.tensor_descriptor,
    out_boxes: tma.tensor_descriptor,
    a_scales: gl.tensor,
    b_scales: gl.tensor,
    shared_scales: gl.tensor,
    out: gl.tensor,
    table: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    steps: gl.tensor,
    a_stride: gl.tensor,
    b_stride: gl.tensor,
    group: gl.tensor,
    count: gl.tensor,
) -> None:
    """The K-grouped GEMM of `count` groups."""
    wait_for_previous_kernel()
    _work(
        (a, b, row_scales, column_scales, None),
        (None, a_scales, b_scales, shared_scales, steps),
        (out, None, None, None),
        (out_boxes, None),
        (m, n, steps, a_stride, b_stride, group),
        (count, table, None),
        "",
        False,
    )


_SPACING = ["length", "source", "source_pitch", "destination", "destination_pitch"]


@dependent_launch
@gluon.jit(do_not_specialize=["m", "steps", "a_stride", "b_stride", "group", *_SPACING])
def spaced_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    row_scales: tma.tensor_descriptor,
    out_boxes: tma.tensor_descriptor,
    b_scales: gl.tensor,
    out: gl.tensor,
    bias: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    steps: gl.tensor,
    a_stride: gl.tensor,
    b_stride: gl.tensor,
    group: gl.tensor,
    length: gl.tensor,
    source: gl.tensor,
    source_pitch: gl.tensor,
    destination: gl.tensor,
    destination_pitch: gl.tensor,
) -> None:
    """The GEMM of `m` rows in ranges of whole tiles. Reading their places from a table would stall each tile."""
    wait_for_previous_kernel()
    _work(
        (a, b, row_scales, None, None),
        (None, None, b_scales, None, None),
        (out, bias, None, None),
        (out_boxes, None),
        (m, n, steps, a_stride, b_stride, group),
        (None, None, (length, source, source_pitch, destination, destination_pitch)),
        "",
        False,
    )
