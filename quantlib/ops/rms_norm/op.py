"""`torch.ops.quantlib.rms_norm` and its kin: the reference for CPU tensors, the Triton kernels for all others.

They take matrices that are not empty and at most `WIDEST` wide, on a device that has FP8.
"""

from typing import Any

import torch
from torch import Tensor

from quantlib.custom_ops import direct_op, empty_buffers
from quantlib.formats import BLOCK, Layout, ceil_div, dtype_name, format_named, next_power_of_2
from quantlib.launch import allocate, contiguous, launch
from quantlib.ops.rms_norm import reference
from quantlib.quantize.op import layout_of
from quantlib.quantize.quantizer import Quantizer
from quantlib.quantize.source import HOPPER_TILE, Source
from quantlib.target import target_of
from quantlib.tensor import QuantizedTensor
from quantlib.tuning import Config, config_for

WIDEST = 8192  # A row is held in registers.
_TILE_VALUES, _WARP_VALUES = 4096, 512
_BACKWARD_WARPS = 16  # on each SM
_SUM_ROWS, _SUM_COLUMNS = 256, 16


def _tiling(width: int) -> tuple[Config, tuple[int, int, int]]:
    """The config, and the kernels' `WIDTH`, `ROWS` and `SPAN`."""
    span = max(next_power_of_2(width), BLOCK)
    rows = max(_TILE_VALUES // span, 1)
    return Config(warps=rows * span // _WARP_VALUES), (width, rows, span)


def column_sums(partial_sums: Tensor, dtype: torch.dtype) -> Tensor:
    """A row of the sums of a float32 matrix that a kernel has written."""
    from quantlib.ops.rms_norm.kernels import column_sums_kernel  # Triton may be absent.

    (rows, width), (out,) = partial_sums.shape, allocate([((1, partial_sums.shape[1]), dtype)], partial_sums.device)
    scalars = rows, width, _SUM_ROWS, _SUM_COLUMNS
    launch(column_sums_kernel, ceil_div(width, _SUM_COLUMNS), Config(warps=8), (partial_sums, out), scalars)
    return out


def _forward_layout(x: Tensor, dtype: torch.dtype | None) -> Layout:
    return [((x.shape[0], 1), torch.float32), *([] if dtype is None else [((x.shape[0], x.shape[1]), dtype)])]


def _launch_forward(
    tensors: tuple[Any, ...],
    results: list[Any],
    eps: float,
    offset: float,
    rounding: tuple[Any, ...] = ("", True, False),
) -> None:
    """`results` are the kernel's four, or None for each that is not wanted."""
    from quantlib.ops.rms_norm.kernels import rms_norm_kernel

    (rows, width), data = tensors[0].shape, results[2]
    config, sizes = _tiling(width)
    programs = ceil_div(rows if data is None else len(data), sizes[1])
    launch(rms_norm_kernel, programs, config, (*contiguous(*tensors), *results), (rows, eps, offset, *rounding, *sizes))


def _forward(
    x: Tensor, weight: Any, residual: Any, eps: float, offset: float, dtype: torch.dtype | None
) -> list[Tensor]:
    if target_of(x.device).vendor == "cpu":
        return reference.forward(x, weight, residual, eps, offset, dtype)
    results = allocate(_forward_layout(x, dtype), x.device)
    _launch_forward((x, weight, residual), [*results, None, None, None][:4], eps, offset)
    return results


def _operand_layout(x: Tensor, dtype: torch.dtype, name: str, unquantized: bool) -> Layout:
    return [*_forward_layout(x, dtype if unquantized else None), *layout_of(x.shape, name, None)]


def _operand(
    x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype, name: str, unquantized: bool
) -> list[Tensor]:
    if (target := target_of(x.device)).vendor == "cpu" or not format_named(name).is_blockwise_by_row:
        results = _forward(x, weight, None, eps, offset, dtype if unquantized else None)
        return results + _quantize(x, results[0], weight, offset, dtype, name, None)
    results = allocate(_operand_layout(x, dtype, name, unquantized), x.device)
    rounding = dtype_name(dtype), format_named(name).pow2, target.casts_via_fp16
    outputs = [results[0], results[1] if unquantized else None, *results[-2:]]
    _launch_forward((x, weight, None), outputs, eps, offset, rounding)
    return results


def _quantize(x: Tensor, rstd: Tensor, weight: Tensor, offset: float, dtype: torch.dtype, *names: Any) -> list[Tensor]:
    if (target := target_of(x.device)).vendor == "cpu":
        return reference.quantized(x, rstd, weight, offset, dtype, *names)
    from quantlib.ops.rms_norm.kernels import rms_norm_quantize_kernel

    scaling, buffers = format_named(names[0] or names[1]), allocate(layout_of(x.shape, *names), x.device)
    source = Source(x.shape[0], x.shape[1], (x.shape[1], 1), tuple(name and scaling for name in names), False)
    tensors = *contiguous(x, rstd, weight), *source.outputs(buffers)
    scalars = *source.sizes[:2], offset, dtype_name(dtype)
    if source.suits_hopper(target, x.dtype, dtype):
        from quantlib.ops.rms_norm.hopper_kernel import hopper_norm_quantize_kernel

        launch(hopper_norm_quantize_kernel, source.tiles, HOPPER_TILE, tensors, (*scalars, scaling.sharing))
    else:
        config = config_for("rms_norm_quantize", target)
        flags = source.sizes[-1], config.interleave, scaling.sharing, scaling.pow2, target.casts_via_fp16
        launch(rms_norm_quantize_kernel, source.tiles, config, tensors, (*scalars, *flags))
    return buffers


def _backward(
    grad: Tensor, x: Tensor, rstd: Tensor, weight: Tensor, residual_grad: Tensor | None, offset: float, trains: bool
) -> list[Tensor]:
    if (target := target_of(x.device)).vendor == "cpu":
        return reference.backward(grad, x, rstd, weight, residual_grad, offset, trains)
    from quantlib.ops.rms_norm.kernels import rms_norm_backward_kernel

    (rows, width), (config, sizes) = x.shape, _tiling(x.shape[1])
    programs = min(ceil_div(rows, sizes[1]), target.sms * max(_BACKWARD_WARPS // config.warps, 1))
    x_grad, *sums = allocate([((rows, width), x.dtype), *[((programs, width), torch.float32)] * trains], x.device)
    tensors = *contiguous(grad, x, rstd, weight, residual_grad), x_grad, sums[0] if trains else None
    launch(rms_norm_backward_kernel, programs, config, tensors, (rows, offset, *sizes))
    return [x_grad, column_sums(sums[0], weight.dtype)] if trains else [x_grad]


_forward_op = direct_op(
    "rms_norm(Tensor x, Tensor? weight, Tensor? residual, float eps, float offset, ScalarType? dtype) -> Tensor[]",
    _forward,
    lambda x, *rest: empty_buffers(x, _forward_layout(x, rest[-1])),
)
_operand_op = direct_op(
    "rms_norm_operand(Tensor x, Tensor weight, float eps, float offset, ScalarType dtype, str scheme, "
    "bool unquantized) -> Tensor[]",
    _operand,
    lambda x, *rest: empty_buffers(x, _operand_layout(x, *rest[-3:])),
)
_quantize_op = direct_op(
    "rms_norm_quantize(Tensor x, Tensor rstd, Tensor weight, float offset, ScalarType dtype, str? plain, "
    "str? transposed) -> Tensor[]",
    _quantize,
    lambda x, *rest: empty_buffers(x, layout_of(x.shape, *rest[-2:])),
)
# The gradient of `x`, with the residual's added; and if the weight `trains`, its own as a row.
rms_norm_backward = direct_op(
    "rms_norm_backward(Tensor grad, Tensor x, Tensor rstd, Tensor weight, Tensor? residual_grad, float offset, "
    "bool trains) -> Tensor[]",
    _backward,
    lambda grad, x, rstd, weight, *rest: [x.new_empty(x.shape), *[weight.new_empty(1, x.shape[1])] * rest[-1]],
)


def rms_norm(x: Tensor, weight: Tensor | None, residual: Tensor | None, eps: float, offset: float) -> list[Tensor]:
    """The column `rstd`; and given a weight and a residual, the residual plus the norm."""
    dtype = None if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return _forward_op(x, weight, residual, eps, offset, dtype)


def rms_normed(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> list[Tensor]:
    """The column `rstd`, and the norm in `dtype`."""
    return _forward_op(x, weight, None, eps, offset, dtype)


def rms_norm_operand(
    x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype, quantizer: Quantizer, unquantized: bool
) -> tuple[Tensor, QuantizedTensor, Tensor | None]:
    """The column `rstd`; the norm, rounded to `dtype` and quantized; and if asked for, the same `unquantized`."""
    rstd, *normed, data, scale = _operand_op(x, weight, eps, offset, dtype, quantizer._scheme, unquantized)
    return rstd, quantizer._wrap(data, scale, tuple(x.shape)), normed[0] if normed else None


def rms_norm_columnwise(
    x: Tensor, rstd: Tensor, weight: Tensor, offset: float, dtype: torch.dtype, quantizer: Quantizer
) -> QuantizedTensor:
    """The transposed norm, rounded to `dtype` and then quantized with blockwise scales."""
    data, scale = _quantize_op(x, rstd, weight, offset, dtype, None, quantizer._scheme)
    return quantizer._wrap(data, scale, (x.shape[1], x.shape[0]))
