"""Suites for the triangle update: batch 1, with a mask, and bf16 throughout unless under autocast."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import quantlib as ql
from quantlib.cli.bench import inputs
from quantlib.cli.bench.baselines import baselines_for
from quantlib.cli.bench.driver import Candidate, Case, Measurement, PeakMemory, Suite, Timing, compare, mean_speeds
from quantlib.cli.bench.inputs import random, training_step

WIDTH = 128
SIZES = ((384, 512, 768), (1024, 2048), (1280, 1536))  # Each group gets a geometric mean.
# N, the width, the direction, and whether the tensors are float32 under autocast.
OTHER_CASES = (
    (768, 128, "incoming", False),
    (768, 128, "outgoing", True),
    (701, 128, "outgoing", False),
    (768, 64, "outgoing", False),
    (768, 256, "outgoing", False),
    (768, 384, "outgoing", False),
)
ERROR_N, DEPTHS = 256, (1, 2, 4, 8, 16, 32, 48)

_FP8 = ql.BlockScaling(triangle=True)
_OURS: dict[str, Callable[..., Tensor]] = {
    "quantlib": ql.triangle_multiplicative_update,
    "quantlib FP8": ql.fp8_recipe(_FP8)(ql.triangle_multiplicative_update),
    'backend="triton"': partial(ql.triangle_multiplicative_update, backend="triton"),
}


def _cases(n: int, width: int = WIDTH, direction: str = "outgoing", autocast: bool = False) -> tuple[Case, Case]:
    """Training and forward alone, not yet named. The other libraries come first, and all must agree with "triton"."""
    dtype = torch.float32 if autocast else torch.bfloat16
    layer = ql.TriangleMultiplicativeUpdate(width, device=inputs.DEVICE, dtype=dtype)
    weights = {name.replace(".", "_"): weight for name, weight in layer.named_parameters()}
    x, upstream = random(1, n, n, width).to(dtype).requires_grad_(), random(1, n, n, width)
    mask = (torch.rand(1, n, n, device=inputs.DEVICE) < 0.9).to(dtype)

    def forward(update: Callable[..., Tensor]) -> Tensor:
        with torch.autocast(inputs.DEVICE, torch.bfloat16, enabled=autocast, cache_enabled=False):
            return update(x, direction, mask, **weights)

    training, inference = {}, {}
    for name, update in (baselines_for("triangle") | _OURS).items():
        candidate = partial(Candidate, tolerance=0.06 if "FP8" in name else 0.02, optional=name not in _OURS)
        training[name] = candidate(training_step(forward, [update], (x, *weights.values()), upstream))
        inference[name] = candidate(partial(torch.no_grad()(forward), update))
    reference = training['backend="triton"'].call
    return Case("", training, reference=reference), Case("", inference, reference=lambda: reference()[0])


def triangle_suite() -> Suite:
    for sizes in SIZES:
        for n in sizes:
            eager = [Timing(", eager wall time")] if n == SIZES[0][0] else []
            training, inference = _cases(n)
            yield training._replace(name=f"N = {n}, training", metrics=[PeakMemory(), *eager, Timing(clock="gpu")])
            yield inference._replace(name=f"N = {n}, forward", metrics=[PeakMemory(), *eager, Timing(clock="gpu")])
        yield partial(
            mean_speeds, case=f"N = {', '.join(map(str, sizes))}, training, geometric mean", ending="training"
        )


def shapes_suite() -> Suite:
    metrics = [Timing(clock="gpu", only=(*baselines_for("triangle"), "quantlib"))]
    for n, width, direction, autocast in OTHER_CASES:
        name = f"N = {n}, width {width}, {direction}{', autocast' * autocast}"
        training, inference = _cases(n, width, direction, autocast)
        yield inference._replace(name=f"{name}, forward", metrics=metrics)
        yield training._replace(name=f"{name}, training", metrics=metrics)


def _alone(layers: nn.ModuleList, z: Tensor, mask: Tensor) -> Tensor:
    return layers[0](z, mask)


def _residual(layers: nn.ModuleList, z: Tensor, mask: Tensor) -> Tensor:
    for layer in layers:
        z = z + checkpoint(layer, z, mask, use_reentrant=False)
    return z


def _error_rows(case: str, model: Callable[..., Tensor], layers: nn.ModuleList) -> Iterator[Measurement]:
    """Errors under autocast, so that the residual stream stays in float32. A tenth of the tokens are padding."""
    z, upstream = torch.randn(2, 1, ERROR_N, ERROR_N, WIDTH, device=inputs.DEVICE)
    tokens = torch.arange(ERROR_N, device=inputs.DEVICE) < 0.9 * ERROR_N
    mask, exact = (tokens[:, None] & tokens[None, :])[None], copy.deepcopy(layers).double()
    for layer in exact:
        layer.backend = "reference"  # type: ignore[assignment]

    def results(layers: nn.ModuleList, z: Tensor, fp8: bool) -> list[Tensor]:
        with ql.fp8_recipe(_FP8, enabled=fp8), torch.autocast(inputs.DEVICE, torch.bfloat16):
            y = model(layers, z.requires_grad_(), mask)
        grad = (upstream * mask[..., None]).to(y.dtype)
        return [y.detach(), *torch.autograd.grad(y, (z, *layers.parameters()), grad)]

    expected, errors = results(exact, z.double(), False), {}
    for name, fp8 in (("bf16", False), ("FP8", True)):
        pairs = zip(results(layers, z.detach(), fp8), expected, strict=True)
        y, z_grad, *weights = (100 * float((got - want).norm() / want.norm()) for got, want in pairs)
        errors[name] = y, z_grad, max(weights)
    for index, what in enumerate(("output", "input gradient", "worst parameter gradient")):
        yield from compare(f"{case}, {what}", {name: error[index] for name, error in errors.items()}, "%", "error")


def error_suite() -> Suite:
    """The error against float64 of one layer, and of residual blocks of a new outgoing and incoming update."""
    directions = ("outgoing", "incoming") * max(DEPTHS)
    layers = nn.ModuleList(
        ql.TriangleMultiplicativeUpdate(WIDTH, direction=way, device=inputs.DEVICE) for way in directions
    )
    yield from _error_rows("one layer", _alone, layers[:1])
    for depth in DEPTHS:
        yield from _error_rows(f"{depth} blocks", _residual, layers[: 2 * depth])
