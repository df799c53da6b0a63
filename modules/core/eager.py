"""Eager calls of dense layers, which are checked and planned once for each layout of their tensors, and then replayed.

At usual sizes the host sets a step's time, and each Python call between a module and its launches counts.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from quantlib._compat.autograd import apply_function, are_transforms_active
from quantlib._compat.dispatch import is_any_autocast_enabled
from quantlib.custom_ops import needs_dispatcher, refuse_double_backward
from quantlib.launch_plan import Program, plans_of, replay_or_record
from quantlib.launch_plan.cache import REMEMBERED_KEYS, add_entry, find_entries
from quantlib.modules.core.plan import LinearPlan
from quantlib.modules.core.programs import (
    MLPPlan,
    Results,
    linear_backward,
    linear_forward,
    mlp_backward,
    mlp_forward,
)
from quantlib.quantize.weight_cache import scopes

T = TypeVar("T")


def _linear_forward(plan: LinearPlan, x: Tensor, dropped: Tensor | None, *weight: Any) -> Results:
    return *linear_forward(plan, x, None, None, dropped, *weight), *plan.saved_weight(weight)


def _linear_backward(plan: LinearPlan, grad: Tensor, *saved: Any) -> Results:
    if not plan.has_second_derivative:
        refuse_double_backward("linear")
    return linear_backward(plan, grad, None, *saved)


def _mlp_forward(plan: MLPPlan, x: Tensor, *parameters: Any) -> Results:
    (y, *saved), (saved_x, *weights) = mlp_forward(plan, x, *parameters), plan.saved_inputs(x, *parameters)
    return y, saved_x, *saved, *weights


def _mlp_backward(plan: MLPPlan, *tensors: Any) -> Results:
    refuse_double_backward("GatedMLP")
    return mlp_backward(plan, *tensors)


# Forward gives the output, and then all that backward takes after the gradient. Backward gives each input's gradient.
_PROGRAMS: dict[type, tuple[Program, Program]] = {
    LinearPlan: (_linear_forward, _linear_backward),
    MLPPlan: (_mlp_forward, _mlp_backward),
}


class EagerCall(NamedTuple):
    """One kind of call. Each direction has the launch plans, the program and the layer's plan."""

    trains: bool
    forward: Any
    backward: Any

    def __call__(self, *tensors: Any) -> Tensor:
        if self.trains or are_transforms_active():
            return apply_function(EagerFn, self, *tensors)
        return replay_or_record(*self.forward, tensors)[0]  # type: ignore[call-arg]


class EagerFn(torch.autograd.Function):
    """Any `EagerCall`, as one autograd node. It does the work of `release_on_out_of_memory` without its wrappers."""

    @staticmethod
    def forward(ctx: Any, call: EagerCall, *tensors: Any) -> Tensor:
        try:
            y, *saved = replay_or_record(*call.forward, tensors)  # type: ignore[call-arg]
        except torch.OutOfMemoryError as error:
            raise error.with_traceback(None) from None
        ctx.save_for_backward(*saved)
        ctx.call = call
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (plans, program, plan), tensors = ctx.call.backward, (grad, *ctx.saved_tensors)
        try:
            if torch.is_grad_enabled() or torch.compiler.is_compiling():
                return None, *program(plan, *tensors)
            return None, *replay_or_record(plans, program, plan, tensors)
        except torch.OutOfMemoryError as error:
            raise error.with_traceback(None) from None


@functools.lru_cache(maxsize=REMEMBERED_KEYS)
def _intern(plan: T) -> T:
    """Equal plans become one object, by which their launch plans are found."""
    return plan


def remembered_plan(
    build: Callable[..., T], recipe: object, setting: Hashable, *tensors: Any
) -> tuple[T, EagerCall | None]:
    """`build(recipe, setting, *tensors)`, which checks and plans a call. It runs once for each kind of call.

    For plain tensors outside any compiler, tracer or mode, there is also an `EagerCall` that takes the same tensors.
    """
    if torch.compiler.is_compiling():
        return build(recipe, setting, *tensors), None
    autocast = is_any_autocast_enabled() and (torch.get_autocast_dtype("cuda"), torch.get_autocast_dtype("cpu"))
    key = build, id(recipe), setting, torch.is_grad_enabled(), autocast, scopes.any_open
    entries, given = find_entries(key, tensors)
    for passes, found, _ in entries or ():
        if passes(*given):
            return found
    plan: Any = build(recipe, setting, *tensors)
    if type(tensors[0]) not in (Tensor, torch.nn.Parameter):  # Its sizes may be symbolic.
        return plan, None
    # Even if it is not remembered, its programs may get plain tensors: a gathered weight's, or after a mode has ended.
    plan, call = _intern(plan), None
    if entries is not None and not needs_dispatcher(*given):
        if plan is not None:
            call = EagerCall(plan.trains, *[(plans_of(p, plan, tensors), p, plan) for p in _PROGRAMS[type(plan)]])
        add_entry(entries, given, (plan, call), recipe)
    return plan, call
