"""The kernels that write MXFP8: with its own scales, and with `BlockScaling`'s in its layout, as on Blackwell."""

from functools import partial

import torch
from torch import Tensor

from quantlib.cli.harness.workloads.base import (
    BY_1X32,
    BY_1X128,
    BY_128X128,
    FP8_TOLERANCE,
    LIGHT_TILE,
    SHARED,
    WITHOUT_MXFP8,
    Workload,
    dequantize_all,
    raw_buffers,
    varied_matrix,
    with_tiny_channels,
)
from quantlib.ops.glu.op import gated, gated_backward
from quantlib.ops.rms_norm.op import rms_norm_columnwise, rms_norm_operand
from quantlib.quantize.grouped.metadata import plan_groups
from quantlib.quantize.grouped.op import RowPermutation, gather
from quantlib.quantize.quantizer import QuantizeSpec, in_mx_layout, quantize_orientations
from quantlib.quantize.stacked import quantize_stacked
from quantlib.target import Target, switch_unsupported_reason, triton_unsupported_reason
from quantlib.tensor import QuantizedTensor

_ROWS, _TILES = in_mx_layout((BY_1X128, BY_128X128))
_, _SHARED = in_mx_layout((BY_1X128, SHARED))
# Each recipe's quantizers for what streams through a layer, and for the input that it saves.
_STREAMED_AND_SAVED = (BY_1X32, BY_1X32), (_ROWS, _SHARED)


def _matrices(count: int, rows: int, columns: int) -> list[Tensor]:
    return [with_tiny_channels(varied_matrix(rows, columns)) for _ in range(count)]


def _quantize(target: Target, x: Tensor) -> list[Tensor]:
    return raw_buffers([*BY_1X32.quantize_with_transpose(x), BY_1X32.quantize(x)])


def _quantize_in_layout(target: Target, x: Tensor) -> list[Tensor]:
    """The input, a gradient and a weight."""
    pairs = (_ROWS, _SHARED), (_ROWS, _ROWS), (_TILES, _TILES)
    return raw_buffers(result for pair in pairs for result in quantize_orientations(x, *pair))


def _layout_unsupported_reason(target: Target) -> str | None:
    return triton_unsupported_reason(target) or switch_unsupported_reason("mxfp8", target)


def _stacked(target: Target, *weights: Tensor) -> list[Tensor]:
    return raw_buffers(quantize_stacked(weights, own, flip) for own in (BY_1X32, _TILES) for flip in (False, True))


def _gated(target: Target, grad: Tensor, gate: Tensor, up: Tensor) -> list[Tensor]:
    results: list[QuantizedTensor | Tensor | None] = []
    for streamed, saved in _STREAMED_AND_SAVED:
        both = QuantizeSpec(streamed, streamed)
        of_gate, of_up, hidden_t = gated_backward(grad, gate, up, "silu", both, both, saved)
        results += gated(gate, up, "silu", streamed), *of_gate, *of_up, hidden_t
    return dequantize_all(results, gate.dtype)


def _norm(target: Target, x: Tensor, weights: Tensor) -> list[Tensor]:
    results: list[QuantizedTensor] = []
    for streamed, saved in _STREAMED_AND_SAVED:
        rstd, rowwise, _ = rms_norm_operand(x, weights[0], 1e-6, 0.0, x.dtype, streamed, False)
        results += rowwise, rms_norm_columnwise(x, rstd, weights[0], 0.0, x.dtype, saved)
    return dequantize_all(results, x.dtype)


def _routed_inputs(lengths: tuple[int, ...], columns: int) -> list[Tensor]:
    return [torch.tensor(lengths).cumsum(0), *_matrices(1, sum(lengths), columns), torch.randperm(sum(lengths))]


def _gather(target: Target, offsets: Tensor, x: Tensor, order: Tensor) -> list[Tensor]:
    metadata, permutation = plan_groups(offsets, len(x)), RowPermutation(order, 1)
    answers = (gather(x, metadata, streamed, saved, permutation) for streamed, saved in _STREAMED_AND_SAVED)
    return dequantize_all((result for answer in answers for result in answer), x.dtype)


_exact = partial(
    Workload,
    family="quantize",
    inputs=partial(_matrices, 1),
    checked=(203, 400),
    checks=("quantize_mx",),
    tolerance=0,
    way_around=WITHOUT_MXFP8,
)
_fused = partial(_exact, tolerance=FP8_TOLERANCE)

WORKLOADS = [
    _exact(
        name="quantize to MXFP8",
        call=_quantize,
        timed=(8192, 4096),
        tunes={"quantize_mx": LIGHT_TILE},
        checks=(),
        way_around="use BlockScaling",
    ),
    _exact(
        name="quantize in MXFP8's layout",
        call=_quantize_in_layout,
        unsupported_reason=_layout_unsupported_reason,
        way_around="set QUANTLIB_DISABLE=mxfp8",
    ),
    _exact(name="stacked weights, MXFP8", inputs=partial(_matrices, 3), call=_stacked, checked=(128, 400)),
    _fused(
        name="gated activation, MXFP8",
        family="gated",
        inputs=partial(_matrices, 3),
        call=_gated,
        checks=("gated", "gated_backward"),
    ),
    _fused(
        name="RMSNorm, MXFP8", family="block", inputs=partial(_matrices, 2), call=_norm, checks=("rms_norm_quantize",)
    ),
    _fused(
        name="grouped quantizer, MXFP8",
        family="grouped",
        inputs=_routed_inputs,
        call=_gather,
        checked=((0, 1, 129, 0, 258), 400),
    ),
]
