"""Suites for `Linear` and `GatedMLP` on bf16 tensors, eager unless a name says otherwise."""

import contextlib
import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import quantlib as ql
from quantlib.cli.bench.baselines import baselines_for, may_fail
from quantlib.cli.bench.driver import MEMORY_AND_SPEED, Candidate, Case, Suite, Timing, mean_speeds
from quantlib.cli.bench.inputs import RECIPES, bf16, random, training_step
from quantlib.cli.harness.recipes import PRESETS
from quantlib.formats import E5M2

TOKENS = 16384
SHAPES = ((4096, 4096), (14336, 4096), (4096, 14336))
SWEEP_TOKENS, SWEEP_WIDTHS = (2048, 8192, 32768), (1024, 1536, 2048, 3072, 4096)
MLP_SHAPE = (4096, 14336)
MICRO_BATCHES, MICRO_TOKENS, DECODED = 8, 4096, 32

_RAGGED = "quantlib, one token fewer"


def _linear_step(forward: Callable[[Tensor], Tensor], weight: Tensor, x: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    y = forward(x)
    y.backward(grad)
    results: Any = y.detach(), x.grad, weight.grad
    x.grad = weight.grad = None  # Kept for every candidate, they would fill a small GPU.
    return results


@torch.no_grad()
def _linear_reference(weight: Tensor, x: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    return x @ weight.T, grad @ weight, grad.T @ x


def linear_candidates(
    tokens: int, out_features: int, in_features: int, recipes: dict[str, ql.Recipe], baselines: str = ""
) -> dict[str, Candidate]:
    """Steps of one layer: in bf16, under each recipe, and in the other libraries of the suite `baselines`."""
    original = nn.Linear(in_features, out_features, bias=False, **bf16())
    x, grad = random(tokens, in_features), random(tokens, out_features)

    def candidate(forward: Callable[[Tensor], Tensor], weight: Tensor, rows: int = tokens) -> Candidate:
        tensors = weight, x[:rows].detach().requires_grad_(), grad[:rows]
        return Candidate(partial(_linear_step, forward, *tensors), 0.08, partial(_linear_reference, *tensors))

    candidates = {"bf16": candidate(original, original.weight)}
    for name, recipe in recipes.items():
        ql.convert(layer := copy.deepcopy(original))
        ours = candidate(ql.fp8_recipe(recipe)(layer.__call__), layer.weight, tokens - (name == _RAGGED))
        candidates[name] = ours._replace(refusable=True)
    for name, make in baselines_for(baselines).items():
        with may_fail(name):
            theirs = make(copy.deepcopy(original))
            candidates[name] = candidate(theirs, next(theirs.parameters()))._replace(optional=True)
    return candidates


def _at_each_shape(suite: str, recipes: dict[str, ql.Recipe]) -> Suite:
    for out_features, in_features in SHAPES:
        case = f"{TOKENS} tokens, out {out_features}, in {in_features}"
        yield Case(case, linear_candidates(TOKENS, out_features, in_features, recipes, suite))
    yield mean_speeds


def linear_suite() -> Suite:
    e5m2 = ql.BlockScaling(grad_dtype=E5M2)
    return _at_each_shape("linear", {**RECIPES, _RAGGED: ql.BlockScaling(), "quantlib E5M2 gradients": e5m2})


def scalings_suite() -> Suite:
    return _at_each_shape("scalings", PRESETS)


def sizes_suite() -> Suite:
    """Where FP8 starts to pay, for square layers."""
    metrics = Timing(", wall time"), Timing(", GPU time", "gpu")
    for tokens, width in itertools.product(SWEEP_TOKENS, SWEEP_WIDTHS):
        candidates = linear_candidates(tokens, width, width, {"quantlib": ql.BlockScaling()})
        yield Case(f"{tokens} tokens, width {width}", candidates, metrics=metrics)


def bf16_mlp(gate: Tensor, up: Tensor, down: Tensor, x: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def _unfused_mlp(mlp: ql.GatedMLP, x: Tensor) -> Tensor:
    return mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))


def mlp_suite() -> Suite:
    width, hidden = MLP_SHAPE
    mlp, x, grad = ql.GatedMLP(width, hidden, **bf16()), random(TOKENS, width).requires_grad_(), random(TOKENS, width)
    weights, compiled = tuple(mlp.parameters()), partial(torch.compile, fullgraph=True, dynamic=False)
    forwards: dict[str, Callable[[Tensor], Tensor]] = {
        "bf16, compiled": partial(compiled(bf16_mlp), *weights),
        "bf16": partial(bf16_mlp, *weights),
        "quantlib Linears, compiled": ql.fp8_recipe()(partial(compiled(_unfused_mlp), mlp)),
        **{name: ql.fp8_recipe(recipe)(mlp.__call__) for name, recipe in RECIPES.items()},
    }
    steps = {name: training_step(forward, [x], (x, *weights), grad) for name, forward in forwards.items()}
    yield Case(f"{TOKENS} tokens, {width} by {hidden}", steps, 0.1, MEMORY_AND_SPEED, reference=steps["bf16"])


def _accumulate(mlp: Any, batches: Tensor) -> Tensor:
    mlp.zero_grad()
    for x in batches:
        mlp(x.detach().requires_grad_()).backward(x)
    return mlp.up_proj.weight.grad


@torch.no_grad()
def _decode(mlp: nn.Module, rows: Tensor) -> Tensor:
    return torch.cat([mlp(row) for row in rows])


def _within(once: bool, work: Callable[[Any, Tensor], Tensor], mlp: nn.Module, x: Tensor) -> Tensor:
    with ql.quantize_once(mlp) if once else contextlib.nullcontext():
        return work(mlp, x)


def once_suite() -> Suite:
    """A `GatedMLP` with and without `quantize_once`. Each timed call opens and closes its own block."""
    original = ql.GatedMLP(*MLP_SHAPE, **bf16())
    fp8, frozen = copy.deepcopy(original), copy.deepcopy(original)
    fp8.recipe = ql.BlockScaling()
    ql.freeze(frozen)
    variants = {"bf16": (False, original), "quantlib": (False, fp8), "quantize_once": (True, fp8)}
    for case, work, shape, more in (
        (f"{MICRO_BATCHES} micro-batches of {MICRO_TOKENS} tokens", _accumulate, (MICRO_BATCHES, MICRO_TOKENS), {}),
        (f"{DECODED} calls of one token", _decode, (DECODED, 1), {"frozen": (False, frozen)}),
    ):
        x = random(*shape, original.in_features)
        calls = {name: partial(_within, once, work, mlp, x) for name, (once, mlp) in (variants | more).items()}
        yield Case(case, calls, 0.12)
