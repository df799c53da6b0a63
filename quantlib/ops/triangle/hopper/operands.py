"""How a warpgroup of `rings.py` takes a tile out of its slot, as the first operand of its products.

An operand is a tuple of 64x128 pieces. It holds half of each normalized value, so the products give half of the value
and of the gate, which is what `chunks.gated` needs. `INDEX` is 0 for the value's operand, and 1 for the gate's.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from quantlib.jit.gluon import barrier, ring_slot
from quantlib.jit.gluon_fp8 import widened
from quantlib.ops.triangle.hopper.tiles import COLUMNS, ROWS, WIDE, by_pair


@gluon.jit
def _await_tile(ring: gl.tuple, count: gl.tensor, S: gl.constexpr) -> gl.tensor:
    index, phase = ring_slot(count, 2 * S.groups)
    mbarrier.wait(ring[1].index(index), phase)
    return ring_slot(count, S.slots)[0]


@gluon.jit
def _free_tile(ring: gl.tuple, count: gl.tensor, S: gl.constexpr) -> None:
    barrier()  # One thread frees the slot for all four warps.
    mbarrier.arrive(ring[2].index(ring_slot(count, 2 * S.groups)[0]))


@gluon.jit
def take(frame: gl.tuple, count: gl.tensor, INDEX: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """The operand of the block's tile of that number, which is normalized already."""
    ring = frame[0][INDEX]
    pieces: gl.tuple = ()
    first = _await_tile(ring, count, S) * S.pieces[INDEX]
    for piece in gl.static_range(gl.constexpr(S.pieces[INDEX])):
        pieces += (by_pair(ring[0].index(first + piece)).load(WIDE) * 0.5,)
    _free_tile(ring, count, S)
    return pieces


@gluon.jit
def _add_moments(moments: gl.tuple, x: gl.tensor, piece: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """The rows' sums and sums of squares, with one more piece. The squares are about the mean, but for bfloat16.

    That has so few bits that its sums are exact in just the rows where they nearly cancel.
    """
    values = widened(x)
    total = gl.sum(values, 1)
    if x.dtype == gl.bfloat16:
        squares = gl.sum(values * values, 1)
    else:
        count = gl.minimum(WIDTH - 128 * piece, 128)
        values -= (total / count)[:, None]
        if WIDTH % 128:
            values = gl.where((gl.arange(0, 128, COLUMNS) < count)[None, :], values, 0.0)
        shift = total / count - moments[0] / gl.maximum(128 * piece, 1)
        squares = gl.sum(values * values, 1) + shift * shift * (128 * piece * count / (128 * piece + count))
    return moments[0] + total, moments[1] + squares


@gluon.jit
def _normalized(x: gl.tensor, rstd: gl.tensor, mean: gl.tensor, WIDTH: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    x = widened(x) * (0.5 * rstd)[:, None] - (0.5 * rstd * mean)[:, None]
    return (x if WIDTH >= 128 else gl.where((gl.arange(0, 128, COLUMNS) < WIDTH)[None, :], x, 0.0)).to(DTYPE)


@gluon.jit
def take_normalized(
    frame: gl.tuple, count: gl.tensor, eps: gl.tensor, INDEX: gl.constexpr, S: gl.constexpr
) -> gl.tuple:
    """The operand of the block's tile of that number, its rows' factors and their old means.

    A wide tile is read twice, a piece at a time. ptxas would mix the pieces and spill, so each has a turn of a loop or
    a branch of its own, by a number that the compiler cannot see to be 1.
    """
    WIDTH: gl.constexpr = S.widths[INDEX]
    DTYPE: gl.constexpr = frame[3].dtype
    ring, one = frame[0][INDEX], gl.num_programs(1)
    slots, first = ring[0], _await_tile(ring, count, S) * S.pieces[INDEX]
    moments = gl.zeros((64,), gl.float32, ROWS), gl.zeros((64,), gl.float32, ROWS)
    if WIDTH <= 128:
        x = by_pair(slots.index(first)).load(WIDE)
        moments = _add_moments(moments, x, 0, WIDTH)
    else:
        for piece in range(one * S.pieces[INDEX]):
            moments = _add_moments(moments, by_pair(slots.index(first + piece)).load(WIDE), piece, WIDTH)
    mean, squares = moments[0] * (1.0 / WIDTH), moments[1]
    if slots.dtype == gl.bfloat16:
        squares = gl.maximum(gl.fma(-mean, moments[0], squares), 0.0)
    rstd = gl.rsqrt(squares * (1.0 / WIDTH) + eps)
    pieces: gl.tuple = ()
    if WIDTH <= 128:
        pieces = (_normalized(x, rstd, mean, WIDTH, DTYPE),)
    else:
        for index in gl.static_range(gl.constexpr(S.pieces[INDEX])):
            result = gl.zeros((64, 128), DTYPE, WIDE)
            if one < 4 - index:
                raw = by_pair(slots.index(first + index)).load(WIDE)
                result = _normalized(raw, rstd, mean, WIDTH - 128 * index, DTYPE)
            pieces += (result,)
    _free_tile(ring, count, S)
    return pieces, rstd, mean
