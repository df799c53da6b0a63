"""The halves of a decoder block, as programs that a launch plan can replay.

    projection   x -> RMSNorm -> Linears [-> head norms -> rotary embedding], and x itself as the residual
    output       residual + [RMSNorm](Linear(x))
    MLP          x + [RMSNorm](gated MLP(RMSNorm(x)))

Attention runs between the first two. A norm's result exists only in FP8, and backward makes it again from `x`. Each
forward gives its outputs and then what its backward takes, and each backward gives its forward's inputs' gradients.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.custom_ops import refuse_double_backward
from quantlib.modules.core.dense import DENSE, DenseGemms, Gemms
from quantlib.modules.core.plan import Gradient, LinearPlan
from quantlib.modules.core.programs import (
    NO_WEIGHT,
    MLPPlan,
    Results,
    activation_backward,
    as_matrix,
    linear_backward,
    with_leading_axes,
)
from quantlib.modules.core.quantize_ahead import quantize_ahead
from quantlib.modules.core.weights import Weight, WeightSource
from quantlib.ops.glu.op import gated
from quantlib.ops.rms_norm.op import rms_norm, rms_norm_backward, rms_norm_quantized
from quantlib.ops.rotary.op import rotary, rotary_backward
from quantlib.quantize.stacked import quantize_stacked


class Norm(NamedTuple):
    """An RMSNorm without its weight, to which `offset` is added."""

    eps: float
    offset: float = 0.0
    trains: bool = False

    def backward(
        self, grad: Tensor, x: Tensor, rstd: Tensor, weight: Tensor, residual_grad: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        x_grad, *own = rms_norm_backward(grad, x, rstd, weight, residual_grad, self.offset, self.trains)
        return x_grad, own[0][0] if own else None


def weights_in(parameters: Sequence[Any]) -> list[Weight]:
    count = len(NO_WEIGHT)
    return [Weight(*parameters[first : first + count]) for first in range(0, len(parameters), count)]


class _StackedGemms(DenseGemms):
    """Dense `Gemms` whose weight is these, one below the other."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.values = [weight.values for weight in weights]

    def weight_operand(self, source: WeightSource, weight: Weight, use: Any) -> Any:
        return quantize_stacked(self.values, use.spec, use.transposed)


class NormedLinears(NamedTuple):
    """A norm and the Linears that read it. With the `stacked` heights of their weights, they are one layer."""

    norm: Norm
    layers: tuple[LinearPlan, ...]
    stacked: tuple[int, ...]

    @property
    def trains(self) -> bool:
        return any(layer.trains for layer in self.layers)

    def _each(self, weights: Sequence[Weight]) -> list[tuple[LinearPlan, Gemms, Weight]]:
        if not self.stacked:
            return [(layer, DENSE, weight) for layer, weight in zip(self.layers, weights, strict=True)]
        bias = None if weights[0].bias is None else torch.cat([weight.bias for weight in weights])  # type: ignore[misc]
        return [(self.layers[0], _StackedGemms(weights), Weight(None, None, bias))]

    def _operand(self, x: Tensor, rstd: Tensor, weight: Tensor, spec: Any, transposed: bool) -> Any:
        return rms_norm_quantized(x, rstd, weight, self.norm.offset, self.layers[0].dtype, spec, transposed)

    def forward(self, x: Tensor, norm_weight: Tensor, weights: Sequence[Weight]) -> tuple[list[Tensor], Tensor]:
        """Each layer's output, and the norm's `rstd`."""
        (rstd,) = rms_norm(x, None, None, self.norm.eps, self.norm.offset)
        operand = self._operand(x, rstd, norm_weight, self.layers[0].fprop[0], False)
        return [layer.output(gemms, operand, weight)[0] for layer, gemms, weight in self._each(weights)], rstd

    def saved_weights(self, weights: Sequence[Weight]) -> list[Any]:
        layers = self.layers * len(weights) if self.stacked else self.layers
        return [part for layer, weight in zip(layers, weights, strict=True) for part in layer.saved_weight(weight)]

    def backward(
        self, grads: Sequence[Gradient], residual_grad: Any, x: Tensor, rstd: Tensor, norm_weight: Tensor, weights: Any
    ) -> tuple[Tensor | None, Tensor | None, list[Any]]:
        """The gradients of `x`, of the norm's weight and of the `weights`, from that of each layer's output."""
        normed_grad, x_grad, norm_grad = None, None, None
        for (layer, gemms, weight), grad in zip(self._each(weights), grads, strict=True):
            normed_grad = layer.input_grad(gemms, grad, weight, x, normed_grad)
        if normed_grad is not None:
            x_grad, norm_grad = self.norm.backward(normed_grad, x, rstd, norm_weight, residual_grad)
        del normed_grad
        specs = [layer.wgrad[1] for layer in self.layers if layer.wgrad[1] is not None]
        x_t = self._operand(x, rstd, norm_weight, specs[0], True) if specs else None
        found = [layer.parameter_grads(DENSE, grad, x_t) for layer, grad in zip(self.layers, grads, strict=True)]
        if self.stacked:
            parts = ([None] * len(weights) if part is None else part.split(self.stacked) for part in found[0])
            found = [Weight(*own) for own in zip(*parts, strict=True)]
        return x_grad, norm_grad, [part for weight in found for part in weight]


