"""The gated activation's backward on Hopper, in Gluon: for 16-bit rows that are aligned, and power-of-two scales.

The Triton kernel is bound by its instructions. This one computes a tile's three results once, into shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from quantlib.jit.activations import activated, slope
from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.jit.gluon import barrier, copy_to_shared
from quantlib.jit.gluon_fp8 import LOADED, SHARED, store_tile, widened


# As a GEMM's epilogue this needs 128x128 tiles, whose loads from L2 cost more than the pass saves.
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
    of_gate = gl.allocate_shared_memory(DTYPE, [2, 64, 128], SHARED)
    of_up = gl.allocate_shared_memory(DTYPE, [2, 64, 128], SHARED)
    product = gl.allocate_shared_memory(DTYPE, [2, 64, 128], SHARED)
    height, width = rows - row_block * 128, columns - column_block * 128
    corner, column = (row_block * columns + column_block) * 128, gl.arange(0, 128, gl.SliceLayout(0, LOADED))[None, :]
    # The inputs wait where the results will be, so that all of them are on their way at once.
    for half in gl.static_range(2):
        row = 64 * half + gl.arange(0, 64, gl.SliceLayout(1, LOADED))[:, None]
        offsets, inside = corner + column + row * columns, (row < height.to(gl.int32)) & (column < width.to(gl.int32))
        far = offsets if PARTS == 1 else offsets + (row_block * 128 + row) * columns
        copy_to_shared(of_gate.index(half), gate + far, inside)
        copy_to_shared(of_up.index(half), up + far, inside)
        if grad is not None:
            copy_to_shared(product.index(half), grad + offsets, inside)
        async_copy.commit_group()
    for half in gl.static_range(2):
        row = 64 * half + gl.arange(0, 64, gl.SliceLayout(1, LOADED))
        inside = row < height.to(gl.int32)
        weight = 1.0 if weights is None else gl.load(weights + row_block * 128 + row, inside, 0.0)[:, None]
        async_copy.wait_group(1 - half)
        before, factor = widened(of_gate.index(half).load(LOADED)), widened(of_up.index(half).load(LOADED))
        upstream = 0.0 if grad is None else widened(product.index(half).load(LOADED))
        after = activated(before, ACTIVATION)
        if d_weights is not None:
            dots = gl.sum(upstream * (factor * after), 1)
            gl.store(d_weights + (column_block * rows + row_block * 128) + row, dots, inside)
        hidden = (factor * after * weight).to(DTYPE)
        if grad is not None:
            results = (
                (factor * (upstream * weight) * slope(before, ACTIVATION)).to(DTYPE),
                (upstream * weight * after).to(DTYPE),
            )
            of_gate.index(half).store(results[0])
            of_up.index(half).store(results[1])
        product.index(half).store(hidden)
    barrier()
    place = row_block, column_block, rows, columns
    left = row_block, column_block, rows, columns * PARTS
    right = row_block, column_block + (PARTS - 1) * steps, rows, columns * PARTS
    store_tile(of_gate, (d_gate, d_gate_scales, d_gate_t, d_gate_scales_t, d_gate_sums), left, SHARING, SHARING_T)
    store_tile(of_up, (d_up, d_up_scales, d_up_t, d_up_scales_t, d_up_sums), right, SHARING, SHARING_T)
    store_tile(product, (None, None, product_t, product_scales_t, None), place, "none", PRODUCT_SHARING)
