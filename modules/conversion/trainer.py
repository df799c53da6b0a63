"""`convert_trainer`."""

import sys
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from quantlib._compat.trl import precompute_again
from quantlib.modules.conversion.api import convert
from quantlib.modules.conversion.filters import RecipeChoice, as_list
from quantlib.modules.conversion.freeze import is_converted
from quantlib.modules.conversion.reference_model import check_reference, convert_reference, frozen_recipes, note_unfused
from quantlib.modules.conversion.report import ConversionReport
from quantlib.modules.integrations.huggingface.classes import FusedHead
from quantlib.recipes.context import DEFAULT_RECIPE
from quantlib.recipes.recipe import Recipe


def convert_trainer(trainer: Any, recipe: RecipeChoice = None, **options: Any) -> ConversionReport:
    """Make a transformers `Trainer`, or TRL's `SFTTrainer`, `DPOTrainer` or `GRPOTrainer`, train in FP8, in place.

    It converts the model and any reference model alike, and the loss and its metrics then come from the fused head.
    Call it after making the trainer and before `train()`. To undo it, `revert` both models.

    Args:
        recipe: As for `convert`, but every layer gets one. None keeps what is bound, as on frozen layers, and gives the
            rest the same, or else `BlockScaling()`.
        options: The other arguments of `convert`. `fuse` is "all" by default.

    Returns:
        The report of the model that is trained.
    """
    if not issubclass(type(trainer), getattr(sys.modules.get("transformers.trainer"), "Trainer", ())):
        raise TypeError(
            f"convert_trainer: expected a trainer of transformers or TRL, not a {type(trainer).__name__}. For a model, "
            "call quantlib.convert."
        )
    from quantlib.modules.integrations.huggingface import trainers

    trainers.check_trainer(trainer)
    policy, reference = trainer.model, getattr(trainer, "ref_model", None)
    if reference is not None:
        check_reference(reference := trainer.accelerator.unwrap_model(reference, keep_torch_compile=False))
    options, scoring, frozen = {"fuse": "all", **options}, trainers.scoring_of(trainer), frozen_recipes(policy)
    if len(bound := set(_recipes(policy).values()) - {None}) < 2 and recipe is None:
        recipe = bound.pop() if bound else DEFAULT_RECIPE
    if bypass := trainers.logits_reason(trainer):
        options["fuse"] = _without_head(options["fuse"])

    with trainers.taking_over(policy, scoring):
        report = _bind_the_rest(policy, convert(policy, recipe, **options))
    if reference is not None:
        general = None if isinstance(recipe, Mapping) else recipe
        with trainers.taking_over(reference, scoring._replace(wanted=())):
            reference_report, unfused = convert_reference(reference, policy, frozen, general, options)
            _bind_the_rest(reference, reference_report)
        report = note_unfused(policy, report, unfused)
    if not trainers.is_trls(trainer):
        trainers.skip_logits_in_evaluation(trainer)
    if trainers.precomputes(trainer):
        precompute_again(trainer, f"{report} {list(_recipes(policy).values())}")
    return _note_unfused_head(policy, report, bypass) if bypass else report


def _recipe_name(module: nn.Module) -> str:
    return "head_recipe" if isinstance(module, FusedHead) else "recipe"


def _recipes(model: nn.Module) -> dict[nn.Module, Recipe | None]:
    """What is bound to each module that takes a recipe."""
    ours = (module for module in model.modules() if isinstance(module, FusedHead) or is_converted(module))
    return {module: getattr(module, _recipe_name(module)) for module in ours}


def _bind_the_rest(model: nn.Module, report: ConversionReport) -> ConversionReport:
    """The trainer opens no `fp8_recipe` block, so a layer without a recipe would not run in FP8."""
    layers = [model.get_submodule(line.name) for line in report.layers if line.converted]
    for module in (*layers, *_recipes(model)):
        if getattr(module, name := _recipe_name(module), True) is None:
            vars(module)[name] = DEFAULT_RECIPE
    return replace(report, bound=True)


def _without_head(fuse: Any) -> Any:
    return ["auto" if kind == "all" else kind for kind in as_list(fuse) if kind != "head"]


def _note_unfused_head(model: Any, report: ConversionReport, reason: str) -> ConversionReport:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if head is None:
        return report
    if not any(isinstance(module, FusedHead) for module in model.modules()):  # One from before warns by itself.
        warnings.warn(f"convert_trainer: the loss does not go through the fused head: {reason}.", stacklevel=3)
    left: Any = {"converted": False, "note": f'"head" not used for the loss: {reason}'}
    lines = [replace(line, **left) if model.get_submodule(line.name) is head else line for line in report.layers]
    return replace(report, layers=tuple(lines))
