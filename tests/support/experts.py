"""One layer of transformers' experts, its inputs, and a step of it."""

import torch

from tests.support.data import relative_error
from tests.support.hugging_face import mixture
from tests.support.training import gradients


def layer_of(kind, device="cpu", **options):
    return mixture(kind, device, **options).model.layers[0].mlp.experts


def routed(layer, tokens=150, picks=2, width=144):
    """The last expert gets no token."""
    weight = layer.down_proj
    choices = torch.rand(tokens, layer.num_experts - 1).argsort()[:, :picks].to(weight.device)
    return torch.randn(tokens, width).to(weight), choices, torch.rand(tokens, picks).to(weight)


def step(layer, x, choices, weights, forward=None):
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    return [*gradients((forward or layer)(x, choices, weights), x, layer), weights.grad]


def assert_close(actual, expected, tolerance):
    for got, want in zip(actual, expected, strict=True):
        assert (got is None) == (want is None)
        assert got is None or (got.dtype == want.dtype and relative_error(got, want) < tolerance)
