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
from quantlib.formats import BLOCK, SUBCHANNEL, Layout, ceil_div, format_named
from quantlib.launch import REMEMBERED_LAUNCHES, allocate, contiguous, ensure_aligned
from quantlib.ops.glu import reference
from quantlib.ops.glu.reference import Wanted
from quantlib.quantize.op import layout_of
from quantlib.quantize.quantizer import Quantized, Quantizer, QuantizeSpec
from quantlib.target import Target, target_of
from quantlib.tensor import QuantizedTensor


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
        *[((ceil_div(shape[1] // parts, BLOCK), shape[0]), torch.float32)] * wanted.d_weights,
    ]


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _plan(
    shape: torch.Size,
    parts: int,
    dtype: torch.dtype,
    activation: str,
    wanted: str | Wanted,
    target: Target,
    weighted: bool = False,
) -> tuple[Layout, Callable[..., None]]:
    """The results' layout and launcher. For forward, `wanted` names the format. `weighted` is only for the cache."""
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
    if len(gate) < BLOCK and format_named(format_name).is_blockwise_by_row:
        from quantlib.ops.glu.triton_kernel import launch_strips  # Triton may be absent.

        buffers = allocate(layout_of(_half(gate.shape, _parts(up)), format_name, None), gate.device)
        launch_strips(
            (*_inputs(gate, up), *[None] * 4, *buffers, None, None), _parts(up), activation, format_name, target
        )
        return buffers
    layout, fill = _plan(gate.shape, _parts(up), gate.dtype, activation, format_name, target)
    buffers = allocate(layout, gate.device)
    fill(*_inputs(gate, up), *buffers)
    return buffers


def _backward(
    grad: Tensor | None, gate: Tensor, up: Tensor | None, weights: Tensor | None, activation: str, *fields: Any
) -> list[Tensor]:
    target, wanted = target_of(gate.device), Wanted(*fields)
    if target.vendor == "cpu":
        return reference.backward(grad, gate, up, activation, wanted, weights)
    layout, fill = _plan(gate.shape, _parts(up), gate.dtype, activation, wanted, target, weights is not None)
    buffers = allocate(layout, gate.device)
    # Hopper's kernel copies 16 bytes at a time.
    inputs: Any = [tensor if tensor is None else ensure_aligned(tensor) for tensor in contiguous(gate, up, grad)]
    fill(*reference.halves(*inputs[:2]), inputs[2], *contiguous(weights), *buffers)
    return buffers


def _forward_fake(gate: Tensor, up: Tensor | None, activation: str, format_name: str) -> list[Tensor]:
    return empty_buffers(gate, layout_of(_half(gate.shape, _parts(up)), format_name, None))


def _backward_fake(
    grad: Tensor | None, gate: Tensor, up: Tensor | None, weights: Tensor | None, activation: str, *fields: Any
) -> list[Tensor]:
    return empty_buffers(gate, _backward_layout(gate.shape, _parts(up), Wanted(*fields)))


_forward_op = direct_op(
    "gated(Tensor gate, Tensor? up, str activation, str scheme) -> Tensor[]", _forward, _forward_fake
)
_backward_op = direct_op(
    "gated_backward(Tensor? grad, Tensor gate, Tensor? up, Tensor? weights, str activation, str? d_gate, "
    "str? d_gate_t, str? d_up, str? d_up_t, str? product_t, bool d_gate_sums, bool d_up_sums, bool d_weights) "
    "-> Tensor[]",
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
    buffers = list(_backward_op(grad, gate, up, None, activation, *names, of_gate.sums, of_up.sums, False))
    d_gate, d_up = of_gate.take(buffers, rows, columns), of_up.take(buffers, rows, columns)
    hidden_t = of_product.take(buffers, rows, columns // _parts(up))[1]
    sums = [buffers.pop(0).sum(0) if spec.sums else None for spec in (of_gate, of_up)]
    return Quantized(d_gate[0], d_gate[1], sums[0]), Quantized(d_up[0], d_up[1], sums[1]), hidden_t


def weighted_gated_backward(
    grad: Tensor | None,
    gates: Tensor,
    weights: Tensor,
    activation: str,
    of_gates: QuantizeSpec,
    product_t: Quantizer | None,
    of_weights: bool,
) -> tuple[Quantized, QuantizedTensor | None, Tensor | None]:
    """`gated_backward` of `weights[:, None] * activation(gate) * up`.

    Its last result is the gradient of the float32 `weights`, in a row of terms for every 128 columns.
    """
    of_product, (rows, columns) = QuantizeSpec(None, product_t), gates.shape
    names = *of_gates.format_names, None, None, of_product.format_names[1]
    buffers = list(_backward_op(grad, gates, None, weights, activation, *names, False, False, of_weights))
    d_gates, hidden_t = of_gates.take(buffers, rows, columns), of_product.take(buffers, rows, columns // 2)[1]
    return Quantized(d_gates[0], d_gates[1], None), hidden_t, buffers[0] if of_weights else None


def _high_precision_layout(gate: Tensor, up: Tensor | None, grad: Tensor | None, name: str | None) -> Layout:
    half, gradients = _half(gate.shape, _parts(up)), [] if grad is None else [gate.shape] * (2 // _parts(up))
    quantized = [buffer for shape in gradients or [half] for buffer in layout_of(shape, name, None)]
    return [*[((shape[0], shape[1]), gate.dtype) for shape in (half, *gradients)], *quantized]


def _high_precision(gate: Tensor, up: Any, grad: Any, activation: str, name: str | None = None) -> list[Tensor]:
    if (target := target_of(gate.device)).vendor == "cpu":
        return reference.high_precision(gate, up, grad, activation, name)
    from quantlib.ops.glu.triton_kernel import launch_strips  # Triton may be absent.

    results, parts = allocate(_high_precision_layout(gate, up, grad, name), gate.device), _parts(up)
    count = 1 if grad is None else 1 + 2 // parts
    gradients = (None, None) if grad is None else reference.halves(results[1], None if up is None else results[2])
    buffers = (*results[count:][:2], *results[-2:]) if name else (None,) * 4
    launch_strips(
        (*_inputs(gate, up), *contiguous(grad), results[0], *gradients, *buffers), parts, activation, name, target
    )
    return results


_high_precision_op = direct_op(
    "gated_high_precision(Tensor gate, Tensor? up, Tensor? grad, str activation, str? scheme=None) -> Tensor[]",
    _high_precision,
    lambda gate, up, grad, activation, name=None: empty_buffers(gate, _high_precision_layout(gate, up, grad, name)),
)


def gated_high_precision(
    gate: Tensor, up: Tensor | None, grad: Tensor | None, activation: str, quantizer: Quantizer | None = None
) -> tuple[list[Tensor], list[QuantizedTensor | None]]:
    """For consumers that take no FP8: the product, and given its gradient, those of `gate` and `up`.

    And those gradients, or else the product, by `quantizer`; or None where that would take a pass of its own.
    """
    if quantizer is not None and (quantizer.block != SUBCHANNEL or quantizer._shared):
        quantizer = None
    found = list(_high_precision_op(gate, up, grad, activation, quantizer and quantizer._scheme))
    results = [found.pop(0) for _ in range(1 if grad is None else 1 + 2 // _parts(up))]
    shapes = [tuple(x.shape) for x in results[1:] or results]
    return results, [None if quantizer is None else quantizer._wrap(found.pop(0), found.pop(0), own) for own in shapes]
