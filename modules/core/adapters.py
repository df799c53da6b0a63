"""A linear layer inside a fused half, with or without a LoRA adapter.

An adapter reads the layer's input in high precision. Backward makes that again, so only the adapter's hidden values
and its dropout's mask are saved.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.modules.core.dense import DENSE, Gemms
from quantlib.modules.core.operands import cast, matmul
from quantlib.modules.core.plan import Gradient, LinearPlan
from quantlib.modules.core.weights import Weight


class SavedLayer(NamedTuple):
    """What backward reads of a layer's `Weight` and of its adapter's forward."""

    values: Any
    scale: Any
    lora_a: Any
    lora_b: Any
    hidden: Any
    mask: Any

    @property
    def weight(self) -> Weight:
        return Weight(self.values, self.scale, None, self.lora_a, self.lora_b)


def saved_layer(layer: LinearPlan, weight: Weight, hidden: Any = None, mask: Any = None) -> SavedLayer:
    values, scale, _, lora_a, lora_b = layer.saved_weight(weight)
    return SavedLayer(values, scale, lora_a, lora_b, hidden, mask)


def reads_input(layer: LinearPlan) -> bool:
    """Whether backward needs the layer's input in high precision."""
    return layer.lora is not None and layer.lora[0]


def _dropped(layer: LinearPlan, values: Tensor, mask: Tensor) -> Tensor:
    return torch.ops.aten.native_dropout_backward(values, mask, 0.0 if layer.dropout == 1 else 1 / (1 - layer.dropout))


def layer_output(
    layer: LinearPlan, gemms: Gemms, operand: Any, weight: Weight, x: Any, residual: Tensor | None = None
) -> tuple[Tensor, SavedLayer]:
    """The output plus any `residual`. `x` is the input in high precision, which only an adapter reads."""
    if layer.lora is None:
        return layer.output(gemms, operand, weight, residual=residual)[0], saved_layer(layer, weight)
    x, mask = torch.native_dropout(x, layer.dropout, True) if layer.dropout else (x, None)
    y, hidden = layer.output(gemms, operand, weight, x)
    return y if residual is None else residual + y, saved_layer(layer, weight, hidden, mask)


def input_grad(
    layer: LinearPlan, gemms: Gemms, grad: Gradient, saved: SavedLayer, depends_on: Tensor, into: Tensor | None = None
) -> Tensor | None:
    """`LinearPlan.input_grad`. With dropout, the adapter's share cannot be added inside the GEMM."""
    if saved.mask is None or grad.rowwise is None:
        return layer.input_grad(gemms, grad, saved.weight, depends_on, into)
    result: Any = layer.input_grad(gemms, grad, Weight(saved.values, saved.scale), depends_on, into)
    return result.add_(_dropped(layer, matmul(grad.lora, saved.lora_a.t(), layer.x_dtype), saved.mask))


def parameter_grads(layer: LinearPlan, grad: Gradient, saved: SavedLayer, x_t: Any, x: Any) -> Weight:
    if saved.mask is not None and reads_input(layer):
        x = _dropped(layer, cast(x, layer.dtype), saved.mask)
    return layer.parameter_grads(DENSE, grad, x_t, x, saved.hidden)
