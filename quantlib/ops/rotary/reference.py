"""Each head's RMSNorm and the rotary embedding in plain PyTorch: computed in float32, and rounded once.

Queries, keys and values are matrices of (tokens, heads * head width). `cos` and `sin` are (positions, rotated width),
and repeat down the tokens. A head's first `rotated width` values turn, each with the one half that width away.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantlib.ops.rms_norm.reference import gradients, inverse_rms, normalized


def _turned(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    cos, sin = (table.float().repeat(len(x) // len(table), 1)[:, None] for table in (cos, sin))
    part, rest = x[..., : cos.shape[-1]].float(), x[..., cos.shape[-1] :].float()
    return torch.cat([part * cos - _turned(part * sin) if backward else part * cos + _turned(part) * sin, rest], -1)


@torch.no_grad()
def forward(
    parts: Sequence[Any], cos: Tensor, sin: Tensor, weights: Sequence[Any], width: int, eps: float, offset: float
) -> list[Tensor]:
    results = []
    for part, weight in zip(parts, weights, strict=False):
        heads = part.unflatten(1, (-1, width))
        heads = heads if weight is None else normalized(heads, inverse_rms(heads, eps), weight, offset)
        results.append(_rotate(heads, cos, sin, False).flatten(1).to(part.dtype))
    return results if parts[2] is None else [*results, parts[2].clone(memory_format=torch.contiguous_format)]


@torch.no_grad()
def backward(
    grads: Sequence[Tensor],
    parts: Sequence[Any],
    cos: Tensor,
    sin: Tensor,
    weights: Sequence[Any],
    width: int,
    eps: float,
    offset: float,
) -> list[Tensor]:
    results, weight_grads = [], []
    for grad, part, weight in zip(grads, parts, weights, strict=False):
        result = _rotate(grad.unflatten(1, (-1, width)), cos, sin, True)
        if weight is not None:
            heads = part.unflatten(1, (-1, width))
            result, weight_grad = gradients(result, heads, inverse_rms(heads, eps), weight, offset)
            weight_grads.append(weight_grad.to(weight.dtype))
        results.append(result.flatten(1).to(grad.dtype))
    return [torch.cat([*results, grads[2]], 1), *([torch.cat(weight_grads)[None]] if weight_grads else [])]
