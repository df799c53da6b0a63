"""`torch.ops.quantlib.rotary` and `rotary_backward`: the reference for CPU tensors, the Triton kernels for all others.

`reference.py` gives the shapes. The inputs' rows may lie any distance apart. Both norms have a weight of one dtype, or
neither has one and there is no norm.
"""

from typing import Any

import torch
from torch import Tensor

from quantlib.custom_ops import direct_op, empty_buffers
from quantlib.formats import Layout, next_power_of_2
from quantlib.launch import allocate, contiguous, launch
from quantlib.ops.rms_norm.op import column_sums
from quantlib.ops.rotary import reference
from quantlib.target import target_of
from quantlib.tuning import Config

WIDEST_HEAD = 1024
_CONFIG, _TILE_VALUES = Config(warps=4), 1024
_BACKWARD_PROGRAMS = 5  # on each SM


def _constants(q: Tensor, k: Tensor, cos: Tensor, width: int) -> tuple[int, ...]:
    span = next_power_of_2(width)
    return q.shape[1] // width, k.shape[1] // width, width, cos.shape[1], _TILE_VALUES // span, span


def _with_contiguous_rows(*matrices: Tensor | None) -> list[Any]:
    return [matrix if matrix is None or matrix.stride(1) == 1 else matrix.contiguous() for matrix in matrices]


def _forward_layout(*parts: Tensor | None) -> Layout:
    return [((part.shape[0], part.shape[1]), part.dtype) for part in parts if part is not None]


def _forward(q: Tensor, k: Tensor, v: Tensor | None, cos: Tensor, sin: Tensor, *rest: Any) -> list[Tensor]:
    *weights, width, eps, offset = rest
    if target_of(q.device).vendor == "cpu":
        return reference.forward((q, k, v), cos, sin, weights, width, eps, offset)
    from quantlib.ops.rotary.kernels import rotary_kernel  # Triton may be absent.

    parts, results = _with_contiguous_rows(q, k, v), allocate(_forward_layout(q, k, v), q.device)
    pitches = [0 if part is None else part.stride(0) for part in parts]
    scalars = *pitches, len(cos), eps, offset, *_constants(q, k, cos, width)
    launch(rotary_kernel, len(q), _CONFIG, (*parts, *contiguous(cos, sin, *weights), *[*results, None][:3]), scalars)
    return results


def _backward_layout(q_grad: Tensor, k_grad: Tensor) -> Layout:
    return [((q_grad.shape[0], q_grad.shape[1] + 2 * k_grad.shape[1]), q_grad.dtype)]


def _backward(q_grad: Tensor, k_grad: Tensor, v_grad: Tensor, *rest: Any) -> list[Tensor]:
    (q, k, cos, sin, *weights, width, eps, offset), target = rest, target_of(q_grad.device)
    if target.vendor == "cpu":
        return reference.backward((q_grad, k_grad, v_grad), (q, k), cos, sin, weights, width, eps, offset)
    from quantlib.ops.rotary.kernels import rotary_backward_kernel

    tokens, parts, normed = len(q_grad), _with_contiguous_rows(q, k), weights[0] is not None
    programs = min(tokens, _BACKWARD_PROGRAMS * target.sms) if normed else tokens
    layout = [*_backward_layout(q_grad, k_grad), *[((programs, 2 * width), torch.float32)] * normed]
    out, sums = [*allocate(layout, q_grad.device), None][:2]
    tensors = *contiguous(q_grad, k_grad, v_grad), *parts, *contiguous(cos, sin, *weights), out, sums
    pitches = [part.stride(0) if normed else 0 for part in parts]
    scalars = *pitches, tokens, len(cos), eps, offset, *_constants(q_grad, k_grad, cos, width)
    launch(rotary_backward_kernel, programs, _CONFIG, tensors, scalars)
    return [out] if sums is None else [out, column_sums(sums, weights[0].dtype)]  # type: ignore[list-item]


def _backward_fake(q_grad: Tensor, k_grad: Tensor, *rest: Any) -> list[Tensor]:
    *_, weight, width, _, _ = rest
    weight_grads = [] if weight is None else [weight.new_empty(1, 2 * width)]
    return empty_buffers(q_grad, _backward_layout(q_grad, k_grad)) + weight_grads


_SHARED = "Tensor cos, Tensor sin, Tensor? q_weight, Tensor? k_weight, int width, float eps, float offset"
# The queries and keys, and a copy of any values, each contiguous.
rotary = direct_op(
    f"rotary(Tensor q, Tensor k, Tensor? v, {_SHARED}) -> Tensor[]",
    _forward,
    lambda q, k, v, *_: empty_buffers(q, _forward_layout(q, k, v)),
)
# The gradients of `q`, `k` and `v` side by side. With norms, which alone read `q` and `k`, also a row of the weights'.
rotary_backward = direct_op(
    f"rotary_backward(Tensor q_grad, Tensor k_grad, Tensor v_grad, Tensor? q, Tensor? k, {_SHARED}) -> Tensor[]",
    _backward,
    _backward_fake,
)
