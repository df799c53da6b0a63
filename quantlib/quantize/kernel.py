"""The Triton quantizer: one read of a matrix gives it quantized along either axis or both."""

import triton
import triton.language as tl
from torch import Tensor

from quantlib.formats import BLOCK, TILE, Scheme
from quantlib.launch import Launcher
from quantlib.quantize.primitives import store_quantized
from quantlib.target import Target
from quantlib.tensor import ceil_div
from quantlib.tuning import config_for

Output = tuple[Scheme, Tensor, Tensor]  # how to quantize, then the data and scale buffers to fill


@triton.jit(do_not_specialize=["rows"])
def quantize_kernel(
    source: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    data_t: tl.tensor,
    scales_t: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    TILED: tl.constexpr,
    POW2: tl.constexpr,
    TILED_T: tl.constexpr,
    POW2_T: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    steps = tl.cdiv(columns, 128)
    row_block, column_block = tl.program_id(0) // steps, tl.program_id(0) % steps
    row = (row_block.to(tl.int64) * 128 + tl.arange(0, 128))[:, None]
    column = (column_block.to(tl.int64) * 128 + tl.arange(0, 128))[None, :]
    x = tl.load(source + row * row_stride + column * column_stride, mask=(row < rows) & (column < columns), other=0.0)
    if data is not None:
        store_quantized(x, data, scales, row_block, column_block, rows, columns, TILED, POW2, VIA_FP16)
    if data_t is not None:
        store_quantized(
            tl.trans(x), data_t, scales_t, column_block, row_block, columns, rows, TILED_T, POW2_T, VIA_FP16
        )


_launch = Launcher(quantize_kernel)


def _arguments(output: Output | None) -> tuple[tuple[Tensor | None, ...], tuple[bool, bool]]:
    if output is None:
        return (None, None), (False, True)
    scheme, data, scales = output
    return (data, scales), (scheme.block == TILE, scheme.pow2)


def quantize(x: Tensor, plain: Output | None, transposed: Output | None, target: Target) -> None:
    """Fill the buffers of `x`, of `x.T`, or of both."""
    (rows, columns), strides = x.shape, x.stride()
    if strides[0] == 1 and strides[1] != 1:
        # A column-major matrix is the transpose of a row-major one, for which the kernel is tuned.
        rows, columns, strides, plain, transposed = columns, rows, strides[::-1], transposed, plain
    (buffers, flags), (buffers_t, flags_t) = _arguments(plain), _arguments(transposed)
    # Float32 input and exact division each need more registers for a tile.
    light = x.element_size() == 2 and flags[1] and flags_t[1]
    _launch(
        ceil_div(rows, BLOCK) * ceil_div(columns, BLOCK),
        (x, *buffers, *buffers_t),
        (rows, columns, *strides, *flags, *flags_t, target.arch == "sm_89"),
        config_for("quantize" if light else "quantize_heavy", target),
    )
