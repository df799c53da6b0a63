"""Whether FP8 pays on this GPU: a `Linear`'s forward and backward under each recipe, beside `nn.Linear` in bf16."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from quantlib.cli.harness.check import describe_error
from quantlib.cli.harness.recipes import PRESETS
from quantlib.cli.harness.timing import Thunk, benchmark_interleaved
from quantlib.cli.harness.workloads.gemm import typical_problem
from quantlib.errors import UnsupportedError
from quantlib.formats import MX, TILE
from quantlib.matmul import self_check
from quantlib.matmul.dispatch import BACKENDS
from quantlib.modules.linear import Linear
from quantlib.target import target_of

BASELINE = "bf16"
# The tokens and the width of a large layer, which takes under 2 GB, and of a small one.
SIZES = (16384, 4096), (4096, 1024)
_ROUNDS = 3
_TOLERANCE = 0.08  # of a result's norm
_WORTHWHILE = 1.05  # A smaller gain is within the noise of so short a run.


class Speeds(NamedTuple):
    """For each size, the seconds of bf16 and of each recipe that ran; and what went wrong, by what it happened to."""

    seconds: list[dict[str, float]]
    failures: dict[str, str]


def _step(layer: nn.Linear, x: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, (x, layer.weight), grad)


def _steps(tokens: int, width: int, names: Sequence[str], device: torch.device) -> dict[str, Thunk]:
    x, grad = (torch.randn(tokens, width, device=device, dtype=torch.bfloat16) for _ in range(2))
    layers = {BASELINE: nn.Linear(width, width, bias=False, device=device, dtype=x.dtype)}
    for name in names:
        layers[name] = Linear(width, width, bias=False, device="meta", recipe=PRESETS[name])
        layers[name].weight = layers[BASELINE].weight
    return {name: partial(_step, layer, x.requires_grad_(), grad) for name, layer in layers.items()}


def _failure(step: Thunk, expected: Sequence[Tensor]) -> str | None:
    """What is wrong with a recipe's first step, in which each of its backends has its first-use check."""
    try:
        norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
        worst = float(torch.stack([norm(a - b) / norm(b) for a, b in zip(step(), expected, strict=True)]).max())
    except torch.OutOfMemoryError:
        raise
    except UnsupportedError as error:
        return str(error)
    except Exception as error:
        return f"crash: {describe_error(error)}"
    return None if worst <= _TOLERANCE else f"wrong result: {worst:.1%} from bf16's, where {_TOLERANCE:.0%} is allowed"


def _refused_backends(device: torch.device) -> dict[str, str]:
    return {
        f'The "{name}" backend{scales}': f"It {reason}."
        for name in BACKENDS
        for scales, block in (("", TILE), (", with MXFP8", MX))
        if (reason := self_check.refusal(name, typical_problem(block=block), target_of(device)))
    }


def measure(names: Sequence[str], device: torch.device) -> Speeds:
    """Time these presets in wall time. One that fails is not timed, and one whose backend fails takes the next."""
    seconds, failures = [], dict[str, str]()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", 'quantlib uses the "')  # The failures say the same.
        for size in SIZES:
            steps = _steps(*size, [name for name in names if name not in failures], device)
            expected = steps[BASELINE]()
            failures |= {name: why for name, step in steps.items() if (why := _failure(step, expected))}
            seconds.append(benchmark_interleaved({n: step for n, step in steps.items() if n not in failures}, _ROUNDS))
    return Speeds(seconds, _refused_backends(device) | failures)


def _fastest(seconds: Mapping[str, float]) -> tuple[str, float]:
    name = min((name for name in seconds if name != BASELINE), key=seconds.__getitem__)
    return name, seconds[BASELINE] / seconds[name]


def verdict(large: Mapping[str, float], small: Mapping[str, float]) -> str:
    """Whether FP8 pays, from the seconds at each size."""
    name, speed = _fastest(large)
    if speed < _WORTHWHILE:
        return (
            f"FP8 does not pay on this GPU: the fastest recipe, {name}, runs the large layer at {speed:.2f}x bf16's "
            "speed. `python -m quantlib tune` may change that."
        )
    caveat = "" if _fastest(small)[1] >= _WORTHWHILE else " On the small one it does not pay."
    return f"FP8 pays on this GPU: {name} is fastest, and runs the large layer at {speed:.2f}x bf16's speed.{caveat}"
