"""The Triton quantizer: one read of a matrix gives it quantized along either axis or both."""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantlib.formats import BLOCK, TILE, Scheme
from quantlib.launch import Launch
from quantlib.quantize.primitives import interleaved, store_quantized
from quantlib.target import Target
from quantlib.tensor import ceil_div
from quantlib.tuning import config_for


# Triton would turn a size of 1 into a constant. The compiler then knows that most of the tile is zero and shares one
# conversion between several stores, which ptxas before 13.3 miscompiles into stray bytes (Triton issue 11111).
@triton.jit(do_not_specialize=["rows", "column_groups", "row_stride_groups"])
def quantize_kernel(
    source: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    data_t: tl.tensor,
    scales_t: tl.tensor,
    rows: tl.tensor,
    column_groups: tl.tensor,
    row_stride_groups: tl.tensor,
    column_stride: tl.tensor,
    GROUP: tl.constexpr,
    WAYS: tl.constexpr,
    TILED: tl.constexpr,
    POW2: tl.constexpr,
    TILED_T: tl.constexpr,
    POW2_T: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    """The width and the row stride come in units of `GROUP`, which tells the compiler how wide its loads may be."""
    columns, row_stride = column_groups.to(tl.int64) * GROUP, row_stride_groups.to(tl.int64) * GROUP
    steps = tl.cdiv(columns, 128).to(tl.int32)
    row_block, column_block = (tl.program_id(0) // steps).to(tl.int64), (tl.program_id(0) % steps).to(tl.int64)
    # A thread holds every WAYS-th row of a tile. Making those neighbours lets it transpose whole words, not bytes.
    row, column = interleaved(WAYS)[:, None], tl.arange(0, 128)[None, :]
    corner = source + (row_block * row_stride + column_block * column_stride) * 128
    height, width = tl.minimum(rows - row_block * 128, 128), tl.minimum(columns - column_block * 128, 128)
    inside = (row < height.to(tl.int32)) & (column < width.to(tl.int32))
    x = tl.load(corner + row * row_stride + column.to(tl.int64) * column_stride, mask=inside, other=0.0)
    if data is not None:
        store_quantized(x, data, scales, row_block, column_block, rows, columns, WAYS, 1, TILED, POW2, VIA_FP16)
    if data_t is not None:
        store_quantized(
            tl.trans(x), data_t, scales_t, column_block, row_block, columns, rows, 1, WAYS, TILED_T, POW2_T, VIA_FP16
        )


def launcher(
    shape: torch.Size,
    strides: tuple[int, ...],
    schemes: tuple[Scheme | None, Scheme | None],
    target: Target,
) -> Callable[[Tensor, list[Tensor]], None]:
    """A function that fills the buffers of such a matrix and then of its transpose, for each that has a scheme."""
    rows, columns = shape
    plain, transposed = schemes
    column_major = strides[0] == 1 and strides[1] != 1
    if column_major:
        # A column-major matrix is the transpose of a row-major one, for which the kernel is tuned.
        rows, columns, strides, schemes = columns, rows, strides[::-1], schemes[::-1]
    group = next(size for size in (16, 8, 1) if math.gcd(columns, strides[0]) % size == 0)
    flags = [flag for scheme in schemes for flag in ((scheme.block == TILE, scheme.pow2) if scheme else (False, False))]
    # Narrow loads need a pointer for each element, and exact division its temporaries: both take more registers.
    light = group == 16 and strides[1] == 1 and all(scheme.pow2 for scheme in schemes if scheme)
    config = config_for("quantize" if light else "quantize_heavy", target)
    sizes = rows, columns // group, strides[0] // group, strides[1], group
    programs = ceil_div(rows, BLOCK) * ceil_div(columns, BLOCK)
    launch = Launch(quantize_kernel, programs, (*sizes, config.interleave, *flags, target.casts_via_fp16), config)

    def fill(x: Tensor, buffers: list[Tensor]) -> None:
        outputs = buffers[:2] if plain else (None, None)
        outputs_t = buffers[-2:] if transposed else (None, None)
        if column_major:
            outputs, outputs_t = outputs_t, outputs
        launch(x, *outputs, *outputs_t)

    return fill
