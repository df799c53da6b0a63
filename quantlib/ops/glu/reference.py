"""`activation(gate) * up` and its gradients in plain PyTorch: computed in float32, rounded once, then quantized."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.formats import BLOCK, ceil_div
from quantlib.quantize.op import reference_buffers

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


class Wanted(NamedTuple):
    """The results of backward, in their order. A quantized one has its format's name, and is two buffers.

    The gradients of `gate` and `up` share a format in each orientation. Sums have a row for every 128 rows, and
    `d_weights`, the gradient of the rows' weights, one for every 128 columns.
    """

    d_gate: str | None = None
    d_gate_t: str | None = None
    d_up: str | None = None
    d_up_t: str | None = None
    product_t: str | None = None
    d_gate_sums: bool = False
    d_up_sums: bool = False
    d_weights: bool = False


def product(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return (ACTIVATIONS[activation](gate.float()) * up.float()).to(gate.dtype)


def gradients(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    through_up = grad.float() * up.float()
    if activation == "silu":
        d_gate = torch.ops.aten.silu_backward(through_up, gate.float())
    else:
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        d_gate = torch.ops.aten.gelu_backward(through_up, gate.float(), approximate=approximate)
    return d_gate.to(gate.dtype), product(gate, grad, activation)


def _block_sums(x: Tensor) -> Tensor:
    rows, columns = x.shape
    return F.pad(x.float(), (0, 0, 0, -rows % BLOCK)).view(ceil_div(rows, BLOCK), BLOCK, columns).sum(1)


def halves(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    """The gate and the value that it multiplies. Without `up`, `gate` holds both, side by side."""
    width = gate.shape[1] // 2
    return (gate[:, :width], gate[:, width:]) if up is None else (gate, up)


@torch.no_grad()
def forward(gate: Tensor, up: Tensor | None, activation: str, format_name: str) -> list[Tensor]:
    return reference_buffers(product(*halves(gate, up), activation), format_name, None)


@torch.no_grad()
def high_precision(
    gate: Tensor, up: Tensor | None, grad: Tensor | None, activation: str, name: str | None
) -> list[Tensor]:
    result = product(*halves(gate, up), activation)
    grads = [] if grad is None else [*gradients(grad, *halves(gate, up), activation)]
    grads = [torch.cat(grads, 1)] if grads and up is None else grads
    return [result, *grads, *(buffer for x in grads or [result] for buffer in reference_buffers(x, name, None))]


@torch.no_grad()
def backward(
    grad: Tensor | None, gate: Tensor, up: Tensor | None, activation: str, wanted: Wanted, weights: Tensor | None = None
) -> list[Tensor]:
    """The `wanted` results, for a product whose rows are multiplied by the float32 `weights`, if there are any."""
    packed, (gate, up), factor = up is None, halves(gate, up), 1.0 if weights is None else weights[:, None]
    exact = product(gate.float(), up, activation)
    last = reference_buffers((exact * factor).to(gate.dtype), None, wanted.product_t)
    if grad is None:
        return last
    d_gate, d_up = gradients(grad.float() * factor, gate, up, activation)
    d_gate = torch.cat([d_gate, d_up], 1) if packed else d_gate
    sums = [_block_sums(x) for x, asked in ((d_gate, wanted.d_gate_sums), (d_up, wanted.d_up_sums)) if asked]
    sums += [_block_sums((grad * exact).T)] if wanted.d_weights else []
    return reference_buffers(d_gate, *wanted[:2]) + reference_buffers(d_up, *wanted[2:4]) + last + sums
