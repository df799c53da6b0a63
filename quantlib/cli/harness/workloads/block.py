"""The kernels of the fused halves of a decoder block."""

from functools import partial

import torch
from torch import Tensor

from quantlib.cli.harness.workloads.base import (
    BY_1X128,
    BY_128X128,
    FP8_TOLERANCE,
    HEAVY_TILE,
    LIGHT_TILE,
    SHARED,
    Workload,
    in_triton_and_gluon,
    raw_buffers,
    varied_matrix,
)
from quantlib.matmul.stacked import gemm_stacked
from quantlib.ops.glu.op import gated, gated_high_precision
from quantlib.ops.lora.op import stack_factors
from quantlib.ops.rms_norm.op import rms_norm, rms_norm_backward, rms_norm_columnwise, rms_norm_operand, rms_normed
from quantlib.ops.rotary.op import rotary, rotary_backward
from quantlib.quantize.packed import pack, unpack
from quantlib.quantize.stacked import quantize_stacked
from quantlib.target import Target

_HEAD = 128


def _inputs(rows: int, width: int) -> list[Tensor]:
    return [varied_matrix(rows, width) for _ in range(3)]


def _norm(target: Target, x: Tensor, grad: Tensor, other: Tensor) -> list[Tensor]:
    rstd, out = rms_norm(x, other[0], other, 1e-6, 1.0)
    alone = *rms_norm(x, None, None, 1e-6, 0.0), *rms_normed(x, other[0], 1e-6, 0.0, x.dtype)
    return [*alone, out, *rms_norm_backward(grad, x, rstd, other[0], other, 0.0, True)]


def _quantized_norm(target: Target, x: Tensor, _: Tensor, other: Tensor) -> list[Tensor]:
    (rstd,) = rms_norm(x, None, None, 1e-6, 0.0)
    return [rms_norm_columnwise(x, rstd, other[0], 0.0, x.dtype, SHARED).dequantize(x.dtype)]


def _strips(target: Target, x: Tensor, up: Tensor, grad: Tensor) -> list[Tensor]:
    operands = [
        BY_1X128.quantize(x),
        gated(x, up, "silu", BY_1X128),
        *gated_high_precision(x, up, grad, "silu", BY_1X128)[1],
    ]
    operands.append(rms_norm_operand(x, up[0], 1e-6, 0.0, x.dtype, BY_1X128, True)[1])
    return [operand.dequantize(x.dtype) for operand in operands if operand is not None]


def _decoding(target: Target, x: Tensor, *weights: Tensor) -> list[Tensor]:
    product = gemm_stacked(BY_1X128.quantize(x[:5]), [BY_128X128.quantize(w) for w in weights], None, x.dtype)
    return [product, stack_factors([x[:, :4], weights[0][:4].t()], x.dtype, [1.0, 0.5], 16)]


def _rotary(target: Target, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    tables, results = (q[:, :_HEAD].cos(), q[:, :_HEAD].sin()), []
    for weights, saved in (((None, None), (None, None)), ((k[0, :_HEAD], k[1, :_HEAD]), (q, k))):
        results += rotary(q, k, v if weights[0] is None else None, *tables, *weights, _HEAD, 1e-6, 0.0)
        results += rotary_backward(v, q, k, *saved, *tables, *weights, _HEAD, 1e-6, 0.0)
    return results


def _stacked(target: Target, *weights: Tensor) -> list[Tensor]:
    return raw_buffers(quantize_stacked(weights, BY_128X128, transposed) for transposed in (False, True))


def _packed(target: Target, x: Tensor, *_: Tensor) -> list[Tensor]:
    return [unpack(pack(x), x.shape[1], torch.bfloat16)]


_workload = partial(Workload, family="block", inputs=_inputs, way_around='pass convert fuse=("mlp", "qkv")')

WORKLOADS = [
    _workload(name="RMSNorm", call=_norm, checked=(203, 400), persistent=True),
    *in_triton_and_gluon(
        _workload(
            name="RMSNorm, quantized",
            call=_quantized_norm,
            checked=(203, 400),
            timed=(8192, 4096),
            tunes={"rms_norm_quantize": [*LIGHT_TILE, *HEAVY_TILE[2:]]},
            tolerance=FP8_TOLERANCE,
        )
    ),
    _workload(name="rows, quantized", call=_strips, checked=(37, 400), tolerance=FP8_TOLERANCE),
    _workload(name="stacked frozen weights and adapters", call=_decoding, checked=(128, 400), tolerance=FP8_TOLERANCE),
    _workload(name="rotary embedding", call=_rotary, checked=(37, 3 * _HEAD), persistent=True),
    *in_triton_and_gluon(
        _workload(name="stacked weights", call=_stacked, checked=(128, 400), checks=("quantize",), tolerance=0)
    ),
    _workload(
        name="packed activations", call=_packed, checked=(203, 400), tolerance=0, way_around="leave fp8_activations off"
    ),
]
