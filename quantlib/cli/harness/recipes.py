"""The recipes that the commands offer, and how a GPU runs each."""

import argparse

from quantlib.cli.common import UsageError
from quantlib.cli.harness.workloads.gemm import typical_problem
from quantlib.matmul.dispatch import explain
from quantlib.matmul.problem import Problem
from quantlib.quantize.quantizer import in_mx_layout
from quantlib.recipes.presets import BlockScaling, MXScaling, RowScaling, TensorScaling
from quantlib.recipes.recipe import Recipe
from quantlib.target import Target, triton_unsupported_reason

PRESETS: dict[str, Recipe] = {kind.__name__: kind() for kind in (BlockScaling, MXScaling, RowScaling, TensorScaling)}


def add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--recipe", choices=PRESETS, default="BlockScaling", help="the FP8 recipe (default: BlockScaling)"
    )


def forward_problem(name: str, target: Target) -> Problem:
    """The forward GEMM of a large layer that trains under this preset."""
    pair = PRESETS[name].forward
    assert pair is not None
    return typical_problem(block=(in_mx_layout(pair) if target.prefers_mx else pair)[1].block)


def recipe_unsupported_reason(name: str, target: Target) -> str | None:
    """Why the preset does not run on this GPU, as the rest of a sentence that starts with its name."""
    explanation = explain(forward_problem(name, target), target, None)
    return triton_unsupported_reason(target) if explanation.backend else explanation.refusals["triton"]


def check_recipe_runs(name: str, target: Target) -> None:
    """Refuse the preset now, and not after the runs in high precision."""
    if target.vendor != "cpu" and (reason := recipe_unsupported_reason(name, target)):
        raise UsageError(f"{name} {reason}.")


def is_emulated(name: str, target: Target) -> bool:
    """Whether the GPU multiplies the preset's operands in bfloat16. An MI350 has its own instruction for MXFP8."""
    return forward_problem(name, target).mx and target.vendor == "nvidia" and not target.block_scaled_mma
