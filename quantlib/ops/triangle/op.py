"""`torch.ops.quantlib.triangle` and its relatives. Each chooses the backend, and runs a program from its plan."""

import functools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from quantlib.custom_ops import direct_op, empty_buffers, needs_dispatcher
from quantlib.errors import UnsupportedError
from quantlib.launch import REMEMBERED_LAUNCHES
from quantlib.launch_plan import Program, run_program
from quantlib.launch_plan.cache import REMEMBERED_KEYS
from quantlib.ops.triangle import programs
from quantlib.ops.triangle.contraction import contraction_for
from quantlib.ops.triangle.hopper import launch as hopper
from quantlib.ops.triangle.layout import TrianglePlan, TriangleStages, Weights
from quantlib.ops.triangle.programs import InPlace, Job
from quantlib.ops.triangle.stacking import restack, stack, with_omitted
from quantlib.ops.triangle.triton import launch as triton_backend
from quantlib.target import Target, target_of, triton_unsupported_reason

BACKENDS: dict[str, TriangleStages] = {"hopper": hopper, "triton": triton_backend}  # the fastest first
MOST_PAIRS = 2**31 - 1  # TMA's coordinates and cuBLAS's sizes are 32-bit.

# How many forwards each backend has run in this process. Replays of a CUDA graph do not count.
forwards: Counter[str] = Counter()

_SETTINGS = "bool outgoing, float eps, ScalarType dtype, bool fp8, str? backend"


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def choose(plan: TrianglePlan, target: Target, requested: str | None) -> str:
    caller = "triangle_multiplicative_update"
    reasons = {name: backend.unsupported_reason(plan, target) for name, backend in BACKENDS.items()}
    if plan.padded_pairs > MOST_PAIRS:
        raise UnsupportedError(
            f"{caller} takes up to {MOST_PAIRS:,} pairs, not {plan.padded_pairs:,}. Split the batch."
        )
    if reason := reasons[requested or "triton"]:
        way_out = 'Use backend="reference"' if reasons["triton"] else "Leave backend unset"
        raise UnsupportedError(f'{caller}: backend "{requested or "triton"}" {reason}. {way_out}.')
    if plan.fp8 and (reason := triton_unsupported_reason(target)):
        raise UnsupportedError(f"{caller} in FP8 {reason}. Use BlockScaling(triangle=False).")
    return requested or next(name for name, reason in reasons.items() if reason is None)


def _plan(shape: Sequence[int], input_dtype: torch.dtype, weights: Sequence[Any], settings: Any) -> TrianglePlan:
    hidden = Weights(*weights).p_out_weight.shape[1]
    return TrianglePlan(math.prod(shape[:-3]), shape[-2], shape[-1], hidden, input_dtype, *settings[:-1])


def job_for(like: Tensor, input_dtype: torch.dtype, weights: Sequence[Any], settings: Any, **options: Any) -> Job:
    """The job for an input with the shape and the device of `like`."""
    plan, target = _plan(like.shape, input_dtype, weights, settings), target_of(like.device)
    name = choose(plan, target, settings[-1])
    return Job(plan, target, name, BACKENDS[name], **options)


@functools.lru_cache(maxsize=REMEMBERED_KEYS)
def _interned(job: Any, precision: str) -> Job:
    """One object for equal jobs, by which their launch plans are found. A plan's kernels are for one precision."""
    return Job(*job)


def _run(program: Program, job: Job, tensors: Sequence[Any]) -> Sequence[Any]:
    precision = triton_backend.dot_precision(job.plan.dtype, job.target)
    return run_program(program, _interned(cast(Hashable, job), precision), *tensors)


def run_forward(job: Job, *tensors: Any) -> Sequence[Any]:
    """`programs.forward` or `programs.in_place`, from its launch plan. The tensors must not need the dispatcher."""
    forwards[job.backend] += 1
    if job.in_place is None:
        return _run(programs.forward, job, tensors)
    results = _run(programs.in_place, job, tensors)
    if not results:
        torch.autograd.graph.increment_version(tensors[0])
    return results


