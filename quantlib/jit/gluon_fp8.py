"""Gluon helpers with which eight warps quantize a 16-bit tile in shared memory, by power-of-two scales.

Each orientation is read with the quantized axis running through a thread's own registers. That takes far fewer
instructions and registers than `fp8.py`'s transposes, so more blocks fit an SM.
"""

# A GEMM leaves the clock low, and the Triton quantizers are then bound by instructions, not by memory.

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantlib.jit.fp8 import (
    ROW_MULTIPLE,
    TILE_SCALE_MULTIPLE,
    amax_bits,
    bfloat16_inverse,
    block_scale,
    round_up,
    row_scales,
    to_fp8,
)
from quantlib.jit.gluon import barrier, reinterpret

LOADED = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [8, 1], [1, 0]))
_RUNS = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [8, 1], [1, 0]))
SHARED = gl.constexpr(gl.SwizzledSharedLayout(8, 16, 4, [1, 0]))


@gluon.jit
def widened(x: gl.tensor) -> gl.tensor:
    """`x` in float32. Triton's own cast takes three instructions for two bfloat16 values, where two will do."""
    if x.dtype == gl.bfloat16:
        CODE: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;"
        return gl.inline_asm_elementwise(CODE, "=r,=r,r", [x], gl.float32, True, 2)
    else:
        return x.to(gl.float32)


@gluon.jit
def to_fp8_by_pow2(x: gl.tensor, scale: gl.tensor, FP8: gl.constexpr) -> gl.tensor:
    if x.dtype == gl.bfloat16:
        return widened(x * bfloat16_inverse(scale.to(gl.int32, bitcast=True))).to(FP8)
    else:
        return to_fp8(x, scale, FP8, True, False)


@gluon.jit
def _store(x: gl.tensor, data: gl.tensor, scales: gl.tensor, place: gl.tuple, SHARING: gl.constexpr) -> None:
    """`store_quantized`, with the layouts that Gluon needs."""
    FP8: gl.constexpr = data.dtype.element_ty
    row_block, step, rows, columns = place
    padded_rows, steps = round_up(rows, ROW_MULTIPLE), gl.cdiv(columns, 128)
    row = gl.arange(0, 128, gl.SliceLayout(1, _RUNS))
    stored = row < (padded_rows - row_block * 128).to(gl.int32)
    if SHARING == "all":
        scale = block_scale(gl.max(amax_bits(x), 0), FP8, True)
        stride = round_up(steps, TILE_SCALE_MULTIPLE)
        slot = step + gl.arange(0, TILE_SCALE_MULTIPLE, gl.SliceLayout(1, _RUNS))
        mine = (slot == step) | ((step == steps - 1) & (slot < stride))
        gl.store(scales + row_block * stride + slot, gl.where(slot == step, scale, 1.0), mask=mine)
    else:
        scale = row_scales(x, row, FP8, True, SHARING)
        gl.store(scales + (step * padded_rows + row_block * 128) + row, scale, mask=stored)
        scale = scale[:, None]
    first_row = data + (row_block * 128 * steps + step) * 128 + gl.arange(0, 128, gl.SliceLayout(0, _RUNS))[None, :]
    gl.store(first_row + row[:, None] * (steps * 128), to_fp8_by_pow2(x, scale, FP8), mask=stored[:, None])


@gluon.jit
def store_tile(
    tile: gl.shared_memory_descriptor,
    outputs: gl.tuple,
    place: gl.tuple,
    SHARING: gl.constexpr,
    SHARING_T: gl.constexpr,
) -> None:
    """`store_orientations`, and the columns' sums if `outputs` ends with a tensor for them."""
    data, scales, data_t, scales_t, sums = outputs
    row_block, column_block, rows, columns = place
    tile = reinterpret(tile, tile.dtype, [128, 128], SHARED)
    if data is not None:
        _store(tile.load(_RUNS), data, scales, place, SHARING)
    if data_t is not None or sums is not None:
        x = tile.permute((1, 0)).load(_RUNS)
        if data_t is not None:
            _store(x, data_t, scales_t, (column_block, row_block, columns, rows), SHARING_T)
        if sums is not None:
            column = column_block * 128 + gl.arange(0, 128, gl.SliceLayout(1, _RUNS))
            gl.store(sums + row_block * columns + column, gl.sum(x.to(gl.float32), 1), mask=column < columns)


@gluon.jit
def load_tile(source: gl.tensor, tile: gl.tensor, sizes: gl.tuple) -> gl.tuple:
    """Tile number `tile` with zeros past the edges, and its place. The width and the row stride are in groups of 16."""
    rows, columns, steps = sizes[0].to(gl.int64), sizes[1].to(gl.int64) * 16, gl.cdiv(sizes[1], 8)
    row_block, column_block = (tile // steps).to(gl.int64), (tile % steps).to(gl.int64)
    row = row_block * 128 + gl.arange(0, 128, gl.SliceLayout(1, LOADED))[:, None]
    column = column_block * 128 + gl.arange(0, 128, gl.SliceLayout(0, LOADED))[None, :]
    x = gl.load(source + row * sizes[2] * 16 + column, (row < rows) & (column < columns), 0.0)
    return x, (row_block, column_block, rows, columns)


@gluon.jit
def quantize_tile(
    x: gl.tensor, outputs: gl.tuple, place: gl.tuple, SHARING: gl.constexpr, SHARING_T: gl.constexpr
) -> None:
    """`store_tile` of one in registers. It stores nothing until every warp has its part of `x`."""
    tile = gl.allocate_shared_memory(x.dtype, [128, 128], SHARED, x)
    barrier()
    store_tile(tile, outputs, place, SHARING, SHARING_T)
