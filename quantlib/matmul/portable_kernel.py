"""The kernel of the "triton" backend."""

import triton
import triton.language as tl

# Rows of tiles that sweep the columns together, so that both operands stay in L2.
GROUP = tl.constexpr(16)


@triton.jit
def _gaussian_cdf(x: tl.tensor, TANH: tl.constexpr) -> tl.tensor:
    if TANH:
        cdf = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(u)) / 2 is sigmoid(2 u)
    else:
        cdf = 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
    return cdf


@triton.jit
def _gelu_slope(x: tl.tensor, TANH: tl.constexpr) -> tl.tensor:
    cdf = _gaussian_cdf(x, TANH)
    if TANH:
        density = cdf * (1.0 - cdf) * 1.5957691216057308 * (1.0 + 0.134145 * x * x)
    else:
        density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return cdf + x * density


@triton.jit
def _load_scales(
    scales: tl.tensor, stride: tl.tensor, first: tl.tensor, index: tl.tensor, step: tl.tensor, TILED: tl.constexpr
) -> tl.tensor:
    """One scale for each of the rows `index`; or a single one, if they lie in the 128x128 tile of row `first`."""
    if TILED:
        pointer = scales + first // 128 * stride + step + tl.zeros((1,), tl.int32)
    else:
        pointer = scales + step * stride.to(tl.int64) + index
    return tl.load(pointer)


@triton.jit
def _tile(m: tl.tensor, n: tl.tensor, TILE_M: tl.constexpr, TILE_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    per_group = GROUP * tl.maximum(tl.cdiv(n, TILE_N), 1)
    first, within = tl.program_id(0) // per_group * GROUP, tl.program_id(0) % per_group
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
    read: tl.tensor,
    written: tl.tensor,
    live_rows: tl.tensor,
    live_terms: tl.tensor,
    m: tl.tensor,
    batch_rows: tl.tensor,
    n: tl.tensor,
    padded_k: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    A_TILED: tl.constexpr,
    B_TILED: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TANH: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
) -> None:
    """In a batch, `m` counts all of `a`'s rows, and `batch_rows` those of one matrix."""
    tile_m, tile_n = _tile(m, n, TILE_M, TILE_N)
    first_row, first_column = tile_m * TILE_M, tile_n * TILE_N
    row, column = first_row + tl.arange(0, TILE_M), first_column + tl.arange(0, TILE_N)
    # Rows past an edge reread the last row, so the main loop needs no masks; the stores drop them.
    a_row, b_row = tl.minimum(row, m - 1), tl.minimum(column, n - 1)
    first_b_row = first_column
    if batch_rows is not None:
        earlier = first_row // batch_rows * n
        first_b_row, b_row = first_b_row + earlier, b_row + earlier
    a_tile = a + a_row[:, None] * padded_k + tl.arange(0, 128)[None, :]
    b_tile = b + b_row[None, :] * padded_k + tl.arange(0, 128)[:, None]

    steps = tl.where(n > 0, padded_k // 128, 0)
    if live_rows is not None:
        steps = tl.where(first_row < tl.load(live_rows), steps, 0)
    if live_terms is not None:
        steps = tl.minimum(steps, tl.load(live_terms) // 128)

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(steps):
        a_scale = _load_scales(a_scales, a_stride, first_row, a_row, step, A_TILED)
        b_scale = _load_scales(b_scales, b_stride, first_b_row, b_row, step, B_TILED)
        # A fresh dot for every 128 terms: chained through one accumulator, Hopper sums in reduced precision.
        partial = tl.dot(tl.load(a_tile + step * 128), tl.load(b_tile + step * 128))
        total += partial * (a_scale[:, None] * b_scale[None, :])

    offsets = row[:, None] * n + column[None, :]
    inside = (row[:, None] < m) & (column[None, :] < n)
    if bias is not None:
        total += tl.load(bias + column, mask=column < n).to(tl.float32)[None, :]
    if EPILOGUE == "Gelu":
        if written is not None:
            tl.store(written + offsets, total, mask=inside)
        total *= _gaussian_cdf(total, TANH)
    elif EPILOGUE == "DGelu":
        total *= _gelu_slope(tl.load(read + offsets, mask=inside).to(tl.float32), TANH)
        if written is not None:
            tl.store(written + tile_m * n + column, tl.sum(tl.where(inside, total, 0.0), 0), mask=column < n)
    elif EPILOGUE == "Accumulate":
        total += tl.load(out + offsets, mask=inside).to(tl.float32)
    tl.store(out + offsets, total, mask=inside)

    if EPILOGUE == "BiasGrad":  # noqa: SIM102
        # A loop of its own: in the main one, every program would have to pull `a` through its registers.
        if tile_n == 0:
            sums = tl.zeros((TILE_M,), tl.float32)
            for step in range(padded_k // 128):
                a_scale = _load_scales(a_scales, a_stride, first_row, a_row, step, A_TILED)
                sums += tl.sum(tl.load(a_tile + step * 128).to(tl.float32), 1) * a_scale
            tl.store(written + row, sums, mask=row < m)
