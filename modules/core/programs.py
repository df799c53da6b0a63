"""The forward and backward of a linear layer and of a gated MLP, as programs that a launch plan can replay.

Each takes its plan and a flat list of tensors, with the five of a `Weight` last. Each temporary is dropped after its
last GEMM, so that the next result can take its memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib._compat.dynamo import is_exporting
from quantlib.formats import BLOCK
from quantlib.modules.core.dense import DENSE, Gemms
from quantlib.modules.core.operands import cast, from_saved, matmul
from quantlib.modules.core.plan import Gradient, LinearPlan, is_smaller_unquantized, plan_linear, takes_mx_layout
from quantlib.modules.core.quantize_ahead import quantize_ahead
from quantlib.modules.core.weights import Weight
from quantlib.ops.glu.op import gated, gated_backward, gated_high_precision
from quantlib.quantize.packed import pack, unpack
from quantlib.quantize.quantizer import QuantizeSpec
from quantlib.tensor import matrix_shape

Results = Sequence[Tensor | None]
NO_WEIGHT = Weight(None)


def as_matrix(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(matrix_shape(x.shape))


def with_leading_axes(matrix: Tensor | None, like: Tensor) -> Tensor | None:
    """The reshaped matrix, detached as in `reshape_output`. An exported program keeps the path to each parameter."""
    if matrix is None or like.ndim == 2:
        return matrix
    result = matrix.view(*like.shape[:-1], matrix.shape[1])
    return result if is_exporting() or torch.is_grad_enabled() else result.detach()


def linear_forward(
    plan: LinearPlan, x: Tensor, data: Any, scale: Any, dropped: Any, *parameters: Any, gemms: Gemms = DENSE
) -> Results:
    """The output, and what backward takes. An adapter reads `dropped`, if that is given.

    So is `x` as an operand, in `data` and `scale`, if another layer has prepared it. Its values are then not read.
    """
    weight, saved, lora_input = Weight(*parameters), (None, None), None
    if data is None:
        gemms = quantize_ahead(gemms, rows := as_matrix(x), [plan], [weight], backward=False)
        rowwise, saved = plan.prepare_input(gemms, rows)  # type: ignore[assignment]
        del rows
    else:
        rowwise = from_saved(data, scale, matrix_shape(x.shape), plan.fprop[0])
    if plan.lora is not None:
        lora_input = cast(as_matrix(x if dropped is None else dropped), plan.dtype)
    y, lora_hidden = plan.output(gemms, rowwise, weight, lora_input)
    return (
        with_leading_axes(y, x),
        *saved,
        *((lora_input, None) if dropped is None else (None, lora_input)),
        lora_hidden,
    )


def linear_backward(
    plan: LinearPlan,
    grad: Tensor,
    into: Tensor | None,
    data: Any,
    scale: Any,
    lora_input: Any,
    dropped: Any,
    lora_hidden: Any,
    *parameters: Any,
    gemms: Gemms = DENSE,
) -> Results:
    """The gradients of `x`, which is added to `into`; of `dropped`; and of the parameters."""
    weight, dropped_grad, x_t = Weight(*parameters), None, None
    gemms = quantize_ahead(gemms, rows := as_matrix(grad), [plan], [weight], backward=True)
    prepared = plan.prepare_grad(gemms, rows, weight)
    del rows
    base = weight if dropped is None else Weight(weight.values, weight.scale)
    x_grad = plan.input_grad(gemms, prepared, base, grad, None if into is None else as_matrix(into))
    if dropped is not None and x_grad is not None and weight.lora_a is not None:
        dropped_grad = matmul(prepared.lora, weight.lora_a.t(), plan.x_dtype)
    if prepared.columnwise is not None:
        x_t = plan.saved_input(gemms, (data, scale), prepared.columnwise.shape[1])
    grads = plan.parameter_grads(gemms, prepared, x_t, lora_input if dropped is None else dropped, lora_hidden)
    return with_leading_axes(x_grad, grad), with_leading_axes(dropped_grad, grad), *grads


class MLPPlan(NamedTuple):
    """An MLP's plan, with all GEMMs in blockwise FP8. Without `up`, `gate` gives both halves side by side."""

    gate: LinearPlan
    up: Any
    down: LinearPlan
    activation: str
    fp8_activations: bool = False

    @property
    def layers(self) -> tuple[LinearPlan, LinearPlan, LinearPlan]:
        return self.gate, self.gate if self.up is None else self.up, self.down

    @property
    def trains(self) -> bool:
        return self.down.trains

    def saved_inputs(self, x: Tensor, *parameters: Any) -> list[Any]:
        """What backward reads of the input, and of the entries of the three `Weight`s."""
        gate, up, _ = layers = self.layers
        weights = [layer.saved_weight(weight) for layer, weight in zip(layers, split_weights(parameters))]  # noqa: B905
        return [None if gate.lora is None and up.lora is None else x, *weights[0], *weights[1], *weights[2]]

    @property
    def reader(self) -> LinearPlan:
        """The layer whose needs decide how the input is saved."""
        return self.up if self.up is not None and self.gate.wgrad[1] is None else self.gate

    @property
    def keeps_gates(self) -> bool:
        """Whether the gates and the ups are saved, from which backward computes `down`'s input again."""
        return self.down.dgrad[0] is not None or self.down.wgrad[0] is not None or self.down.lora is not None

    def keep_gates(self, *outputs: Any) -> list[Tensor | None]:
        """The gates and the ups, as `activation_backward` takes them."""
        kept = outputs if self.keeps_gates else (None, None)
        return [pack(output) if self.fp8_activations and output is not None else output for output in kept]


