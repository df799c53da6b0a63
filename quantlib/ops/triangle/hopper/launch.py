"""The triangle update's "hopper" backend. Forward is in `streaming.py`.

Up to a width of 128, backward is three launches that each read and write their tensors once. A wider layer's is the
"triton" backend's, with a kernel of this one for the gates.
"""

from typing import Any

import torch
from torch import Tensor

from quantlib.launch import descriptor, launch
from quantlib.ops.triangle.hopper.schedule import PAIRS, PIECE
from quantlib.ops.triangle.hopper.streaming import (
    finish,
    finish_into,
    gate_grads,
    is_narrow,
    keeps_raw,
    padded_width,
    pairs,
    planes,
    project,
    tile_count,
)
from quantlib.ops.triangle.layout import Folded, Input, SavedO, TrianglePlan
from quantlib.ops.triangle.triton import launch as triton_backend
from quantlib.target import Target, gluon_unsupported_reason
from quantlib.tuning import Config

__all__ = [
    "empty_sums", "finish", "finish_backward", "finish_into", "padded_width", "project", "project_backward",
    "unsupported_reason",
]  # fmt: skip

WIDEST = 384

_CONFIG = Config(warps=4)
_WIDE = triton_backend.Stage(gate_grads, padded_width)


def unsupported_reason(plan: TrianglePlan, target: Target) -> str | None:
    if reason := gluon_unsupported_reason(target):
        return reason
    if plan.dtype == torch.float32:
        return "needs bfloat16 or float16, or autocast"
    if max(plan.dim, plan.hidden) > WIDEST or plan.dim % 8:
        return f"needs widths up to {WIDEST} and a dim that is a multiple of 8, not {plan.dim} and {plan.hidden}"
    return None


def _blocks(plan: TrianglePlan, target: Target) -> int:
    return min(tile_count(plan), target.sms)


def empty_sums(folded: Folded, plan: TrianglePlan, target: Target) -> Folded:
    """If narrow, a part for each block. Rounding one to bfloat16 loses no more than rounding the whole sum would."""
    if not is_narrow(plan):
        return Folded(*(folded.biases.new_zeros((1, *tensor.shape)) for tensor in folded))
    blocks, dtype = _blocks(plan, target), plan.dtype if plan.dtype == torch.bfloat16 else torch.float32
    matrices, biases = folded
    return Folded(matrices.new_empty((blocks, *matrices.shape), dtype=dtype), biases.new_empty((blocks, *biases.shape)))


def _launch(
    kernel: Any,
    folded: Folded,
    descriptors: tuple[Any, ...],
    tensors: tuple[Tensor | None, ...],
    scalars: tuple[int | float, ...],
    plan: TrianglePlan,
    target: Target,
) -> None:
    descriptors = descriptor(folded.matrices, PIECE, PIECE), *descriptors
    scalars = tile_count(plan), plan.side, *scalars
    launch(kernel, _blocks(plan, target), _CONFIG, (folded.biases, *tensors), scalars, descriptors)


def _sums(sums: Folded | None) -> tuple[Tensor | None, ...]:
    return (None, None) if sums is None else (sums.matrices, sums.biases)


def finish_backward(
    grad: Tensor, x: Input, o: SavedO, folded: Folded, sums: Folded | None, plan: TrianglePlan, target: Target
) -> tuple[Tensor, Tensor]:
    from quantlib.ops.triangle.hopper.backward import finish_backward_kernel  # Triton may be absent.

    if not is_narrow(plan):
        return triton_backend.finish_backward(grad, x, o, folded, sums, plan, target, _WIDE)
    o_grad, share = torch.empty_like(o.values), torch.empty_like(x.values)
    sources = pairs(grad), pairs(x.values), planes(o.values), descriptor(o.statistics[0], PAIRS)
    descriptors = (
        *sources,
        descriptor(o.statistics[1], PAIRS) if keeps_raw(plan) else None,
        planes(o_grad),
        pairs(share),
    )
    _launch(finish_backward_kernel, folded, descriptors, _sums(sums), (plan.hidden,), plan, target)
    return o_grad, share


def project_backward(
    half: int,
    grad: Tensor,
    x: Input,
    share: Tensor,
    folded: Folded,
    sums: Folded | None,
    plan: TrianglePlan,
    target: Target,
) -> Tensor:
    from quantlib.ops.triangle.hopper.backward import project_backward_kernel  # Triton may be absent.

    if not is_narrow(plan):
        return triton_backend.project_backward(half, grad, x, share, folded, sums, plan, target, _WIDE)
    out = share.new_empty(plan.shape, dtype=plan.input_dtype) if half else share
    vectors = descriptor(x.rstd, PAIRS), descriptor(x.mask, PAIRS)
    descriptors = planes(grad), pairs(x.values), pairs(share), *vectors, pairs(out)
    _launch(project_backward_kernel, folded, descriptors, _sums(sums), (plan.dim, half), plan, target)
    return out
