"""RMSNorm's kernels. A program of the quantizer takes a 128x128 tile, and one of the others `ROWS` whole rows."""

import triton
import triton.language as tl

from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.jit.fp8 import interleaved, load_tile, store_orientations
from quantlib.jit.strips import store_blocks


@triton.jit
def inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Of each row, as a column. `x` holds zeros past `WIDTH`."""
    return tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]


@triton.jit
def input_gradient(scaled_grad: tl.tensor, unit: tl.tensor, rstd: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """From the gradient times the weight, and `unit = x * rstd`."""
    return rstd * (scaled_grad - unit * (tl.sum(scaled_grad * unit, 1) / WIDTH)[:, None])


@triton.jit
def _rows(tile: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr) -> tl.tuple:
    row, column = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, SPAN)[None, :]
    return row, row * WIDTH + column, (row < rows) & (column < WIDTH)


@triton.jit
def _load_weight(weight: tl.tensor, offset: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, SPAN)[None, :]
    return tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32) + offset


@triton.jit
def _rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return x.to(tl.bfloat16 if DTYPE == "bfloat16" else tl.float16 if DTYPE == "float16" else tl.float32)


@dependent_launch
@triton.jit(do_not_specialize=["rows"])
def rms_norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    rstd: tl.tensor,
    out: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    DTYPE: tl.constexpr,
    POW2: tl.constexpr,
    VIA_FP16: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Each row's `rstd`; given `out`, the norm added to any residual; and given `data`, the norm in 1x128 blocks."""
    wait_for_previous_kernel()
    row, index, inside = _rows(tl.program_id(0), rows, WIDTH, ROWS, SPAN)
    values = tl.load(x + index, inside, 0.0).to(tl.float32)
    factor = inverse_rms(values, eps, WIDTH)
    tl.store(rstd + row, factor, row < rows)
    if out is not None or data is not None:
        normed = values * factor * _load_weight(weight, offset, WIDTH, SPAN)
    if data is not None:
        STEPS: tl.constexpr = SPAN // 128
        blocks = _rounded(tl.where(inside, normed, 0.0), DTYPE).reshape(ROWS * STEPS, 128)
        block = tl.arange(0, ROWS * STEPS)
        of_block = tl.program_id(0).to(tl.int64) * ROWS + block // STEPS
        store_blocks(blocks, data, scales, of_block, block % STEPS, rows, WIDTH, POW2, VIA_FP16)
    if out is not None:
        tl.store(out + index, normed if residual is None else tl.load(residual + index, inside) + normed, inside)


@triton.jit
def normed_tile(
    x: tl.tensor, within: tl.tuple, place: tl.tuple, rstd: tl.tensor, weight: tl.tensor, offset: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The norm of the rows and columns `within` a tile, with zeros past the edges."""
    row_block, column_block, rows, columns = place
    row, column = row_block * 128 + within[0], column_block * 128 + within[1]
    normed = x.to(tl.float32) * tl.load(rstd + row, row < rows, 0.0)[:, None]
    normed *= (tl.load(weight + column, column < columns, 0.0).to(tl.float32) + offset)[None, :]
    normed = _rounded(normed, DTYPE)
    if (row_block * 128 + 128 > rows) | (column_block * 128 + 128 > columns):  # No NaN may reach the padding.
        normed = tl.where((row < rows)[:, None] & (column < columns)[None, :], normed, 0.0)
    return normed


@dependent_launch
@triton.jit(do_not_specialize=["rows", "column_groups"])
def rms_norm_quantize_kernel(
    source: tl.tensor,
    rstd: tl.tensor,
    weight: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    data_t: tl.tensor,
    scales_t: tl.tensor,
    rows: tl.tensor,
    column_groups: tl.tensor,
    offset: tl.tensor,
    DTYPE: tl.constexpr,
    GROUP: tl.constexpr,
    WAYS: tl.constexpr,
    SHARING: tl.constexpr,
    POW2: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    sizes = rows, column_groups, column_groups, 1
    x, row_block, column_block, columns = load_tile(source, tl.program_id(0), sizes, GROUP, WAYS)
    place = row_block, column_block, rows, columns
    normed = normed_tile(x, (interleaved(WAYS), tl.arange(0, 128)), place, rstd, weight, offset, DTYPE)
    store_orientations(normed, (data, scales, data_t, scales_t), place, WAYS, SHARING, POW2, SHARING, POW2, VIA_FP16)


@dependent_launch
@triton.jit(do_not_specialize=["rows"])
def rms_norm_backward_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    rstd: tl.tensor,
    weight: tl.tensor,
    residual_grad: tl.tensor,
    x_grad: tl.tensor,
    partial_sums: tl.tensor,
    rows: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Each program also writes its rows' part of the weight's gradient. Atomics would give results that vary."""
    wait_for_previous_kernel()
    factors, total = _load_weight(weight, offset, WIDTH, SPAN), tl.zeros((ROWS, SPAN), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row, index, inside = _rows(tile, rows, WIDTH, ROWS, SPAN)
        upstream, values = tl.load(grad + index, inside, 0.0), tl.load(x + index, inside, 0.0)
        if residual_grad is not None:  # Before the sum, which would otherwise hold this load back.
            carried = tl.load(residual_grad + index, inside, 0.0)
        scale = tl.load(rstd + row, row < rows, 0.0)
        unit = values.to(tl.float32) * scale
        total += upstream.to(tl.float32) * unit
        result = input_gradient(upstream.to(tl.float32) * factors, unit, scale, WIDTH)
        if residual_grad is not None:
            result += carried.to(tl.float32)
        tl.store(x_grad + index, result, inside)
    if partial_sums is not None:
        column = tl.arange(0, SPAN)
        tl.store(partial_sums + tl.program_id(0) * WIDTH + column, tl.sum(total, 0), column < WIDTH)


@dependent_launch
@triton.jit(do_not_specialize=["rows"])
def column_sums_kernel(
    source: tl.tensor, out: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr
) -> None:
    wait_for_previous_kernel()
    column, total = tl.program_id(0) * SPAN + tl.arange(0, SPAN), tl.zeros((ROWS, SPAN), tl.float32)
    for first in range(0, rows, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(source + row * WIDTH + column[None, :], (row < rows) & (column[None, :] < WIDTH), 0.0)
    tl.store(out + column, tl.sum(total, 0), column < WIDTH)
