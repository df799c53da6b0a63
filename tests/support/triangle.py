"""Triangle updates with random weights, and their values in float64 by a formula of the tests' own."""

import contextlib

import torch

import quantlib as ql
from quantlib.ops.triangle.op import forwards
from tests.support.data import relative_error

DIRECTIONS = ("outgoing", "incoming")
LIMITS = {torch.bfloat16: 0.01, torch.float16: 0.002, torch.float32: 2e-5, "fp8": 0.05}
ALWAYS_FP8 = ql.BlockScaling(triangle=True)


def randomized(module):
    """Fresh layers have unit norms, and some output zero."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.normal_(std=parameter.shape[1] ** -0.5 if parameter.ndim == 2 else 0.3)
            parameter += parameter.ndim == 1 and name.endswith("weight")
    return module


def layer_for(dim, hidden=None, direction="outgoing", device="cpu", dtype=torch.bfloat16, bias=True, **options):
    return randomized(ql.TriangleMultiplicativeUpdate(dim, hidden, direction, bias, device, dtype, **options))


def inputs_for(layer, n, batch=(1,)):
    """An input whose pairs differ in mean and spread, an asymmetric mask, and an upstream gradient."""
    shape, like = (*batch, n, n), layer.p_in.weight.detach()
    x, upstream = torch.randn(2, *shape, layer.dim, device=like.device)
    spread, mean, chance = torch.rand(3, *shape, 1, device=like.device)
    return (
        (x * (0.5 + spread) + mean).to(like),
        chance[..., 0] < 0.8 if n > 1 else chance[..., 0] < 2,
        upstream.to(like),
    )


def keywords(layer):
    return {name.replace(".", "_"): parameter for name, parameter in layer.named_parameters()}


def formula(x, direction, mask, weights, eps=1e-5):
    def part(name, value):
        weight, bias = weights.get(f"{name}_weight"), weights.get(f"{name}_bias", 0)
        if not name.startswith("norm"):
            return value @ weight.T + bias
        value = (value - value.mean(-1, keepdim=True)) / (value.var(-1, correction=0, keepdim=True) + eps).sqrt()
        return value * (1 if weight is None else weight) + bias

    h = part("norm_in", x)
    a, b = (part("p_in", h) * part("g_in", h).sigmoid() * (1 if mask is None else mask[..., None])).chunk(2, -1)
    if direction == "incoming":
        a, b = a.transpose(-2, -3), b.transpose(-2, -3)
    o = torch.einsum("...ikc,...jkc->...ijc", a, b)
    return part("p_out", part("norm_out", o)) * part("g_out", h).sigmoid()


def step(layer, x, mask, upstream, block=None, forward=None):
    """The result and each gradient, by name."""
    x = x.detach().requires_grad_()
    with block or contextlib.nullcontext():
        y = (layer if forward is None else forward)(x, mask)
    layer.zero_grad()
    y.backward(upstream.to(y.dtype))
    return {"y": y.detach(), "x": x.grad} | {name: weight.grad for name, weight in keywords(layer).items()}


def exact_step(layer, x, mask, upstream):
    leaves = {name: value.detach().double().requires_grad_() for name, value in ({"x": x} | keywords(layer)).items()}
    y = formula(leaves["x"], layer.direction, mask, leaves, layer.norm_in.eps)
    return {"y": y.detach()} | dict(
        zip(leaves, torch.autograd.grad(y, list(leaves.values()), upstream.double()), strict=True)
    )


def assert_within(actual, expected, limit):
    assert {name: value.shape for name, value in actual.items()} == {name: v.shape for name, v in expected.items()}
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert all(error <= limit for error in errors.values()), errors


def check(layer, x, mask, upstream, fp8=False, autocast=None):
    """Training and inference, against float64."""

    def forward(x, mask):
        with (
            ql.fp8_recipe(ALWAYS_FP8, enabled=fp8),
            torch.autocast(x.device.type, autocast, enabled=autocast is not None),
        ):
            return layer(x, mask)

    actual, expected = step(layer, x, mask, upstream, forward=forward), exact_step(layer, x, mask, upstream)
    with torch.no_grad():
        actual["inference"], expected["inference"] = forward(x, mask), expected["y"]
    assert actual["y"].dtype == actual["inference"].dtype == (autocast or x.dtype)
    assert_within(actual, expected, LIMITS["fp8" if fp8 else autocast or x.dtype])
    return actual


@contextlib.contextmanager
def expect_forwards(**counts):
    before = forwards.copy()
    yield
    assert forwards - before == counts
