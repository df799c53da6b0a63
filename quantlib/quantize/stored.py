"""Weights that are kept in FP8: unpadded E4M3 bytes, with a scale for each 128x128 tile, each row or each 32 values.

The bytes are a matrix or a grouped weight, and each matrix has its own tiles. Row scales have the shape (..., rows, 1).
Both kinds are float32. MXFP8's are E8M0 bytes as uint8, neither padded nor swizzled. Only that dtype tells them from
row scales, which at 32 columns have the same shape.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.custom_ops import direct_op, empty_buffers
from quantlib.formats import BLOCK, E4M3, MX, SUBCHANNEL, ScalingFormat, ceil_div
from quantlib.mx import from_e8m0, swizzle
from quantlib.quantize.op import layout_of, quantize_buffers
from quantlib.quantize.quantizer import Quantizer
from quantlib.quantize.repack import repack
from quantlib.tensor import QuantizedTensor, mx_exponents, pack

# Dequantizing makes float32 values, so it takes a few matrices at a time.
_VALUES_AT_ONCE = 2**26
_MXFP8 = ScalingFormat(MX).name


def tile_grid(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the tiles' scales."""
    return *shape[:-2], ceil_div(shape[-2], BLOCK), ceil_div(shape[-1], BLOCK)


def mx_grid(shape: tuple[int, ...], transposed: bool = False) -> tuple[int, ...]:
    """The shape of MXFP8's scales. Their blocks run along the inputs, which a `transposed` weight has as its rows."""
    *groups, rows, columns = shape
    return (*groups, ceil_div(rows, MX[1]), columns) if transposed else (*groups, rows, ceil_div(columns, MX[1]))


def is_mx(scale: Tensor) -> bool:
    return scale.dtype == torch.uint8


def are_powers_of_two(scale: Tensor) -> bool:
    return is_mx(scale) or bool((scale.float().frexp().mantissa == 0.5).all())


def has_row_scales(fp8_data: Tensor, scale: Tensor) -> bool:
    return scale.shape[-2] > ceil_div(fp8_data.shape[-2], BLOCK) and not is_mx(scale)


def scales_by_row(scale: Tensor, rows: int) -> Tensor:
    """The scales of matrices of this many rows, with a block's repeated for each of its rows."""
    if scale.shape[-2] == rows:
        return scale
    return scale.repeat_interleave(MX[1] if is_mx(scale) else BLOCK, -2)[..., :rows, :]


def _padded(fp8_data: Tensor, rows: int, columns: int) -> Tensor:
    """The values of a matrix that zeros fill up to this size, copied only if they must be."""
    padding = 0, columns - fp8_data.shape[1], 0, rows - fp8_data.shape[0]
    return (F.pad(fp8_data.view(torch.uint8), padding) if any(padding) else fp8_data).contiguous().view(E4M3)


