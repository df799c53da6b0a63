"""Move tokens into a chunk, and their gradients back out. A program handles one row."""

import triton
import triton.language as tl

from quantlib.jit.fp8 import interleaved, store_quantized
from quantlib.ops.linear_cross_entropy.triton.storage import grouped


@triton.jit
def gather_kernel(
    source: tl.tensor, index: tl.tensor, center: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    origin = tl.load(index + row)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = (column < width) & (origin >= 0)
        values = tl.load(source + origin * width + column, mask=inside, other=0.0)
        if center is not None:
            values = values.to(tl.float32) - tl.load(center + column, mask=inside, other=0.0)
        tl.store(out + row * width + column, values, mask=column < width)


@triton.jit
def scatter_kernel(
    out: tl.tensor,
    tokens: tl.tensor,
    labels: tl.tensor,
    result: tl.tensor,
    sums: tl.tensor,
    offset: tl.tensor,
    own: tl.tensor,
    weight: tl.tensor,
    unit: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token, label = tl.load(tokens + row), tl.load(labels + row)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = (column < width) & (label >= 0)
        values = tl.load(result + row * width + column, mask=inside).to(tl.float32)
        if unit is not None:
            values *= tl.load(unit + row)
        if weight is not None:
            values += tl.load(sums + row) * tl.load(offset + column, mask=inside)
            values += tl.load(own + row) * tl.load(weight + label * width + column, mask=inside).to(tl.float32)
        tl.store(out + token * width + column, tl.where(label >= 0, values, 0.0), mask=column < width)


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
    store_quantized(x.T, data_t, scales_t, column_block, row_block, width, classes, 1, WAYS, "all", True, VIA_FP16)


@triton.jit(do_not_specialize=["count", "width_groups"])
def exact_terms_kernel(
    out: tl.tensor,
    sums: tl.tensor,
    center: tl.tensor,
    own: tl.tensor,
    hidden: tl.tensor,
    sorted_labels: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    width_groups: tl.tensor,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add the exact terms. The `count` tokens are sorted by label, and the first of each label sums them all."""
    width = width_groups * 8
    steps = tl.cdiv(width, COLUMNS)
    first, column = tl.program_id(0) // steps, tl.program_id(0) % steps * COLUMNS + tl.arange(0, COLUMNS)
    label, inside = tl.load(sorted_labels + first), column < width
    if label >= 0 and label != tl.load(sorted_labels + first - 1, first > 0, -1):
        total = tl.load(out + label * width + column, inside).to(tl.float32)
        total += tl.load(sums + label) * tl.load(center + column, inside)
        terms = tl.zeros((TOKENS, COLUMNS), tl.float32)
        while tl.load(sorted_labels + first, first < count, -1) == label:
            place = first + tl.arange(0, TOKENS)[:, None]
            same = tl.load(sorted_labels + place, place < count, -1) == label
            token = tl.load(tokens + place, same, 0)
            x = tl.load(hidden + token * width + column[None, :], same & inside[None, :], 0.0)
            terms += tl.load(own + token, same, 0.0) * x.to(tl.float32)
            first += TOKENS
        tl.store(out + label * width + column, total + tl.sum(terms, 0), inside)
