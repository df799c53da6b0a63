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
def _take_raw(frame: gl.tuple, count: gl.tensor, INDEX: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    ring = frame[0][INDEX]
    pieces: gl.tuple = ()
    first = _await_tile(ring, count, S) * S.pieces[INDEX]
    for piece in gl.static_range(gl.constexpr(S.pieces[INDEX])):
        pieces += (by_pair(ring[0].index(first + piece)).load(WIDE),)
    _free_tile(ring, count, S)
    return pieces


@gluon.jit
def take(frame: gl.tuple, count: gl.tensor, INDEX: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """The operand of the block's tile of that number, which is normalized already."""
    raw = _take_raw(frame, count, INDEX, S)
    pieces: gl.tuple = ()
    for piece in gl.static_range(gl.constexpr(len(raw))):
        pieces += (raw[piece] * 0.5,)
    return pieces


@gluon.jit
def _add_moments(moments: gl.tuple, x: gl.tensor, piece: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """The rows' sums and sums of squares, with one more piece. The squares are about the mean, but for bfloat16.

    That has so few bits that its sums are exact in just the rows where they nearly cancel. MMAs would take fewer
    instructions for them, but no less time.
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
def _statistics(moments: gl.tuple, eps: gl.tensor, WIDTH: gl.constexpr, GIVEN: gl.constexpr) -> gl.tuple:
    """The rows' factors and means, from the moments of values of the `GIVEN` dtype."""
    mean, squares = moments[0] * (1.0 / WIDTH), moments[1]
    if GIVEN == gl.bfloat16:  # noqa: SIM300
        squares = gl.maximum(gl.fma(-mean, moments[0], squares), 0.0)
    return gl.rsqrt(squares * (1.0 / WIDTH) + eps), mean


@gluon.jit
def _scaled_in_pairs(x: gl.tensor, factor: gl.tensor, mean: gl.tensor) -> gl.tensor:
    """`(x - mean) * factor` in bfloat16, in three instructions for two values, where float32 takes five.

    The factor and the mean each come in two parts. Subtracting may round, so a small mean is left to the second part.
    """
    shift, high = gl.where(gl.abs(mean * factor) < 0.25, 0.0, mean).to(x.dtype), factor.to(x.dtype)
    low, rest = (factor - high).to(x.dtype), ((shift - mean) * factor).to(x.dtype)
    CODE: gl.constexpr = """{
        .reg .b32 centred, small;
        sub.rn.bf16x2 centred, $1, $2;
        fma.rn.bf16x2 small, centred, $4, $5;
        fma.rn.bf16x2 $0, centred, $3, small;
    }"""
    operands = x, shift[:, None], high[:, None], low[:, None], rest[:, None]
    return gl.inline_asm_elementwise(CODE, "=r,r,r,r,r,r", operands, x.dtype, True, 2)


@gluon.jit
def _normalized(x: gl.tensor, rstd: gl.tensor, mean: gl.tensor, WIDTH: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    if x.dtype == gl.bfloat16 and x.dtype == DTYPE:
        x = _scaled_in_pairs(x, 0.5 * rstd, mean)
    else:
        x = widened(x) * (0.5 * rstd)[:, None] - (0.5 * rstd * mean)[:, None]
    return (x if WIDTH >= 128 else gl.where((gl.arange(0, 128, COLUMNS) < WIDTH)[None, :], x, 0.0)).to(DTYPE)


@gluon.jit
def _read_once(frame: gl.tuple, count: gl.tensor, eps: gl.tensor, INDEX: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    WIDTH: gl.constexpr = S.widths[INDEX]
    raw = _take_raw(frame, count, INDEX, S)
    moments = gl.zeros((64,), gl.float32, ROWS), gl.zeros((64,), gl.float32, ROWS)
    for piece in gl.static_range(gl.constexpr(len(raw))):
        moments = _add_moments(moments, raw[piece], piece, WIDTH)
    rstd, mean = _statistics(moments, eps, WIDTH, raw[0].dtype)
    pieces: gl.tuple = ()
    for piece in gl.static_range(gl.constexpr(len(raw))):
        pieces += (_normalized(raw[piece], rstd, mean, WIDTH - 128 * piece, frame[3].dtype),)
    return pieces, rstd, mean


@gluon.jit
def _read_twice(frame: gl.tuple, count: gl.tensor, eps: gl.tensor, INDEX: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """ptxas would mix the pieces and spill, so each has a turn of a loop or a branch of its own.

    Those go by a number that the compiler cannot see to be 1.
    """
    WIDTH: gl.constexpr = S.widths[INDEX]
    DTYPE: gl.constexpr = frame[3].dtype
    ring, one = frame[0][INDEX], gl.num_programs(1)
    slots, first = ring[0], _await_tile(ring, count, S) * S.pieces[INDEX]
    moments = gl.zeros((64,), gl.float32, ROWS), gl.zeros((64,), gl.float32, ROWS)
    for piece in range(one * S.pieces[INDEX]):
        moments = _add_moments(moments, by_pair(slots.index(first + piece)).load(WIDE), piece, WIDTH)
    rstd, mean = _statistics(moments, eps, WIDTH, slots.dtype)
    pieces: gl.tuple = ()
    for index in gl.static_range(gl.constexpr(S.pieces[INDEX])):
        result = gl.zeros((64, 128), DTYPE, WIDE)
        if one < 4 - index:
            raw = by_pair(slots.index(first + index)).load(WIDE)
            result = _normalized(raw, rstd, mean, WIDTH - 128 * index, DTYPE)
        pieces += (result,)
    _free_tile(ring, count, S)
    return pieces, rstd, mean


@gluon.jit
def take_normalized(
    frame: gl.tuple, count: gl.tensor, eps: gl.tensor, INDEX: gl.constexpr, S: gl.constexpr
) -> gl.tuple:
    """The operand of the block's tile of that number, its rows' factors and their old means.

    A wide tile fits the registers beside its moments only in bfloat16, and at two pieces a second read is faster.
    """
    PAIRED: gl.constexpr = frame[0][INDEX][0].dtype == gl.bfloat16 and frame[3].dtype == gl.bfloat16
    if S.pieces[INDEX] == 1 or (PAIRED and S.pieces[INDEX] == 3):
        return _read_once(frame, count, eps, INDEX, S)
    else:
        return _read_twice(frame, count, eps, INDEX, S)
