"""The "triton" backend's kernels for groups, made of the dense kernel's parts."""

import triton
import triton.language as tl

from quantlib.matmul.backends.triton.kernel import add_product, finish, operand_rows, tile_at
from quantlib.quantize.grouped.metadata_kernel import TILE_ROWS, k_blocks_of, row_tile


@triton.jit
def _from_step(operand: tl.tuple, step: tl.tensor, TILED: tl.constexpr) -> tl.tuple:
    data, scales, stride, first, index = operand
    step = step.to(tl.int64)
    skipped = step * 512 if scales.dtype.element_ty == tl.uint8 else step if TILED else step * stride
    return data + step * 128, scales + skipped, stride, first, index


@triton.jit(do_not_specialize=["most_tiles", "pitch", "a_stride", "b_stride"])
def m_grouped_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    tiles: tl.tensor,
    most_tiles: tl.tensor,
    pitch: tl.tensor,
    n: tl.tensor,
    a_width: tl.tensor,
    b_width: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    A_TILED: tl.constexpr,
    B_TILED: tl.constexpr,
    UNIT_SCALES: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
) -> None:
    """The M-grouped GEMM. Each of the metadata's tiles has several programs, and those without rows end at once."""
    tile_m, tile_n = tile_at(tl.program_id(0), most_tiles.to(tl.int64) * TILE_ROWS, n, TILE_M, TILE_N)
    index, skipped = tile_m * TILE_M // TILE_ROWS, tile_m * TILE_M % TILE_ROWS
    if index >= tl.load(tiles):
        return
    group, a_row, out_row, begin, end = row_tile(tiles, index)
    if out_row + skipped >= end:
        return
    row, column = out_row + skipped + tl.arange(0, TILE_M), tile_n * TILE_N + tl.arange(0, TILE_N)
    steps, earlier = tl.where(group < 0, 0, a_width // 128), group.to(tl.int64) * pitch
    left = operand_rows(a, a_scales, a_stride, a_row + skipped, tl.minimum(row, end - 1) + (a_row - out_row), a_width)
    right = operand_rows(b, b_scales, b_stride, earlier + tile_n * TILE_N, earlier + tl.minimum(column, n - 1), b_width)
    right = _from_step(right, tl.where(pitch == 0, group * steps, 0), B_TILED)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(steps):
        live = row[:, None] < end, column[:, None] < n
        total = add_product(total, left, right, live, step, A_TILED, B_TILED, UNIT_SCALES)
    if bias is not None:
        total += tl.load(bias + group.to(tl.int64) * n + column, (column < n) & (group >= 0), 0).to(tl.float32)[None, :]
    inside = ((row >= begin) & (row < end))[:, None] & (column[None, :] < n)
    tl.store(out + row[:, None] * n + column[None, :], total, inside)


@triton.jit(do_not_specialize=["m", "a_stride", "b_stride"])
def k_grouped_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    groups: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    A_TILED: tl.constexpr,
    B_TILED: tl.constexpr,
    UNIT_SCALES: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
) -> None:
    per_group = tl.cdiv(m, TILE_M) * tl.cdiv(n, TILE_N)
    group, first, steps = k_blocks_of(groups, tl.program_id(0) // per_group)
    tile_m, tile_n = tile_at(tl.program_id(0) % per_group, m, n, TILE_M, TILE_N)
    row, column = tile_m * TILE_M + tl.arange(0, TILE_M), tile_n * TILE_N + tl.arange(0, TILE_N)
    left = operand_rows(a, a_scales, a_stride, tile_m * TILE_M, tl.minimum(row, m - 1), width)
    right = operand_rows(b, b_scales, b_stride, tile_n * TILE_N, tl.minimum(column, n - 1), width)
    left, right = _from_step(left, first, A_TILED), _from_step(right, first, B_TILED)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(steps):
        inside = row[:, None] < m, column[:, None] < n
        total = add_product(total, left, right, inside, step, A_TILED, B_TILED, UNIT_SCALES)
    finish(total, (out + group.to(tl.int64) * m * n, bias, None, None), tile_m, row, column, m, n, "", False)
