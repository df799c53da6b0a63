"""The parts of the triangle update's "hopper" backend: its schedules, and its operands in FP8."""

import itertools

import pytest
import torch

from quantlib.formats import E4M3, SUBCHANNEL, TILE, ScalingFormat
from quantlib.ops.triangle.hopper import launch as hopper
from quantlib.ops.triangle.hopper import streaming
from quantlib.ops.triangle.layout import Folded, Input, TrianglePlan
from quantlib.quantize.reference import quantize
from quantlib.target import gluon_unsupported_reason, target_of
from quantlib.tensor import QuantizedTensor
from tests.support.data import label
from tests.support.targets import GPUS

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def folded_for(plan, device):
    dim, hidden = map(hopper.padded_width, (plan.dim, plan.hidden))
    matrices = torch.randn(4 * hidden + 2 * dim, max(dim, hidden), device=device) / dim**0.5
    return Folded(matrices.to(plan.dtype), matrices[:, 0].clone())


@pytest.mark.parametrize(("given", "dtype"), [(BF16, BF16), (FP32, BF16), (FP16, FP16), (FP32, FP16)], ids=label)
def test_every_width_has_a_schedule_for_each_kernel(monkeypatch, given, dtype):
    target, kernels = GPUS["sm_90"], set()
    monkeypatch.setattr(streaming, "launch", lambda kernel, *_: kernels.add(kernel.__name__))
    for dim, hidden in itertools.product((8, 136, 384), (1, 256, 384)):
        plan = TrianglePlan(1, 128, dim, hidden, given, True, 1e-5, dtype, True)
        with torch.device("meta"):
            x, folded = torch.empty(plan.shape, dtype=given), folded_for(plan, "meta")
            o, saved = torch.empty(hidden, *plan.grid, dtype=dtype), Input(x.to(dtype), *torch.empty(2, *plan.grid))
            for save in (False, True):
                hopper.project(x, None, folded, save, plan, target)
                hopper.finish(
                    o if dtype == BF16 else o.float(), x, saved if save else None, folded, plan, target, not save
                )
            streaming.gate_grads(0, o, saved, None, folded, plan, target)
            streaming.gate_grads(2, saved.values, saved, o, folded, plan, target)
    assert len(kernels) == 6


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(
    ("outgoing", "dim", "hidden", "dtype"), [(True, 128, 128, BF16), (False, 128, 40, FP16), (False, 64, 200, BF16)]
)
def test_the_projection_to_fp8_quantizes_the_planes(outgoing, dim, hidden, dtype):
    """Rows of the mask differ by powers of two, so that a tile's rows do not agree on a scale."""
    if reason := gluon_unsupported_reason(target := target_of(torch.device("cuda"))):
        pytest.skip(reason)
    plan = TrianglePlan(2, 150, dim, hidden, dtype, outgoing, 1e-5, dtype, True)
    x, folded = torch.randn(plan.shape, device="cuda", dtype=dtype), folded_for(plan, "cuda")
    factors = 2.0 ** torch.randint(-6, 3, (2, 150, 1), device="cuda") * torch.rand(2, 150, 1, device="cuda").lt(0.9)
    mask = factors * torch.rand(2, 150, 150, device="cuda").lt(0.8)
    mask = mask if outgoing else mask.mT.contiguous()
    oriented, planes = (hopper.project(x, mask, folded, save, plan, target)[0] for save in (False, True))
    a, b = (planes if outgoing else planes.mT).reshape(2, -1, plan.side)

    expected = quantize(a, ScalingFormat(SUBCHANNEL, E4M3, pow2=True)).dequantize(FP32)
    assert torch.equal(QuantizedTensor(*oriented.a, a.shape, SUBCHANNEL).dequantize(FP32), expected)
    actual, tiled = QuantizedTensor(*oriented.b, b.shape, TILE), quantize(b, ScalingFormat(TILE, E4M3, pow2=True))
    raised = actual.scale / tiled.scale
    assert set(raised.unique().tolist()) <= {1, 2, 4, 8}
    subnormal_step = actual.scale.repeat_interleave(128, 0).repeat_interleave(128, 1) * 2.0**-9
    assert ((actual.dequantize(FP32) - b).abs() <= torch.maximum(b.abs() / 16, subnormal_step)).all()
