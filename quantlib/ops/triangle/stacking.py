"""From a layer's own tensors to `Weights`, and back for their gradients.

A layer's *parameters* are the weight and the bias of each part: the input norm, one, two or four inner projections, the
output norm, `p_out` and `g_out`. Stacked, the inner ones give `p_in` and then `g_in`.
"""

from collections.abc import Sequence
from typing import Any

import torch

from quantlib.launch import contiguous
from quantlib.ops.triangle.layout import Weights
from quantlib.target import Target

_INNER = slice(2, -6)


def _regroup(tensors: Sequence[Any], parts: int) -> Sequence[Any]:
    """The same rows, in this many equal parts."""
    if len(tensors) == parts:
        return tensors
    if all(tensor is None for tensor in tensors):
        return [None] * parts
    if len(tensors) < parts:
        return [part for tensor in tensors for part in tensor.chunk(parts // len(tensors))]
    return torch.cat(list(tensors)).chunk(parts)  # One copy takes less host time than one for each part.


def restack(parameters: Sequence[Any], count: int) -> list[Any]:
    """The same as `count` parameters."""
    inner = parameters[_INNER]
    matrices, biases = (_regroup(inner[kind::2], (count - 8) // 2) for kind in range(2))
    return [*parameters[:2], *(t for part in zip(matrices, biases, strict=True) for t in part), *parameters[-6:]]


def stack(parameters: Sequence[Any]) -> Weights:
    return Weights(*restack(parameters, len(Weights._fields)))


def stack_for_kernels(parameters: Sequence[Any], target: Target) -> Weights:
    """`stack`, with each tensor contiguous. Four inner projections that are alike take one launch."""
    parameters = contiguous(*parameters)
    kinds = [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in parameters[_INNER]]
    if kinds != kinds[:2] * 4:
        return stack(parameters)
    from quantlib.ops.triangle.stack_kernel import stack_alike  # Triton may be absent.

    return Weights(*parameters[:2], *stack_alike(parameters[_INNER], target), *parameters[-6:])


def with_omitted(grads: Sequence[Any], weights: Sequence[Any]) -> list[Any]:
    """A gradient or None for each weight, from those of the weights that are not None, or from none at all."""
    remaining = list(grads)
    return [remaining.pop(0) if weight is not None and remaining else None for weight in weights]
