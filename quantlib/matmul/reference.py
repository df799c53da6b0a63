"""The GEMM and its epilogues in plain PyTorch. It works in float64, which neither autocast nor TF32 touches."""

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.matmul.epilogues import Fusion
from quantlib.matmul.problem import Extent, Problem, common_refusal
from quantlib.target import Target
from quantlib.tensor import QuantizedTensor


def refusal(problem: Problem, target: Target) -> str | None:
    if target.vendor not in ("cpu", "nvidia", "amd"):
        return f"does not run on {target.name}: move the operands to the CPU"
    return common_refusal(problem)


@torch.no_grad()
def run(
    problem: Problem, a: QuantizedTensor, b: QuantizedTensor, fusion: Fusion, extent: Extent, target: Target
) -> Tensor:
    left = a.dequantize(torch.float64)
    right = b.dequantize(torch.float64).view(problem.batch, problem.n, problem.k)
    result = (left.view(problem.batch, problem.m, problem.k) @ right.mT).flatten(0, 1)
    if fusion.bias is not None:
        result += fusion.bias

    extra = result
    if fusion.kind == "Gelu":
        result = F.gelu(result, approximate=fusion.approximate)
    elif fusion.read is not None and fusion.kind == "LowRank":
        result += fusion.read[: problem.m].double() @ fusion.read[problem.m :].double().t()
    elif fusion.read is not None:
        pre_activation = fusion.read.reshape(result.shape).double()
        result = torch.ops.aten.gelu_backward(result, pre_activation, approximate=fusion.approximate)
        extra = result.sum(0)
    elif fusion.kind == "BiasGrad":
        extra = left.sum(1)

    if fusion.written is not None:
        extra = extra.view(fusion.written.shape)
        if fusion.kind == "Accumulate":
            return fusion.written.copy_(fusion.written + extra)
        fusion.written.copy_(extra)
    return result.to(problem.out_dtype)
