"""The M-grouped kernel of the "hopper" backend, in Gluon.

It works as the dense kernel does, but on tiles of 128x256, since a group seldom fills its last 256 rows. Each warpgroup
owns 64 rows, in a left and a right half. With an activation those are a gate and the value that it multiplies, so the
epilogue has all of a 1x128 block of their product.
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

from quantlib.jit.activations import activated
from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.jit.fp8 import amax_bits, block_scale, to_fp8
from quantlib.jit.gluon import async_load, barrier, barriers, buffers, reinterpret, start_store
from quantlib.matmul.backends.hopper.epilogue import MMA, finish_group, load_bias, store
from quantlib.matmul.backends.hopper.mainloop import STAGES, claim, promote, slot
from quantlib.matmul.backends.hopper.scheduler import sweep
from quantlib.quantize.grouped.metadata_kernel import row_tile


@gluon.jit
def _locate(tile: gl.tensor, table: gl.tensor, sizes: gl.tuple, GATED: gl.constexpr) -> gl.tuple:
    """What a tile reads: its first row of `a`, its halves' first rows of `b`, its first step in `b`, and its steps.

    And what it writes: its first row, its halves' first columns, the rows at which its group begins and ends, and that.
    """
    row_tiles, n, steps, _, _, group, pitch = sizes
    index, column = sweep(tile, row_tiles, gl.cdiv(n, 256), group)
    owner, a_row, out_row, begin, end = row_tile(table, index)
    left = column * (128 if GATED else 256)
    right = left + (n // 2 if GATED else 128)
    b_rows = owner * pitch + left, owner * pitch + gl.where(right < n, right, left)
    reads = a_row, b_rows, gl.where(pitch == 0, owner * steps, 0), gl.where(owner < 0, 0, steps)
    return reads, (out_row, (left, right), begin, end, owner)


@gluon.jit
def _load(sources: gl.tuple, ring: gl.tuple, table: gl.tensor, sizes: gl.tuple, GATED: gl.constexpr) -> None:
    a, b, a_scales, b_scales = sources
    a_tiles, b_tiles, row_scales, column_scales, full, empty = ring
    row_tiles, n, _, a_stride, b_stride, _, _ = sizes
    SCALES: gl.constexpr = (0 if a_scales is None else 128) + (0 if b_scales is None else 256)
    count = 0
    for tile in range(gl.program_id(0), row_tiles * gl.cdiv(n, 256), gl.num_programs(0)):
        a_row, b_rows, b_step, steps = _locate(tile, table, sizes, GATED)[0]
        for step in range(steps):
            stage, arrived = claim(full, empty, count, (128 + 256) * 128 + SCALES * 4)
            async_load(a, [a_row, step * 128], arrived, a_tiles.index(stage))
            for half in gl.static_range(2):
                async_load(b, [b_rows[half], (b_step + step) * 128], arrived, b_tiles.index(2 * stage + half))
            fence_async_shared()  # Unlike the tiles, the stage's last scales were read by plain loads.
            if a_scales is not None:
                async_load(a_scales, [step * a_stride + a_row], arrived, row_scales.index(stage))
            if b_scales is not None:
                for half in gl.static_range(2):
                    first = (b_step + step) * b_stride + b_rows[half]
                    async_load(b_scales, [first], arrived, column_scales.index(2 * stage + half))
            count += 1


@gluon.jit
def _step(
    ring: gl.tuple, sums: gl.tuple, row_scale: gl.tensor, left_scale: gl.tensor, right_scale: gl.tensor,
    count: gl.tensor, more: gl.tensor, FIRST: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The new `sums`. Each scale is that of all the rows or a half's columns, or None if the stage has one for each."""
    a_tiles, b_tiles, row_scales, column_scales, full, empty = ring
    partial, left, right = sums
    stage = slot(count)[0]
    a = a_tiles.index(stage).slice(FIRST, 64)

    pending = warpgroup_mma(a, b_tiles.index(2 * stage).permute((1, 0)), partial, use_acc=False, is_async=True)
    rows = row_scales.index(stage).slice(FIRST, 64).load(gl.SliceLayout(1, MMA)) if row_scale is None else row_scale
    columns = column_scales.index(2 * stage).load(gl.SliceLayout(0, MMA)) if left_scale is None else left_scale
    partial = warpgroup_mma_wait(0, deps=[pending])
    left = promote(partial, rows, columns, left)
    # After the next MMA, this would spill.
    columns = column_scales.index(2 * stage + 1).load(gl.SliceLayout(0, MMA)) if right_scale is None else right_scale

    pending = warpgroup_mma(a, b_tiles.index(2 * stage + 1).permute((1, 0)), partial, use_acc=False, is_async=True)
    next_stage, next_phase = slot(count + 1)
    mbarrier.wait(full.index(next_stage), next_phase, pred=more)
    partial = warpgroup_mma_wait(0, deps=[pending])
    barrier()  # One thread frees the stage for all four warps.
    mbarrier.arrive(empty.index(stage))
    return partial, left, promote(partial, rows, columns, right)


