"""Bad input to the triangle update gets an error that names its cause, before any launch."""

import enum

import pytest
import torch
from torch.autograd import forward_ad

import quantlib as ql
from quantlib.ops.triangle.layout import TrianglePlan
from quantlib.ops.triangle.op import choose
from quantlib.target import Target
from tests.support.targets import A100, GPUS, MI300
from tests.support.triangle import ALWAYS_FP8, expect_forwards, inputs_for, keywords, layer_for

Precision = enum.IntEnum("Precision", ["NONE", "DEFAULT", "TF32", "TF32x3", "IEEE"])
ones = torch.ones


def call(**changes):
    weights = keywords(layer_for(8, 4, dtype=torch.float32))
    return ql.triangle_multiplicative_update(**{"x": ones(2, 5, 5, 8), **weights, **changes})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": ones(2, 5, 6, 8)}, ValueError, r"\(2, 5, 6, 8\), but must be square"),
        ({"x": ones(5, 8)}, ValueError, "must be square"),
        ({"x": ones(2, 5, 5, 9)}, ValueError, r"x has shape \(2, 5, 5, 9\), but the weights need a last axis of 8"),
        ({"x": ones(2, 5, 5, 8).long()}, TypeError, "x is torch.int64"),
        ({"x": [1.0]}, TypeError, "x must be a torch.Tensor"),
        ({"x": ones(2, 5, 5, 8).double(), "backend": "triton"}, TypeError, 'x is float64.*backend="reference"'),
        ({"direction": "out"}, ValueError, "direction is 'out'"),
        ({"direction": ones(2, 5, 5)}, ValueError, "direction is a Tensor.*mask="),
        ({"mask": ones(2, 5)}, ValueError, r"mask has shape \(2, 5\).*needs \(2, 5, 5\)"),
        ({"mask": ones(2, 5, 1)}, ValueError, "mask has shape"),
        ({"mask": ones(2, 5, 5, 1)}, ValueError, "mask has shape"),
        ({"mask": ones(3, 5, 5)}, ValueError, "mask has shape"),
        ({"mask": 1.0}, TypeError, "mask is a float"),
        ({"mask": ones(2, 5, 5, device="meta")}, ValueError, "mask on meta"),
        ({"mask": ones(2, 5, 5, requires_grad=True), "backend": "triton"}, ql.UnsupportedError, "mask requires grad"),
        ({"g_out_weight": None}, ValueError, "g_out_weight is missing, and is never drawn at random"),
        ({"p_in_weight": ones(7, 8)}, ValueError, "p_in_weight has shape"),
        ({"p_out_weight": ones(4, 8)}, ValueError, r"p_out_weight has shape \(4, 8\).*need \(8, 4\)"),
        ({"norm_out_bias": ones(8)}, ValueError, "norm_out_bias has shape"),
        ({"g_in_bias": ones(8, device="meta")}, ValueError, "g_in_bias on meta"),
        ({"eps": 0}, ValueError, "eps is 0"),
        ({"eps": "1e-5"}, TypeError, "eps is '1e-5'"),
        ({"precision": "tf32"}, ql.UnsupportedError, "precision 'tf32' is not supported"),
        ({"precision": Precision.IEEE}, ql.UnsupportedError, "IEEE.* is not supported"),
        ({"backend": "cublaslt"}, ValueError, "no backend 'cublaslt'"),
        ({"backend": "triton"}, ql.UnsupportedError, 'not CPU. Use backend="reference"'),
    ],
)
def test_bad_arguments(changes, error, message):
    with expect_forwards(), pytest.raises(error, match=message):
        call(**changes)


@pytest.mark.parametrize("precision", [Precision.NONE, Precision.DEFAULT])
def test_the_default_precision_by_name(precision):
    assert call(precision=precision).dtype == torch.float32


