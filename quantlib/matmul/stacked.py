"""`torch.ops.quantlib.gemm_stacked`: a GEMM by two or three quantized weights, in one launch if the rows are few."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from quantlib.custom_ops import direct_op
from quantlib.formats import SUBCHANNEL, TILE
from quantlib.launch import count_gemm
from quantlib.matmul.backends.triton import small_m
from quantlib.matmul.dispatch import select
from quantlib.matmul.epilogues import bias_epilogue
from quantlib.matmul.op import dispatch_and_run
from quantlib.matmul.problem import describe
from quantlib.target import target_of
from quantlib.tensor import QuantizedTensor, from_buffers


def _run(data: list[Tensor], scales: list[Tensor], bias: Tensor | None, m: int, k: int, dtype: torch.dtype) -> Tensor:
    a, epilogue = from_buffers(data[0], scales[0], (m, k), SUBCHANNEL), bias_epilogue(bias)
    target = target_of(a.device)
    weights = [from_buffers(own, scale, (len(own), k), TILE) for own, scale in zip(data[1:], scales[1:], strict=True)]
    problems, heights = [describe(a, b, epilogue, dtype) for b in weights], [len(own) for own in data[1:]]
    if all(small_m.takes(problem) and select(problem, a.device, None) == "triton" for problem in problems):
        count_gemm("triton")
        return small_m.run(problems[0]._replace(n=sum(heights)), a, weights, epilogue, target)
    biases = [None] * len(weights) if bias is None else bias.split(heights)
    pairs = zip(weights, biases, strict=True)
    return torch.cat([dispatch_and_run(a, b, bias_epilogue(own), dtype, None) for b, own in pairs], 1)


_op = direct_op(
    "gemm_stacked(Tensor[] data, Tensor[] scales, Tensor? bias, SymInt m, SymInt k, ScalarType dtype) -> Tensor",
    _run,
    lambda data, scales, bias, m, k, dtype: data[0].new_empty((m, sum(own.shape[0] for own in data[1:])), dtype=dtype),
)


@register_flop_formula(torch.ops.quantlib.gemm_stacked)
def _flops(data: Any, scales: Any, bias: Any, m: int, k: int, *_: Any, **__: Any) -> int:
    return 2 * m * sum(shape[0] for shape in data[1:]) * k


def gemm_stacked(
    a: QuantizedTensor, weights: Sequence[QuantizedTensor], bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`a @ cat(weights).T + bias`, for 1x128 by 128x128 scales. Each weight's height is a multiple of 128."""
    operands = a, *weights
    return _op([q._data for q in operands], [q._scale for q in operands], bias, *a.shape, dtype)
