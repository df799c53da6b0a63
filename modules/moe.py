"""The experts of a mixture, in FP8: from the tokens and the router's top-k to the weighted sum of the results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.custom_ops import refuse_double_backward
from quantlib.formats import BLOCK, check_high_precision
from quantlib.modules.core.eager import EagerCall, remembered_plan, unwrapping_call
from quantlib.modules.core.experts import ExpertsPlan, plan_experts
from quantlib.modules.core.functions import release_on_out_of_memory
from quantlib.modules.core.grouped import GemmRecipe, GroupedGemms, grouped_gemms
from quantlib.modules.core.weights import Weight
from quantlib.modules.grouped_linear import run_grouped
from quantlib.ops.moe_combine.op import combine, combine_backward
from quantlib.quantize.grouped.routing import Routing, sort_topk_ids


class Adapter(NamedTuple):
    """A LoRA adapter for each expert, which adds `scaling * x @ a.T @ b.T` to its projection."""

    a: Tensor  # (experts, rank, in)
    b: Tensor  # (experts, out, rank)
    scaling: float


class Experts(NamedTuple):
    """A layer's two grouped projections. `post_expert_fn` takes the second one's rows and their expert ids.

    `activation` is a name from `GatedMLP`'s, if `activation_fn` is that of a row's first half times its second half.
    """

    up: Weight
    down: Weight
    activation_fn: Callable[[Tensor], Tensor]
    activation: str | None = None
    post_expert_fn: Callable[[Tensor, Tensor], Tensor] | None = None
    up_adapters: Sequence[Adapter] = ()
    down_adapters: Sequence[Adapter] = ()


@release_on_out_of_memory
class CombineFn(torch.autograd.Function):
    """The weighted sum of each token's rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, inverse: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(rows if weights.requires_grad else None, weights if rows.requires_grad else None, inverse)
        ctx.dtypes = rows.dtype, weights.dtype
        return combine(rows, inverse, weights, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        refuse_double_backward("experts")
        rows, weights, inverse = ctx.saved_tensors
        dots, rows_grad = combine_backward(grad, rows, inverse, weights, ctx.dtypes[0])
        return rows_grad, None if dots is None else dots.to(ctx.dtypes[1]), None, None


def fuses(experts: Experts, recipe: GemmRecipe) -> bool:
    """Whether the gated kernels apply. They write both halves' gradients into one matrix, so each is whole blocks."""
    bare = experts.up.bias is None and experts.down.bias is None and experts.post_expert_fn is None
    bare = bare and not (experts.up_adapters or experts.down_adapters)
    whole = experts.down.values.shape[2] % BLOCK == 0
    tiled = not (experts.up.has_row_scales or experts.down.has_row_scales)
    return bare and whole and tiled and experts.activation is not None and all(pair is not None for pair in recipe)


def check_experts_call(x: Tensor, topk_ids: Tensor, weights: Tensor, up: Tensor) -> torch.dtype:
    check_high_precision("experts", "the input", x)
    check_high_precision("experts", "the routing weights", weights)
    if topk_ids.is_floating_point():
        raise TypeError(
            f"experts: the router's top-k indices are {topk_ids.dtype}. Pass the experts' numbers as integers."
        )
    if (
        x.shape[1:] != up.shape[2:]
        or topk_ids.ndim != 2
        or not topk_ids.shape == weights.shape == (x.shape[0], topk_ids.shape[1])
    ):
        raise ValueError(
            f"experts: the input must be (tokens, {up.shape[2]}), and the top-k indices and their weights "
            f"(tokens, top_k), not {tuple(x.shape)}, {tuple(topk_ids.shape)} and {tuple(weights.shape)}."
        )
    if not x.device == topk_ids.device == weights.device == up.device:
        raise ValueError(f"experts: their weights are on {up.device}, and an argument is not. Move it there.")
    autocast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if autocast else x.dtype


def _add_adapters(
    y: Tensor, x: Tensor, adapters: Sequence[Adapter], offsets: Tensor, routing: Routing | None = None
) -> Tensor:
    """`y`, the projection of `x`, plus each adapter's low-rank product, in the dtype of `y`."""
    if not adapters:
        return y
    gemms, high_precision = GroupedGemms(None, offsets.int(), routing), GemmRecipe()
    # The mask zeroes the gradients of an expert without rows, which PyTorch's grouped matmul does not promise to write.
    has_rows = (offsets.diff(prepend=offsets.new_zeros(1)) > 0)[:, None, None]
    for adapter in adapters:
        a, b = (Weight(factor.contiguous().where(has_rows, 0)) for factor in (adapter.a, adapter.b))
        hidden = run_grouped(high_precision, y.dtype, gemms, x, a) * adapter.scaling
        y = y + run_grouped(high_precision, y.dtype, gemms.unrouted(), hidden, b)
    return y


def _plan(_: None, settings: Any, x: Tensor, topk_ids: Tensor, weights: Tensor, *parameters: Any) -> ExpertsPlan:
    (recipe, activation), up, down = settings, Weight(*parameters[:5]), Weight(*parameters[5:])
    return plan_experts(recipe, check_experts_call(x, topk_ids, weights, up.values), activation, x, weights, up, down)


def run_experts(
    experts: Experts, x: Tensor, topk_ids: Tensor, weights: Tensor, recipe: GemmRecipe, shape_recurs: bool = True
) -> Tensor:
    """The experts' weighted sum. An id past the last expert, which marks another rank's, adds nothing.

    A launch plan costs more than it saves unless the input's `shape_recurs`.
    """
    if fuses(experts, recipe):
        settings, tensors = (recipe, experts.activation), (x, topk_ids, weights, *experts.up, *experts.down)
        if torch.compiler.is_compiling() or not shape_recurs:
            plan = _plan(None, settings, *tensors)
            return EagerCall(plan, plan.trains)(*tensors)
        plan, call = remembered_plan(_plan, None, settings, *tensors)
        return (call or unwrapping_call(plan))(*tensors)
    dtype, count = check_experts_call(x, topk_ids, weights, experts.up.values), experts.up.values.shape[0]
    expert_ids, permutation, offsets = sort_topk_ids(topk_ids, count)
    packed = Routing.of(permutation, topk_ids.shape)
    gemms = grouped_gemms(offsets, permutation.shape[0], recipe, packed)
    hidden = run_grouped(recipe, dtype, gemms, x, experts.up)
    hidden = experts.activation_fn(_add_adapters(hidden, x, experts.up_adapters, offsets, packed))
    results = run_grouped(recipe, dtype, gemms.unrouted(), hidden, experts.down)
    results = _add_adapters(results, hidden, experts.down_adapters, offsets)
    if experts.post_expert_fn is not None:
        results = experts.post_expert_fn(results, expert_ids.clamp(max=count - 1).long())
    return CombineFn.apply(results, weights, packed.inverse, x.dtype)