def can_pack_gates(weight: Weight) -> bool:
    """Whether the activation's kernels take a layer that gives the gates and the ups side by side."""
    plain = weight.bias is None and not weight.has_row_scales
    return plain and weight.values.shape[-2] % (2 * BLOCK) == 0


def plan_mlp(recipe: Any, dtype: torch.dtype, x: Tensor, weights: Sequence[Weight], activation: str) -> MLPPlan:
    mx_layout = takes_mx_layout(*[weight for weight in weights[:2] if weight.values is not None])
    of_input = x.dtype, x.requires_grad, is_smaller_unquantized(DENSE, recipe, x), mx_layout
    gate = plan_linear(recipe, dtype, weights[0], *of_input)
    up = None if weights[1].values is None else plan_linear(recipe, dtype, weights[1], *of_input)
    down = plan_linear(recipe, dtype, weights[2], dtype, gate.trains or (up is not None and up.trains))
    return MLPPlan(gate, up, down, activation, getattr(recipe, "fp8_activations", False))


def split_weights(parameters: Sequence[Any]) -> tuple[Weight, Weight, Weight]:
    return Weight(*parameters[:5]), Weight(*parameters[5:10]), Weight(*parameters[10:])


def activation_forward(plan: MLPPlan, gemms: Gemms, gates: Tensor, ups: Any) -> tuple[Any, Tensor | None]:
    """`down`'s input as an operand, and in high precision if an adapter reads it."""
    spec: Any = plan.down.fprop[0]
    if plan.down.lora is None:
        return gated(gates, ups, plan.activation, spec), None
    (hidden,), (operand,) = gated_high_precision(gates, ups, None, plan.activation, spec)
    return gemms.input_operands(hidden, spec, None)[0] if operand is None else operand, hidden


def mlp_forward(plan: MLPPlan, x: Tensor, *parameters: Any) -> Results:
    """The output, and what backward takes."""
    (gate, up, down), rows = split_weights(parameters), as_matrix(x)
    gemms: Gemms = DENSE
    if plan.up is not None and plan.reader is plan.gate:
        gemms = quantize_ahead(gemms, rows, plan[:3], (gate, up, down), backward=False)
    rowwise, saved = plan.reader.prepare_input(gemms, rows)
    gates, gate_lora = plan.gate.output(gemms, rowwise, gate, rows)
    ups, up_lora = (None, None) if plan.up is None else plan.up.output(gemms, rowwise, up, rows)
    del rowwise
    operand, hidden = activation_forward(plan, gemms, gates, ups)
    kept = plan.keep_gates(gates, ups)
    del gates, ups
    y, down_lora = plan.down.output(gemms, operand, down, hidden)
    return with_leading_axes(y, x), *kept, *saved, gate_lora, up_lora, down_lora