@gluon.jit
def _finish_gated(
    gate: gl.tensor, up: gl.tensor, out: gl.tensor, boxes: gl.tuple, hidden: gl.tuple, place: gl.tuple,
    ACTIVATION: gl.constexpr, POW2: gl.constexpr,
) -> None:  # fmt: skip
    """Store both if there is an `out`, and their product quantized, as `ops/glu` makes it of the stored values."""
    data, scales, rows = hidden
    row, columns = place
    # A store waits until TMA has read the one before, so the arithmetic lies between them.
    if out is not None:
        store(gate, out, boxes[0], boxes[2], (row, columns[0]))
    after = activated(gate.to(gl.float32), ACTIVATION)
    if out is not None:
        store(up, out, boxes[0], boxes[2], (row, columns[1]))
    product = (up.to(gl.float32) * after).to(gate.dtype)
    scale = block_scale(amax_bits(product), data.dtype, POW2)
    buffer = reinterpret(boxes[2], data.dtype, data.block_shape, data.layout)
    start_store(to_fp8(product, scale[:, None], data.dtype, POW2, False), buffer, buffer, data, (row, columns[0]))
    gl.store(scales + ((columns[0] // 128).to(gl.int64) * rows + row) + gl.arange(0, 64, gl.SliceLayout(1, MMA)), scale)


@gluon.jit
def _multiply(
    scales: gl.tuple, tensors: gl.tuple, boxes: gl.tuple, hidden: gl.tuple, ring: gl.tuple, table: gl.tensor,
    sizes: gl.tuple, FIRST: gl.constexpr, ACTIVATION: gl.constexpr, FLOAT16: gl.constexpr, POW2: gl.constexpr,
) -> None:  # fmt: skip
    """One warpgroup's work: the 64 rows of each tile that start at `FIRST`. Only 128x128 `scales` have a pointer."""
    a_scales, b_scales = scales
    out, bias = tensors
    row_tiles, n, _, a_stride, b_stride, _, _ = sizes
    own, count = (boxes[0], None, boxes[1].index(FIRST // 64)), 0
    for tile in range(gl.program_id(0), row_tiles * gl.cdiv(n, 256), gl.num_programs(0)):
        read_at, written_at = _locate(tile, table, sizes, ACTIVATION != "")
        a_row, b_rows, b_step, steps = read_at
        row, columns, begin, end, owner = written_at
        firsts = a_row // 128 * a_stride, b_rows[0] // 128 * b_stride + b_step, b_rows[1] // 128 * b_stride + b_step
        zeros = gl.zeros((64, 128), gl.float32, MMA)
        sums, stage, phase = (zeros, zeros, zeros), slot(count)[0], slot(count)[1]
        mbarrier.wait(ring[4].index(stage), phase, pred=steps > 0)
        for step in range(steps):
            row_scale = None if a_scales is None else gl.load(a_scales + firsts[0] + step)
            left_scale = None if b_scales is None else gl.load(b_scales + firsts[1] + step)
            right_scale = None if b_scales is None else gl.load(b_scales + firsts[2] + step)
            sums = _step(ring, sums, row_scale, left_scale, right_scale, count, step + 1 < steps, FIRST)
            count += 1
        if ACTIVATION != "":
            DTYPE: gl.constexpr = gl.float16 if FLOAT16 else gl.bfloat16
            place = row + FIRST, columns
            _finish_gated(sums[1].to(DTYPE), sums[2].to(DTYPE), out, own, hidden, place, ACTIVATION, POW2)
        else:
            total = sums[1]
            for column in range(columns[0], gl.minimum(columns[0] + 256, n), 128):
                if bias is not None and owner >= 0:
                    total += load_bias(bias + owner.to(gl.int64) * n, column, n)
                finish_group(total, out, own, (row + FIRST, column, end, n), begin)
                total = sums[2]
    tma.store_wait(0)


@dependent_launch
@gluon.jit(do_not_specialize=["m", "steps", "a_stride", "b_stride", "group", "pitch"])
def wide_kernel(
    a: tma.tensor_descriptor, b: tma.tensor_descriptor,
    row_scales: tma.tensor_descriptor, column_scales: tma.tensor_descriptor,
    out_boxes: tma.tensor_descriptor, hidden_boxes: tma.tensor_descriptor,
    a_scales: gl.tensor, b_scales: gl.tensor, out: gl.tensor, bias: gl.tensor, hidden_scales: gl.tensor,
    table: gl.tensor,
    m: gl.tensor, n: gl.tensor, steps: gl.tensor, a_stride: gl.tensor, b_stride: gl.tensor, group: gl.tensor,
    pitch: gl.tensor,
    ACTIVATION: gl.constexpr, FLOAT16: gl.constexpr, POW2: gl.constexpr,
) -> None:  # fmt: skip
    """128x128 scales have no descriptor. With an activation the rows are aligned, and `out` is optional."""
    wait_for_previous_kernel()
    VECTOR: gl.constexpr = gl.NVMMASharedLayout(0, element_bitwidth=32, rank=1)
    ring = (
        buffers(a, STAGES),
        buffers(b, 2 * STAGES),
        gl.allocate_shared_memory(gl.float32, [STAGES, 128], VECTOR),
        gl.allocate_shared_memory(gl.float32, [2 * STAGES, 128], VECTOR),
        barriers(STAGES, 1),
        barriers(STAGES, 2),
    )
    staging = gl.allocate_shared_memory(gl.float16, [2, 64, 64], gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2))
    sizes = gl.load(table), n, steps, a_stride, b_stride, group, pitch
    scales = a_scales if row_scales is None else None, b_scales if column_scales is None else None
    tensors, boxes, hidden = (out, bias), (out_boxes, staging), (hidden_boxes, hidden_scales, m)
    gl.warp_specialize(
        [
            (_multiply, (scales, tensors, boxes, hidden, ring, table, sizes, 0, ACTIVATION, FLOAT16, POW2)),
            (_multiply, (scales, tensors, boxes, hidden, ring, table, sizes, 64, ACTIVATION, FLOAT16, POW2)),
            (_load, ((a, b, row_scales, column_scales), ring, table, sizes, ACTIVATION != "")),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )
