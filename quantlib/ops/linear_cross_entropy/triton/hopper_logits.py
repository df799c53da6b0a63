"""`logits_kernel` for 16-bit operands on Hopper, in Gluon.

One warp loads the operands of 128x256 tiles, and two warpgroups own 64 rows each. The first ends its tile a few steps
before the second, so that the tensor cores work for one while the other takes its softmax.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from quantlib.formats import ceil_div
from quantlib.jit.gluon import async_load, async_store, barrier, barriers, buffers, start_store
from quantlib.launch import descriptor, launch
from quantlib.matmul.backends.hopper.mainloop import STAGES, claim, slot
from quantlib.ops.cross_entropy.kernels import capped, class_weights
from quantlib.ops.linear_cross_entropy.triton.gemm import block_softmax, corner, halves
from quantlib.target import Target
from quantlib.tuning import Config

_CONFIG = Config(warps=4, registers=168)
_WIDE = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 256, 16]))
_HALF = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 16]))


@gluon.jit
def _load(hidden: tma.tensor_descriptor, weight: tma.tensor_descriptor, ring: gl.tuple, sizes: gl.tuple) -> None:
    a_tiles, b_tiles, full, empty, _ = ring
    live, _, classes, steps, _ = sizes
    count = 0
    for tile in range(gl.program_id(0), live // 128 * gl.cdiv(classes, 256), gl.num_programs(0)):
        row, column = corner(tile, live, classes, 128, 256)
        for step in range(steps):
            stage, arrived = claim(full, empty, count, (128 + 256) * 128)
            async_load(hidden, [row, step * 64], arrived, a_tiles.index(stage))
            async_load(weight, [column, step * 64], arrived, b_tiles.index(stage))
            count += 1


@gluon.jit
def _logits(
    ring: gl.tuple, count: gl.tensor, steps: gl.tensor, lead: gl.tensor, turn: gl.tensor, GROUP: gl.constexpr
) -> gl.tensor:
    """The warpgroup's rows of the tile whose steps start at `count`.

    The second leaves its last `lead` steps until the first has started its own, which the ring must have room for.
    """
    a_tiles, b_tiles, full, empty, ahead = ring
    total = warpgroup_mma_init(gl.zeros((64, 256), gl.float32, _WIDE))
    for step in range(steps):
        stage, phase = slot(count + step)
        mbarrier.wait(full.index(stage), phase)
        if GROUP == 1:
            mbarrier.wait(ahead.index(0), turn, pred=step + lead == steps)
        a, b = a_tiles.index(stage).slice(64 * GROUP, 64), b_tiles.index(stage).permute((1, 0))
        total = warpgroup_mma(a, b, total, is_async=True)
        total = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[total]))
        barrier()  # One thread frees the previous stage for all four warps.
        mbarrier.arrive(empty.index(slot(count + step - 1)[0]), pred=step > 0)
    if GROUP == 0:
        mbarrier.arrive(ahead.index(0), pred=lead > 0)
    total = warpgroup_mma_wait(0, deps=[total])
    barrier()
    mbarrier.arrive(empty.index(slot(count + steps - 1)[0]))
    return total


@gluon.jit
def _store_logits(
    logits: gl.tensor, label: gl.tensor, place: gl.tuple, tensors: gl.tuple, boxes: gl.tuple, sizes: gl.tuple,
    softcap: gl.tensor, CAPPED: gl.constexpr,
) -> None:  # fmt: skip
    """The Triton kernel's function of this name, for 64 rows. `storage.py` has the places of the two boxes."""
    first_row, first_column = place
    bias, class_weight, _, block_lse, block_sums = tensors
    stored, stored_t, staging = boxes
    rows, classes = sizes[1], sizes[2]
    column = first_column + gl.arange(0, 128, gl.SliceLayout(0, _HALF))
    statistic = (first_column // 128).to(gl.int64) * rows + first_row + gl.arange(0, 64, gl.SliceLayout(1, _HALF))
    if bias is not None:
        logits += gl.load(bias + column, mask=column < classes, other=0.0)[None, :]
    z = capped(logits, softcap, CAPPED)
    if block_sums is not None:
        gl.store(block_sums + statistic, gl.sum(z * class_weights(class_weight, column, column < classes)[None, :], 1))
    within = gl.arange(0, 128, gl.SliceLayout(0, _HALF))[None, :]
    if first_column + 128 > classes:
        z = gl.where(within < classes - first_column, z, -float("inf"))
    STORED: gl.constexpr = gl.float32 if stored is None else stored.dtype
    lse, values = block_softmax(gl.where(within == (label - first_column)[:, None], -float("inf"), z), STORED)
    gl.store(block_lse + statistic, lse)
    if gl.float8e4nv == STORED:
        start_store(values, staging.index(0), staging.index(0), stored, place)
    elif stored is not None:
        sides = halves(values)
        tma.store_wait(0)
        barrier()
        for side in gl.static_range(2):
            staging.index(side).store(sides[side])
        fence_async_shared()
        barrier()
        if stored_t is None:
            for side in gl.static_range(2):
                async_store(stored, [first_row, first_column + 64 * side], staging.index(side))
        else:
            async_store(stored, [first_row, first_column // 2], staging.index(0))
            async_store(stored_t, [first_column + first_row % 128, first_row // 128 * 64], staging.index(1))


@gluon.jit
def _multiply(
    tensors: gl.tuple, boxes: gl.tuple, ring: gl.tuple, sizes: gl.tuple, softcap: gl.tensor, CAPPED: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:  # fmt: skip
    live, _, classes, steps, lead = sizes
    count, turn = 0, 0
    for tile in range(gl.program_id(0), live // 128 * gl.cdiv(classes, 256), gl.num_programs(0)):
        row, column = corner(tile, live, classes, 128, 256)
        row += 64 * GROUP
        label = gl.load(tensors[2] + row + gl.arange(0, 64, gl.SliceLayout(1, _HALF))).to(gl.int32)
        parts = halves(_logits(ring, count, steps, lead, turn, GROUP))
        for part in gl.static_range(2):
            if column + 128 * part < classes:
                logits, place = gl.convert_layout(parts[part], _HALF), (row, column + 128 * part)
                _store_logits(logits, label, place, tensors, boxes, sizes, softcap, CAPPED)
        count, turn = count + steps, turn ^ 1
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["rows", "classes", "steps"])
def hopper_logits_kernel(
    hidden: tma.tensor_descriptor, weight: tma.tensor_descriptor,
    stored: tma.tensor_descriptor, stored_t: tma.tensor_descriptor,
    live: gl.tensor, bias: gl.tensor, class_weight: gl.tensor, target: gl.tensor,
    block_lse: gl.tensor, block_sums: gl.tensor,
    rows: gl.tensor, classes: gl.tensor, steps: gl.tensor, softcap: gl.tensor, CAPPED: gl.constexpr,
) -> None:  # fmt: skip
    ring = buffers(hidden, STAGES), buffers(weight, STAGES), barriers(STAGES, 1), barriers(STAGES, 2), barriers(1, 1)
    first = stored, stored_t, None if stored is None else buffers(stored, 2)
    second = stored, stored_t, None if stored is None else buffers(stored, 2)
    tensors = bias, class_weight, target, block_lse, block_sums
    sizes = gl.load(live), rows, classes, steps, gl.where(steps > STAGES, STAGES - 1, 0)  # The last is the lead.
    gl.warp_specialize(
        [
            (_multiply, (tensors, first, ring, sizes, softcap, CAPPED, 0)),
            (_multiply, (tensors, second, ring, sizes, softcap, CAPPED, 1)),
            (_load, (hidden, weight, ring, sizes)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


def launch_logits(
    hidden: Tensor, weight: Tensor, inputs: tuple[Any, ...], outputs: tuple[Any, ...], softcap: float, target: Target
) -> None:
    """`inputs` and `outputs` are those of `logits_kernel`."""
    rows, (classes, width), (stored, stored_t, *statistics) = len(hidden), weight.shape, outputs
    matrices = stored, None if stored_t is None else stored_t.view(-1, rows // 2)
    boxes = [None if matrix is None else descriptor(matrix, 64, 128 // matrix.itemsize) for matrix in matrices]
    descriptors = descriptor(hidden, 128, 64), descriptor(weight, 256, 64), *boxes
    programs = min(rows // 128 * ceil_div(classes, 256), target.sms)
    scalars = rows, classes, ceil_div(width, 64), softcap, softcap > 0
    launch(hopper_logits_kernel, programs, _CONFIG, (*inputs, *statistics), scalars, descriptors)