def _grad_spec(layer: Any) -> QuantizeSpec:
    return (
        QuantizeSpec() if layer is None else QuantizeSpec(layer.dgrad[0], layer.wgrad[0], layer.bias_dtype is not None)
    )


def _as_gradient(layer: Any, rowwise: Any, columnwise: Any, sums: Tensor | None) -> Gradient:
    return Gradient(rowwise, columnwise, None if sums is None else sums.to(layer.bias_dtype))


def activation_backward(
    plan: MLPPlan, gemms: Gemms, grad: Any, gates: Tensor, ups: Any, gate: Weight, up: Weight
) -> tuple[Gradient, Gradient, Any, Tensor | None]:
    """The gradients of the gates and the ups, and `down`'s input as a columnwise operand and for an adapter."""
    spec: Any = plan.down.wgrad[1]
    if plan.fp8_activations:
        width = plan.down.in_features * (2 if ups is None else 1)
        gates, ups = [None if kept is None else unpack(kept, width, plan.gate.dtype) for kept in (gates, ups)]  # type: ignore[assignment]
    layers = [layer for layer in (plan.gate, plan.up) if layer is not None]
    if plan.down.lora is None and not any(layer.lora is not None or layer.row_scales for layer in layers):
        specs = _grad_spec(plan.gate), _grad_spec(plan.up)
        of_gate, of_up, hidden_t = gated_backward(grad, gates, ups, plan.activation, *specs, spec)
        return _as_gradient(plan.gate, *of_gate), _as_gradient(plan.up, *of_up), hidden_t, None
    rowwise: Any = None if grad is None or any(layer.row_scales for layer in layers) else plan.gate.dgrad[0]
    (hidden, *grads), operands = gated_high_precision(gates, ups, grad, plan.activation, rowwise)
    d_gate, d_up = [
        layer.prepare_grad(gemms, grads.pop(0), weight, operands.pop(0)) if grads else Gradient(None, None, None)
        for layer, weight in ((plan.gate, gate), (plan.up, up))
    ]
    return d_gate, d_up, gemms.input_operands(hidden, None, spec)[1], hidden


def mlp_backward(plan: MLPPlan, grad: Tensor, x: Any, *tensors: Any) -> Results:
    """The gradients of `x` and of the parameters. `tensors` start with what `mlp_forward` gave for backward."""
    (gates, ups, data, scale, gate_lora, up_lora, down_lora), grad_rows = tensors[:7], as_matrix(grad)
    (gate, up, down), rows = split_weights(tensors[7:]), None if x is None else as_matrix(x)
    gemms: Gemms = DENSE
    if plan.up is not None:
        gemms = quantize_ahead(gemms, grad_rows, (plan.down, plan.gate, plan.up), (down, gate, up), backward=True)
    d_down = plan.down.prepare_grad(gemms, grad_rows, down)
    del grad_rows
    if gates is None:
        return None, *NO_WEIGHT, *NO_WEIGHT, *plan.down.parameter_grads(gemms, d_down, None)
    d_hidden = plan.down.input_grad(gemms, d_down, down, grad)
    d_gate, d_up, hidden_t, hidden = activation_backward(plan, gemms, d_hidden, gates, ups, gate, up)
    del d_hidden
    down_grads = plan.down.parameter_grads(gemms, d_down, hidden_t, hidden, down_lora)
    del hidden_t, hidden
    x_grad = plan.gate.input_grad(gemms, d_gate, gate, grad)
    x_grad = x_grad if plan.up is None else plan.up.input_grad(gemms, d_up, up, grad, x_grad)
    x_t = plan.reader.saved_input(gemms, (data, scale), gates.shape[0])
    gate_grads = plan.gate.parameter_grads(gemms, d_gate, x_t, rows, gate_lora)
    up_grads = NO_WEIGHT if plan.up is None else plan.up.parameter_grads(gemms, d_up, x_t, rows, up_lora)
    return with_leading_axes(x_grad, grad), *gate_grads, *up_grads, *down_grads
