"""The main kernel of the "hopper" backend, in Gluon: for dense, batched and grouped GEMMs with light epilogues.

Each block stays on its SM and works through 128x256 tiles of the output. One warp loads K blocks of 128 into a ring of
stages. Two warpgroups own 64 rows each, in a left and a right half, and take turns: while one scales a partial product
and adds it to its total, the tensor cores work for the other. They never stop between tiles. A warpgroup finishes its
left half during the tile's last product, and its right half during the next tile's first. A block's last tile may
have only a left half.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.jit.gluon import barriers, buffers
from quantlib.matmul.backends.hopper.epilogue import MMA
from quantlib.matmul.backends.hopper.scheduler import locate, tile_counts
from quantlib.matmul.backends.hopper.wide_epilogue import finish_half, store_halves
from quantlib.matmul.backends.hopper.wide_mainloop import (
    STAGES,
    add,
    begin,
    end,
    left_steps,
    load_tiles,
    next_slot,
    plain_steps,
    start,
    with_scales,
)


@gluon.jit
def _multiply(
    ring: gl.tuple, outputs: gl.tuple, sizes: gl.tuple, split: gl.tuple, marked: gl.tensor, GROUP: gl.constexpr,
    EPILOGUE: gl.constexpr, FLOAT16: gl.constexpr, POW2: gl.constexpr,
) -> None:  # fmt: skip
    """One warpgroup's work: its 64 rows of each tile."""
    GATED: gl.constexpr = outputs[0][3] is not None
    OVERLAPS: gl.constexpr = outputs[1][0] is not None or GATED  # Pointers take too many registers for that.
    totals = gl.zeros((64, 128), gl.float32, MMA), gl.zeros((64, 128), gl.float32, MMA)
    # The tile's place and number in the block, and how many of its steps are left over: none before its first.
    tile, place, number, left_over = gl.program_id(0), (0, (0, 0), 0, 0, 0), -1, 0
    whole, tiles = tile_counts(sizes, split, GATED)
    step, pending = begin(ring, tile < tiles, GROUP)
    while tile < whole:
        if OVERLAPS and left_over == 0 and number >= 0:
            totals = finish_half(totals, outputs, place, number, sizes, split, GROUP, 1, EPILOGUE, FLOAT16, POW2)
        partial, left = add(ring, step, pending, totals[0], marked, 0)
        pending, totals = start(ring, step, None, partial, GROUP, 1), (left, totals[1])
        if left_over == 0:
            read_at, place = locate(tile, None, sizes, split, GATED)
            number, left_over = number + 1, gl.maximum(read_at[4], 1)
        left_over -= 1
        if left_over == 0:
            tile += gl.num_programs(0)
            if OVERLAPS:
                totals = finish_half(totals, outputs, place, number, sizes, split, GROUP, 0, EPILOGUE, FLOAT16, POW2)
        following = next_slot(ring, step, tile < tiles)
        partial, right = add(ring, step, pending, totals[1], marked, 1)
        totals = totals[0], right
        if not OVERLAPS and left_over == 0:
            for half in gl.static_range(2):
                totals = finish_half(totals, outputs, place, number, sizes, split, GROUP, half, EPILOGUE, FLOAT16, POW2)
        slots = (step[0], step[1]), following
        if marked != 0:
            slots, partial, totals, left_over = plain_steps(ring, slots, partial, totals, left_over, GROUP)
        pending = start(ring, slots[1], slots[0], partial, GROUP, 0)
        step = with_scales(ring, slots[1], GROUP)
    if OVERLAPS and number >= 0:
        finish_half(totals, outputs, place, number, sizes, split, GROUP, 1, EPILOGUE, FLOAT16, POW2)
    if GATED:
        end(pending, GROUP)
    else:
        steps = 0
        if tile < tiles:
            read_at, place = locate(tile, whole, sizes, split, GATED)
            steps = gl.maximum(read_at[4], 1)
        pending, total = left_steps(ring, step, pending, steps, marked, GROUP)
        end(pending, GROUP)
        if tile < tiles:
            finish_half((total, total), outputs, place, number + 1, sizes, split, GROUP, 0, EPILOGUE, FLOAT16, POW2)


