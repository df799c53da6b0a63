"""The tall kernel of the "hopper" backend, in Gluon: for heavy epilogues, and shapes that wide tiles fit badly.

Each block stays on its SM and works through 256x128 tiles of the output. One warp loads K blocks of 128 into a ring of
stages, and two warpgroups own 128 rows each, in two halves of 64. The epilogue comes after a tile's last product, so it
has all the registers.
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
from quantlib.matmul.backends.hopper.epilogue import MMA, finish, load_bias, sum_rows
from quantlib.matmul.backends.hopper.mainloop import STAGES, claim, multiply_tile, slot
from quantlib.matmul.backends.hopper.scheduler import sweep

# The same registers as `MMA`, for 16-bit operands.
_MMA_16_BIT = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 16]))


@gluon.jit
def _corner(tile: gl.tensor, sizes: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
    row, column = sweep(tile, gl.cdiv(sizes[0], 256), gl.cdiv(sizes[1], 128), sizes[5])
    return row * 256, column * 128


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
def _load(sources: gl.tuple, ring: gl.tuple, sizes: gl.tuple, EPILOGUE: gl.constexpr) -> None:
    a, b, a_scales, b_scales, aux_in = sources
    a_tiles, b_tiles, row_scales, column_scales, full, empty = ring
    m, n, steps, a_stride, b_stride, _ = sizes
    SCALES: gl.constexpr = (0 if a_scales is None else 256) + (0 if b_scales is None else 128)
    count = 0
    for tile in range(gl.program_id(0), gl.cdiv(m, 256) * gl.cdiv(n, 128), gl.num_programs(0)):
        row, column = _corner(tile, sizes)
        for step in range(steps):
            stage, arrived = claim(full, empty, count, (256 + 128) * 128 + SCALES * 4)
            # Past an edge, data reads as zeros and scales as those of the next step. No such row or column is stored.
            async_load(a, [row, step * 128], arrived, a_tiles.index(stage))
            async_load(b, [column, step * 128], arrived, b_tiles.index(stage))
            fence_async_shared()  # Unlike the tiles, the stage's last scales were read by plain loads.
            if a_scales is not None:
                async_load(a_scales, [step * a_stride + row], arrived, row_scales.index(stage))
            if b_scales is not None:
                async_load(b_scales, [step * b_stride + column], arrived, column_scales.index(stage))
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
def _multiply(
    operands: gl.tuple,
    tensors: gl.tuple,
    boxes: gl.tuple,
    ring: gl.tuple,
    sizes: gl.tuple,
    FIRST: gl.constexpr,
    A_TILED: gl.constexpr,
    B_TILED: gl.constexpr,
    EPILOGUE: gl.constexpr,
    TANH: gl.constexpr,
) -> None:
    """One warpgroup's work: the 128 rows of each tile that start at `FIRST`."""
    a_data, a_scales, b_scales = operands
    a_tiles, _, _, _, full, empty = ring
    m, n, steps, a_stride, b_stride, _ = sizes
    own, aux_in = (boxes[0], boxes[1], boxes[2].index(FIRST // 128)), boxes[3]
    # A loop halves a long epilogue's code, which runs too seldom to stay in the instruction cache. With pointers to
    # keep as well, it would spill.
    BY_TMA: gl.constexpr = own[0] is not None and (tensors[3] is None or own[1] is not None)
    LOOPED: gl.constexpr = (aux_in is not None and EPILOGUE != "LowRank") or (EPILOGUE == "Gelu" and BY_TMA)
    if EPILOGUE == "BiasGrad":
        sum_rows(a_data, a_scales, tensors[3], sizes, FIRST // 128 * gl.num_programs(0) + gl.program_id(0), A_TILED)
    count = 0
    for tile in range(gl.program_id(0), gl.cdiv(m, 256) * gl.cdiv(n, 128), gl.num_programs(0)):
        row, column = _corner(tile, sizes)
        rows = a_scales + gl.minimum(row + FIRST, m - 1) // 128 * a_stride if A_TILED else None
        columns = b_scales + column // 128 * b_stride if B_TILED else None
        top, bottom, count = multiply_tile(ring, rows, columns, count, steps, FIRST)
        if EPILOGUE == "LowRank":
            top, bottom, count = _add_low_rank((top, bottom), aux_in, ring, count, FIRST // 128)
        if tensors[1] is not None:
            bias = load_bias(tensors[1], column, n, top)
            top, bottom = top + bias, bottom + bias
        if not LOOPED:
            finish(top, None, tensors, own, (row + FIRST, column, m, n), EPILOGUE, TANH)
            finish(bottom, None, tensors, own, (row + FIRST + 64, column, m, n), EPILOGUE, TANH)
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
                finish(top, loaded, tensors, own, (row + FIRST + 64 * half, column, m, n), EPILOGUE, TANH)
                top = bottom
    tma.store_wait(0)


# Multicasting `a` would gain about 5%, but only with 1x128 scales on both operands.
@dependent_launch
@gluon.jit(do_not_specialize=["m", "steps", "a_stride", "b_stride", "group"])
def gemm_kernel(
    a: tma.tensor_descriptor, b: tma.tensor_descriptor,
    row_scales: tma.tensor_descriptor, column_scales: tma.tensor_descriptor,
    out_boxes: tma.tensor_descriptor, aux_out_boxes: tma.tensor_descriptor, aux_in_boxes: tma.tensor_descriptor,
    a_data: gl.tensor, a_scales: gl.tensor, b_scales: gl.tensor,
    out: gl.tensor, bias: gl.tensor, aux_in: gl.tensor, aux_out: gl.tensor,
    m: gl.tensor, n: gl.tensor, steps: gl.tensor, a_stride: gl.tensor, b_stride: gl.tensor, group: gl.tensor,
    EPILOGUE: gl.constexpr, TANH: gl.constexpr,
) -> None:  # fmt: skip
    """128x128 scales have no descriptor, and nor has a matrix that TMA cannot take."""
    wait_for_previous_kernel()
    A_TILED: gl.constexpr = row_scales is None
    B_TILED: gl.constexpr = column_scales is None
    VECTOR: gl.constexpr = gl.NVMMASharedLayout(0, element_bitwidth=32, rank=1)
    ring = (
        buffers(a, STAGES),
        buffers(b, STAGES),
        gl.allocate_shared_memory(gl.float32, [STAGES, 256], VECTOR),
        gl.allocate_shared_memory(gl.float32, [STAGES, 128], VECTOR),
        barriers(STAGES, 1),
        barriers(STAGES, 2),
    )
    staging = gl.allocate_shared_memory(gl.float16, [2, 64, 64], gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2))
    operands, tensors = (a_data, a_scales, b_scales), (out, bias, aux_in, aux_out)
    boxes, sizes = (out_boxes, aux_out_boxes, staging, aux_in_boxes), (m, n, steps, a_stride, b_stride, group)
    gl.warp_specialize(
        [
            (_multiply, (operands, tensors, boxes, ring, sizes, 0, A_TILED, B_TILED, EPILOGUE, TANH)),
            (_multiply, (operands, tensors, boxes, ring, sizes, 128, A_TILED, B_TILED, EPILOGUE, TANH)),
            (_load, ((a, b, row_scales, column_scales, aux_in_boxes), ring, sizes, EPILOGUE)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )
