"""The kernels that project `a` and `b`, as planes or in FP8. They start at the hidden channel `first`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from quantlib.jit.dependent_launch import dependent_launch
from quantlib.jit.fp8 import amax_bits, block_scale
from quantlib.jit.gluon import barrier
from quantlib.jit.gluon_fp8 import to_fp8_by_pow2
from quantlib.ops.triangle.hopper.chunks import gated, put, put_normalized, result_layout, sides, start_product
from quantlib.ops.triangle.hopper.operands import take_normalized
from quantlib.ops.triangle.hopper.rings import chunk_at, first_position, first_tile, free_weights, run_turns
from quantlib.ops.triangle.hopper.tiles import ROWS, place, store_vector

# A chunk of planes, with 16 neighbouring pairs in each thread.
_RUNS = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))


@gluon.jit
def _load_mask(mask: gl.tensor, where: gl.tuple, n: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """A tile's mask, with zeros for the padding."""
    sample, row, column = where
    column += gl.arange(0, 64, ROWS)
    kept = (row < n) & (column < n)
    if mask is not None:
        pair = (sample * n + column) * n + row if S.transposed else (sample * n + row) * n + column
        kept = gl.load(mask + pair, mask=kept, other=0)
    return kept


@gluon.jit
def _masked(both: gl.tensor, kept: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """A chunk of `a` or `b`, from its product."""
    value, gate = sides(both)
    ACROSS: gl.constexpr = gl.SliceLayout(1, result_layout(value.shape[1]))
    return gated(value, gate, gl.convert_layout(kept.to(gl.float32), ACROSS, assert_trivial=True)[:, None], DTYPE)


@gluon.jit
def _planes_turn(
    arguments: gl.tuple, frame: gl.tuple, sizes: gl.tuple, turn: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr
) -> None:
    a, b, normalized, mask, rstds, padded_mask = arguments
    _, side, n, eps = sizes
    where = place(first_tile(turn, sizes, S), side)
    kept = _load_mask(mask, where, n, S)
    x, rstd, _ = take_normalized(frame, turn, eps, 0, S)
    if normalized is not None:
        put_normalized(x, normalized, where, frame, GROUP, False, S)
        store_vector(rstds, rstd, where, side)
        store_vector(padded_mask, kept.to(gl.float32), where, side)
    for step in range(S.chunks):
        position = first_position(turn, S) + step
        both = warpgroup_mma_wait(0, deps=[start_product(x, frame, position, 0, S)])
        free_weights(frame, position, S)
        layer, channel = chunk_at(position, S)
        result = _masked(both, kept, a.dtype)
        if layer == 0:
            put(result, a, where, channel, frame, GROUP, 0, True, S)
        else:
            put(result, b, where, channel, frame, GROUP, 0, True, S)


@dependent_launch
@gluon.jit(do_not_specialize=["tiles", "side", "n", "first"])
def project_kernel(
    matrices: tma.tensor_descriptor, x: tma.tensor_descriptor, a: tma.tensor_descriptor, b: tma.tensor_descriptor,
    normalized: tma.tensor_descriptor, biases: gl.tensor, mask: gl.tensor, rstd: gl.tensor, padded_mask: gl.tensor,
    tiles: gl.tensor, side: gl.tensor, n: gl.tensor, first: gl.tensor, eps: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    """The planes. Without `normalized` it writes no statistics."""
    arguments = a, b, normalized, mask, rstd, padded_mask
    run_turns(_planes_turn, arguments, (x, None), (matrices, biases, first), (tiles, side, n, eps), S)


@gluon.jit
def _larger(halves: gl.tuple) -> gl.tensor:
    """The larger magnitude or NaN, for two values to an instruction. The signs mean nothing."""
    KIND: gl.constexpr = "bf16x2" if halves[0].dtype == gl.bfloat16 else "f16x2"
    CODE: gl.constexpr = "max.NaN.xorsign.abs." + KIND + " $0, $1, $2;"
    return gl.inline_asm_elementwise(CODE, "=r,r,r", halves, halves[0].dtype, True, 2)


@gluon.jit
def _amax_bits(halves: gl.tuple) -> gl.tensor:
    """`amax_bits` of both, side by side."""
    x = _larger(halves)
    for _ in gl.static_range(3):
        words = x.reshape(x.shape[0], x.shape[1] // 4, 2, 2).permute(0, 1, 3, 2).split()
        x = _larger(words).reshape(x.shape[0], x.shape[1] // 2)
    return gl.convert_layout(amax_bits(x), gl.SliceLayout(1, _RUNS), assert_trivial=True)


@gluon.jit
def _store_fp8(
    halves: gl.tuple, out: gl.tuple, chunk: gl.tuple, where: gl.tuple, sizes: gl.tuple, S: gl.constexpr
) -> None:
    """Quantize a chunk of two tiles, which make a block of 128 pairs for each channel."""
    side, is_a = sizes[1], chunk[0] == 0
    step, lines = where[2] // 128, sizes[4] * side  # The lines are those of one channel.
    channel = chunk[1] + gl.arange(0, S.channels, gl.SliceLayout(1, _RUNS))
    row, wanted = channel.to(gl.int64) * lines + (where[0] * side + where[1]), channel < S.results
    amax = _amax_bits(halves)
    scale = block_scale(amax, gl.float8e4nv, True)
    coarse = ((scale.to(gl.int32, bitcast=True) + (3 << 23)) & (~3 << 23)).to(gl.float32, bitcast=True)
    scale = gl.where(is_a | (amax >= 0x7F800000), scale, coarse)
    data, scales = gl.where(is_a, out[0], out[2]), gl.where(is_a, out[1], out[3])
    gl.store(scales + step.to(gl.int64) * lines * S.results + row, gl.where(is_a | (amax > 0), scale, 0.0), mask=wanted)
    column = step * 128 + gl.arange(0, 64, gl.SliceLayout(0, _RUNS))
    pointers = data + gl.multiple_of(row * side, 128)[:, None] + column[None, :]
    for half in gl.static_range(2):
        values = to_fp8_by_pow2(halves[half], scale[:, None], gl.float8e4nv)
        gl.store(pointers + 64 * half, values, mask=wanted[:, None])


@gluon.jit
def _fp8_turn(
    arguments: gl.tuple, frame: gl.tuple, sizes: gl.tuple, turn: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr
) -> None:
    out, mask = arguments
    _, side, n, eps, _ = sizes
    where, rooms = place(first_tile(turn, sizes, S), side), (frame[3].index(2 * GROUP), frame[3].index(2 * GROUP + 1))
    kept = _load_mask(mask, where, n, S), _load_mask(mask, (where[0], where[1], where[2] + 64), n, S)
    tiles = take_normalized(frame, 2 * turn, eps, 0, S)[0], take_normalized(frame, 2 * turn + 1, eps, 0, S)[0]
    for step in range(S.chunks):
        position = first_position(turn, S) + step
        results: gl.tuple = ()
        for half in gl.static_range(2):
            both = warpgroup_mma_wait(0, deps=[start_product(tiles[half], frame, position, 0, S)])
            results += (_masked(both, kept[half], frame[3].dtype),)
        free_weights(frame, position, S)
        barrier()
        for half in gl.static_range(2):
            rooms[half].permute((1, 0)).store(results[half])
        barrier()
        _store_fp8((rooms[0].load(_RUNS), rooms[1].load(_RUNS)), out, chunk_at(position, S), where, sizes, S)


@dependent_launch
@gluon.jit(do_not_specialize=["tiles", "side", "n", "first", "batch"])
def project_fp8_kernel(
    matrices: tma.tensor_descriptor, x: tma.tensor_descriptor, biases: gl.tensor, mask: gl.tensor,
    a: gl.tensor, a_scales: gl.tensor, b: gl.tensor, b_scales: gl.tensor,
    tiles: gl.tensor, side: gl.tensor, n: gl.tensor, first: gl.tensor, eps: gl.tensor, batch: gl.tensor,
    S: gl.constexpr,
) -> None:  # fmt: skip
    """Both operands with 1x128 scales. Those of `b` are as `share_scales_kernel` takes them."""
    arguments = (a, a_scales, b, b_scales), mask
    run_turns(_fp8_turn, arguments, (x, None), (matrices, biases, first), (tiles, side, n, eps, batch), S)
