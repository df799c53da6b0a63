"""Launches the kernels of `rings.py`: the whole forward, and the gates' part of a wide layer's backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantlib.formats import BLOCK, SUBCHANNEL, TILE, ceil_div, round_up
from quantlib.launch import allocate, descriptor, launch
from quantlib.ops.triangle.hopper.schedule import MOST_PIECES, PAIRS, PIECE, Schedule, fitted
from quantlib.ops.triangle.layout import (
    OUTPUT,
    Folded,
    Input,
    Oriented,
    SavedO,
    TrianglePlan,
    empty_input,
    fp8_layout,
    in_place_of,
)
from quantlib.target import Target
from quantlib.tuning import Config

_CONFIGS = {2: Config(warps=4, registers=168), 3: Config(warps=4, registers=128)}  # by the number of warpgroups
_SHARE_SCALES = Config(warps=4)


def padded_width(width: int) -> int:
    return round_up(width, PIECE)


def is_narrow(plan: TrianglePlan) -> bool:
    return max(plan.dim, plan.hidden) <= PIECE


def keeps_raw(plan: TrianglePlan) -> bool:
    """Whether backward takes `o` as it is, which spares a pass. With float16 it is in float32, which no MMA takes."""
    return plan.dtype == torch.bfloat16 and is_narrow(plan)


def writes_fp8(plan: TrianglePlan) -> bool:
    """Whether inference projects straight to FP8, for which a warpgroup must hold 128 pairs."""
    return plan.fp8 and plan.dim <= PIECE


def _holds_both(plan: TrianglePlan) -> bool:
    """Whether a warpgroup can hold a tile of `o` and one of the input."""
    return padded_width(plan.dim) + padded_width(plan.hidden) <= MOST_PIECES * PIECE


def value_planes(plan: TrianglePlan) -> int:
    """How many planes inference allocates for the output's value: none if one kernel does without, or `o`'s serve."""
    return 0 if _holds_both(plan) or (plan.dtype == torch.bfloat16 and plan.dim <= plan.hidden) else plan.dim


def tile_count(plan: TrianglePlan) -> int:
    return plan.batch * plan.side * ceil_div(plan.side, PAIRS)


def pairs(tensor: Tensor | None, channels: int = PIECE) -> Any:
    return None if tensor is None else descriptor(tensor, 1, 1, PAIRS, channels)


def planes(tensor: Tensor | None, channels: int = PIECE) -> Any:
    return None if tensor is None else descriptor(tensor, 1, 1, channels, PAIRS, axes=(1, 2, 0, 3))


def _inner_schedule(x: Tensor, channels: int, plan: TrianglePlan, **options: Any) -> Schedule:
    work = Schedule((plan.dim, plan.dim), channels, padded_width(plan.hidden), joined=True, **options)
    return fitted(work, PAIRS * padded_width(plan.dim) * x.itemsize)


def _output_schedule(o: Tensor | None, x: Tensor | None, plan: TrianglePlan, **options: Any) -> Schedule:
    widths = 0 if o is None else plan.hidden, 0 if x is None else plan.dim
    sizes = (padded_width(width) * own.itemsize for width, own in zip(widths, (o, x), strict=True) if own is not None)
    return fitted(Schedule(widths, plan.dim, padded_width(plan.dim), **options), PAIRS * sum(sizes))


def _launch(
    kernel: Any,
    schedule: Schedule,
    layer: int,
    folded: Folded,
    arguments: tuple[Sequence[Any], Sequence[Tensor | None], Sequence[int | float]],
    plan: TrianglePlan,
    target: Target,
) -> None:
    """Launch for the projections from `layer` on. `arguments` are the kernel's own descriptors, tensors and scalars."""
    first = 2 * layer * padded_width(plan.hidden)
    matrices, biases = (tensor[first : first + 2 * schedule.layers * schedule.rows] for tensor in folded)
    weights = descriptor(matrices.unflatten(0, (-1, schedule.rows)), 1 + schedule.joined, schedule.channels, PIECE)
    (descriptors, tensors, scalars), blocks = arguments, min(tile_count(plan) // schedule.run, target.sms)
    constants = tile_count(plan), plan.side, *scalars, schedule
    launch(kernel, blocks, _CONFIGS[schedule.groups], (biases, *tensors), constants, (weights, *descriptors))


def _project_fp8(
    x: Tensor, mask: Tensor | None, folded: Folded, channels: range, plan: TrianglePlan, target: Target
) -> Oriented:
    from quantlib.ops.triangle.hopper.project_kernels import project_fp8_kernel  # Triton may be absent.
    from quantlib.ops.triangle.hopper.share_scales_kernel import share_scales_kernel

    own = plan._replace(hidden=len(channels))
    schedule = _inner_schedule(x, own.hidden, plan, layers=2, transposed=not plan.outgoing, run=2)
    *both, scales = allocate([*2 * [*fp8_layout(own, SUBCHANNEL)], fp8_layout(own, TILE)[1]], x.device)
    source, scalars = pairs(x if plan.outgoing else x.transpose(1, 2)), (plan.n, channels.start, plan.eps, plan.batch)
    _launch(project_fp8_kernel, schedule, 0, folded, ([source], (mask, *both), scalars), plan, target)
    rows, steps = len(both[2]), plan.side // BLOCK
    launch(share_scales_kernel, rows // BLOCK * steps, _SHARE_SCALES, (*both[2:], scales), (rows, steps))
    return Oriented(both[:2], [both[2], scales])


def project(
    x: Tensor, mask: Tensor | None, folded: Folded, save: bool, plan: TrianglePlan, target: Target,
    channels: range | None = None,
) -> tuple[Tensor | Oriented, Input | None]:  # fmt: skip
    from quantlib.ops.triangle.hopper.project_kernels import project_kernel  # Triton may be absent.

    channels = channels or range(plan.hidden)
    if writes_fp8(plan) and not save:
        return _project_fp8(x, mask, folded, channels, plan, target), None
    schedule = _inner_schedule(x, len(channels), plan, layers=2)
    ab, saved = x.new_empty((2, len(channels), *plan.grid), dtype=plan.dtype), empty_input(x, plan) if save else None
    # With these strides a tile's channels are written close together. cuBLAS has run with them up to this size.
    if not save and not plan.fp8 and len(channels) * plan.padded_pairs < 2**31:
        ab = ab.view(2, plan.side, len(channels), plan.batch, plan.side).permute(0, 2, 3, 1, 4)
    normalized, *statistics = saved or (None, None, None)
    descriptors = pairs(x), *(planes(half, schedule.channels) for half in ab), pairs(normalized, schedule.channels)
    arguments = descriptors, (mask, *statistics), (plan.n, channels.start, plan.eps)
    _launch(project_kernel, schedule, 0, folded, arguments, plan, target)
    return ab, saved


def _saved_o(saved: SavedO | None, schedule: Schedule, plan: TrianglePlan) -> tuple[Any, tuple[Tensor | None, ...]]:
    """The descriptor and the tensors to which a kernel writes it."""
    if saved is None:
        return None, (None, None)
    return None if keeps_raw(plan) else planes(saved.values, schedule.channels), tuple(saved.statistics)


def _output_values(
    o: Tensor, saved: SavedO | None, normalized: bool, folded: Folded, plan: TrianglePlan, target: Target
) -> Tensor:
    """`value_kernel`'s planes. If backward has no use for `o`, they take its place where they fit."""
    from quantlib.ops.triangle.hopper.finish_kernels import value_kernel  # Triton may be absent.

    in_place = saved is None and not normalized and not value_planes(plan)
    values = o[: plan.dim] if in_place else o.new_empty((plan.dim, *plan.grid), dtype=plan.dtype)
    schedule = _output_schedule(o, None, plan, normalized=normalized)
    kept, statistics = _saved_o(saved, schedule, plan)
    arguments = (planes(o), planes(values, schedule.channels), kept), statistics, [plan.eps]
    _launch(value_kernel, schedule, OUTPUT, folded, arguments, plan, target)
    return values


def _finish(
    out: Tensor, o: Tensor, source: Tensor, saved: SavedO | None, adds: bool, folded: Folded, plan: TrianglePlan,
    target: Target,
) -> None:  # fmt: skip
    """`source` is normalized if there is a place for the `saved` part of `o`."""
    from quantlib.ops.triangle.hopper.finish_kernels import finish_kernel  # Triton may be absent.

    values = None if _holds_both(plan) else _output_values(o, saved, False, folded, plan, target)
    operand = o if values is None else None
    schedule = _output_schedule(operand, source, plan, normalized=saved is not None, pair_bytes=adds * out.itemsize)
    kept, statistics = _saved_o(saved if values is None else None, schedule, plan)
    descriptors = planes(operand), pairs(source), planes(values, schedule.channels), pairs(out, schedule.channels), kept
    _launch(finish_kernel, schedule, OUTPUT, folded, (descriptors, statistics, [plan.eps]), plan, target)


def finish(
    o: Tensor, x: Tensor, normalized: Input | None, folded: Folded, plan: TrianglePlan, target: Target,
    adds: bool = False,
) -> tuple[Tensor, SavedO | None]:  # fmt: skip
    source, saved = (x, None) if normalized is None else (normalized.values, in_place_of(o, plan))
    out = x if adds else x.new_empty(plan.shape, dtype=plan.dtype)
    _finish(out, o, source, saved, adds, folded, plan, target)
    return out, saved


def finish_into(out: Tensor, o: Tensor, x: Tensor, folded: Folded, plan: TrianglePlan, target: Target) -> Tensor:
    """`out` may be `x`, since a warpgroup holds its whole tile before it writes."""
    _finish(out, o, x, None, False, folded, plan, target)
    return out


def gate_grads(
    layer: int, grad: Tensor, x: Input, o: Tensor | None, folded: Folded, plan: TrianglePlan, target: Target
) -> tuple[Tensor, Tensor]:
    """As `triton.launch.Stage` takes it."""
    from quantlib.ops.triangle.hopper.gate_backward_kernel import gate_backward_kernel  # Triton may be absent.

    values = None if o is None or _holds_both(plan) else _output_values(o, None, True, folded, plan, target)
    if o is None:
        schedule = _inner_schedule(x.values, plan.hidden, plan)
        sources = pairs(x.values), None, planes(grad, schedule.channels)
    else:
        operand = o if values is None else None
        schedule = _output_schedule(operand, x.values, plan, pair_bytes=grad.itemsize)
        sources = planes(operand), pairs(x.values), pairs(grad, schedule.channels)
    grads = grad.new_empty((2, schedule.results, *plan.grid))
    bias_sums = x.rstd.new_empty((tile_count(plan), 2 * schedule.results))
    descriptors = *sources, *(planes(tensor, schedule.channels) for tensor in (values, *grads))
    arguments = descriptors, (x.mask if o is None else None, bias_sums), ()
    _launch(gate_backward_kernel, schedule, layer, folded, arguments, plan, target)
    return grads.view(2 * schedule.results, -1), bias_sums
