"""How the wide kernel's results leave, a 64x128 half at a time.

A warpgroup only puts a half in shared memory. A warp of its own stores that one box after another, so that no burst of
stores holds up the loads, and then fills the same buffer with what the next tile's epilogue adds.

`outputs` is (tensors, descriptors, staging). The staging has the buffers of the result and of a gated
activation's product; a barrier for each half, at which its buffers are `ready` again; and the buffers of the bias and
of an outer product's rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from quantlib.jit.activations import activated
from quantlib.jit.fp8 import amax_bits, block_scale, to_fp8
from quantlib.jit.gluon import ONE_WARP, arrive_at, async_load, async_store, barrier, reinterpret, wait_at
from quantlib.matmul.backends.hopper.epilogue import MMA, pointers_to
from quantlib.matmul.backends.hopper.scheduler import locate, tile_counts
from quantlib.matmul.backends.hopper.wide_mainloop import STAGED


@gluon.jit
def _room(outputs: gl.tuple, index: gl.tensor) -> gl.shared_memory_descriptor:
    """The two boxes of a half, as one."""
    boxes = outputs[1][0]
    return reinterpret(outputs[2][0], boxes.dtype, [4, 64, 128], boxes.layout).index(index)


@gluon.jit
def _vectors(outputs: gl.tuple, number: gl.tensor, index: gl.tensor) -> gl.tuple:
    """A half's buffers of the bias and of an outer product's rows.

    Tiles alternate between two sets, since racecheck misses a barrier that a write follows at once.
    """
    first = (number & 1) * 8 + index
    return outputs[2][3].index(first), outputs[2][3].index(first + 4)


@gluon.jit
def _is_whole(place: gl.tuple, GROUP: gl.constexpr) -> gl.tensor:
    """Whether TMA may store the rows. It cannot stop where a group does."""
    return (place[0] + 64 * GROUP >= place[2]) & (place[0] + 64 * GROUP + 64 <= place[3])


@gluon.jit
def _with_additions(
    total: gl.tensor, outputs: gl.tuple, place: gl.tuple, number: gl.tensor, n: gl.tensor,
    GROUP: gl.constexpr, HALF: gl.constexpr, EPILOGUE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    out, bias, aux_in, _ = outputs[0]
    row, column, end = place[0] + 64 * GROUP, place[1][HALF], place[3]
    if bias is not None:
        columns, rows = _vectors(outputs, number, 2 * GROUP + HALF)
        term = columns.load(gl.SliceLayout(0, MMA))[None, :]
        if EPILOGUE == "Outer" or EPILOGUE == "Accumulate":
            total += rows.slice(0, 64).load(gl.SliceLayout(1, MMA))[:, None] * term
        else:
            total += term
    if outputs[1][1] is not None:
        total += _room(outputs, 2 * GROUP + HALF).load(MMA).to(gl.float32)
    elif EPILOGUE == "Accumulate" or EPILOGUE == "Residual":
        pointers, inside = pointers_to(out if EPILOGUE == "Accumulate" else aux_in, (row, column, end, n))
        total += gl.convert_layout(gl.load(pointers, inside), MMA).to(gl.float32)
    return total


@gluon.jit
def _store_by_pointers(total: gl.tensor, out: gl.tensor, half: gl.tuple, begin: gl.tensor) -> None:
    pointers, inside = pointers_to(out, half)
    LAYOUT: gl.constexpr = pointers.type.layout
    inside &= half[0] + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None] >= begin
    gl.store(pointers, gl.convert_layout(total.to(out.dtype.element_ty), LAYOUT), mask=inside)


@gluon.jit
def _stage_product(
    product: gl.tensor, outputs: gl.tuple, place: gl.tuple, GROUP: gl.constexpr, POW2: gl.constexpr
) -> None:
    room, row = outputs[2][1].index(GROUP), place[0] + 64 * GROUP + gl.arange(0, 64, gl.SliceLayout(1, MMA))
    scale = block_scale(amax_bits(product), room.dtype, POW2)
    room.store(to_fp8(product, scale[:, None], room.dtype, POW2, False))
    rows = outputs[1][2].shape[0]
    gl.store(outputs[0][3] + (place[1][0] // 128).to(gl.int64) * rows + row, scale, row < rows)


@gluon.jit
def finish_half(
    totals: gl.tuple, outputs: gl.tuple, place: gl.tuple, number: gl.tensor, sizes: gl.tuple, split: gl.tuple,
    GROUP: gl.constexpr, HALF: gl.constexpr, EPILOGUE: gl.constexpr, FLOAT16: gl.constexpr, POW2: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Send off a half of the block's tile of that `number`, and return the totals with zeros in its place.

    A gate gives way to its activation instead, until the right half multiplies that. Both are rounded first, as the
    values that `ops/glu` reads are.
    """
    out, hidden_scales, out_boxes = outputs[0][0], outputs[0][3], outputs[1][0]
    ready, n = outputs[2][2], sizes[1]
    left, right = totals
    zeros, INDEX = gl.zeros((64, 128), gl.float32, MMA), 2 * GROUP + HALF
    half = place[0] + 64 * GROUP, place[1][HALF], place[3], n
    mbarrier.wait(ready.index(INDEX), number & 1)
    if hidden_scales is None:
        total = _with_additions(totals[HALF], outputs, place, number, n, GROUP, HALF, EPILOGUE)
        if out_boxes is None:
            _store_by_pointers(total, out, half, place[2])
        elif split[1] is None or _is_whole(place, GROUP):
            _room(outputs, INDEX).store(total.to(out_boxes.dtype))
        else:
            _store_by_pointers(total, out, half, place[2])
        left, right = (zeros, right) if HALF == 0 else (left, zeros)
    else:
        rounded = totals[HALF].to(gl.float16 if FLOAT16 else gl.bfloat16)
        if out_boxes is not None:
            _room(outputs, INDEX).store(rounded)
        if HALF == 0:
            left = activated(rounded.to(gl.float32), EPILOGUE)
        else:
            _stage_product((rounded.to(gl.float32) * left).to(rounded.dtype), outputs, place, GROUP, POW2)
            left, right = zeros, zeros
    fence_async_shared()
    arrive_at(STAGED + INDEX, 160)
    barrier()  # Otherwise Triton puts it in every step.
    return left, right


