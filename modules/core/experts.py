"""A mixture's gated experts, from the tokens and the router's top-k to their weighted sum, as two programs.

Each expert's rows start at a multiple of 128, so the dense gated kernels' blocks restart at each expert. Only the gates
and the ups are saved. Backward gathers the tokens again, and needs no expert's output: it weights the activation in
place of the output, so a routing weight's gradient is that of the activation times the activation itself.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.custom_ops import refuse_double_backward
from quantlib.matmul.epilogues import EpilogueArgs
from quantlib.matmul.grouped.quantizing import quantizes_on_load, quantizing_gemm
from quantlib.modules.core.grouped import GemmRecipe, GroupedGemms
from quantlib.modules.core.plan import Gradient, LinearPlan, Specs, plan_linear, trains
from quantlib.modules.core.programs import Results
from quantlib.modules.core.weights import SOURCES, Weight, WeightSource, WeightUse
from quantlib.ops.glu.grouped import gated_grouped_gemm
from quantlib.ops.glu.op import gated, weighted_gated_backward
from quantlib.ops.moe_combine.op import combine
from quantlib.quantize.grouped.metadata import GroupMetadata
from quantlib.quantize.grouped.routing import Routing, route, sum_to_choices, to_rows
from quantlib.quantize.quantizer import QuantizeSpec, SubchannelQuantizer
from quantlib.tensor import QuantizedTensor


class ExpertsPlan(NamedTuple):
    """The experts' plan, with all GEMMs in blockwise FP8. `up` gives the gates and the ups side by side."""

    up: LinearPlan
    down: LinearPlan
    activation: str
    router_trains: bool

    @property
    def trains(self) -> bool:
        return self.down.trains


def plan_experts(
    recipe: GemmRecipe, dtype: torch.dtype, activation: str, x: Tensor, weights: Tensor, up: Weight, down: Weight
) -> ExpertsPlan:
    first = plan_linear(recipe, dtype, up, x.dtype, x.requires_grad)
    second = plan_linear(recipe, dtype, down, dtype, first.trains or trains(weights))
    return ExpertsPlan(first, second, activation, trains(weights))


class _QuantizingGemms(GroupedGemms):
    """Grouped `Gemms` whose kernel quantizes the weights."""

    def weight_operand(self, source: WeightSource, weight: Weight, use: WeightUse) -> Tensor:
        return weight.values.mT if use.transposed else weight.values

    def fprop(self, x: Any, weight: Any, dtype: torch.dtype, epilogue: EpilogueArgs) -> Tensor:
        return quantizing_gemm(x, weight, self.metadata)


def _gemms_for(layer: LinearPlan, specs: Specs, weight: Weight, gemms: GroupedGemms) -> GroupedGemms:
    """The faster `Gemms` for the layer's fprop or dgrad, which has these `specs`."""
    plain = layer.source == "trainable" and isinstance(specs[0], SubchannelQuantizer)
    on_load = plain and quantizes_on_load(weight.values, specs[1], gemms.metadata, layer.dtype)
    return _QuantizingGemms(*gemms) if on_load else gemms


def _activate(plan: ExpertsPlan, gemms: GroupedGemms, x: Tensor, up: Weight) -> tuple[Tensor | None, QuantizedTensor]:
    """The gates beside the ups, at least if the experts train; and `down`'s input."""
    specs: Any = *plan.up.fprop, plan.down.fprop[0]
    rows, gemms = gemms.input_operands(x, specs[0], None)[0], _gemms_for(plan.up, plan.up.fprop, up, gemms)
    if isinstance(gemms, _QuantizingGemms):
        gates = plan.up.base_output(gemms, rows, up)
        return gates, gated(gates, None, plan.activation, specs[2])
    operand = gemms.weight_operand(SOURCES[plan.up.source], up, WeightUse(specs[1]))
    return gated_grouped_gemm(rows, operand, gemms.metadata, plan.up.dtype, plan.activation, specs[2], plan.trains)


def experts_forward(plan: ExpertsPlan, x: Tensor, topk_ids: Tensor, weights: Tensor, *parameters: Any) -> Results:
    """The weighted sum, and what backward takes."""
    up, down = Weight(*parameters[:5]), Weight(*parameters[5:])
    metadata, routing = route(topk_ids, up.values.shape[0])
    gemms = GroupedGemms(metadata, None, routing)
    gates, hidden = _activate(plan, gemms, x, up)
    outputs = plan.down.base_output(_gemms_for(plan.down, plan.down.fprop, down, gemms), hidden, down)
    y = combine(outputs, routing.inverse, weights, x.dtype)
    if not plan.trains:
        return (y,)
    # No FP8 weights are saved: for Qwen3-30B-A3B they would take four times what 4,096 tokens save.
    saved = None if plan.up.wgrad[1] is None else x, weights, gates, *routing, *metadata[:3]
    return y, *saved, *plan.up.saved_weight(up), *plan.down.saved_weight(down)


def experts_backward(plan: ExpertsPlan, grad: Tensor, x: Any, weights: Tensor, gates: Tensor, *saved: Any) -> Results:
    """The gradients of `experts_forward`'s inputs."""
    refuse_double_backward("experts")
    routing, up, down = Routing(*saved[:2]), Weight(*saved[5:10]), Weight(*saved[10:])
    metadata = GroupMetadata(saved[2], saved[3], saved[4], routing.permutation.shape[0], gates.shape[0])
    gemms = GroupedGemms(metadata, None, routing)
    d_down = Gradient(*gemms.input_operands(grad, plan.down.dgrad[0], plan.down.wgrad[0]), None)
    d_hidden = plan.down.input_grad(_gemms_for(plan.down, plan.down.dgrad, down, gemms.unrouted()), d_down, down, grad)
    row_weights = to_rows(weights, routing, metadata)
    specs: Any = QuantizeSpec(plan.up.dgrad[0], plan.up.wgrad[0]), plan.down.wgrad[1]  # type: ignore[arg-type]
    d_gates, hidden_t, d_weights = weighted_gated_backward(
        d_hidden, gates, row_weights, plan.activation, specs[0], specs[1], plan.router_trains
    )
    d_up = Gradient(*d_gates)
    del d_hidden, d_gates
    down_grads = plan.down.parameter_grads(gemms, d_down, hidden_t)
    del hidden_t
    x_grad = plan.up.input_grad(_gemms_for(plan.up, plan.up.dgrad, up, gemms), d_up, up, grad)
    x_t = None if x is None else gemms.input_operands(x, None, plan.up.wgrad[1])[1]
    weights_grad = None if d_weights is None else sum_to_choices(d_weights, routing, weights.dtype)
    return x_grad, None, weights_grad, *plan.up.parameter_grads(gemms, d_up, x_t), *down_grads
