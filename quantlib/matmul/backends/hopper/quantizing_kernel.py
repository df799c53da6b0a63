"""An M-grouped kernel of the "hopper" backend that quantizes bfloat16 weights as it loads them, in Gluon.

With few rows for each group, writing the weights in FP8 and reading them back takes longer than the products. Here a
block of eight warps takes a 256x128 tile, and quantizes each step's weights into shared memory.

`ring` is the tiles of `a`, their scales, and the barriers at which a stage of those is full and empty; the weights and
their two barriers; and two buffers of quantized weights.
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
from quantlib.jit.fp8 import block_scale
from quantlib.jit.gluon import async_load, barrier, barriers, buffers, reinterpret, ring_slot, start_store
from quantlib.matmul.backends.hopper.mainloop import promote
from quantlib.quantize.grouped.metadata_kernel import row_pair

_MMA = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[8, 1], instr_shape=[16, 128, 32]))
# Words of weights, with a run along K in each thread: from a weight's own rows, and from its transpose's.
_ALONG = gl.constexpr(gl.BlockedLayout([1, 32], [32, 1], [4, 2], [1, 0]))
_ACROSS = gl.constexpr(gl.BlockedLayout([32, 1], [1, 32], [4, 2], [1, 0]))
# The values of `_ACROSS` in the same threads, with K first among the registers.
_TURNED = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [0, 8], [1, 0], [0, 16]],
        lane_bases=[[2, 0], [4, 0], [8, 0], [16, 0], [32, 0]],
        warp_bases=[[64, 0], [0, 32], [0, 64]],
        block_bases=[],
        shape=[128, 128],
    )
)
_WORDS = gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=32, rank=2))
_IN_EVERY_THREAD = gl.constexpr(gl.BlockedLayout([8], [32], [8], [0]))
_ROW_STAGES, _WEIGHT_STAGES = gl.constexpr(3), gl.constexpr(2)


@gluon.jit
def _locate(tile: gl.tensor, table: gl.tensor, sizes: gl.tuple) -> gl.tuple:
    """Its group, first row and column, whether it has 256 rows, and its steps."""
    owner, row, end = row_pair(table, tile // sizes[1])
    return owner, row, tile % sizes[1] * 128, row + 128 < end, gl.where(owner < 0, 0, sizes[2])


@gluon.jit
def _load(sources: gl.tuple, ring: gl.tuple, table: gl.tensor, sizes: gl.tuple, TRANSPOSED: gl.constexpr) -> None:
    a, weights, a_scales = sources
    a_tiles, row_scales, full, empty, weight_tiles, weights_full, weights_empty, _ = ring
    pairs, columns, _, a_stride = sizes
    count = 0
    for tile in range(gl.program_id(0), pairs * columns, gl.num_programs(0)):
        owner, row, column, tall, steps = _locate(tile, table, sizes)
        for step in range(steps):
            stage, phase = ring_slot(count, _WEIGHT_STAGES)
            mbarrier.wait(weights_empty.index(stage), phase ^ 1)
            fence_async_shared()  # Plain loads have read both stages.
            mbarrier.expect(weights_full.index(stage), 128 * 128 * 2)
            corner = (
                ((owner * steps + step) * 128, column) if TRANSPOSED else (owner * columns * 128 + column, step * 128)
            )
            async_load(weights, corner, weights_full.index(stage), weight_tiles.index(stage))
            stage, phase = ring_slot(count, _ROW_STAGES)
            arrived = full.index(stage)
            mbarrier.wait(empty.index(stage), phase ^ 1)
            fence_async_shared()
            mbarrier.expect(arrived, 256 * 128 + 256 * 4, pred=tall)
            mbarrier.expect(arrived, 128 * 128 + 256 * 4, pred=~tall)
            async_load(a, [row, step * 128], arrived, a_tiles.index(2 * stage))
            async_load(a, [row + 128, step * 128], arrived, a_tiles.index(2 * stage + 1), pred=tall)
            async_load(a_scales, [step * a_stride + row], arrived, row_scales.index(stage))
            count += 1


@gluon.jit
def _larger_bf16(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """The larger magnitude in each half of two words, or NaN. The signs mean nothing."""
    return gl.inline_asm_elementwise("max.NaN.xorsign.abs.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.uint32, True, 1)


@gluon.jit
def _measure(ring: gl.tuple, count: gl.tensor, TRANSPOSED: gl.constexpr) -> gl.tuple:
    """A step's weights, two to a word, and their scale."""
    stage, phase = ring_slot(count, _WEIGHT_STAGES)
    mbarrier.wait(ring[5].index(stage), phase)
    tiles = reinterpret(ring[4], gl.uint32, [_WEIGHT_STAGES, 128, 64], _WORDS)
    words = tiles.index(stage).load(_ACROSS if TRANSPOSED else _ALONG)
    # Each thread's own words, then each warp's threads, then the warps.
    own = gl.reduce(words.reshape(4, 32, 2, 32), 1 if TRANSPOSED else 3, _larger_bf16)
    of_warps = gl.max(gl.maximum(own & 0x7FFF0000, (own << 16) & 0x7FFF0000).to(gl.int32), 2 if TRANSPOSED else 1)
    return words, block_scale(gl.max(gl.convert_layout(of_warps.reshape(8), _IN_EVERY_THREAD), 0), gl.float8e4nv, True)


