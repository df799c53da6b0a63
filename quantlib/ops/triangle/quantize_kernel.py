"""Quantizes a stack of square planes, each along either axis or both."""

import triton
import triton.language as tl

from quantlib.jit.fp8 import interleaved, store_quantized


@triton.jit(do_not_specialize=["rows", "blocks"])
def quantize_planes_kernel(
    planes: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    data_t: tl.tensor,
    scales_t: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    WAYS: tl.constexpr,
    SHARING: tl.constexpr,
    SHARING_T: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    """Quantize one tile. Each plane is `blocks` tiles of 128x128 a side, and together they have `rows` rows."""
    row_block, column_block, side = tl.program_id(0) // blocks, tl.program_id(0) % blocks, blocks * 128
    within = row_block % blocks
    row_block, column_block, within = row_block.to(tl.int64), column_block.to(tl.int64), within.to(tl.int64)
    corner = planes + (row_block * side + column_block) * 128
    x = tl.load(corner + interleaved(WAYS)[:, None] * side + tl.arange(0, 128)[None, :])
    if data is not None:
        store_quantized(x, data, scales, row_block, column_block, rows, side, WAYS, 1, SHARING, True, VIA_FP16)
    if data_t is not None:
        mirrored = row_block - within + column_block
        store_quantized(tl.trans(x), data_t, scales_t, mirrored, within, rows, side, 1, WAYS, SHARING_T, True, VIA_FP16)
