"""The kernels of the "triton" backend: one for any GEMM, and a pair for a small M."""

import triton
import triton.language as tl

from quantlib.jit.activations import gaussian_cdf, gelu_slope
from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.jit.fp8 import pick

# Rows of tiles that sweep the columns together, so that both operands stay in L2.
GROUP = tl.constexpr(16)


@triton.jit
def operand_rows(
    data: tl.tensor, scales: tl.tensor, stride: tl.tensor, first: tl.tensor, index: tl.tensor, padded_k: tl.tensor
) -> tl.tuple:
    """The rows `index`, which lie in the 128x128 tile of row `first`."""
    return data + index[:, None] * padded_k + tl.arange(0, 128)[None, :], scales, stride, first, index


@triton.jit
def _load_scales(operand: tl.tuple, step: tl.tensor, TILED: tl.constexpr) -> tl.tensor:
    """One scale for each row, or a single one for all."""
    _, scales, stride, first, index = operand
    if TILED:
        pointer = scales + first // 128 * stride + step + tl.zeros((1,), tl.int32)
    else:
        pointer = scales + step * stride.to(tl.int64) + index
    return tl.load(pointer)


@triton.jit
def _load_exponents(operand: tl.tuple, step: tl.tensor) -> tl.tensor:
    """The four E8M0 scales of each row of a whole tile.

    On sm_100, Triton keeps the tensor cores busy only if it finds these very steps, and four warps to load the bytes.
    """
    _, scales, stride, first, _ = operand
    start = tl.multiple_of(first * stride, 512) + tl.cast(step, tl.int64) * 512
    exponents = tl.load(scales + start + tl.arange(0, 512)[None, :])
    return exponents.reshape(1, 1, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(128, 4)


# On sm_100, a tile of 64 rows would silently multiply in 16 bits.
@triton.jit
def _block_scaled_dot(left: tl.tensor, right: tl.tensor, exponents: tl.tuple, total: tl.tensor) -> tl.tensor:
    """Blackwell has an instruction for this. For other GPUs, Triton scales the operands in bfloat16."""
    LEFT: tl.constexpr = "e4m3" if left.dtype == tl.float8e4nv else "e5m2"
    RIGHT: tl.constexpr = "e4m3" if right.dtype == tl.float8e4nv else "e5m2"
    return tl.dot_scaled(left, exponents[0], LEFT, tl.trans(right), exponents[1], RIGHT, total)


@triton.jit
def add_product(
    total: tl.tensor, a: tl.tuple, b: tl.tuple, inside: tl.tuple, step: tl.tensor,
    A_TILED: tl.constexpr, B_TILED: tl.constexpr, UNIT_SCALES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`total` plus a K block's product. With `UNIT_SCALES`, float32 scales follow a block-scaled dot by ones.

    Rows that are not `inside` give values that the stores drop. If they reread the last row, as their scales do, all
    programs would queue for that one line of L2.
    """
    MX: tl.constexpr = a[1].dtype.element_ty == tl.uint8
    if MX:
        scales = _load_exponents(a, step), _load_exponents(b, step)
    else:
        scales = _load_scales(a, step, A_TILED), _load_scales(b, step, B_TILED)
    left, right = tl.load(a[0] + step * 128, inside[0]), tl.load(b[0] + step * 128, inside[1])
    if MX:
        total = _block_scaled_dot(left, right, scales, total)
    else:
        # A fresh dot: chained through one accumulator, Hopper and Ada sum in reduced precision.
        if UNIT_SCALES:
            ones = tl.full((left.shape[0], 4), 127, tl.uint8), tl.full((right.shape[0], 4), 127, tl.uint8)
            partial = _block_scaled_dot(left, right, ones, tl.zeros_like(total))
        else:
            partial = tl.dot(left, tl.trans(right))
        total += partial * (scales[0][:, None] * scales[1][None, :])
    return total


@triton.jit
def _row_sums(operand: tl.tuple, step: tl.tensor, TILED: tl.constexpr) -> tl.tensor:
    """The sum of each row's values in a K block."""
    values = tl.load(operand[0] + step * 128).to(tl.float32)
    if operand[1].dtype.element_ty == tl.uint8:
        exponents = _load_exponents(operand, step).to(tl.int32)
        scales = ((exponents << 23) | tl.where(exponents % 255 == 0, 1 << 22, 0)).to(tl.float32, bitcast=True)
        sums = tl.sum(tl.sum(values.reshape(values.shape[0], 4, 32), 2) * scales, 1)
    else:
        sums = tl.sum(values, 1) * _load_scales(operand, step, TILED)
    return sums


@triton.jit
def _add_low_rank(
    total: tl.tensor, factors: tl.tensor, left: tl.tensor, right: tl.tensor, RANK: tl.constexpr
) -> tl.tensor:
    """`total`, plus the product of these two sets of the factors' rows."""
    for first in range(0, RANK, 16):
        part = factors + first + tl.arange(0, 16)[None, :]
        total += tl.dot(tl.load(part + left[:, None] * RANK), tl.trans(tl.load(part + right[:, None] * RANK)))
    return total


@triton.jit
def finish(
    total: tl.tensor,
    tensors: tl.tuple,
    tile_m: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    EPILOGUE: tl.constexpr,
    TANH: tl.constexpr,
) -> None:
    """Apply any epilogue but BiasGrad and LowRank's product, and store."""
    out, bias, aux_in, aux_out = tensors
    offsets = row[:, None] * n + column[None, :]
    inside = (row[:, None] < m) & (column[None, :] < n)
    if bias is not None:
        term = tl.load(bias + column, mask=column < n).to(tl.float32)[None, :]
        if EPILOGUE == "Outer" or EPILOGUE == "Accumulate":
            term *= tl.load(aux_in + row, mask=row < m)[:, None]
        total += term
    if EPILOGUE == "Gelu":
        if aux_out is not None:
            tl.store(aux_out + offsets, total, mask=inside)
        total *= gaussian_cdf(total, TANH)
    elif EPILOGUE == "DGelu":
        total *= gelu_slope(tl.load(aux_in + offsets, mask=inside).to(tl.float32), TANH)
        if aux_out is not None:
            tl.store(aux_out + tile_m * n + column, tl.sum(tl.where(inside, total, 0.0), 0), mask=column < n)
    elif EPILOGUE == "Accumulate":
        total += tl.load(out + offsets, mask=inside).to(tl.float32)
    elif EPILOGUE == "Residual":
        total += tl.load(aux_in + offsets, mask=inside).to(tl.float32)
    elif EPILOGUE == "LowRank" and aux_out is not None:
        total += tl.load(aux_out + offsets, mask=inside).to(tl.float32)
    tl.store(out + offsets, total, mask=inside)


@triton.jit
def tile_at(index: tl.tensor, m: tl.tensor, n: tl.tensor, TILE_M: tl.constexpr, TILE_N: tl.constexpr) -> tl.tuple:
    per_group = GROUP * tl.maximum(tl.cdiv(n, TILE_N), 1)
    first, within = index // per_group * GROUP, index % per_group
    height = tl.minimum(tl.cdiv(m, TILE_M) - first, GROUP)
    return (first + within % height).to(tl.int64), (within // height).to(tl.int64)


@triton.jit(do_not_specialize=["m", "batch_rows", "a_stride", "b_stride"])
def gemm_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    aux_in: tl.tensor,
    aux_out: tl.tensor,
    live_rows: tl.tensor,
    live_k: tl.tensor,
    m: tl.tensor,
    batch_rows: tl.tensor,
    n: tl.tensor,
    padded_k: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    A_TILED: tl.constexpr,
    B_TILED: tl.constexpr,
    UNIT_SCALES: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TANH: tl.constexpr,
    RANK: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
) -> None:
    """The dense GEMM. In a batch, `m` counts all of `a`'s rows, and `batch_rows` those of one matrix."""
    tile_m, tile_n = tile_at(tl.program_id(0), m, n, TILE_M, TILE_N)
    first_row, first_column = tile_m * TILE_M, tile_n * TILE_N
    row, column = first_row + tl.arange(0, TILE_M), first_column + tl.arange(0, TILE_N)
    first_b_row, b_row = first_column, tl.minimum(column, n - 1)
    if batch_rows is not None:
        earlier = first_row // batch_rows * n
        first_b_row, b_row = first_b_row + earlier, b_row + earlier
    left = operand_rows(a, a_scales, a_stride, first_row, tl.minimum(row, m - 1), padded_k)
    right = operand_rows(b, b_scales, b_stride, first_b_row, b_row, padded_k)

    steps = tl.where(n > 0, padded_k // 128, 0)
    if live_rows is not None:
        steps = tl.where(first_row < tl.load(live_rows), steps, 0)
    if live_k is not None:
        steps = tl.minimum(steps, tl.load(live_k) // 128)

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(steps):
        inside = row[:, None] < m, column[:, None] < n
        total = add_product(total, left, right, inside, step, A_TILED, B_TILED, UNIT_SCALES)
    if EPILOGUE == "LowRank":
        total = _add_low_rank(total, aux_in, left[4], m + b_row, RANK)
    finish(total, (out, bias, aux_in, aux_out), tile_m, row, column, m, n, EPILOGUE, TANH)

    if EPILOGUE == "BiasGrad":  # noqa: SIM102
        # A loop of its own: in the main one, every program would have to pull `a` through its registers.
        if tile_n == 0:
            sums = tl.zeros((TILE_M,), tl.float32)
            for step in range(padded_k // 128):
                sums += _row_sums(left, step, A_TILED)
            tl.store(aux_out + row, sums, mask=row < m)


@dependent_launch
@triton.jit(do_not_specialize=["m", "span", "a_stride", "b_stride", "second_start", "third_start"])
def small_m_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    second: tl.tensor,
    second_scales: tl.tensor,
    third: tl.tensor,
    third_scales: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    aux_in: tl.tensor,
    aux_out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    padded_k: tl.tensor,
    span: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    A_TILED: tl.constexpr,
    B_TILED: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TANH: tl.constexpr,
    second_start: tl.tensor,
    third_start: tl.tensor,
    RANK: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The GEMM for `m` up to `TILE_M`. Each `span` K blocks have their own programs, and (m, n) matrix in `out`.

    It multiplies `b @ a.T`, since tensor cores want 64 rows on the left and take 8 on the right. Given a `second`,
    that holds `b`'s rows from `second_start` on, and `third` likewise.
    """
    wait_for_previous_kernel()
    tiles = tl.cdiv(n, TILE_N)
    part, first_column = tl.program_id(0) // tiles, (tl.program_id(0) % tiles).to(tl.int64) * TILE_N
    row, column = tl.arange(0, TILE_M).to(tl.int64), first_column + tl.arange(0, TILE_N)
    start = 0
    if second is not None:
        ends = second_start, third_start
        b, b_scales = (
            pick(first_column, ends, b, second, third),
            pick(first_column, ends, b_scales, second_scales, third_scales),
        )
        start = pick(first_column, ends, 0, second_start, third_start)
    left = operand_rows(b, b_scales, b_stride, first_column - start, tl.minimum(column, n - 1) - start, padded_k)
    right = operand_rows(a, a_scales, a_stride, 0, tl.minimum(row, m - 1), padded_k)
    total = tl.zeros((TILE_N, TILE_M), tl.float32)
    # Given its stages here, Triton also loads the scales ahead.
    for step in tl.range(part * span, tl.minimum(part * span + span, padded_k // 128), num_stages=STAGES):
        total = add_product(total, left, right, (None, row[:, None] < m), step, B_TILED, A_TILED, False)
    if RANK > 0:  # noqa: SIM102
        if part == 0:
            total = _add_low_rank(total, aux_in, m + tl.minimum(column, n - 1), right[4], RANK)
    out += part.to(tl.int64) * m * n
    finish(tl.trans(total), (out, bias, aux_in, aux_out), 0, row, column, m, n, EPILOGUE, TANH)


@dependent_launch
@triton.jit(do_not_specialize=["m", "count"])
def sum_parts_kernel(
    parts: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    aux_in: tl.tensor,
    aux_out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    count: tl.tensor,
    EPILOGUE: tl.constexpr,
    TANH: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    """Sums up to `MOST` parts in a fixed order. Atomics would make the result differ between runs."""
    wait_for_previous_kernel()
    tile_m, tile_n = tile_at(tl.program_id(0), m, n, TILE_M, TILE_N)
    row, column = tile_m * TILE_M + tl.arange(0, TILE_M), tile_n * TILE_N + tl.arange(0, TILE_N)
    inside = (row[:, None] < m) & (column[None, :] < n)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for part in tl.static_range(MOST):
        total += tl.load(parts + (part * m + row[:, None]) * n + column[None, :], inside & (part < count), 0.0)
    finish(total, (out, bias, aux_in, aux_out), tile_m, row, column, m, n, EPILOGUE, TANH)