@gluon.jit
def _make_ready(
    outputs: gl.tuple, place: gl.tuple, number: gl.tensor, n: gl.tensor,
    GROUP: gl.constexpr, HALF: gl.constexpr, EPILOGUE: gl.constexpr,
) -> None:  # fmt: skip
    """Fetch what the epilogue adds to a half of the block's tile of that `number`."""
    bias, added, ready = outputs[0][1], outputs[1][1], outputs[2][2].index(2 * GROUP + HALF)
    if bias is not None:
        columns, rows = _vectors(outputs, number, 2 * GROUP + HALF)
        column, owner = place[1][HALF] + gl.arange(0, 128, ONE_WARP), place[4]
        term = gl.load(bias + owner.to(gl.int64) * n + column, (column < n) & (owner >= 0), 0.0)
        columns.store(term.to(gl.float32))
        if EPILOGUE == "Outer" or EPILOGUE == "Accumulate":
            row = place[0] + 64 * GROUP + gl.arange(0, 128, ONE_WARP)
            rows.store(gl.load(outputs[0][2] + row, row < place[3], 0.0))
        barrier()
    if added is None:
        mbarrier.arrive(ready)
    else:
        mbarrier.expect(ready, 64 * 128 * 2)
        for side in gl.static_range(2):
            corner = place[0] + 64 * GROUP, place[1][HALF] + 64 * side
            async_load(added, corner, ready, outputs[2][0].index(4 * GROUP + 2 * HALF + side))


@gluon.jit
def _store_box(boxes: tma.tensor_descriptor, corner: gl.tuple, buffer: gl.shared_memory_descriptor) -> None:
    async_store(boxes, corner, buffer)
    tma.store_wait(0)


@gluon.jit
def store_halves(
    outputs: gl.tuple, sizes: gl.tuple, split: gl.tuple, GROUP: gl.constexpr, EPILOGUE: gl.constexpr
) -> None:
    """The warp that stores a warpgroup's results."""
    out_boxes, _, hidden_boxes = outputs[1]
    buffers, hidden, _, _ = outputs[2]
    GATED: gl.constexpr = hidden_boxes is not None
    whole, tiles = tile_counts(sizes, split, GATED)
    if gl.program_id(0) < tiles:
        place, number = locate(gl.program_id(0), whole, sizes, split, GATED)[1], 0
        for half in gl.static_range(2):
            if gl.program_id(0) < (whole if half else tiles):
                _make_ready(outputs, place, 0, sizes[1], GROUP, half, EPILOGUE)
        for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
            row, later, number = place[0] + 64 * GROUP, tile + gl.num_programs(0), number + 1
            following = locate(gl.minimum(later, tiles - 1), whole, sizes, split, GATED)[1]
            for half in gl.static_range(2):
                if half == 0 or tile < whole:
                    wait_at(STAGED + 2 * GROUP + half, 160)
                    if out_boxes is not None and (split[1] is None or _is_whole(place, GROUP)):
                        for side in gl.static_range(2):
                            corner = row, place[1][half] + 64 * side
                            _store_box(out_boxes, corner, buffers.index(4 * GROUP + 2 * half + side))
                    if GATED and half == 1:
                        _store_box(hidden_boxes, (row, place[1][0]), hidden.index(GROUP))
                if later < (whole if half else tiles):
                    _make_ready(outputs, following, number, sizes[1], GROUP, half, EPILOGUE)
            place = following