@gluon.jit
def _quantize(words: gl.tensor, scale: gl.tensor, b: gl.shared_memory_descriptor, TRANSPOSED: gl.constexpr) -> None:
    """`to_fp8`, into the operand. Taking the words apart any earlier would double their registers."""
    CODE: gl.constexpr = "{ .reg .b32 t; mul.rn.bf16x2 t, $2, $3; shl.b32 $0, t, 16; and.b32 $1, t, 0xFFFF0000; }"
    inverse = ((0x7F00 - (scale.to(gl.int32, bitcast=True) >> 16)) & 0xFFFF) * 0x10001
    low, high = gl.inline_asm_elementwise(CODE, "=r,=r,r,r", [words, inverse], (gl.float32, gl.float32), True, 1)
    scaled = gl.join(low, high).reshape(128, 128)
    if TRANSPOSED:
        scaled = gl.convert_layout(scaled.permute(1, 0), _TURNED, assert_trivial=True)
    b.store(scaled.to(b.dtype))
    fence_async_shared()


@gluon.jit
def _free(empty: gl.shared_memory_descriptor, count: gl.tensor) -> None:
    barrier()  # One thread frees the stage for all the warps.
    mbarrier.arrive(empty.index(ring_slot(count, empty.shape[0])[0]))


@gluon.jit
def _start(ring: gl.tuple, count: gl.tensor, partial: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    stage, phase = ring_slot(count, _ROW_STAGES)
    if HALF == 0:
        mbarrier.wait(ring[2].index(stage), phase)
    a, b = ring[0].index(2 * stage + HALF), ring[7].index(count & 1).permute((1, 0))
    return warpgroup_mma(a, b, partial, use_acc=False, is_async=True)


@gluon.jit
def _add(
    ring: gl.tuple, count: gl.tensor, pending: gl.tensor, scale: gl.tensor, total: gl.tensor, HALF: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    rows = ring[1].index(ring_slot(count, _ROW_STAGES)[0]).slice(128 * HALF, 128).load(gl.SliceLayout(1, _MMA))
    partial = warpgroup_mma_wait(0, deps=[pending])
    return partial, promote(partial, rows, scale, total)


@gluon.jit
def _multiply_tile(
    ring: gl.tuple, first: gl.tensor, steps: gl.tensor, TALL: gl.constexpr, TRANSPOSED: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The tile's top half, and its bottom half if it is `TALL`. A step's products cover the next one's quantizing."""
    top = gl.zeros((128, 128), gl.float32, _MMA)
    bottom, partial = top, top
    if steps > 0:
        words, scale = _measure(ring, first, TRANSPOSED)
        _quantize(words, scale, ring[7].index(first & 1), TRANSPOSED)
        _free(ring[6], first)
        for step in range(steps - 1):  # Triton 3.6 stops counting `first` if only a loop's bounds read it.
            count = first + step
            pending = _start(ring, count, partial, 0)
            words, following = _measure(ring, count + 1, TRANSPOSED)
            if TALL:
                partial, top = _add(ring, count, pending, scale, top, 0)
                pending = _start(ring, count, partial, 1)
            _quantize(words, following, ring[7].index(~count & 1), TRANSPOSED)
            if TALL:
                partial, bottom = _add(ring, count, pending, scale, bottom, 1)
            else:
                partial, top = _add(ring, count, pending, scale, top, 0)
            _free(ring[6], count + 1)
            mbarrier.arrive(ring[3].index(ring_slot(count, _ROW_STAGES)[0]))
            scale = following
        last = first + steps - 1
        partial, top = _add(ring, last, _start(ring, last, partial, 0), scale, top, 0)
        if TALL:
            partial, bottom = _add(ring, last, _start(ring, last, partial, 1), scale, bottom, 1)
        _free(ring[3], last)
    return top, bottom


@gluon.jit
def _store(
    total: gl.tensor,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    row: gl.tensor,
    column: gl.tensor,
) -> None:
    sides = total.to(out.dtype).reshape(128, 2, 64).permute(0, 2, 1).split()
    for side in gl.static_range(2):
        start_store(sides[side], staging, staging, out, (row, column + 64 * side))


@gluon.jit
def _multiply(
    out: tma.tensor_descriptor, ring: gl.tuple, table: gl.tensor, sizes: gl.tuple, TRANSPOSED: gl.constexpr
) -> None:
    staging = gl.allocate_shared_memory(out.dtype, out.block_shape, out.layout)
    count = 0
    for tile in range(gl.program_id(0), sizes[0] * sizes[1], gl.num_programs(0)):
        _, row, column, tall, steps = _locate(tile, table, sizes)
        if tall:
            top, bottom = _multiply_tile(ring, count, steps, True, TRANSPOSED)
            _store(top, out, staging, row, column)
            _store(bottom, out, staging, row + 128, column)
        else:
            _store(_multiply_tile(ring, count, steps, False, TRANSPOSED)[0], out, staging, row, column)
        count += steps
    tma.store_wait(0)


@dependent_launch
@gluon.jit(do_not_specialize=["columns", "steps", "a_stride"])
def quantizing_kernel(
    a: tma.tensor_descriptor, weights: tma.tensor_descriptor, a_scales: tma.tensor_descriptor,
    out: tma.tensor_descriptor, table: gl.tensor, columns: gl.tensor, steps: gl.tensor, a_stride: gl.tensor,
    TRANSPOSED: gl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    ring = (
        buffers(a, 2 * _ROW_STAGES),
        buffers(a_scales, _ROW_STAGES),
        barriers(_ROW_STAGES, 1),
        barriers(_ROW_STAGES, 1),
        buffers(weights, _WEIGHT_STAGES),
        barriers(_WEIGHT_STAGES, 1),
        barriers(_WEIGHT_STAGES, 1),
        gl.allocate_shared_memory(gl.float8e4nv, [2, 128, 128], a.layout),
    )
    sizes = gl.load(table + 1), columns, steps, a_stride
    gl.warp_specialize(
        [
            (_multiply, (out, ring, table, sizes, TRANSPOSED)),
            (_load, ((a, weights, a_scales), ring, table, sizes, TRANSPOSED)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[24],
    )
