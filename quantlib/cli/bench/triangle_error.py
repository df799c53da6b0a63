"""The triangle update's error against float64: for one layer, and through a stack of residual blocks."""

import copy
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from quantlib.cli.bench.race import Row
from quantlib.modules.triangle import TriangleMultiplicativeUpdate
from quantlib.recipes.context import fp8_recipe

N, WIDTH = 256, 128
DEPTHS = (1, 2, 4, 8, 16, 32, 48)


def _alone(layers: nn.ModuleList, z: Tensor, mask: Tensor) -> Tensor:
    return layers[0](z, mask)


def _residual(layers: nn.ModuleList, z: Tensor, mask: Tensor) -> Tensor:
    for layer in layers:
        z = z + checkpoint(layer, z, mask, use_reentrant=False)
    return z


def _rows(case: str, model: Callable[..., Tensor], layers: nn.ModuleList) -> Iterator[Row]:
    """Under autocast, so that the residual stream stays in float32. A tenth of the tokens are padding."""
    z, upstream = torch.randn(2, 1, N, N, WIDTH, device="cuda")
    tokens = torch.arange(N, device="cuda") < 0.9 * N
    mask, exact = (tokens[:, None] & tokens[None, :])[None], copy.deepcopy(layers).double()
    for layer in exact:
        layer.backend = "reference"  # type: ignore[assignment]

    def results(layers: nn.ModuleList, z: Tensor, fp8: bool) -> list[Tensor]:
        with fp8_recipe(enabled=fp8), torch.autocast("cuda", torch.bfloat16):
            y = model(layers, z.requires_grad_(), mask)
        return [
            y.detach(),
            *torch.autograd.grad(y, (z, *layers.parameters()), (upstream * mask[..., None]).to(y.dtype)),
        ]

    expected, errors = results(exact, z.double(), False), {}
    for name, fp8 in (("bf16", False), ("FP8", True)):
        pairs = zip(results(layers, z.detach(), fp8), expected, strict=True)
        y, z_grad, *weights = (100 * float((got - want).norm() / want.norm()) for got, want in pairs)
        errors[name] = y, z_grad, max(weights)
    for index, what in enumerate(("output", "input gradient", "worst parameter gradient")):
        for name, error in errors.items():
            yield Row(f"{case}, {what}", name, error[index], "%", error[index] / errors["bf16"][index], "error")


def error_suite(rounds: int) -> Iterator[Row]:
    """A block is an outgoing and an incoming update, freshly initialized."""
    directions = ("outgoing", "incoming") * max(DEPTHS)
    layers = nn.ModuleList(TriangleMultiplicativeUpdate(WIDTH, direction=way, device="cuda") for way in directions)
    yield from _rows("one layer", _alone, layers[:1])
    for depth in DEPTHS:
        yield from _rows(f"{depth} blocks", _residual, layers[: 2 * depth])
