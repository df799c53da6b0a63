"""The FP8 gradient of a frozen head's logits, which no pass has to make.

The logits' GEMM stores `exp(z)` in FP8, over a power of two for each row and 128 classes. Those powers are the
gradient's 1x128 scales, but for one factor in each row, its `unit`, which can wait until after the next GEMM.
"""

import triton
import triton.language as tl

from quantlib.jit.activations import LOG2_E
from quantlib.ops.cross_entropy.kernels import exp

# A row's 128 classes are read again only if their gradient sums to more than this share of the label's.
_LIKELY = tl.constexpr(1 / 512)


@triton.jit
def split_exp(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`256 * exp(x)` as a mantissa from 128 to 256, and an exponent."""
    exponent = tl.ceil(x * LOG2_E)
    # For a huge `x`, a fused multiply-add leaves the product's whole rounding error in the difference.
    return 256.0 * tl.exp2(tl.minimum(tl.maximum(x * LOG2_E - exponent, -1.0), 0.0)), exponent


@triton.jit(do_not_specialize=["rows", "classes"])
def scales_kernel(
    data: tl.tensor,
    live: tl.tensor,
    block_lse: tl.tensor,
    results: tl.tensor,
    scales: tl.tensor,
    unit: tl.tensor,
    column_sums: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
) -> None:
    """Write a 128x128 tile's scales, and replace its `block_lse` by its row sums, as `gradient_kernel` does.

    The column sums only rank and weigh the likeliest classes, so they spread an unlikely block's sum evenly.
    """
    row_block, column_block = tl.program_id(0) % (rows // 128), tl.program_id(0) // (rows // 128)
    if row_block * 128 >= tl.load(live):
        return
    row, column = row_block * 128 + tl.arange(0, 128), column_block * 128 + tl.arange(0, 128)
    place = column_block.to(tl.int64) * rows + row
    base, lse, mass = tl.load(block_lse + place), tl.load(results + rows + row), tl.load(results + 2 * rows + row)
    mantissa, exponent = split_exp(base)
    row_mantissa, row_exponent = split_exp(lse)
    biased = tl.minimum(tl.maximum(exponent - row_exponent, -127.0), 0.0).to(tl.int32) + 127
    tl.store(scales + place, (biased << 23).to(tl.float32, bitcast=True))
    tl.store(unit + row, mass / row_mantissa, mask=column_block == 0)

    sums = tl.where(mass == 0, 0.0, mass * exp(base - lse))  # 0 for a row that is ignored
    likely = tl.abs(sums) > _LIKELY * tl.abs(tl.load(results + 4 * rows + row))
    lines = row.to(tl.int64) * tl.cdiv(classes, 128) + column_block
    values = tl.load(data + lines[:, None] * 128 + tl.arange(0, 128)[None, :], likely[:, None], 0.0).to(tl.float32)
    total = tl.sum(values * (sums / mantissa)[:, None], 0) + tl.sum(tl.where(likely, 0.0, sums)) / 128
    tl.store(column_sums + row_block.to(tl.int64) * classes + column, total, mask=column < classes)
    tl.debug_barrier()  # Several threads read each statistic.
    tl.store(block_lse + place, sums)
