"""The GEMM and its epilogues in plain PyTorch. It works in float64, which neither autocast nor TF32 touches."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.formats import BLOCK, round_up
from quantlib.matmul.epilogues import EpilogueArgs
from quantlib.matmul.problem import DynamicBounds, Problem, common_unsupported_reason
from quantlib.target import Target
from quantlib.tensor import QuantizedTensor


def unsupported_reason(problem: Problem, target: Target) -> str | None:
    if target.vendor not in ("cpu", "nvidia", "amd"):
        return f"does not run on {target.name}: move the operands to the CPU"
    return common_unsupported_reason(problem)


@torch.no_grad()
def run(
    problem: Problem,
    a: QuantizedTensor,
    b: QuantizedTensor,
    epilogue: EpilogueArgs,
    bounds: DynamicBounds,
    target: Target,
) -> Tensor:
    left = a.dequantize(torch.float64)
    right = b.dequantize(torch.float64).view(problem.batch, problem.n, problem.k)
    result = (left.view(problem.batch, problem.m, problem.k) @ right.mT).flatten(0, 1)
    if epilogue.bias is not None:
        rows = epilogue.aux_in if epilogue.kind in ("Outer", "Accumulate") else None
        result += epilogue.bias if rows is None else torch.outer(rows.double(), epilogue.bias.double())

    extra = result
    if epilogue.kind == "Gelu":
        result = F.gelu(result, approximate=epilogue.approximate)
    elif epilogue.aux_in is not None and epilogue.kind == "LowRank":
        result += epilogue.aux_in[: problem.m].double() @ epilogue.aux_in[problem.m :].double().t()
        result += 0 if epilogue.residual is None else epilogue.residual
    elif epilogue.aux_in is not None and epilogue.kind == "Residual":
        result += epilogue.aux_in
    elif epilogue.aux_in is not None and epilogue.kind == "DGelu":
        pre_activation = epilogue.aux_in.reshape(result.shape).double()
        result = torch.ops.aten.gelu_backward(result, pre_activation, approximate=epilogue.approximate)
        extra = result.sum(0)
    elif epilogue.kind == "BiasGrad":
        extra = left.sum(1)

    if epilogue.aux_out is not None:
        extra = extra.view(epilogue.aux_out.shape)
        if epilogue.kind == "Accumulate":
            return epilogue.aux_out.copy_(epilogue.aux_out + extra)
        epilogue.aux_out.copy_(extra)
    return result.to(problem.out_dtype)


def grouped_launcher(
    problem: Problem, a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None, out: Tensor, target: Target
) -> Callable[[Tensor], None]:
    return functools.partial(_run_grouped, problem, a, b, bias, out)


@torch.no_grad()
def _run_grouped(
    problem: Problem, a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None, out: Tensor, table: Tensor
) -> None:
    assert problem.grouping is not None
    (n, k), pitch, groups = problem[1:3], problem.grouping.pitch, table[:-1].tolist()
    left = a.dequantize(torch.float64)
    right = QuantizedTensor(b._data, b._scale, (b.shape[0], b._data.shape[1]), b._block).dequantize(torch.float64)
    if pitch is None:
        spans = (slice(block * BLOCK, block * BLOCK + length) for _, length, block, *_ in groups)
        out.copy_(torch.stack([left[:, span] @ right[:, span].t() for span in spans]))
        return
    out.zero_()
    for group, (*_, a_row, out_row, out_end, _) in enumerate(groups):
        row, column = group * pitch, 0 if pitch else group * round_up(k, BLOCK)
        result = left[a_row : a_row + out_end - out_row] @ right[row : row + n, column : column + k].t()
        out[out_row:out_end] = result if bias is None else result + bias[group]