def _dequantize_mx(fp8_data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """A matrix whose rows have a scale for each 32 values, or for each one if its blocks run down the columns."""
    (rows, columns), blocks = fp8_data.shape, scale.shape[1]
    width = 1 if blocks == columns else MX[1]
    # bfloat16 holds both factors exactly.
    exact = dtype if dtype == torch.bfloat16 else torch.promote_types(dtype, torch.float32)
    values = _padded(fp8_data, rows, blocks * width).to(exact).view(rows, blocks, width)
    values *= from_e8m0(scale).to(exact)[..., None]
    return values.flatten(1)[:, :columns].to(dtype).contiguous()


def dequantize(fp8_data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Dequantize in PyTorch, which needs no GPU with FP8. `scale` may also be what `scales_by_row` gives."""
    *groups, rows, columns = fp8_data.shape
    if len(groups) == 1 and groups[0] > (step := max(1, _VALUES_AT_ONCE // max(1, rows * columns))):
        result = fp8_data.new_empty(fp8_data.shape, dtype=dtype)
        for start in range(0, groups[0], step):
            part = slice(start, start + step)
            result[part] = dequantize(fp8_data[part], scale[part], dtype)
        return result
    matrix, scale = fp8_data.flatten(0, -2), scales_by_row(scale, rows).flatten(0, -2)
    if is_mx(scale):
        return _dequantize_mx(matrix, scale, dtype).view(fp8_data.shape)
    scale = scale.expand(-1, ceil_div(columns, BLOCK))
    return pack(matrix.view(E4M3), scale, SUBCHANNEL).dequantize(dtype).view(fp8_data.shape)


# One op, so that a compiler cannot run its first steps in forward and save their results.
_transpose_mx = direct_op(
    "transpose_mx(Tensor stored, Tensor scale, Tensor? after) -> Tensor[]",
    lambda data, scale, _: quantize_buffers(_dequantize_mx(data, scale, torch.bfloat16), None, _MXFP8),
    lambda data, *_: empty_buffers(data, layout_of(data.shape, None, _MXFP8)),
)


def _mx_operand(fp8_data: Tensor, scale: Tensor, transposed: bool, depends_on: Tensor | None) -> QuantizedTensor:
    rows, columns = fp8_data.shape
    if transposed:
        data, scale = _transpose_mx(fp8_data, scale, depends_on)
        return QuantizedTensor(data, scale, (columns, rows), MX)
    data = _padded(fp8_data, *ScalingFormat(MX).buffer_shapes(rows, columns)[0])
    return QuantizedTensor(data, swizzle(scale), (rows, columns), MX)


def operand(
    fp8_data: Tensor, scale: Tensor, transposed: bool = False, depends_on: Tensor | None = None
) -> QuantizedTensor:
    """A matrix or its transpose, in the GEMM's layout. `depends_on` is as for `repack`.

    The transpose of a matrix with row scales has scales of 1. Its own lie along the contracted axis, so the caller
    multiplies the other operand by them. That of an MXFP8 matrix is quantized again, in blocks along its own rows.
    """
    if is_mx(scale):
        return _mx_operand(fp8_data, scale, transposed, depends_on)
    if not has_row_scales(fp8_data, scale):
        return repack(fp8_data, scale, transposed, depends_on)
    unscaled = repack(fp8_data, scale.new_ones(tile_grid(fp8_data.shape)), transposed, depends_on)
    if transposed:
        return unscaled
    (rows, columns), padded = fp8_data.shape, unscaled._data
    scale = F.pad(scale.t(), (0, padded.shape[0] - rows), value=1.0)
    k_blocks = ceil_div(columns, BLOCK)
    return QuantizedTensor(padded, scale.expand(k_blocks, -1).contiguous(), (rows, columns), SUBCHANNEL)


def quantize_matrices(weight: Tensor, quantizer: Quantizer, transposed: bool = False) -> tuple[Tensor, Tensor]:
    """The unpadded values and scales of a matrix, or of each matrix of a grouped weight in turn.

    `quantizer` has tiles or is MXFP8's, and `transposed` is as for `mx_grid`.
    """
    if (mx := quantizer.block == MX) and transposed:
        data, scale = quantize_matrices(weight.mT, quantizer)
        return data.mT, scale.mT
    scales_of = mx_exponents if mx else lambda quantized: quantized.scale
    if weight.ndim == 2:
        quantized = quantizer.quantize(weight)
        return quantized.data.clone(), scales_of(quantized)  # The copy leaves the padding behind.
    data = weight.new_empty(weight.shape, dtype=quantizer.dtype)
    grid = mx_grid(weight.shape) if mx else tile_grid(weight.shape)
    scale = weight.new_empty(grid, dtype=ScalingFormat(quantizer.block).scale_dtype)
    for index, matrix in enumerate(() if weight.is_meta else weight.detach()):
        quantized = quantizer.quantize(matrix)
        data[index], scale[index] = quantized.data, scales_of(quantized)
    return data, scale