def test_a_bad_environment_variable(monkeypatch):
    monkeypatch.setenv("QUANTLIB_TRIANGLE_BACKEND", "1")
    with pytest.raises(ValueError, match="QUANTLIB_TRIANGLE_BACKEND: there is no backend '1'"):
        call()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0,), ValueError, "dim is 0"),
        ((8, "incoming"), ValueError, "hidden is 'incoming'"),
        ((8, 8, "both"), ValueError, "direction is 'both'"),
        ((8, 8, "outgoing", 1), TypeError, "bias is 1"),
    ],
)
def test_bad_layers(arguments, error, message):
    with pytest.raises(error, match=message):
        ql.TriangleMultiplicativeUpdate(*arguments)


def test_a_bad_switch():
    with pytest.raises(TypeError, match="triangle is 'no'"):
        ql.BlockScaling(triangle="no")


@pytest.mark.parametrize("backend", ["reference", pytest.param(None, marks=pytest.mark.gpu)])
def test_double_backward_in_fp8_is_refused(backend):
    layer = layer_for(128, device="cpu" if backend else "cuda", backend=backend, recipe=ALWAYS_FP8)
    x, mask, _ = inputs_for(layer, 4)
    with pytest.raises(ql.UnsupportedError, match="double backward"):
        torch.autograd.grad(layer(x.requires_grad_(), mask).sum(), x, create_graph=True)


def test_a_masks_gradient_in_fp8_is_refused():
    with ql.fp8_recipe(ALWAYS_FP8), pytest.raises(ql.UnsupportedError, match="mask requires grad"):
        call(mask=ones(2, 5, 5, requires_grad=True))


@torch.no_grad()
def test_transforms_through_the_kernels_are_refused():
    x = ones(2, 5, 5, 8)
    with forward_ad.dual_level(), pytest.raises(ql.UnsupportedError, match="forward-mode AD"):
        call(x=forward_ad.make_dual(x, x), backend="triton")
    layer = layer_for(8, backend="triton")
    with pytest.raises(ql.UnsupportedError, match=r"torch\.func"):
        torch.vmap(layer)(x)


@pytest.mark.parametrize(
    ("norm", "message"),
    [(torch.nn.LayerNorm(8, eps=0.1), "1e-05 and 0.1"), (torch.nn.RMSNorm(8), "no weight and bias")],
)
def test_a_norm_that_was_swapped(norm, message):
    layer = layer_for(8)
    layer.norm_out = norm
    with pytest.raises(ql.UnsupportedError, match=message):
        layer(ones(5, 5, 8))


H100 = GPUS["sm_90"]
PLAN = TrianglePlan(1, 256, 128, 128, torch.float32, True, 1e-5, torch.bfloat16, False)


@pytest.mark.parametrize(
    ("changes", "target", "backend"),
    [
        ({}, H100, "hopper"),
        ({"dim": 64, "hidden": 50, "dtype": torch.float16, "fp8": True}, H100._replace(triton=(3, 8)), "hopper"),
        ({}, H100._replace(triton=(3, 7)), "triton"),
        ({"dim": 384, "hidden": 129}, H100, "hopper"),
        ({"hidden": 385}, H100, "triton"),
        ({"dim": 100}, H100, "triton"),
        ({"dtype": torch.float32}, H100, "triton"),
        ({"fp8": True}, GPUS["sm_120"], "triton"),
        ({}, A100, "triton"),
        ({}, MI300, "triton"),
    ],
)
def test_the_automatic_choice(changes, target, backend):
    assert choose(PLAN._replace(**changes), target, None) == backend


@pytest.mark.parametrize(
    ("changes", "target", "requested", "message"),
    [
        ({"fp8": True}, A100, None, r"needs a GPU with FP8.*BlockScaling\(triangle=False\)"),
        ({"dim": 392}, H100, "hopper", "needs widths up to 384.*Leave backend unset"),
        ({"dim": 5000}, H100, None, 'needs widths up to 4096.*backend="reference"'),
        ({"batch": 2**15}, H100, None, "Split the batch"),
        ({}, H100._replace(triton=()), None, "pip install triton"),
        ({}, Target("mps", name="MPS"), None, 'not MPS. Use backend="reference"'),
    ],
)
def test_refusals(changes, target, requested, message):
    with pytest.raises(ql.UnsupportedError, match=message):
        choose(PLAN._replace(**changes), target, requested)
