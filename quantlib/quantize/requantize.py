"""Rows that another rank has quantized with 1x128 powers of two: dequantized, or requantized columnwise.

bfloat16 holds them exactly. Quantizing them again only moves exponents, so each value is rounded once, unless it is
subnormal in one of its two blocks.
"""

import torch
from torch import Tensor

from quantlib.custom_ops import direct_op
from quantlib.formats import BLOCK, SUBCHANNEL, TILE, ceil_div, format_named
from quantlib.launch import allocate, launch
from quantlib.quantize.op import layout_of
from quantlib.quantize.quantizer import Quantizer
from quantlib.target import target_of
from quantlib.tensor import QuantizedTensor
from quantlib.tuning import Config, config_for

_DEQUANTIZE = Config(warps=4, tile_m=32)


def stays_exact(sent: object, again: object) -> bool:
    """Whether rows that are `sent` in this format may be quantized `again` in that format, if it is not None."""
    if not isinstance(sent, Quantizer) or sent.block != SUBCHANNEL:
        return False
    if again is None:
        return True
    blockwise = isinstance(again, Quantizer) and again.block in (SUBCHANNEL, TILE)
    return blockwise and sent.pow2 and again.pow2 and again.dtype == sent.dtype  # type: ignore[attr-defined]


def requantize_columnwise(rows: QuantizedTensor, order: Tensor, quantizer: Quantizer) -> QuantizedTensor:
    """`quantizer.quantize(rows[order].T)`, for a quantizer that `stays_exact`."""
    target, shape = target_of(rows.device), (len(order), rows.shape[1])
    if target.vendor == "cpu":
        return quantizer.quantize(rows.dequantize(torch.bfloat16)[order].t())
    from quantlib.quantize.requantize_kernel import transpose_kernel  # Triton may be absent.

    data, scale = allocate(layout_of(torch.Size(shape), None, quantizer._scheme), rows.device)
    config, programs = config_for("gather", target), ceil_div(shape[0], BLOCK) * ceil_div(shape[1], BLOCK)
    sharing = format_named(quantizer._scheme).sharing
    scalars = *shape, rows._scale.shape[1], config.interleave, sharing, target.casts_via_fp16
    launch(transpose_kernel, programs, config, (rows._data, rows._scale, order, data, scale), scalars)
    return quantizer._wrap(data, scale, shape[::-1])


def _dequantize_rows(data: Tensor, scale: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    if target_of(data.device).vendor == "cpu":
        values = data.float().view(*scale.shape, BLOCK) * scale[:, :, None]
        return values.flatten(1)[:, :columns].to(dtype).contiguous()
    from quantlib.quantize.requantize_kernel import dequantize_rows_kernel

    (out,), programs = allocate([((len(data), columns), dtype)], data.device), ceil_div(len(data), _DEQUANTIZE.tile_m)
    scalars = len(data), columns, _DEQUANTIZE.tile_m
    launch(dequantize_rows_kernel, programs * scale.shape[1], _DEQUANTIZE, (data, scale, out), scalars)
    return out


# The values of contiguous rows that are padded to whole blocks, and whose scales are (rows, blocks).
dequantize_rows = direct_op(
    "widen(Tensor data, Tensor scale, SymInt columns, ScalarType dtype) -> Tensor",
    _dequantize_rows,
    lambda data, scale, columns, dtype: data.new_empty((data.shape[0], columns), dtype=dtype),
)
