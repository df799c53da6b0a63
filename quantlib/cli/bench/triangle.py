"""Suites for the triangle update: batch 1, with a mask, and bf16 throughout unless under autocast."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from quantlib.cli.bench.kernels import random
from quantlib.cli.bench.peers import may_fail, peers_for
from quantlib.cli.bench.race import Call, Row, check, geometric_means, graphed, memory_rows, race, speed_rows
from quantlib.modules.triangle import TriangleMultiplicativeUpdate, triangle_multiplicative_update
from quantlib.recipes.context import fp8_recipe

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

Update = Callable[..., Tensor]

_OURS: dict[str, Update] = {
    "quantlib": triangle_multiplicative_update,
    "quantlib FP8": fp8_recipe()(triangle_multiplicative_update),
    'backend="triton"': partial(triangle_multiplicative_update, backend="triton"),
}


class _Case:
    def __init__(self, n: int, width: int = WIDTH, direction: str = "outgoing", autocast: bool = False) -> None:
        dtype = torch.float32 if autocast else torch.bfloat16
        layer = TriangleMultiplicativeUpdate(width, device="cuda", dtype=dtype)
        self.weights = {name.replace(".", "_"): weight for name, weight in layer.named_parameters()}
        self.x, self.upstream = (random(n * n, width).view(1, n, n, width) for _ in range(2))
        self.x, self.mask = self.x.to(dtype).requires_grad_(), (torch.rand(1, n, n, device="cuda") < 0.9).to(dtype)
        self.direction, self.autocast = direction, autocast

    def _forward(self, update: Update) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=self.autocast, cache_enabled=False):
            return update(self.x, self.direction, self.mask, **self.weights)

    def infer(self, update: Update) -> Tensor:
        with torch.no_grad():
            return self._forward(update)

    def train(self, update: Update) -> tuple[Tensor, ...]:
        y = self._forward(update)
        return y.detach(), *torch.autograd.grad(y, (self.x, *self.weights.values()), self.upstream)


def _checked(case: _Case) -> dict[str, Update]:
    """The peers, which set the baseline, and then ours. Each must agree with the portable kernels."""
    expected, updates = case.train(_OURS['backend="triton"']), {}
    for name, update in (peers_for("triangle") | _OURS).items():
        with may_fail(name, only_if=name not in _OURS):
            check(
                name,
                (case.infer(update), *case.train(update)),
                (expected[0], *expected),
                0.06 if "FP8" in name else 0.02,
            )
            updates[name] = update
    return updates


def _gpu_rows(name: str, calls: dict[str, Call], rounds: int) -> list[Row]:
    torch.cuda.empty_cache()
    return speed_rows(name, race({candidate: graphed(call) for candidate, call in calls.items()}, rounds))


def triangle_suite(rounds: int) -> Iterator[Row]:
    for sizes in SIZES:
        training: list[Row] = []
        for n in sizes:
            case = _Case(n)
            updates = _checked(case)
            steps: dict[str, Call] = {name: partial(case.train, update) for name, update in updates.items()}
            yield from memory_rows(f"N = {n}, training, peak", steps)
            if n == SIZES[0][0]:
                yield from speed_rows(f"N = {n}, training, eager wall time", race(steps, rounds))
            forwards: dict[str, Call] = {name: partial(case.infer, update) for name, update in updates.items()}
            yield from memory_rows(f"N = {n}, forward, peak", forwards)
            yield from _gpu_rows(f"N = {n}, forward", forwards, rounds)
            training += _gpu_rows(f"N = {n}, training", steps, rounds)
        yield from training + geometric_means(f"N = {', '.join(map(str, sizes))}, training, geometric mean", training)


def shapes_suite(rounds: int) -> Iterator[Row]:
    for n, width, direction, autocast in OTHER_CASES:
        case, name = (
            _Case(n, width, direction, autocast),
            f"N = {n}, width {width}, {direction}{', autocast' * autocast}",
        )
        updates = {key: update for key, update in _checked(case).items() if key == "quantlib" or key not in _OURS}
        for mode, call in (("forward", case.infer), ("training", case.train)):
            yield from _gpu_rows(f"{name}, {mode}", {key: partial(call, f) for key, f in updates.items()}, rounds)
