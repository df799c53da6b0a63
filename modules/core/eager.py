"""Eager calls of layers, which are checked and planned once for each layout of their tensors, and then replayed.

At usual sizes the host sets a step's time, and each Python call between a module and its launches counts.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from quantlib._compat.autograd import apply_function, are_transforms_active
from quantlib._compat.dispatch import is_any_autocast_enabled
from quantlib.custom_ops import needs_dispatcher, refuse_double_backward
from quantlib.launch_plan import Program, plans_of, replay_or_record, run_program
from quantlib.launch_plan.cache import REMEMBERED_KEYS, add_entry, find_entries
from quantlib.modules.core import experts, halves
from quantlib.modules.core.fsdp import GatheredWeight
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


# Forward gives the outputs, and then all that backward takes after their gradients. Backward gives the inputs'.
_PROGRAMS: dict[type, tuple[Program, Program]] = {
    LinearPlan: (_linear_forward, _linear_backward),
    MLPPlan: (_mlp_forward, _mlp_backward),
    halves.ProjectionPlan: (halves.projection_forward, halves.projection_backward),
    halves.OutputPlan: (halves.output_forward, halves.output_backward),
    halves.MLPHalfPlan: (halves.mlp_half_forward, halves.mlp_half_backward),
    experts.ExpertsPlan: (experts.experts_forward, experts.experts_backward),
}


class EagerCall(NamedTuple):
    """One kind of call. Each direction is a function from its program's tensors to its results.

    Without those the programs run as themselves, for a compiler to trace, or where no shape comes twice.
    """

    plan: Any
    trains: bool
    outputs: int = 1
    forward: Callable[[Sequence[Any]], Sequence[Any]] | None = None
    backward: Callable[[Sequence[Any]], Sequence[Any]] | None = None

    @classmethod
    def of(cls, plan: Any, runner: Callable[[Program], Any]) -> "EagerCall":
        return cls(plan, plan.trains, getattr(plan, "outputs", 1), *map(runner, _PROGRAMS[type(plan)]))

    def __call__(self, *tensors: Any) -> Any:
        if self.trains or are_transforms_active():
            return apply_function(EagerFn, self, *tensors)
        results = _run_directly(self.plan, 0, tensors) if self.forward is None else self.forward(tensors)
        return results[0 if self.outputs == 1 else slice(self.outputs)]


class EagerFn(torch.autograd.Function):
    """Any `EagerCall`, as one autograd node. It does the work of `release_on_out_of_memory` without its wrappers."""

    @staticmethod
    def forward(ctx: Any, call: EagerCall, *tensors: Any) -> Any:
        try:
            results = _run_directly(call.plan, 0, tensors) if call.forward is None else call.forward(tensors)
        except torch.OutOfMemoryError as error:
            raise error.with_traceback(None) from None
        count = call.outputs
        ctx.save_for_backward(*results[count:])
        ctx.call = call
        return results[0] if count == 1 else tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        call, tensors = ctx.call, grads + ctx.saved_tensors
        try:
            if call.backward is None or torch.is_grad_enabled() or torch.compiler.is_compiling():
                return None, *_run_directly(call.plan, 1, tensors)
            return None, *call.backward(tensors)
        except torch.OutOfMemoryError as error:
            raise error.with_traceback(None) from None


def _unwrapped(tensors: Sequence[Any]) -> list[Any]:
    """The tensors, with each gathered weight's bytes and scales as the first two entries of its `Weight`."""
    found = list(tensors)
    for index, tensor in enumerate(tensors):
        if isinstance(tensor, GatheredWeight):
            found[index : index + 2] = tensor.fp8_data, tensor.scale
    return found


def _run_unwrapped(program: Program, plan: Any, tensors: Sequence[Any]) -> Sequence[Any]:
    """The program's results. Where it gives back a gathered weight's entries for backward, they are as they came."""
    inner = _unwrapped(tensors)
    results = list(program(plan, *inner))
    for index, tensor in enumerate(tensors):
        if isinstance(tensor, GatheredWeight):
            results = [tensor if r is inner[index] else None if r is inner[index + 1] else r for r in results]
    return results


def _run_directly(plan: Any, direction: int, tensors: Sequence[Any]) -> Sequence[Any]:
    return _run_unwrapped(_PROGRAMS[type(plan)][direction], plan, tensors)


def unwrapping_call(plan: Any) -> EagerCall:
    """The call for tensors to which `remembered_plan` gives none: gathered weights, or any under a dispatch mode."""
    return EagerCall.of(
        plan, lambda program: functools.partial(_run_unwrapped, functools.partial(run_program, program), plan)
    )


def trace_forward(plan: Any, *tensors: Any) -> Any:
    """The outputs of a call that trains nothing, for a compiler to trace op by op."""
    results, count = _PROGRAMS[type(plan)][0](plan, *_unwrapped(tensors)), getattr(plan, "outputs", 1)
    return results[0] if count == 1 else results[:count]


@functools.lru_cache(maxsize=REMEMBERED_KEYS, typed=True)
def _intern(plan: T) -> T:
    """Equal plans become one object, by which their launch plans are found."""
    return plan


def _replayer(plan: Any, tensors: Sequence[Any], program: Program) -> Any:
    plans: Any = plans_of(program, plan, tensors)
    return functools.partial(replay_or_record, plans, program, plan)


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
            call = EagerCall.of(plan, functools.partial(_replayer, plan, tensors))
        add_entry(entries, given, (plan, call), recipe)
    return plan, call
