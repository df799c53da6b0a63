"""The triangle update on each backend, and the stages that both share."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantlib.cli.harness.workloads.base import (
    BFLOAT16_TOLERANCE,
    LIGHT_TILE,
    Workload,
    backend_on,
    candidates,
    non_fp8_unsupported_reason,
    raw_buffers,
    varied_matrix,
)
from quantlib.formats import E4M3, SUBCHANNEL, TILE, ScalingFormat
from quantlib.modules.triangle import batch_update
from quantlib.ops.triangle.contraction import FP8
from quantlib.ops.triangle.layout import Folded, TrianglePlan, Weights
from quantlib.ops.triangle.op import BACKENDS, choose
from quantlib.quantize.reference import quantize
from quantlib.target import Target, triton_unsupported_reason

_NORM = candidates("warps tile_m", (4, 16), (4, 32), (4, 64), (8, 64), (8, 128))
_PROJECTION = candidates(
    "warps stages tile_m tile_n tile_k", (4, 3, 64, 64, 64), (4, 4, 128, 64, 32), (8, 3, 128, 128, 32)
)
_PROJECTION_32 = candidates("warps stages tile_m tile_n tile_k", (4, 3, 64, 64, 32), (8, 2, 64, 128, 16))
_FOLDING = {
    "triangle_fold": candidates("warps", (2,), (4,)),
    "triangle_unfold": candidates("warps tile_m", (2, 16), (4, 64), (8, 128)),
    "triangle_norm_gradients": candidates("warps tile_m tile_n", (4, 256, 4), (8, 1024, 4), (16, 1024, 8)),
}


def typical_plan(
    n: int = 384, width: int = 128, dtype: torch.dtype = torch.bfloat16, fp8: bool = False
) -> TrianglePlan:
    return TrianglePlan(1, n, width, width, dtype, True, 1e-5, dtype, fp8)


def _weights(width: int, dtype: torch.dtype) -> list[Tensor]:
    """Random parameters, in the order of `Weights`."""
    tensors = []
    for rows in (0, 2 * width, 2 * width, 0, width, width):
        weight = torch.randn(rows, width) / width**0.5 if rows else 1 + 0.3 * torch.randn(width)
        tensors += [weight.to(dtype), (0.3 * torch.randn(len(weight))).to(dtype)]
    return tensors


def _step_inputs(n: int, width: int, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
    """The pairs differ in mean and spread, and the mask is asymmetric."""
    (x, upstream), (spread, mean, chance) = torch.randn(2, 1, n, n, width), torch.rand(3, 1, n, n, 1)
    return [upstream.to(dtype), chance[..., 0] < 0.8, (x * (0.5 + spread) + mean).to(dtype), *_weights(width, dtype)]


def _step(backend: str, target: Target, upstream: Tensor, mask: Tensor, *tensors: Tensor) -> list[Tensor]:
    x, *weights = leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = batch_update(x, mask, Weights(*weights), (True, 1e-5, x.dtype, False, backend_on(backend, target)))
    return [y.detach(), *torch.autograd.grad(y, leaves, upstream)]


def _inference(fp8: bool, target: Target, upstream: Tensor, mask: Tensor, x: Tensor, *weights: Any) -> list[Tensor]:
    """Incoming, where `_step` is outgoing."""
    return [batch_update(x, mask, Weights(*weights), (False, 1e-5, x.dtype, fp8, backend_on("hopper", target)))]


def _fold_inputs(parts: int, width: int) -> list[Any]:
    sums = Folded(torch.randn(parts, 6 * width, width).bfloat16(), torch.randn(parts, 6 * width))
    return [sums, *_weights(width, torch.bfloat16)]


def _folded_by_formula(w: Any) -> list[Tensor]:
    """The folded matrices and biases, by the formula of `norm_folding.py` and in the order of `Folded`."""
    norm_in, norm_out = (w.norm_in_weight, w.norm_in_bias), (w.norm_out_weight, w.norm_out_bias)
    halves = [
        (weight.chunk(2)[half], bias.chunk(2)[half], *norm_in)
        for half in range(2)
        for weight, bias in ((w.p_in_weight, w.p_in_bias), (w.g_in_weight, w.g_in_bias))
    ]
    layers = [*halves, (w.p_out_weight, w.p_out_bias, *norm_out), (w.g_out_weight, w.g_out_bias, *norm_in)]
    matrices = torch.cat([weight * gamma for weight, _, gamma, _ in layers])
    return [matrices - matrices.mean(1, True), torch.cat([weight @ beta + bias for weight, bias, _, beta in layers])]


def _fold(target: Target, sums: Folded, *tensors: Any) -> list[Tensor]:
    """Fold and unfold, with partial sums like those of the backend that this GPU gets."""
    whole = Folded(*(part.sum(0, keepdim=True, dtype=torch.float32) for part in sums))
    if target.vendor == "cpu":
        leaves: Any = [tensor.float().requires_grad_() for tensor in tensors]
        folded = _folded_by_formula(Weights(*leaves))
        return [*(part.detach() for part in folded), *torch.autograd.grad(folded, leaves, [part[0] for part in whole])]
    from quantlib.ops.triangle.norm_folding import fold, unfold  # Triton may be absent.

    plan, weights = typical_plan(width=len(tensors[0])), Weights(*tensors)
    name = choose(plan, target, None)
    grads = unfold(sums if name == "hopper" else whole, weights, plan, BACKENDS[name], target)
    return [*fold(weights, plan, BACKENDS[name], target), *grads]


def _planes(side: int, width: int) -> list[Tensor]:
    return [varied_matrix(2 * width * side, side).view(2, width, 1, side, side)]


def _quantize_planes(target: Target, ab: Tensor) -> list[Tensor]:
    """What backward takes of `a` and `b`, and then what forward does."""
    _, width, _, _, side = ab.shape
    if target.vendor == "cpu":
        operands = zip((*ab.mT, *ab), (TILE, TILE, SUBCHANNEL, TILE), strict=True)
        results = [
            quantize(planes.reshape(-1, side), ScalingFormat(block, E4M3, pow2=True)) for planes, block in operands
        ]
        return raw_buffers(results)
    contraction = FP8(typical_plan(side, width, fp8=True), target)
    return [*contraction.take_ab(ab, save=True), *contraction._buffers["a"], *contraction._buffers["b"]]


_workload = partial(
    Workload,
    family="triangle",
    inputs=_step_inputs,
    call=partial(_step, "triton"),
    checked=(37, 128),
    tolerance=0.2,  # The kernels round several stages to bfloat16, and the reference only its results.
    persistent=True,
    unsupported_reason=non_fp8_unsupported_reason,
    way_around="set QUANTLIB_TRIANGLE_BACKEND=reference",
)
_hopper = partial(
    _workload,
    unsupported_reason=partial(BACKENDS["hopper"].unsupported_reason, typical_plan()),
    way_around="set QUANTLIB_DISABLE=hopper",
)

WORKLOADS = [
    _hopper(name="triangle on hopper", call=partial(_step, "hopper")),
    _hopper(name="triangle on hopper, wide", call=partial(_step, "hopper"), checked=(37, 384)),
    _hopper(name="triangle on hopper, inference", call=partial(_inference, False)),
    _hopper(name="triangle on hopper, FP8 inference", call=partial(_inference, True), checked=(137, 128)),
    _workload(
        name="triangle on triton",
        timed=(384, 128),
        tunes={"triangle_norm": _NORM, "triangle_norm_planes": _NORM}
        | {"triangle_gated": _PROJECTION, "triangle_gated_backward": _PROJECTION},
    ),
    _workload(
        name="triangle on triton in float32",
        inputs=partial(_step_inputs, dtype=torch.float32),
        timed=(256, 128),
        tunes={"triangle_gated_32": _PROJECTION_32},
        tolerance=0.03,  # The user's environment may allow TF32.
    ),
    _workload(
        name="triangle's folded norms",
        inputs=_fold_inputs,
        call=_fold,
        checked=(132, 128),
        timed=(132, 128),
        tunes=_FOLDING,
        tolerance=BFLOAT16_TOLERANCE,
    ),
    _workload(
        name="triangle's FP8 operands",
        inputs=_planes,
        call=_quantize_planes,
        checked=(256, 2),
        timed=(768, 128),
        tunes={"triangle_quantize": LIGHT_TILE},
        tolerance=0,
        unsupported_reason=triton_unsupported_reason,
        way_around="keep the triangle update out of FP8, with BlockScaling(triangle=False)",
    ),
]
