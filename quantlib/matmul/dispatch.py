"""Chooses a GEMM's backend. All but `select` go by a `Problem`, a `Target` and its checks' verdicts, never a device."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from quantlib.errors import UnsupportedError
from quantlib.matmul import self_check
from quantlib.matmul.backends import cublaslt, reference
from quantlib.matmul.backends.hopper import launch as hopper
from quantlib.matmul.backends.triton import launch as triton_backend
from quantlib.matmul.backends.triton import small_m
from quantlib.matmul.epilogues import EpilogueArgs
from quantlib.matmul.problem import DynamicBounds, Problem
from quantlib.target import Target, target_of
from quantlib.tensor import QuantizedTensor


class Backend(Protocol):
    def unsupported_reason(self, problem: Problem, target: Target) -> str | None:
        """Why the backend does not take this problem, as the rest of a sentence that starts with its name."""

    def run(
        self,
        problem: Problem,
        a: QuantizedTensor,
        b: QuantizedTensor,
        epilogue: EpilogueArgs,
        bounds: DynamicBounds,
        target: Target,
    ) -> Tensor:
        """The (batch * m, n) result, in a fresh contiguous tensor unless the epilogue is Accumulate."""


class GroupedBackend(Protocol):
    def grouped_launcher(
        self, problem: Problem, a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None, out: Tensor, target: Target
    ) -> Callable[[Tensor], None]:
        """A launcher that writes `out`, given the metadata's `tiles` for an M-grouped kernel, and else its `groups`."""


BACKENDS: dict[str, Backend] = {
    "hopper": hopper,
    "cublaslt": cublaslt,
    "triton": triton_backend,
    "reference": reference,
}
GROUPED_BACKENDS: dict[str, GroupedBackend] = {"hopper": hopper, "triton": triton_backend, "reference": reference}


@dataclass(frozen=True)
class Explanation:
    """The result of `explain_gemm`. It prints as one line for each backend.

    Attributes:
        backend: The name of the backend that would run, or None if the GEMM would be refused.
        refusals: A dict from each backend's name to its reason for refusing, or to None if it takes the GEMM.
    """

    backend: str | None
    refusals: dict[str, str | None]

    def __str__(self) -> str:
        lines = [f"backend: {self.backend or 'none'}"]
        return "\n".join(lines + [f"  {name} {reason or 'accepts'}" for name, reason in self.refusals.items()])


def _fastest_first(problem: Problem, target: Target) -> tuple[str, ...]:
    if problem.grouping is not None:
        return ("hopper", "triton", "reference") if hopper.beats_triton(problem, target) else ("triton", "reference")
    # The Triton kernel's launch takes a fraction of the others'.
    if triton_backend.is_launch_bound(problem, target) or small_m.beats_cublaslt(problem, target):
        return "triton", "cublaslt", "reference"
    if not target.wgmma or small_m.takes(problem) or not hopper.beats_triton(problem, target):
        return "cublaslt", "triton", "reference"
    if hopper.beats_cublaslt(problem, target):
        return "hopper", "cublaslt", "triton", "reference"
    return "cublaslt", "hopper", "triton", "reference"


def explain(problem: Problem, target: Target, requested: str | None) -> Explanation:
    reasons = {
        name: backend.unsupported_reason(problem, target) or self_check.refusal(name, problem, target)
        for name, backend in BACKENDS.items()
    }
    if requested != "reference" and target.vendor != "cpu" and reasons["reference"] is None:
        reasons["reference"] = 'is slow, so it runs on a GPU only with backend="reference"'
    candidates = _fastest_first(problem, target) if requested is None else (requested,)
    return Explanation(next((name for name in candidates if reasons[name] is None), None), reasons)


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, target: Target, requested: str | None) -> str:
    explanation = explain(problem, target, requested)
    if explanation.backend is not None:
        return explanation.backend
    caller = "gemm" if problem.grouping is None else "grouped_gemm"
    if requested is None:
        reasons = "".join(f"\n  {name} {reason}." for name, reason in explanation.refusals.items())
        raise UnsupportedError(f"{caller}: no backend takes this GEMM.{reasons}")
    automatic = explain(problem, target, None).backend
    way_out = f' Use backend="{automatic}", or leave backend unset.' if automatic else ""
    raise UnsupportedError(f'{caller}: backend "{requested}" {explanation.refusals[requested]}.{way_out}')


def select(problem: Problem, device: torch.device, requested: str | None) -> str:
    """`choose`, for a GEMM that is about to run. On a GPU that is not `verified`, the backend must pass its check."""
    name = choose(problem, target := target_of(device), requested)
    if target.verified or name == "reference" or self_check.passes(name, BACKENDS[name], problem, device):
        return name
    choose.cache_clear()
    other = select(problem, device, requested)
    reason = self_check.refusal(name, problem, target)
    warnings.warn(f'quantlib uses the "{other}" backend, since "{name}" {reason}.', stacklevel=1)
    return other
