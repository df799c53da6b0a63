"""RMSNorm of a matrix's rows in plain PyTorch: computed in float32, and rounded once.

The result is `x * rstd * (weight + offset)`, where `rstd` is a column of `1 / sqrt(mean(x^2) + eps)`.
"""

import torch
from torch import Tensor

from quantlib.quantize.op import reference_buffers


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()


def normalized(x: Tensor, rstd: Tensor, weight: Tensor, offset: float) -> Tensor:
    return x.float() * rstd * (weight.float() + offset)


def gradients(grad: Tensor, x: Tensor, rstd: Tensor, weight: Tensor, offset: float) -> tuple[Tensor, Tensor]:
    """The float32 gradients of `x` and of the weight."""
    unit, scaled = x.float() * rstd, grad.float() * (weight.float() + offset)
    return rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True)), (grad * unit).flatten(0, -2).sum(0)


@torch.no_grad()
def forward(
    x: Tensor, weight: Tensor | None, residual: Tensor | None, eps: float, offset: float, dtype: torch.dtype | None
) -> list[Tensor]:
    rstd = inverse_rms(x, eps)
    if weight is None or dtype is None:
        return [rstd]
    normed = normalized(x, rstd, weight, offset)
    return [rstd, (normed if residual is None else residual + normed).to(dtype)]


@torch.no_grad()
def quantized(
    x: Tensor, rstd: Tensor, weight: Tensor, offset: float, dtype: torch.dtype, *formats: str | None
) -> list[Tensor]:
    return reference_buffers(normalized(x, rstd, weight, offset).to(dtype), *formats)


@torch.no_grad()
def backward(
    grad: Tensor, x: Tensor, rstd: Tensor, weight: Tensor, residual_grad: Tensor | None, offset: float, trains: bool
) -> list[Tensor]:
    x_grad, weight_grad = gradients(grad, x, rstd, weight, offset)
    x_grad = (x_grad if residual_grad is None else x_grad + residual_grad).to(x.dtype)
    return [x_grad, weight_grad[None].to(weight.dtype)] if trains else [x_grad]
