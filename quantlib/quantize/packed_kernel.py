"""The kernels of `packed`. A row has `BLOCKS` blocks and room for `SCALES` scales. A program takes `SPAN` blocks."""

import triton
import triton.language as tl

from quantlib.jit.fp8 import amax_bits, block_scale, to_fp8


@triton.jit
def _places(
    x: tl.tensor, packed: tl.tensor, rows: tl.tensor,
    COLUMNS: tl.constexpr, BLOCKS: tl.constexpr, SCALES: tl.constexpr, SPAN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The pointers and the mask of the values, of the FP8 data and of the scales."""
    index = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    row, block = index // SCALES, index % SCALES
    column, start = block[:, None] * 128 + tl.arange(0, 128)[None, :], packed + row * (128 * BLOCKS + 4 * SCALES)
    data = (start[:, None] + column).to(tl.pointer_type(tl.float8e4nv))
    scales = (start + 128 * BLOCKS + 4 * block).to(tl.pointer_type(tl.float32))
    values = x + row[:, None] * COLUMNS + column, (row < rows)[:, None] & (column < COLUMNS)
    return values, (data, ((row < rows) & (block < BLOCKS))[:, None]), (scales, row < rows)


@triton.jit(do_not_specialize=["rows"])
def pack_kernel(
    x: tl.tensor, packed: tl.tensor, rows: tl.tensor,
    COLUMNS: tl.constexpr, BLOCKS: tl.constexpr, SCALES: tl.constexpr, SPAN: tl.constexpr, VIA_FP16: tl.constexpr,
) -> None:  # fmt: skip
    values, data, scales = _places(x, packed, rows, COLUMNS, BLOCKS, SCALES, SPAN)
    blocks = tl.load(values[0], values[1], 0.0)
    scale = block_scale(amax_bits(blocks), tl.float8e4nv, True)
    tl.store(scales[0], scale, scales[1])
    tl.store(data[0], to_fp8(blocks, scale[:, None], tl.float8e4nv, True, VIA_FP16), data[1])


@triton.jit(do_not_specialize=["rows"])
def unpack_kernel(
    x: tl.tensor, packed: tl.tensor, rows: tl.tensor,
    COLUMNS: tl.constexpr, BLOCKS: tl.constexpr, SCALES: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    values, data, scales = _places(x, packed, rows, COLUMNS, BLOCKS, SCALES, SPAN)
    result = tl.load(data[0], data[1], 0.0).to(tl.float32) * tl.load(scales[0], scales[1], 1.0)[:, None]
    DTYPE: tl.constexpr = x.dtype.element_ty
    LARGEST: tl.constexpr = (
        65504.0 if tl.float16 == DTYPE else 3.3895313892515355e38 if tl.bfloat16 == DTYPE else 3.4028234663852886e38
    )
    tl.store(values[0], tl.where(result > LARGEST, LARGEST, tl.where(result < -LARGEST, -LARGEST, result)), values[1])