def run_backward(job: Job, grad: Tensor, *tensors: Any) -> Sequence[Any]:
    """`programs.backward`, from its launch plan; or through the op, if a compiler or a mode sees only backward."""
    if not needs_dispatcher(grad):
        return _run(programs.backward, job, (grad, *tensors))
    settings = job.plan.outgoing, job.plan.eps, job.plan.dtype, job.plan.fp8, job.backend
    return backward_by_op(grad, list(tensors), job.parameters, job.plan.input_dtype, job.trainable, *settings)


def backward_by_op(grad: Tensor, tensors: list[Any], count: int, *arguments: Any) -> list[Any]:
    """The gradients of the input and of `count` parameters. `tensors` are what forward saved, and then those."""
    weights = stack(tensors[-count:])
    x_grad, *grads = backward(grad, tensors[:-count], list(weights), *arguments)
    return [x_grad, *restack(with_omitted(grads, weights), count)]


def _forward(x: Tensor, mask: Tensor | None, weights: list[Any], save: bool, *settings: Any) -> list[Tensor]:
    """The result; then, if `save`, what backward needs."""
    return list(run_forward(job_for(x, x.dtype, weights, settings, saves=save), x, mask, *weights))


def _forward_fake(x: Tensor, mask: Tensor | None, weights: list[Any], save: bool, *settings: Any) -> list[Tensor]:
    plan = _plan(x.shape, x.dtype, weights, settings)
    vector, statistics = (plan.grid, torch.float32), ((2, *plan.grid), torch.float32)
    saved = [((*plan.grid, plan.dim), plan.dtype), vector, vector, ((plan.hidden, *plan.grid), plan.dtype), statistics]
    operands = contraction_for(plan, Target("meta")).saved_layout()
    return empty_buffers(x, [(x.shape, plan.dtype), *([*saved, *operands] if save else [])])


def _backward(
    grad: Tensor, saved: list[Tensor], weights: list[Any], input_dtype: torch.dtype, trainable: bool, *settings: Any
) -> list[Tensor]:
    """The input's gradient; then, if `trainable`, that of each weight that is not None."""
    job = job_for(grad, input_dtype, weights, settings, saves=True, trainable=trainable)
    return [tensor for tensor in _run(programs.backward, job, (grad, *saved, *weights)) if tensor is not None]


def _backward_fake(
    grad: Tensor, saved: list[Tensor], weights: list[Any], input_dtype: torch.dtype, trainable: bool, *_: Any
) -> list[Tensor]:
    grads = [weight.new_empty(weight.shape) for weight in weights if trainable and weight is not None]
    return [grad.new_empty(grad.shape, dtype=input_dtype), *grads]


def _in_place(x: Tensor, mask: Tensor | None, weights: list[Any], writes: str, chunk: int, *settings: Any) -> Any:
    job = job_for(x, x.dtype, weights, settings, in_place=InPlace(writes, chunk))
    results = run_forward(job, x, mask, *weights)
    return results[0] if results else None


def _in_groups_fake(x: Tensor, mask: Tensor | None, weights: list[Any], _: str, chunk: int, *settings: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=_plan(x.shape, x.dtype, weights, settings).dtype)


forward = direct_op(
    f"triangle(Tensor x, Tensor? mask, Tensor?[] weights, bool save, {_SETTINGS}) -> Tensor[]", _forward, _forward_fake
)
backward = direct_op(
    "triangle_backward(Tensor grad, Tensor[] saved, Tensor?[] weights, ScalarType input_dtype, bool trainable, "
    f"{_SETTINGS}) -> Tensor[]",
    _backward,
    _backward_fake,
)
# The first writes to `x`, and the second is for `writes="nothing"`.
_IN_PLACE = f"Tensor? mask, Tensor?[] weights, str writes, int chunk, {_SETTINGS}"
in_place = direct_op(f"triangle_in_place(Tensor(a!) x, {_IN_PLACE}) -> ()", _in_place, lambda *_: None)
in_groups = direct_op(f"triangle_in_groups(Tensor x, {_IN_PLACE}) -> Tensor", _in_place, _in_groups_fake)
