"""The autograd Functions of linear layers, dense or grouped, and of gated MLPs; and the calls that reach them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from quantlib._compat.autograd import apply_function, are_transforms_active
from quantlib.custom_ops import refuse_double_backward
from quantlib.modules.core.dense import DENSE, Gemms
from quantlib.modules.core.mlp_op import run_mlp_backward, run_mlp_forward
from quantlib.modules.core.operands import Saved
from quantlib.modules.core.plan import LinearPlan
from quantlib.modules.core.programs import MLPPlan, linear_backward, linear_forward, split_weights
from quantlib.modules.core.weights import Weight

F = TypeVar("F", bound=type[torch.autograd.Function])


def _drop_oom_traceback(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(ctx: Any, *arguments: Any) -> Any:
        try:
            return function(ctx, *arguments)
        except torch.OutOfMemoryError as error:
            raise error.with_traceback(None) from None

    return call


def release_on_out_of_memory(function: F) -> F:
    """A decorator for an autograd Function. The error's traceback then ends at its `forward` or `backward`."""
    for name in ("forward", "backward"):
        setattr(function, name, staticmethod(_drop_oom_traceback(getattr(function, name))))
    return function


def _unwrap(plan: LinearPlan, parameters: Sequence[Any]) -> Sequence[Any]:
    return Weight(*parameters).unwrap() if plan.source == "gathered" else parameters


def _refuse_double_backward(caller: str, gemms: Gemms) -> None:
    if gemms is DENSE:
        refuse_double_backward(caller)
    else:
        refuse_double_backward("GroupedLinear", "with groups. Call F.linear on each group's rows")


@release_on_out_of_memory
class LinearFn(torch.autograd.Function):
    """A linear layer. `shared` is the input as `LinearPlan.prepare_input` gave it, if another layer reads it too.

    A call that `accumulates` also returns a tensor without values, which the next layer takes in place of `x`. So
    backward hands each layer the sum of the later ones' input gradients, which nothing else holds, and it adds its own.
    """

    @staticmethod
    def forward(
        ctx: Any,
        plan: LinearPlan,
        gemms: Gemms,
        shared: tuple[Saved, Saved] | None,
        accumulates: bool,
        x: Tensor,
        dropped: Tensor | None,
        *parameters: Any,
    ) -> Any:
        rowwise = (None, None) if shared is None else shared[0]
        y, *saved = gemms.run(linear_forward, plan, x, *rowwise, dropped, *_unwrap(plan, parameters))
        if shared is not None and plan.wgrad[1] is not None:
            saved[:2] = shared[1]
        ctx.save_for_backward(*saved, *plan.saved_weight(parameters))
        ctx.plan, ctx.gemms = plan, gemms
        if not accumulates:
            return y
        ctx.set_materialize_grads(False)
        return y, x.new_empty_strided(x.shape, (0,) * x.ndim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, into: Tensor | None = None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        plan, gemms, saved = ctx.plan, ctx.gemms, ctx.saved_tensors
        if grad is None:
            return None, None, None, None, into, *[None] * 6
        tensors: Any = grad, into, *saved[:5], *_unwrap(plan, saved[5:])
        if not torch.is_grad_enabled():
            return None, None, None, None, *gemms.run(linear_backward, plan, *tensors)
        if not (plan.has_second_derivative and gemms is DENSE):
            _refuse_double_backward("linear", gemms)
        return None, None, None, None, *linear_backward(plan, *tensors)


def run_linear(plan: LinearPlan, gemms: Gemms, x: Tensor, weight: Weight, dropped: Tensor | None = None) -> Tensor:
    if plan.trains or are_transforms_active():
        return apply_function(LinearFn, plan, gemms, None, False, x, dropped, *weight)
    return gemms.run(linear_forward, plan, x, None, None, dropped, *_unwrap(plan, weight))[0]


def _unwrap_all(plan: MLPPlan, parameters: Sequence[Any]) -> Sequence[Any]:
    if all(layer.source != "gathered" for layer in plan.layers):
        return parameters
    return [tensor for weight in split_weights(parameters) for tensor in weight.unwrap()]


@release_on_out_of_memory
class GatedMLPFn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: MLPPlan, x: Tensor, *parameters: Any) -> Any:
        y, *saved = run_mlp_forward(plan, x, *_unwrap_all(plan, parameters))
        ctx.save_for_backward(*saved, *plan.saved_inputs(x, *parameters))
        ctx.plan = plan
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        refuse_double_backward("GatedMLP")
        plan, saved = ctx.plan, ctx.saved_tensors
        tensors = grad, saved[7], *saved[:7], *_unwrap_all(plan, saved[8:])
        return None, *run_mlp_backward(plan, ctx.needs_input_grad[1:], *tensors)


def run_mlp(plan: MLPPlan, x: Tensor, *parameters: Any) -> Tensor:
    if plan.trains or are_transforms_active():
        return apply_function(GatedMLPFn, plan, x, *parameters)
    return run_mlp_forward(plan, x, *_unwrap_all(plan, parameters))[0]
