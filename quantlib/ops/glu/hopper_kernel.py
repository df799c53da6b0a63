"""The gated activation's backward on Hopper, in Gluon: for 16-bit rows that are aligned, and power-of-two scales.

The Triton kernel is bound by its instructions. This one computes a tile's three results once, into shared memory, and
reads each back with the quantized axis running through a thread's own registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantlib.jit.activations import activated, slope
from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.jit.fp8 import ROW_MULTIPLE, TILE_SCALE_MULTIPLE, amax_bits, block_scale, round_up, row_scales, to_fp8
from quantlib.jit.gluon import barrier, reinterpret

_LOADED = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [8, 1], [1, 0]))
_RUNS = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [8, 1], [1, 0]))
_SHARED = gl.constexpr(gl.SwizzledSharedLayout(8, 16, 4, [1, 0]))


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
    gl.store(first_row + row[:, None] * (steps * 128), to_fp8(x, scale, FP8, True, False), mask=stored[:, None])


@gluon.jit
def _store_result(
    halves: gl.shared_memory_descriptor,
    outputs: gl.tuple,
    place: gl.tuple,
    SHARING: gl.constexpr,
    SHARING_T: gl.constexpr,
) -> None:
    data, scales, data_t, scales_t, sums = outputs
    row_block, column_block, rows, columns = place
    tile = reinterpret(halves, halves.dtype, [128, 128], _SHARED)
    if data is not None:
        _store(tile.load(_RUNS), data, scales, place, SHARING)
    if data_t is not None or sums is not None:
        x = tile.permute((1, 0)).load(_RUNS)
        if data_t is not None:
            _store(x, data_t, scales_t, (column_block, row_block, columns, rows), SHARING_T)
        if sums is not None:
            column = column_block * 128 + gl.arange(0, 128, gl.SliceLayout(1, _RUNS))
            gl.store(sums + row_block * columns + column, gl.sum(x.to(gl.float32), 1), mask=column < columns)


@dependent_launch
@gluon.jit(do_not_specialize=["rows", "column_groups"])
def hopper_backward_kernel(
    gate: gl.tensor,
    up: gl.tensor,
    grad: gl.tensor,
    weights: gl.tensor,
    d_gate: gl.tensor,
    d_gate_scales: gl.tensor,
    d_gate_t: gl.tensor,
    d_gate_scales_t: gl.tensor,
    d_up: gl.tensor,
    d_up_scales: gl.tensor,
    d_up_t: gl.tensor,
    d_up_scales_t: gl.tensor,
    product_t: gl.tensor,
    product_scales_t: gl.tensor,
    d_gate_sums: gl.tensor,
    d_up_sums: gl.tensor,
    d_weights: gl.tensor,
    rows: gl.tensor,
    column_groups: gl.tensor,
    ACTIVATION: gl.constexpr,
    SHARING: gl.constexpr,
    SHARING_T: gl.constexpr,
    PRODUCT_SHARING: gl.constexpr,
    PARTS: gl.constexpr,
) -> None:
    """One tile's three results. The width comes in groups of 16. The rest is as in the Triton kernel."""
    wait_for_previous_kernel()
    DTYPE: gl.constexpr = gate.dtype.element_ty
    steps, rows, columns = gl.cdiv(column_groups, 8), rows.to(gl.int64), column_groups.to(gl.int64) * 16
    row_block, column_block = (gl.program_id(0) // steps).to(gl.int64), (gl.program_id(0) % steps).to(gl.int64)
    of_gate = gl.allocate_shared_memory(DTYPE, [2, 64, 128], _SHARED)
    of_up = gl.allocate_shared_memory(DTYPE, [2, 64, 128], _SHARED)
    product = gl.allocate_shared_memory(DTYPE, [2, 64, 128], _SHARED)
    height, width = rows - row_block * 128, columns - column_block * 128
    corner, column = (row_block * columns + column_block) * 128, gl.arange(0, 128, gl.SliceLayout(0, _LOADED))[None, :]
    for half in gl.static_range(2):
        row = 64 * half + gl.arange(0, 64, gl.SliceLayout(1, _LOADED))[:, None]
        offsets, inside = corner + column + row * columns, (row < height.to(gl.int32)) & (column < width.to(gl.int32))
        far = offsets if PARTS == 1 else offsets + (row_block * 128 + row) * columns
        before = gl.load(gate + far, inside, 0.0).to(gl.float32)
        factor, after = gl.load(up + far, inside, 0.0).to(gl.float32), activated(before, ACTIVATION)
        weight = 1.0 if weights is None else gl.load(weights + row_block * 128 + row, row < height.to(gl.int32), 0.0)
        if grad is not None:
            upstream = gl.load(grad + offsets, inside, 0.0).to(gl.float32)
            of_gate.index(half).store((factor * (upstream * weight) * slope(before, ACTIVATION)).to(DTYPE))
            of_up.index(half).store((upstream * weight * after).to(DTYPE))
        product.index(half).store((factor * after * weight).to(DTYPE))
        if d_weights is not None:  # Any earlier, this spills more.
            dots = gl.sum(upstream * (factor * after), 1)[:, None]
            gl.store(d_weights + (column_block * rows + row_block * 128) + row, dots, row < height.to(gl.int32))
    barrier()
    place = row_block, column_block, rows, columns
    left = row_block, column_block, rows, columns * PARTS
    right = row_block, column_block + (PARTS - 1) * steps, rows, columns * PARTS
    _store_result(of_gate, (d_gate, d_gate_scales, d_gate_t, d_gate_scales_t, d_gate_sums), left, SHARING, SHARING_T)
    _store_result(of_up, (d_up, d_up_scales, d_up_t, d_up_scales_t, d_up_sums), right, SHARING, SHARING_T)
    _store_result(product, (None, None, product_t, product_scales_t, None), place, "none", PRODUCT_SHARING)
