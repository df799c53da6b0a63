"""The parts of the FP8 products' corrections that pass over the whole weight. `products.py` has the formulas."""

import triton
import triton.language as tl

from quantlib.ops.head.storage import grouped
from quantlib.quantize.primitives import interleaved, store_quantized


@triton.jit(do_not_specialize=["classes", "width_groups"])
def center_kernel(
    weight: tl.tensor,
    center: tl.tensor,
    data_t: tl.tensor,
    scales_t: tl.tensor,
    classes: tl.tensor,
    width_groups: tl.tensor,
    WAYS: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    """Quantize one tile of `(weight - center).T`. The width comes in eights."""
    width = width_groups * 8
    row_block, column_block = grouped(tl.program_id(0), tl.cdiv(classes, 128), tl.cdiv(width, 128), 16)
    row_block, column_block = row_block.to(tl.int64), column_block.to(tl.int64)
    row, column = row_block.to(tl.int32) * 128 + interleaved(WAYS), column_block.to(tl.int32) * 128 + tl.arange(0, 128)
    real, inside = row[:, None] < classes, column[None, :] < width
    mean = tl.load(center + column[None, :], mask=inside, other=0.0)
    x = tl.load(weight + row.to(tl.int64)[:, None] * width + column[None, :], mask=real & inside, other=0.0)
    x -= tl.where(real, mean, tl.zeros_like(mean))
    store_quantized(x.T, data_t, scales_t, column_block, row_block, width, classes, 1, WAYS, True, True, VIA_FP16)


@triton.jit(do_not_specialize=["classes", "width_groups"])
def exact_terms_kernel(
    out: tl.tensor,
    sums: tl.tensor,
    center: tl.tensor,
    own: tl.tensor,
    hidden: tl.tensor,
    sorted_labels: tl.tensor,
    tokens: tl.tensor,
    starts: tl.tensor,
    classes: tl.tensor,
    width_groups: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`tokens` are in the order of their labels, and `starts` says where those of each `ROWS` classes begin."""
    width = width_groups * 8
    steps = tl.cdiv(width, COLUMNS)
    group, column = tl.program_id(0) // steps, tl.program_id(0) % steps * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = group.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    pointers, inside = out + row * width + column, (row < classes) & (column < width)
    total = tl.load(pointers, mask=inside).to(tl.float32)
    total += tl.load(sums + row, mask=row < classes) * tl.load(center + column, mask=column < width)
    for place in range(tl.load(starts + group), tl.load(starts + group + 1)):
        token = tl.load(tokens + place)
        x = tl.load(hidden + token * width + column, mask=column < width).to(tl.float32)
        total += tl.where(row == tl.load(sorted_labels + place), tl.load(own + token), 0.0) * x
    tl.store(pointers, total, mask=inside)
