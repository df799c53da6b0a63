"""The wide kernel's ring of stages: the warp that fills it, and a warpgroup's products.

`ring` is the tiles of `a` and `b`, their scales, and the barriers at which a stage is full. A 128x128 scale of `b` is
there twice, as the two marks of a shared one are.

Between two of its products a warpgroup has only the time of the other's one. Even the order of ptxas's instructions
there can cost 4%, so measure any change.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from quantlib.jit.gluon import arrive_at, async_load, barrier, copy_to_shared, wait_at
from quantlib.matmul.backends.hopper.epilogue import MMA
from quantlib.matmul.backends.hopper.mainloop import promote
from quantlib.matmul.backends.hopper.scheduler import locate, tile_counts

STAGES = gl.constexpr(3)  # A fourth stage would gain about 3%, but leaves room for only half the results.
# Named barriers: a turn for each warpgroup, one that frees each stage, and one at which each half is staged.
_TURNS, _FREE, STAGED = gl.constexpr(6), gl.constexpr(8), gl.constexpr(12)
_IN_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
_IN_EVERY_THREAD = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))


@gluon.jit
def _next(stage: gl.tensor) -> gl.tensor:
    return gl.where(stage == STAGES - 1, 0, stage + 1)


@gluon.jit
def _load_scales(
    boxes: tma.tensor_descriptor, scales: gl.tensor, place: gl.tuple, room: gl.shared_memory_descriptor,
    arrived: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    """Start to load 128 rows' scales. Without `boxes` they have only one, which fills the `room`."""
    stride, row, step, live = place
    if boxes is None:
        copy_to_shared(room, scales + gl.full(room.shape, row // 128 * stride + step, gl.int32, _IN_LANES), live)
    else:
        async_load(boxes, [gl.where(live, step * stride + row, -128)], arrived, room)


@gluon.jit
def load_tiles(sources: gl.tuple, ring: gl.tuple, sizes: gl.tuple, split: gl.tuple, GATED: gl.constexpr) -> None:
    """The loading warp. A tile of no steps gets one from outside the operands, where TMA reads zeros."""
    a, b, row_boxes, column_boxes, a_scales, b_scales = sources
    a_tiles, b_tiles, row_scales, column_scales, full = ring
    SCALES: gl.constexpr = (0 if row_boxes is None else 128) + (0 if column_boxes is None else 256)
    stage, counts = 0, tile_counts(sizes, split, GATED)
    for tile in range(gl.program_id(0), counts[1], gl.num_programs(0)):
        a_row, b_rows, a_step, b_step, steps = locate(tile, counts[0], sizes, split, GATED)[0]
        has_right = b_rows[1] != b_rows[0]
        for step in range(gl.maximum(steps, 1)):
            live, arrived = steps > 0, full.index(stage)
            wait_at(_FREE + stage, 288)
            async_load(a, [a_row, gl.where(live, a_step + step, -1) * 128], arrived, a_tiles.index(stage))
            for half in gl.static_range(2):
                corner = b_rows[half], gl.where(live, b_step + step, -1) * 128
                async_load(b, corner, arrived, b_tiles.index(2 * stage + half), pred=has_right if half else True)
            fence_async_shared()  # Unlike the tiles, the stage's last scales were read by plain loads.
            _load_scales(row_boxes, a_scales, (sizes[3], a_row, a_step + step, live), row_scales.index(stage), arrived)
            for half in gl.static_range(2):
                place = sizes[4], b_rows[half], b_step + step, live
                _load_scales(column_boxes, b_scales, place, column_scales.index(2 * stage + half), arrived)
            if row_boxes is None or column_boxes is None:
                async_copy.mbarrier_arrive(arrived)
                barrier()  # Every lane's copies must count before one lane arrives.
            mbarrier.expect(arrived, (128 + 256) * 128 + SCALES * 4, pred=has_right)
            mbarrier.expect(arrived, (128 + 128) * 128 + SCALES * 4, pred=~has_right)
            stage = _next(stage)
    for stage in gl.static_range(STAGES):
        wait_at(_FREE + stage, 288)


@gluon.jit
def _marks(ring: gl.tuple, stage: gl.tensor, HALF: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The scales of a half's first two columns. With shared scales, they are equal only if all its columns' are."""
    bits = ring[3].index(2 * stage + HALF).slice(0, 2).load(_IN_EVERY_THREAD).to(gl.int32, bitcast=True)
    second = gl.arange(0, 2, _IN_EVERY_THREAD)
    marks = gl.sum(bits * (1 - second), 0), gl.sum(bits * second, 0)
    return marks[0].to(gl.float32, bitcast=True), marks[1].to(gl.float32, bitcast=True)


@gluon.jit
def with_scales(ring: gl.tuple, slot: gl.tuple, GROUP: gl.constexpr) -> gl.tuple:
    """A step: the stage and phase of its `slot`, its rows' scales, and each half's marks."""
    stage, phase = slot
    rows = ring[2].index(stage).slice(64 * GROUP, 64).load(gl.SliceLayout(1, MMA))
    return stage, phase, rows, (_marks(ring, stage, 0), _marks(ring, stage, 1))


@gluon.jit
def next_slot(ring: gl.tuple, step: gl.tuple, comes: gl.tensor) -> gl.tuple:
    """Wait for the next stage, if a step `comes`."""
    stage, phase = _next(step[0]), step[1] ^ (step[0] == STAGES - 1).to(gl.int32)
    mbarrier.wait(ring[4].index(stage), phase, pred=comes)
    return stage, phase


@gluon.jit
def start(
    ring: gl.tuple, slot: gl.tuple, ended: gl.tuple, partial: gl.tensor, GROUP: gl.constexpr, HALF: gl.constexpr
) -> gl.tensor:
    """Start a product in turn, and free the stage of any step that has `ended`.

    Left to themselves, the warpgroups may fall into step, which costs up to 15%.
    """
    a, b = ring[0].index(slot[0]).slice(64 * GROUP, 64), ring[1].index(2 * slot[0] + HALF).permute((1, 0))
    wait_at(_TURNS + GROUP, 256)
    if ended is not None:
        arrive_at(_FREE + ended[0], 288)  # Freeing the stage after the product has started is 4% slower.
    pending = warpgroup_mma(a, b, partial, use_acc=False, is_async=True)
    arrive_at(_TURNS + 1 - GROUP, 256)
    return pending


@gluon.jit
def begin(ring: gl.tuple, comes: gl.tensor, GROUP: gl.constexpr) -> gl.tuple:
    """The block's first step, and its first product."""
    for stage in gl.static_range(STAGES):
        arrive_at(_FREE + stage, 288)
    if GROUP == 1:
        arrive_at(_TURNS, 256)
    mbarrier.wait(ring[4].index(0), 0, pred=comes)
    step = with_scales(ring, (gl.to_tensor(0), gl.to_tensor(0)), GROUP)
    return step, start(ring, step, None, gl.zeros((64, 128), gl.float32, MMA), GROUP, 0)


@gluon.jit
def end(pending: gl.tensor, GROUP: gl.constexpr) -> None:
    """Wait for the last product, which is of no tile."""
    warpgroup_mma_wait(0, deps=[pending])
    if GROUP == 0:
        wait_at(_TURNS, 256)


@gluon.jit
def _add(step: gl.tuple, pending: gl.tensor, columns: gl.tensor, total: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    partial = warpgroup_mma_wait(0, deps=[pending])
    return partial, promote(partial, step[2], columns, total)


@gluon.jit
def add(
    ring: gl.tuple, step: gl.tuple, pending: gl.tensor, total: gl.tensor, marked: gl.tensor, HALF: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The product, and the total with it. With one scale for all its columns, that takes half the operations.

    If `marked` were a constant, ptxas would finish the longer sums after the next product has started, and spill.
    """
    if ring[3].shape[1] == 2 or (marked != 0 and step[3][HALF][0] == step[3][HALF][1]):
        partial, total = _add(step, pending, step[3][HALF][0], total)
    else:
        partial, total = _add(step, pending, ring[3].index(2 * step[0] + HALF).load(gl.SliceLayout(0, MMA)), total)
    return partial, total


@gluon.jit
def _shares_scales(ring: gl.tuple, slot: gl.tuple) -> gl.tensor:
    """Whether each half of the step in that slot has one scale for all its columns."""
    if ring[3].shape[1] == 2:
        shares = True
    else:
        left, right = _marks(ring, slot[0], 0), _marks(ring, slot[0], 1)
        shares = (left[0] == left[1]) & (right[0] == right[1])
    return shares


@gluon.jit
def plain_steps(
    ring: gl.tuple, slots: gl.tuple, partial: gl.tensor, totals: gl.tuple, left_over: gl.tensor, GROUP: gl.constexpr
) -> gl.tuple:
    """Take steps in a loop without branches, up to the last one `left_over`, or one whose marks differ.

    `slots` are those of the step that has ended and of the following one. The loop turns while no product is under way.
    """
    ended, following = slots
    left, right = totals
    shares = _shares_scales(ring, following)
    # Branches in this loop cost 3% to 10%. Loading the scales a step earlier gains nothing.
    while (left_over > 1) & shares:
        barrier()  # With it, ptxas works out the operands' addresses before the turn, and not in it.
        pending = start(ring, following, ended, partial, GROUP, 0)
        step = with_scales(ring, following, GROUP)
        partial, left = _add(step, pending, step[3][0][0], left)
        pending = start(ring, step, None, partial, GROUP, 1)
        ended, following = following, next_slot(ring, step, True)
        shares = _shares_scales(ring, following)
        partial, right = _add(step, pending, step[3][1][0], right)
        left_over -= 1
    return (ended, following), partial, (left, right), left_over


@gluon.jit
def left_steps(
    ring: gl.tuple, step: gl.tuple, pending: gl.tensor, steps: gl.tensor, marked: gl.tensor, GROUP: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Take all the steps of a block's last tile, which has only a left half. Returns a product, and the total."""
    total = gl.zeros((64, 128), gl.float32, MMA)
    while steps > 0:  # Triton 3.6 drops a loop-carried value that only an inner loop's bounds read.
        following = next_slot(ring, step, steps > 1)
        partial, total = add(ring, step, pending, total, marked, 0)
        pending = start(ring, following, step, partial, GROUP, 0)
        step, steps = with_scales(ring, following, GROUP), steps - 1
    return pending, total
