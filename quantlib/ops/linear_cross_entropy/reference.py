"""The head's stages in plain PyTorch: the specification of the kernels. Float64 is safe from autocast and TF32."""

import torch
from torch import Tensor

from quantlib.matmul.problem import DynamicBounds
from quantlib.ops.cross_entropy.reference import loss_and_gradient
from quantlib.ops.linear_cross_entropy.stages import (
    Chunk,
    ExactRows,
    HighPrecisionGradient,
    Needs,
    Scores,
    SplitGradient,
)
from quantlib.quantize.quantizer import BlockQuantizer, SubchannelQuantizer
from quantlib.target import Target
from quantlib.tensor import QuantizedTensor


def bytes_per_logit(itemsize: int) -> float:
    return 40


def gather(source: Tensor, index: Tensor, center: Tensor | None, target: Target) -> Tensor:
    rows = source[index] if center is None else (source[index] - center).to(source.dtype)
    return rows.masked_fill_(index[:, None] < 0, 0)


def scatter(out: Tensor, chunk: Chunk, result: Tensor, exact: ExactRows | None, target: Target) -> None:
    labels = chunk.info.target
    if exact is not None:
        labels = chunk.labels(len(exact.weight), 0)
        result = result if exact.unit is None else result * exact.unit[:, None]
        result = result + torch.outer(exact.sums, exact.offset) + exact.own[:, None] * exact.weight[labels]
    out[chunk.tokens] = result.masked_fill(labels[:, None] < 0, 0)[: len(chunk.tokens)].to(out.dtype)


def score(chunk: Chunk, weight: Tensor, bias: Tensor | None, needs: Needs, fp8: bool, target: Target) -> Scores:
    logits = chunk.hidden.double() @ weight.double().t()
    if bias is not None:
        logits += bias
    losses, grad = loss_and_gradient(logits, chunk.info, any(needs), chunk.shard)
    if grad is None:
        return Scores(losses, None, None)
    bias_grad = grad.sum(0) if needs.bias else None
    if not fp8:
        unit = grad.abs().max().clamp(min=1e-30) / 2**15 if weight.dtype == torch.float16 else None
        return Scores(
            losses, HighPrecisionGradient((grad if unit is None else grad / unit).to(weight.dtype), unit), bias_grad
        )
    labels = chunk.labels(len(weight), -1)[:, None]
    own = grad.gather(1, labels.clamp(min=0)).where(labels >= 0, 0)
    grad.scatter_add_(1, labels.clamp(min=0), -own)
    rest, rest_t = SubchannelQuantizer().quantize_with_transpose(grad.bfloat16())
    return Scores(losses, SplitGradient(own[:, 0], rest, rest_t, grad.sum(1), grad.sum(0)), bias_grad)


def gemm(
    a: Tensor, b: Tensor, unit: Tensor | None, out: Tensor, accumulate: bool, bounds: DynamicBounds, target: Target
) -> None:
    result = a.double() @ b.double()
    if unit is not None:
        result *= unit
    out.copy_(result + out if accumulate else result)


def quantize_centered(weight: Tensor, center: Tensor, target: Target) -> QuantizedTensor:
    return BlockQuantizer().quantize((weight - center).t())


def add_exact_terms(
    out: Tensor, sums: Tensor, center: Tensor, own: Tensor, hidden: Tensor, labels: Tensor, target: Target
) -> None:
    kept = labels >= 0
    labelled = torch.isin(torch.arange(len(out), device=out.device), labels)
    total = out + torch.outer(sums.double().where(labelled, 0), center.double())
    out.copy_(total.index_add_(0, labels[kept], own[kept, None] * hidden[kept].double()))
