"""The halves of a decoder block, as programs that a launch plan can replay.

    projection   x -> RMSNorm -> Linears [-> head norms -> rotary embedding], and x itself as the residual
    output       residual + [RMSNorm](Linear(x))
    MLP          x + [RMSNorm](gated MLP(RMSNorm(x)))

Attention runs between the first two. A norm's result exists only in FP8 unless an adapter reads it, and backward
makes it again from `x`. Each forward gives its outputs and then what its backward takes, and each backward gives its
forward's inputs' gradients.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.custom_ops import refuse_double_backward
from quantlib.matmul.epilogues import EpilogueArgs
from quantlib.matmul.stacked import gemm_stacked
from quantlib.modules.core import adapters
from quantlib.modules.core.adapters import SavedLayer
from quantlib.modules.core.dense import DENSE, DenseGemms, Gemms
from quantlib.modules.core.plan import Gradient, LinearPlan
from quantlib.modules.core.programs import (
    NO_WEIGHT,
    MLPPlan,
    Results,
    activation_backward,
    activation_forward,
    as_matrix,
    with_leading_axes,
)
from quantlib.modules.core.quantize_ahead import quantize_ahead
from quantlib.modules.core.weights import Weight, WeightSource
from quantlib.ops.rms_norm.op import rms_norm, rms_norm_backward, rms_norm_columnwise, rms_norm_operand, rms_normed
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


def _saved_layers(saved: Sequence[Any]) -> list[SavedLayer]:
    count = len(SavedLayer._fields)
    return [SavedLayer(*saved[first : first + count]) for first in range(0, len(saved), count)]


class _StackedGemms(DenseGemms):
    """Dense `Gemms` whose weight is these, one below the other. Frozen ones are stacked only for a forward alone."""

    def __init__(self, weights: Sequence[Weight | SavedLayer]) -> None:
        self.weights = weights

    def weight_operand(self, source: WeightSource, weight: Weight, use: Any) -> Any:
        if self.weights[0].scale is not None:
            return [source(own.values, own.scale, use) for own in self.weights]
        return quantize_stacked([own.values for own in self.weights], use.spec, use.transposed)

    def fprop(self, x: Any, weight: Any, dtype: torch.dtype, epilogue: EpilogueArgs) -> Tensor:
        if isinstance(weight, list):
            return gemm_stacked(x, weight, epilogue.bias, dtype)
        return super().fprop(x, weight, dtype, epilogue)


class NormedLinears(NamedTuple):
    """A norm and the Linears that read it. With the `stacked` heights of their weights, they are one layer."""

    norm: Norm
    layers: tuple[LinearPlan, ...]
    stacked: tuple[int, ...]

    @property
    def trains(self) -> bool:
        return any(layer.trains for layer in self.layers)

    def forward(
        self, x: Tensor, norm_weight: Tensor, weights: Sequence[Weight]
    ) -> tuple[list[Tensor], Tensor, Results]:
        """Each layer's output, the norm's `rstd`, and the entries of a `SavedLayer` for each weight."""
        first, adapted = self.layers[0], any(layer.lora is not None for layer in self.layers)
        spec: Any = first.fprop[0]
        rstd, operand, normed = rms_norm_operand(x, norm_weight, *self.norm[:2], first.dtype, spec, adapted)
        if self.stacked:
            bias = None if weights[0].bias is None else torch.cat([weight.bias for weight in weights])  # type: ignore[misc]
            outputs = [first.base_output(_StackedGemms(weights), operand, Weight(None, None, bias))]
            saved = [adapters.saved_layer(first, weight) for weight in weights]
        else:
            outputs, saved = adapters.outputs(self.layers, DENSE, operand, weights, normed)
        return outputs, rstd, [part for own in saved for part in own]

    def backward(
        self,
        grads: Sequence[Gradient],
        residual_grad: Any,
        x: Tensor,
        rstd: Tensor,
        norm_weight: Tensor,
        saved: Sequence[SavedLayer],
    ) -> tuple[Tensor | None, Tensor | None, list[Any]]:
        """The gradients of `x`, of the norm's weight and of each `Weight`, from that of each layer's output."""
        x_grad, norm_grad, dtype = None, None, self.layers[0].dtype
        normed_grad = adapters.input_grad(self.layers, _StackedGemms(saved) if self.stacked else DENSE, grads, saved, x)
        if normed_grad is not None:
            x_grad, norm_grad = self.norm.backward(normed_grad, x, rstd, norm_weight, residual_grad)
        del normed_grad
        specs: Any = [layer.wgrad[1] for layer in self.layers if layer.wgrad[1] is not None]
        x_t = rms_norm_columnwise(x, rstd, norm_weight, self.norm.offset, dtype, specs[0]) if specs else None
        reads_input = any(map(adapters.reads_input, self.layers))
        normed = rms_normed(x, norm_weight, self.norm.eps, self.norm.offset, dtype)[1] if reads_input else None
        found = adapters.parameter_grads(self.layers, grads, saved, x_t, normed)
        if self.stacked:
            parts = ([None] * len(saved) if part is None else part.split(self.stacked) for part in found[0])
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
    outputs, rstd, saved = plan.linears.forward(as_matrix(x), norm_weight, weights)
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
    return x, *results, x, rstd, norm_weight, *before_norms, *tensors[:4], *saved


def projection_backward(plan: ProjectionPlan, residual_grad: Tensor, *tensors: Any) -> Results:
    refuse_double_backward("A fused norm and projection")
    (linears, heads), saved = plan, tensors[plan.outputs - 1 :]
    (x, rstd, norm_weight, q, k, cos, sin, *head_weights), layers = saved[:9], _saved_layers(saved[9:])
    grads: Sequence[Tensor] = [grad.reshape(len(rstd), -1) for grad in tensors[: plan.outputs - 1]]
    head_grads: Sequence[Tensor | None] = None, None
    if heads is not None:
        q, k = heads.split([q])[:2] if q is not None and k is None else (q, k)
        grad, *own = rotary_backward(*grads, q, k, as_matrix(cos), as_matrix(sin), *head_weights, *heads.settings)
        grads = [grad] if len(linears.layers) == 1 else heads.split([grad])
        head_grads = own[0][0].chunk(2) if own else head_grads
        del grad
    prepared = [
        layer.prepare_grad(DENSE, grad, own.weight)
        for layer, grad, own in zip(linears.layers, grads, layers, strict=False)
    ]
    del grads
    x_grad, norm_grad, own = linears.backward(
        prepared, as_matrix(residual_grad), as_matrix(x), rstd, norm_weight, layers
    )
    return with_leading_axes(x_grad, x), norm_grad, None, None, *head_grads, *own


class OutputPlan(NamedTuple):
    """A Linear whose output is added to a residual, after a `norm` if there is one."""

    linear: LinearPlan
    norm: Norm | None
    trains: bool

    def forward(
        self, gemms: Gemms, operand: Any, x: Any, weight: Weight, norm_weight: Any, residual: Tensor
    ) -> Results:
        """The sum, the three tensors that `linear_grad` takes, and a `SavedLayer`. Only an adapter reads `x`."""
        added = residual if self.norm is None else None
        (y,), (saved,) = adapters.outputs([self.linear], gemms, operand, [weight], x, added)
        if self.norm is None:
            return y, None, None, None, *saved
        rstd, out = rms_norm(y, norm_weight, residual, self.norm.eps, self.norm.offset)
        return out, y, rstd, norm_weight, *saved

    def linear_grad(self, grad: Tensor, *saved: Any) -> tuple[Tensor, Tensor | None]:
        """The gradients of the Linear's output and of the norm's weight."""
        return (grad, None) if self.norm is None else self.norm.backward(grad, *saved)


def output_forward(plan: OutputPlan, x: Tensor, residual: Tensor, norm_weight: Any, *parameters: Any) -> Results:
    """It saves `x` itself, which fused attention kernels save anyway."""
    weight, rows = Weight(*parameters), as_matrix(x)
    gemms = quantize_ahead(DENSE, rows, [plan.linear], [weight], backward=False)
    operand = gemms.input_operands(rows, *plan.linear.input_specs)[0]
    out, *saved = plan.forward(gemms, operand, rows, weight, norm_weight, as_matrix(residual))
    reads_x = plan.linear.keeps_input or adapters.reads_input(plan.linear)
    return with_leading_axes(out, residual), x if reads_x else None, *saved


def output_backward(plan: OutputPlan, grad: Tensor, x: Any, *saved: Any) -> Results:
    refuse_double_backward("A fused output projection")
    layer, own, x = plan.linear, SavedLayer(*saved[3:]), None if x is None else as_matrix(x)
    y_grad, norm_grad = plan.linear_grad(as_matrix(grad), *saved[:3])
    gemms = quantize_ahead(DENSE, y_grad, [layer], [own.weight], backward=True)
    prepared = layer.prepare_grad(gemms, y_grad, own.weight)
    del y_grad
    x_grad = adapters.input_grad([layer], gemms, [prepared], [own], grad)
    x_t = None if layer.wgrad[1] is None else DENSE.input_operands(x, None, layer.wgrad[1])[1]
    (grads,) = adapters.parameter_grads([layer], [prepared], [own], x_t, x)
    return with_leading_axes(x_grad, grad), grad, norm_grad, *grads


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
    outputs, rstd, saved = plan.linears.forward(rows, norm_weight, weights)
    gates, ups = outputs[0], outputs[1] if len(outputs) == 2 else None
    (operand, hidden), kept = activation_forward(mlp, DENSE, gates, ups), mlp.keep_gates(gates, ups)
    del outputs, gates, ups
    out, *of_output = plan.output.forward(DENSE, operand, hidden, down, last_norm_weight, rows)
    return with_leading_axes(out, x), x, rstd, norm_weight, *kept, *of_output, *saved


def mlp_half_backward(plan: MLPHalfPlan, grad: Tensor, *saved: Any) -> Results:
    refuse_double_backward("A fused norm and MLP")
    (x, rstd, norm_weight, gates, ups), (down, *layers), mlp = saved[:5], _saved_layers(saved[8:]), plan.mlp
    y_grad, last_norm_grad = plan.output.linear_grad(rows := as_matrix(grad), *saved[5:8])
    gemms = quantize_ahead(DENSE, y_grad, [mlp.down], [down.weight], backward=True)
    d_down = mlp.down.prepare_grad(gemms, y_grad, down.weight)
    del y_grad
    if not mlp.keeps_gates:
        return None, None, last_norm_grad, *NO_WEIGHT * len(layers), *mlp.down.parameter_grads(DENSE, d_down, None)
    d_hidden = adapters.input_grad([mlp.down], gemms, [d_down], [down], grad)
    *grads, hidden_t, hidden = activation_backward(
        mlp, DENSE, d_hidden, gates, ups, layers[0].weight, layers[-1].weight
    )
    del d_hidden
    (down_grads,) = adapters.parameter_grads([mlp.down], [d_down], [down], hidden_t, hidden)
    del hidden_t, hidden
    grads = grads[: len(plan.linears.layers)]
    x_grad, norm_grad, own = plan.linears.backward(grads, rows, as_matrix(x), rstd, norm_weight, layers)
    return with_leading_axes(x_grad, x), norm_grad, last_norm_grad, *own, *down_grads