class Heads(NamedTuple):
    """How the outputs of a projection are attention heads. `norm` is that of each query and key head."""

    queries: int
    keys: int
    width: int
    norm: Norm | None

    @property
    def settings(self) -> tuple[int, float, float]:
        return self.width, *(self.norm or Norm(0.0))[:2]

    def split(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The queries, keys and values, from a matrix for each or from one for all."""
        widths = [count * self.width for count in (self.queries, self.keys, self.keys)]
        return outputs if len(outputs) == 3 else outputs[0].split(widths, 1)


class ProjectionPlan(NamedTuple):
    """Without `heads` there is one Linear, whose output is returned as it is."""

    linears: NormedLinears
    heads: Heads | None

    @property
    def trains(self) -> bool:
        return self.linears.trains or (
            self.heads is not None and self.heads.norm is not None and self.heads.norm.trains
        )

    @property
    def outputs(self) -> int:
        return 2 if self.heads is None else 4


def projection_forward(plan: ProjectionPlan, x: Tensor, norm_weight: Tensor, *tensors: Any) -> Results:
    """`tensors` are `cos`, `sin`, the weights of the two head norms, and the entries of each `Weight`."""
    (cos, sin, *head_weights), weights, heads = tensors[:4], weights_in(tensors[4:]), plan.heads
    outputs, rstd = plan.linears.forward(as_matrix(x), norm_weight, weights)
    if heads is None:
        results = [with_leading_axes(outputs[0], x)]
    else:
        # The values get memory of their own where they alone would keep the unrotated queries and keys alive.
        copies_values = len(outputs) == 1 and heads.norm is None
        q, k, v = heads.split(outputs)
        rest = as_matrix(cos), as_matrix(sin), *head_weights, *heads.settings
        parts = rotary(q, k, v, *rest) if copies_values else [*rotary(q, k, None, *rest), v]
        results = [part.view(*x.shape[:-1], -1, heads.width).detach() for part in parts]
    before_norms = [None, None] if heads is None or heads.norm is None else [*outputs, None][:2]
    return x, *results, x, rstd, norm_weight, *before_norms, *tensors[:4], *plan.linears.saved_weights(weights)


def projection_backward(plan: ProjectionPlan, residual_grad: Tensor, *tensors: Any) -> Results:
    refuse_double_backward("RMSNormLinear")
    (linears, heads), saved = plan, tensors[plan.outputs - 1 :]
    (x, rstd, norm_weight, q, k, cos, sin, *head_weights), weights = saved[:9], weights_in(saved[9:])
    grads: Sequence[Tensor] = [grad.reshape(len(rstd), -1) for grad in tensors[: plan.outputs - 1]]
    head_grads: Sequence[Tensor | None] = None, None
    if heads is not None:
        q, k = heads.split([q])[:2] if q is not None and k is None else (q, k)
        grad, *own = rotary_backward(*grads, q, k, as_matrix(cos), as_matrix(sin), *head_weights, *heads.settings)
        grads = [grad] if len(linears.layers) == 1 else heads.split([grad])
        head_grads = own[0][0].chunk(2) if own else head_grads
        del grad
    prepared = [
        layer.prepare_grad(DENSE, grad, NO_WEIGHT if linears.stacked else weight)
        for layer, grad, weight in zip(linears.layers, grads, weights, strict=False)
    ]
    del grads
    x_grad, norm_grad, own = linears.backward(
        prepared, as_matrix(residual_grad), as_matrix(x), rstd, norm_weight, weights
    )
    return with_leading_axes(x_grad, x), norm_grad, None, None, *head_grads, *own


class OutputPlan(NamedTuple):
    """A Linear whose output is added to a residual, after a `norm` if there is one."""

    linear: LinearPlan
    norm: Norm | None
    trains: bool

    def forward(self, gemms: Gemms, operand: Any, weight: Weight, norm_weight: Any, residual: Tensor) -> Results:
        """The sum, and the three tensors that `linear_grad` takes."""
        if self.norm is None:
            return self.linear.output(gemms, operand, weight, residual=residual)[0], None, None, None
        y = self.linear.output(gemms, operand, weight)[0]
        rstd, out = rms_norm(y, norm_weight, residual, self.norm.eps, self.norm.offset)
        return out, y, rstd, norm_weight

    def linear_grad(self, grad: Tensor, *saved: Any) -> tuple[Tensor, Tensor | None]:
        """The gradients of the Linear's output and of the norm's weight."""
        return (grad, None) if self.norm is None else self.norm.backward(grad, *saved)


def output_forward(plan: OutputPlan, x: Tensor, residual: Tensor, norm_weight: Any, *parameters: Any) -> Results:
    """It saves `x` itself, which fused attention kernels save anyway."""
    weight, rows = Weight(*parameters), as_matrix(x)
    gemms = quantize_ahead(DENSE, rows, [plan.linear], [weight], backward=False)
    operand = gemms.input_operands(rows, *plan.linear.input_specs)[0]
    out, *of_norm = plan.forward(gemms, operand, weight, norm_weight, as_matrix(residual))
    saved = x if plan.linear.keeps_input else None
    return with_leading_axes(out, residual), *of_norm, saved, *plan.linear.saved_weight(weight)


def output_backward(plan: OutputPlan, grad: Tensor, *saved: Any) -> Results:
    refuse_double_backward("a fused block")
    y_grad, norm_grad = plan.linear_grad(as_matrix(grad), *saved[:3])
    x = None if saved[3] is None else as_matrix(saved[3])
    x_grad, _, *own = linear_backward(plan.linear, y_grad, None, x, None, None, None, None, *saved[4:])
    return with_leading_axes(x_grad, grad), grad, norm_grad, *own


class MLPHalfPlan(NamedTuple):
    """`mlp` holds the same layers as the other two."""

    linears: NormedLinears
    mlp: MLPPlan
    output: OutputPlan

    @property
    def trains(self) -> bool:
        return self.output.trains


def mlp_half_forward(
    plan: MLPHalfPlan, x: Tensor, norm_weight: Tensor, last_norm_weight: Any, *tensors: Any
) -> Results:
    (*weights, down), rows, mlp = weights_in(tensors), as_matrix(x), plan.mlp
    outputs, rstd = plan.linears.forward(rows, norm_weight, weights)
    gates, ups, spec = outputs[0], outputs[1] if len(outputs) == 2 else None, mlp.down.fprop[0]
    hidden, kept = gated(gates, ups, mlp.activation, spec), mlp.keep_gates(gates, ups)  # type: ignore[arg-type]
    del outputs, gates, ups
    out, *of_norm = plan.output.forward(DENSE, hidden, down, last_norm_weight, rows)
    saved_weights = *plan.linears.saved_weights(weights), *mlp.down.saved_weight(down)
    return with_leading_axes(out, x), *of_norm, x, rstd, norm_weight, *kept, *saved_weights


def mlp_half_backward(plan: MLPHalfPlan, grad: Tensor, *saved: Any) -> Results:
    refuse_double_backward("RMSNormMLP")
    (x, rstd, norm_weight, gates, ups), (*weights, down), mlp = saved[3:8], weights_in(saved[8:]), plan.mlp
    y_grad, last_norm_grad = plan.output.linear_grad(rows := as_matrix(grad), *saved[:3])
    gemms = quantize_ahead(DENSE, y_grad, [mlp.down], [down], backward=True)
    d_down = mlp.down.prepare_grad(gemms, y_grad, down)
    del y_grad
    if not mlp.keeps_gates:
        return None, None, last_norm_grad, *NO_WEIGHT * len(weights), *mlp.down.parameter_grads(DENSE, d_down, None)
    d_hidden = mlp.down.input_grad(gemms, d_down, down, grad)
    *grads, hidden_t, _ = activation_backward(mlp, DENSE, d_hidden, gates, ups, weights[0], weights[-1])
    del d_hidden
    down_grads = mlp.down.parameter_grads(DENSE, d_down, hidden_t)
    del hidden_t
    grads = grads[: len(plan.linears.layers)]
    x_grad, norm_grad, own = plan.linears.backward(grads, rows, as_matrix(x), rstd, norm_weight, weights)
    return with_leading_axes(x_grad, x), norm_grad, last_norm_grad, *own, *down_grads
