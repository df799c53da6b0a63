"""AllGather+GEMM and GEMM+ReduceScatter on local matrices, with their gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.custom_ops import refuse_double_backward
from quantlib.modules.core.checks import checked_dtype
from quantlib.modules.core.dense import DENSE
from quantlib.modules.core.eager import remembered_plan
from quantlib.modules.core.functions import release_on_out_of_memory
from quantlib.modules.core.grouped import GemmRecipe
from quantlib.modules.core.operands import OperandSpec, from_saved, spec_name
from quantlib.modules.core.plan import LinearPlan, plan_linear
from quantlib.modules.core.weights import Weight
from quantlib.modules.parallel.overlap.concat_weights import split_sizes
from quantlib.modules.parallel.overlap.op import all_gather_gemm, gemm_reduce_scatter

_REASON = "through its collectives. Use PyTorch's ColwiseParallel and RowwiseParallel, without FP8"
_HIGH_PRECISION = GemmRecipe()


class OverlapPlan(NamedTuple):
    """What a call has besides its tensors."""

    gathers: bool  # whether forward does
    linear: LinearPlan
    outer: int
    gather_chunks: int
    scatter_chunks: int
    ranks: int
    group: str


def _plan_shards(recipe: Any, caller: str, x: Tensor, bias: Tensor | None, *weights: Tensor) -> LinearPlan:
    dtype, *_ = [checked_dtype(caller, x, weight, None) for weight in weights]
    # The chunks are cut at any row, which MXFP8's layout of scales does not allow.
    of_input = x.dtype, x.requires_grad
    plans = [plan_linear(recipe, dtype, Weight(own, None, bias), *of_input, mx_layout=False) for own in weights]
    return [*[plan for plan in plans if plan.wgrad[0] is not None], *plans][0]._replace(column_major=False)


def plan_shards(caller: str, recipe: Any, x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> LinearPlan:
    """Check and plan one layer whose weight is `weights`, concatenated. With no recipe it runs in high precision."""
    return remembered_plan(_plan_shards, recipe or _HIGH_PRECISION, caller, x, bias, *weights)[0]


def _run(
    gathers: bool,
    plan: OverlapPlan,
    x: Tensor,
    weights: Sequence[Any],
    specs: tuple[OperandSpec, ...],
    backward: bool,
    bias: Tensor | None = None,
    other: Sequence[Tensor] = (),
) -> list[Tensor]:
    parts, linear = [Weight(weight).unwrap() for weight in weights], plan.linear
    dtypes = [linear.dtype, linear.x_dtype, linear.weight_dtype] if backward else [linear.dtype] * 3
    op, chunks = (all_gather_gemm, plan.gather_chunks) if gathers else (gemm_reduce_scatter, plan.scatter_chunks)
    settings = backward, [spec_name(spec) for spec in specs], *dtypes, plan.outer, chunks, plan.ranks, plan.group
    values, scales = [part.values.detach() for part in parts], [part.scale for part in parts]
    return op(x.detach(), values, scales, bias, list(other), *settings)


def _as_operand(buffers: Sequence[Tensor]) -> list[Tensor]:
    """The gather returns high-precision rows as they are, and their GEMM takes the transpose."""
    return [buffers[0].t()] if len(buffers) == 1 else list(buffers)


def _scatter_gradients(plan: OverlapPlan, grad: Tensor, weights: Sequence[Any], x_t: list[Tensor]) -> list[Any]:
    """The backward of AllGather+GEMM: the gradients of the input, the bias and the weights."""
    linear = plan.linear
    results = _run(False, plan, grad, weights, (*linear.dgrad, *linear.wgrad), True, None, x_t)
    widths = split_sizes([weight.shape[0] for weight in weights])
    weight_grads = results[-1].split(widths)[::2] if x_t else [None] * len(weights)
    bias_grad = None if linear.bias_dtype is None else grad.sum(0, dtype=linear.bias_dtype)
    return [None if linear.dgrad[0] is None else results[0], bias_grad, *weight_grads]


def _gather_gradients(plan: OverlapPlan, grad: Tensor, weights: Sequence[Any], x_t: list[Tensor]) -> list[Any]:
    """The same for GEMM+ReduceScatter."""
    linear, weight_grad = plan.linear, None
    results = _run(True, plan, grad, weights, (*linear.dgrad, linear.wgrad[0]), True)
    x_grad, grad_t = (None, results) if linear.dgrad[0] is None else (results[0], results[1:])
    if grad_t:
        (data, scale), rows = (*_as_operand(grad_t), None)[:2], plan.ranks * grad.shape[0]
        operand = from_saved(data, scale, (grad.shape[1], rows), linear.wgrad[0])
        weight_grad = linear.weight_grad(DENSE, operand, linear.saved_input(DENSE, (*x_t, None), rows))
    return [x_grad, None, weight_grad]


@release_on_out_of_memory
class OverlapFn(torch.autograd.Function):
    """Every rank's `x` by this rank's concatenated `weights`; or this rank's rows of the sum of every rank's GEMM.

    The former saves all the rows, so its backward gathers nothing.
    """

    @staticmethod
    def forward(ctx: Any, plan: OverlapPlan, x: Tensor, bias: Tensor | None, *weights: Tensor) -> Tensor:
        ctx.plan, ctx.count, linear = plan, len(weights), plan.linear
        kept: Any = linear.wgrad[1]
        bias = None if bias is None else bias.detach().to(linear.dtype)
        casts = not plan.gathers and isinstance(kept, torch.dtype)
        y, *x_t = _run(plan.gathers, plan, x, weights, (*linear.fprop, None if casts else kept), False, bias)
        ctx.save_for_backward(*weights, *([x.to(kept)] if casts else x_t))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        plan, saved = ctx.plan, ctx.saved_tensors
        refuse_double_backward("AllGatherGemm" if plan.gathers else "GemmReduceScatter", _REASON)
        gradients = _scatter_gradients if plan.gathers else _gather_gradients
        return None, *gradients(plan, grad, saved[: ctx.count], _as_operand(saved[ctx.count :]))
