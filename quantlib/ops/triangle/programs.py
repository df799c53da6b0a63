"""The triangle update's stages in their order: forward, backward and in place. Each is a launch plan's program.

They take `x` (..., N, N, dim) in any layout, a mask that broadcasts, and the parameters of `stacking.py`.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.formats import HIGH_PRECISION_DTYPES
from quantlib.launch import contiguous, ensure_aligned
from quantlib.launch_plan import keep_peak
from quantlib.ops.triangle.channel_groups import channel_groups, original_peak
from quantlib.ops.triangle.contraction import contraction_for, result_dtype
from quantlib.ops.triangle.layout import Folded, Input, SavedO, TrianglePlan, TriangleStages, Weights
from quantlib.ops.triangle.reference import reached_pairs
from quantlib.ops.triangle.stacking import restack, stack_for_kernels, with_omitted
from quantlib.ops.triangle.triton import launch as triton_backend
from quantlib.target import Target


class InPlace(NamedTuple):
    """A call of OpenFold's `inplace_safe` path, which must take no more memory than that does."""

    writes: str  # What `x` holds afterwards: the "sum" of itself and the update, the "update", or "nothing" new.
    chunk: int  # How many rows of pairs the original takes at a time, or 0 for all.


class Job(NamedTuple):
    """The settings of these programs."""

    plan: TrianglePlan
    target: Target
    backend: str
    stages: TriangleStages
    saves: bool = False  # Forward also gives what backward needs.
    trainable: bool = False  # Backward gives the parameters' gradients.
    parameters: int = len(Weights._fields)  # how many there are
    in_place: InPlace | None = None


def mask_of_pairs(mask: Tensor, x: Tensor) -> Tensor:
    """A checked mask as (batch, N, N), in a dtype that the kernels read."""
    if mask.dtype != torch.bool and mask.dtype not in HIGH_PRECISION_DTYPES:
        mask = mask.to(torch.promote_types(x.dtype, torch.float32))
    shape = math.prod(x.shape[:-3]), *x.shape[-3:-1]
    if mask.shape == shape:
        return mask
    return mask.expand(*[1] * max(mask.ndim - x.ndim + 1, 0), *x.shape[:-1]).reshape(shape)


def _reshaped(result: Tensor, like: Tensor) -> Tensor:
    """To autograd this is no view, which a layer must not return."""
    return result if like.ndim == result.ndim else result.view(like.shape).detach()


def _fold(job: Job, weights: Weights) -> Folded:
    from quantlib.ops.triangle.norm_folding import fold  # Triton may be absent.

    return fold(weights, job.plan, job.stages, job.target)


def forward(job: Job, x: Tensor, mask: Tensor | None, *parameters: Any) -> list[Tensor]:
    """The result; then, if the job `saves`, what backward needs."""
    keep_peak()
    plan, target, stages = job.plan, job.target, job.stages
    folded = _fold(job, stack_for_kernels(parameters, target))
    pairs, mask = x.contiguous().view(plan.shape), None if mask is None else mask_of_pairs(mask, x).contiguous()
    ab, normalized = stages.project(pairs, mask, folded, job.saves, plan, target)
    contraction = contraction_for(plan, target)
    operands = contraction.take_ab(ab, job.saves)
    del ab
    out, o = stages.finish(contraction.gemm("o"), pairs, normalized, folded, plan, target)
    if not job.saves or normalized is None or o is None:
        return [_reshaped(out, x)]
    if mask is not None and (plan.fp8 or plan.dtype == torch.float16):
        o.statistics[0].mul_(reached_pairs(normalized.mask, plan.outgoing))
    return [_reshaped(out, x), *normalized, *o, *operands]


def backward(job: Job, upstream: Tensor, *tensors: Any) -> list[Tensor | None]:
    """The gradients of the input and of each parameter, from what forward saved and then the parameters."""
    from quantlib.ops.triangle.norm_folding import unfold

    keep_peak()
    plan, target, stages = job.plan, job.target, job.stages
    weights = stack_for_kernels(tensors[-job.parameters :], target)
    grad, *saved = contiguous(upstream.to(plan.dtype), *tensors[: -job.parameters])
    x, o, folded = Input(*saved[:3]), SavedO(*saved[3:5]), _fold(job, weights)
    sums = stages.empty_sums(folded, plan, target) if job.trainable else None
    grad, share = stages.finish_backward(grad.view(plan.shape), x, o, folded, sums, plan, target)
    contraction = contraction_for(plan, target)
    contraction.restore(saved[5:], grad)
    del grad
    for half, result in enumerate(("a_grad", "b_grad")):
        share = stages.project_backward(half, contraction.gemm(result), x, share, folded, sums, plan, target)
    grads = [] if sums is None else unfold(sums, weights, plan, stages, target)
    return [_reshaped(share, upstream), *restack(with_omitted(grads, weights), job.parameters)]


def _contract(job: Job, x: Tensor, mask: Tensor | None, folded: Folded, channels: range, out: Tensor | None) -> Tensor:
    """These channels of `o`."""
    contraction = contraction_for(job.plan._replace(hidden=len(channels)), job.target)
    contraction.take_ab(job.stages.project(x, mask, folded, False, job.plan, job.target, channels)[0], False)
    return contraction.gemm("o", out)


def _contract_groups(job: Job, x: Tensor, mask: Tensor | None, folded: Folded, groups: list[range]) -> Tensor:
    if len(groups) == 1:
        return _contract(job, x, mask, folded, groups[0], None)
    o = x.new_empty((job.plan.hidden, *job.plan.grid), dtype=result_dtype("o", job.plan))
    for channels in groups:
        _contract(job, x, mask, folded, channels, o[channels.start : channels.stop])
    return o


def in_place(job: Job, x: Tensor, mask: Tensor | None, *parameters: Any) -> list[Tensor]:
    """Inference within the memory of the original's in-place path. It gives the result only if it leaves `x` alone."""
    assert job.in_place is not None
    keep_peak()
    plan, target, (writes, chunk) = job.plan, job.target, job.in_place
    folded = _fold(job, stack_for_kernels(parameters, target))
    pairs = ensure_aligned(x.contiguous()).view(plan.shape)
    mask = None if mask is None else mask_of_pairs(mask, x).contiguous()
    copied, in_slabs = pairs.data_ptr() != x.data_ptr(), job.stages is triton_backend
    overwrites = writes == "update" and (in_slabs or x.dtype == plan.dtype)
    has_result = writes != "sum" and not overwrites
    # The mask may be a copy too, and slices of the folded matrices.
    held = copied * pairs.nbytes + (0 if mask is None else mask.nbytes) + 2 * sum(part.nbytes for part in folded)
    groups = channel_groups(plan, original_peak(plan, chunk) - held, in_slabs, has_result)
    o = _contract_groups(job, pairs, mask, folded, groups)
    if overwrites:
        out = job.stages.finish_into(pairs, o, pairs, folded, plan, target)
    else:
        out, _ = job.stages.finish(o, pairs, None, folded, plan, target, writes == "sum")
    if writes == "nothing":
        return [_reshaped(out, x)]
    if copied or has_result:
        x.copy_(out.view(x.shape))
    return []
