"""`torch.ops.quantlib.gated` and `gated_backward`: the reference for CPU tensors, the Triton kernels for all others.

Their inputs are GEMMs' results: matrices of one shape and dtype, on a device that has already quantized. Where `up` is
None, `gate` holds both side by side, each a multiple of 128 wide; its gradient then holds both too, and has no sums.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantlib.custom_ops import direct_op, empty_buffers
from quantlib.formats import BLOCK, Layout, ceil_div
from quantlib.launch import REMEMBERED_LAUNCHES, allocate, contiguous, launch
from quantlib.ops.glu import reference
from quantlib.ops.glu.reference import Wanted
from quantlib.quantize.op import layout_of
from quantlib.quantize.quantizer import Quantized, Quantizer, QuantizeSpec
from quantlib.target import Target, target_of
from quantlib.tensor import QuantizedTensor
from quantlib.tuning import Config

_SPAN, _FLAT = 1024, Config(warps=4)


def _parts(up: Tensor | None) -> int:
    return 2 if up is None else 1


def _half(shape: torch.Size, parts: int) -> torch.Size:
    return torch.Size((shape[0], shape[1] // parts))


def _inputs(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    return reference.halves(*contiguous(gate, up))


def _backward_layout(shape: torch.Size, parts: int, wanted: Wanted) -> Layout:
    sums = [((ceil_div(shape[0], BLOCK), shape[1]), torch.float32)] * (wanted.d_gate_sums + wanted.d_up_sums)
    return [
        *layout_of(shape, *wanted[:2]),
        *layout_of(shape, *wanted[2:4]),
        *layout_of(_half(shape, parts), None, wanted.product_t),
        *sums,
    ]


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _plan(
    shape: torch.Size, parts: int, dtype: torch.dtype, activation: str, wanted: str | Wanted, target: Target
) -> tuple[Layout, Callable[..., None]]:
    """The results' layout and their launcher. For forward, `wanted` names the result's format."""
    from quantlib.ops.glu import triton_kernel  # Triton may be absent.

    half = _half(shape, parts)
    if isinstance(wanted, str):
        return layout_of(half, wanted, None), triton_kernel.forward_launcher(half, parts, activation, wanted, target)
    fill = triton_kernel.backward_launcher(half, parts, dtype, activation, wanted, target)
    return _backward_layout(shape, parts, wanted), fill


def _forward(gate: Tensor, up: Tensor | None, activation: str, format_name: str) -> list[Tensor]:
    target = target_of(gate.device)
    if target.vendor == "cpu":
        return reference.forward(gate, up, activation, format_name)
    layout, fill = _plan(gate.shape, _parts(up), gate.dtype, activation, format_name, target)
    buffers = allocate(layout, gate.device)
    fill(*_inputs(gate, up), *buffers)
    return buffers


def _backward(grad: Tensor | None, gate: Tensor, up: Tensor | None, activation: str, *fields: Any) -> list[Tensor]:
    target, wanted = target_of(gate.device), Wanted(*fields)
    if target.vendor == "cpu":
        return reference.backward(grad, gate, up, activation, wanted)
    layout, fill = _plan(gate.shape, _parts(up), gate.dtype, activation, wanted, target)
    buffers = allocate(layout, gate.device)
    fill(*_inputs(gate, up), *contiguous(grad), *buffers)
    return buffers


def _forward_fake(gate: Tensor, up: Tensor | None, activation: str, format_name: str) -> list[Tensor]:
    return empty_buffers(gate, layout_of(_half(gate.shape, _parts(up)), format_name, None))


def _backward_fake(grad: Tensor | None, gate: Tensor, up: Tensor | None, activation: str, *fields: Any) -> list[Tensor]:
    return empty_buffers(gate, _backward_layout(gate.shape, _parts(up), Wanted(*fields)))


_forward_op = direct_op(
    "gated(Tensor gate, Tensor? up, str activation, str scheme) -> Tensor[]", _forward, _forward_fake
)
_backward_op = direct_op(
    "gated_backward(Tensor? grad, Tensor gate, Tensor? up, str activation, str? d_gate, str? d_gate_t, str? d_up, "
    "str? d_up_t, str? product_t, bool d_gate_sums, bool d_up_sums) -> Tensor[]",
    _backward,
    _backward_fake,
)


def gated(gate: Tensor, up: Tensor | None, activation: str, quantizer: Quantizer) -> QuantizedTensor:
    """`activation(gate) * up`, quantized."""
    data, scale = _forward_op(gate, up, activation, quantizer._scheme)
    return quantizer._wrap(data, scale, (gate.shape[0], gate.shape[1] // _parts(up)))


def gated_backward(
    grad: Tensor | None,
    gate: Tensor,
    up: Tensor | None,
    activation: str,
    of_gate: QuantizeSpec,
    of_up: QuantizeSpec,
    product_t: Quantizer | None,
) -> tuple[Quantized, Quantized, QuantizedTensor | None]:
    """The gradients of `gate` and `up`, and the transposed product again. `grad` is None if neither is requested."""
    of_product, (rows, columns) = QuantizeSpec(None, product_t), gate.shape
    names = *of_gate.format_names, *of_up.format_names, of_product.format_names[1]
    buffers = list(_backward_op(grad, gate, up, activation, *names, of_gate.sums, of_up.sums))
    d_gate, d_up = of_gate.take(buffers, rows, columns), of_up.take(buffers, rows, columns)
    hidden_t = of_product.take(buffers, rows, columns // _parts(up))[1]
    sums = [buffers.pop(0).sum(0) if spec.sums else None for spec in (of_gate, of_up)]
    return Quantized(d_gate[0], d_gate[1], sums[0]), Quantized(d_up[0], d_up[1], sums[1]), hidden_t


def _high_precision(gate: Tensor, up: Tensor, grad: Tensor | None, activation: str) -> list[Tensor]:
    if target_of(gate.device).vendor == "cpu":
        gradients = () if grad is None else reference.gradients(grad, gate, up, activation)
        return [reference.product(gate, up, activation), *gradients]
    from quantlib.ops.glu.triton_kernel import high_precision_kernel  # Triton may be absent.

    results = allocate([((gate.shape[0], gate.shape[1]), gate.dtype)] * (1 if grad is None else 3), gate.device)
    tensors = *_inputs(gate, up), *contiguous(grad), *[*results, None, None][:3]
    launch(high_precision_kernel, ceil_div(gate.numel(), _SPAN), _FLAT, tensors, (gate.numel(), activation, _SPAN))
    return results


# For consumers that take no FP8: the product; and given its gradient, those of `gate` and `up`.
gated_high_precision = direct_op(
    "gated_high_precision(Tensor gate, Tensor up, Tensor? grad, str activation) -> Tensor[]",
    _high_precision,
    lambda gate, up, grad, activation: [gate.new_empty(gate.shape) for _ in range(1 if grad is None else 3)],
)
