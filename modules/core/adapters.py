"""The linear layers of a fused half that read one input, each with or without a LoRA adapter.

Here a `Weight` has PEFT's own factors, neither cast nor scaled. Adapters without dropout form one *group*, whose first
factors are stacked and share each GEMM with the input. An adapter with dropout is a group of its own. Backward makes
the input again, so only small matrices and the dropouts' masks are saved.

An update of zero leaves the bits that the layer gives without its adapter. FP8 would amplify any other rounding into a
gap between a policy and its reference.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.matmul.epilogues import NO_EPILOGUE, RANK_MULTIPLE, EpilogueArgs, add_residual
from quantlib.modules.core.dense import DENSE, Gemms
from quantlib.modules.core.operands import cast, matmul
from quantlib.modules.core.plan import Gradient, LinearPlan
from quantlib.modules.core.weights import Weight
from quantlib.ops.lora.op import stack_factors


class SavedLayer(NamedTuple):
    """What backward reads of a layer. The first of a group has the group's scaled `lora_a`, and its `mask`."""

    values: Any
    scale: Any
    lora_a: Any = None
    mask: Any = None
    lora_b: Any = None
    hidden: Any = None

    @property
    def weight(self) -> Weight:
        """What `LinearPlan.prepare_grad` takes."""
        return Weight(self.values, self.scale, lora_b=self.lora_b)


def saved_layer(layer: LinearPlan, weight: Weight, *of_adapter: Any) -> SavedLayer:
    return SavedLayer(*layer.saved_weight(weight)[:2], *of_adapter)


def reads_input(layer: LinearPlan) -> bool:
    """Whether backward needs the layer's input in high precision."""
    return layer.lora is not None and layer.lora[0]


def _groups(layers: Sequence[LinearPlan]) -> list[list[int]]:
    adapted = [index for index, layer in enumerate(layers) if layer.lora is not None]
    together = [index for index in adapted if not layers[index].dropout]
    return [together] * bool(together) + [[index] for index in adapted if layers[index].dropout]


def _low_rank(left: Tensor, right: Tensor, residual: Tensor | None = None) -> EpilogueArgs:
    factors = stack_factors([left, right], left.dtype, multiple=RANK_MULTIPLE)
    return EpilogueArgs("LowRank", aux_in=factors, residual=residual)


def _dropped(layer: LinearPlan, values: Tensor, mask: Tensor) -> Tensor:
    return torch.ops.aten.native_dropout_backward(values, mask, 0.0 if layer.dropout == 1 else 1 / (1 - layer.dropout))


def outputs(
    layers: Sequence[LinearPlan], gemms: Gemms, operand: Any, weights: Sequence[Any], x: Any, residual: Any = None
) -> tuple[list[Tensor], list[SavedLayer]]:
    """Each layer's output, plus any `residual`. `x` is the input in high precision, which only adapters read."""
    added = [NO_EPILOGUE if residual is None else add_residual(residual) for _ in layers]
    saved = [saved_layer(layer, weight) for layer, weight in zip(layers, weights, strict=True)]
    for group in _groups(layers):
        first, factors = layers[group[0]], [weights[index].lora_a for index in group]
        read, mask = torch.native_dropout(x, first.dropout, True) if first.dropout else (x, None)
        lora_a = stack_factors(factors, first.dtype, [layers[index].scaling for index in group])
        hidden, shared = matmul(cast(read, first.dtype), lora_a, first.dtype), [lora_a, mask]
        for index, own in zip(group, hidden.split([factor.shape[0] for factor in factors], 1), strict=True):
            added[index], (rows, rank) = _low_rank(own, weights[index].lora_b, residual), own.shape
            both: Any = added[index].aux_in
            saved[index] = saved_layer(layers[index], weights[index], *shared, both[rows:, :rank], both[:rows, :rank])
            shared = [None, None]
    each = zip(layers, weights, added, strict=True)
    return [layer.base_output(gemms, operand, weight, own) for layer, weight, own in each], saved


def _hidden_grad(group: Sequence[int], grads: Sequence[Gradient]) -> Tensor:
    """The gradient of a group's hidden values."""
    return torch.cat([grads[index].lora for index in group], 1) if len(group) > 1 else grads[group[0]].lora


def input_grad(
    layers: Sequence[LinearPlan],
    gemms: Gemms,
    grads: Sequence[Gradient],
    saved: Sequence[SavedLayer],
    depends_on: Tensor,
) -> Tensor | None:
    """The first layer's GEMM adds the share of the adapters without dropout, and the others add to its result."""
    if grads[0].rowwise is None:
        return None
    shares = [(layers[group[0]], _hidden_grad(group, grads), saved[group[0]]) for group in _groups(layers)]
    added, total = NO_EPILOGUE, None
    if shares and shares[0][2].mask is None:
        _, hidden_grad, first = shares.pop(0)
        added = _low_rank(hidden_grad, first.lora_a.t())
    for layer, grad, own in zip(layers, grads, saved, strict=False):
        total, added = layer.base_input_grad(gemms, grad, own.weight, depends_on, total, added), NO_EPILOGUE
    for layer, hidden_grad, own in shares:
        total.add_(_dropped(layer, matmul(hidden_grad, own.lora_a.t(), layer.x_dtype), own.mask))  # type: ignore[union-attr]
    return total


def parameter_grads(
    layers: Sequence[LinearPlan], grads: Sequence[Gradient], saved: Sequence[SavedLayer], x_t: Any, x: Any
) -> list[Weight]:
    each = zip(layers, grads, saved, strict=False)
    found = [layer.parameter_grads(DENSE, grad, x_t, None, own.hidden) for layer, grad, own in each]
    for group in _groups(layers):
        if not any(reads_input(layers[index]) for index in group):
            continue
        first, mask = layers[group[0]], saved[group[0]].mask
        ranks = [saved[index].hidden.shape[1] for index in group]
        read = cast(x, first.dtype) if mask is None else _dropped(first, cast(x, first.dtype), mask)
        unscaled = matmul(_hidden_grad(group, grads).t(), read.t(), first.dtype).split(ranks)
        scaled = stack_factors(unscaled, torch.float32, [layers[index].scaling for index in group])
        for index, own in zip(group, scaled.split(ranks), strict=True):
            found[index] = found[index]._replace(lora_a=own if reads_input(layers[index]) else None)
    return found