_SPACING = ["length", "source", "source_pitch", "destination", "destination_pitch"]


# No multicast: on Triton 3.9, sharing `b` between two blocks is 2% to 4% slower.
# Other tile orders, `a` from registers, unrolling K, 256-byte TMA promotion and L2 prefetch gain nothing.
# TMA's reduce-add accumulates 16-bit results up to 6% faster, but rounds them twice. In float32 it gains nothing.
@dependent_launch
@gluon.jit(do_not_specialize=["m", "steps", "a_stride", "b_stride", "group", "count", "pitch", *_SPACING, "marked"])
def wide_kernel(
    a: tma.tensor_descriptor, b: tma.tensor_descriptor,
    row_boxes: tma.tensor_descriptor, column_boxes: tma.tensor_descriptor,
    out_boxes: tma.tensor_descriptor, added_boxes: tma.tensor_descriptor, hidden_boxes: tma.tensor_descriptor,
    a_scales: gl.tensor, b_scales: gl.tensor, out: gl.tensor, bias: gl.tensor, aux_in: gl.tensor,
    hidden_scales: gl.tensor, table: gl.tensor, live_rows: gl.tensor, live_k: gl.tensor,
    m: gl.tensor, n: gl.tensor, steps: gl.tensor, a_stride: gl.tensor, b_stride: gl.tensor, group: gl.tensor,
    count: gl.tensor, pitch: gl.tensor,
    length: gl.tensor, source: gl.tensor, source_pitch: gl.tensor, destination: gl.tensor, destination_pitch: gl.tensor,
    marked: gl.tensor, EPILOGUE: gl.constexpr, FLOAT16: gl.constexpr, POW2: gl.constexpr,
) -> None:  # fmt: skip
    """128x128 scales have no descriptor, and nor has a result that TMA cannot take.

    `marked` says that two equal scales of `b` stand for their whole tile. With `hidden_scales`, `EPILOGUE` is a gated
    activation, whose product is quantized to `hidden_boxes`.
    """
    VECTOR: gl.constexpr = gl.NVMMASharedLayout(0, element_bitwidth=32, rank=1)
    COPIES: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    COLUMNS: gl.constexpr = COPIES if column_boxes is None else VECTOR
    ring = (
        buffers(a, STAGES),
        buffers(b, 2 * STAGES),
        gl.allocate_shared_memory(gl.float32, [STAGES, 128], COPIES if row_boxes is None else VECTOR),
        gl.allocate_shared_memory(gl.float32, [2 * STAGES, 2 if column_boxes is None else 128], COLUMNS),
        barriers(STAGES, 1),
    )
    staging = (
        None if out_boxes is None else buffers(out_boxes, 8),
        None if hidden_boxes is None else buffers(hidden_boxes, 2),
        barriers(4, 1),
        None if bias is None else gl.allocate_shared_memory(gl.float32, [16, 128], VECTOR),
    )
    wait_for_previous_kernel()
    outputs = (out, bias, aux_in, hidden_scales), (out_boxes, added_boxes, hidden_boxes), staging
    if pitch is not None:
        m = gl.load(table) * 128
    if live_rows is not None:
        m = gl.minimum(m, gl.load(live_rows))
    if live_k is not None:
        steps = gl.minimum(steps, gl.load(live_k) // 128)
        if EPILOGUE == "Accumulate" and bias is None:
            m = gl.where(steps > 0, m, 0)
    sizes = m, n, steps, a_stride, b_stride, group
    split = count, table, pitch, (length, source, source_pitch, destination, destination_pitch)
    sources = a, b, row_boxes, column_boxes, a_scales, b_scales
    gl.warp_specialize(
        [
            (_multiply, (ring, outputs, sizes, split, marked, 0, EPILOGUE, FLOAT16, POW2)),
            (_multiply, (ring, outputs, sizes, split, marked, 1, EPILOGUE, FLOAT16, POW2)),
            (load_tiles, (sources, ring, sizes, split, hidden_scales is not None)),
            (store_halves, (outputs, sizes, split, 0, EPILOGUE)),
            (store_halves, (outputs, sizes, split, 1, EPILOGUE)),
        ],
        worker_num_warps=[4, 1, 1, 1],
        worker_num_regs=[240, 24, 24, 24],
    )
