"""The kernels of `received`."""

import triton
import triton.language as tl

from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.jit.fp8 import interleaved, store_quantized


@dependent_launch
@triton.jit(do_not_specialize=["rows", "columns", "scale_stride"])
def transpose_kernel(
    source: tl.tensor,
    source_scales: tl.tensor,
    order: tl.tensor,
    data_t: tl.tensor,
    scales_t: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    scale_stride: tl.tensor,
    WAYS: tl.constexpr,
    SHARING: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    steps = tl.cdiv(columns, 128)
    row_block, step = (tl.program_id(0) // steps).to(tl.int64), (tl.program_id(0) % steps).to(tl.int64)
    row = row_block * 128 + interleaved(WAYS)
    pick = tl.load(order + row, row < rows, 0)
    scale = tl.load(source_scales + step * scale_stride + pick, row < rows, 0.0).to(tl.bfloat16)
    starts = source + (pick * steps + step) * 128
    x = tl.load(starts[:, None] + tl.arange(0, 128)[None, :], (row < rows)[:, None], 0.0).to(tl.float16).to(tl.bfloat16)
    x = tl.trans(x * scale[:, None])
    store_quantized(x, data_t, scales_t, step, row_block, columns, rows, 1, WAYS, SHARING, True, VIA_FP16)


@triton.jit(do_not_specialize=["rows"])
def dequantize_rows_kernel(
    data: tl.tensor, scales: tl.tensor, out: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr
) -> None:
    steps = tl.cdiv(columns, 128)
    row = (tl.program_id(0) // steps).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    step = tl.program_id(0) % steps
    column, block = step * 128 + tl.arange(0, 128)[None, :], row * steps + step
    x = tl.load(data + block * 128 + tl.arange(0, 128)[None, :], row < rows, 0.0).to(tl.float32)
    tl.store(out + row * columns + column, x * tl.load(scales + block, row < rows), (row < rows) & (column < columns))
