"""`convert_trainer`."""

import sys
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from quantlib._compat.distributed import as_if_unpartitioned, as_if_unsharded
from quantlib._compat.trl import precompute_again
from quantlib.modules.conversion.api import convert, share_of
from quantlib.modules.conversion.filters import LayerRoles, ModuleFilter, RecipeChoice, Skip, as_list
from quantlib.modules.conversion.freeze import is_converted
from quantlib.modules.conversion.layers import SKIPPED_EARLIER, earlier_left_reason
from quantlib.modules.conversion.reference_model import check_reference, convert_reference, frozen_recipes, note_unfused
from quantlib.modules.conversion.report import ConversionReport
from quantlib.modules.core.fsdp import FSDPGatherMixin
from quantlib.modules.frozen.base import FrozenWeights
from quantlib.modules.integrations.huggingface.classes import FusedHead
from quantlib.modules.integrations.registry import is_experts, replacements
from quantlib.recipes.context import DEFAULT_RECIPE
from quantlib.recipes.recipe import Recipe


def convert_trainer(trainer: Any, recipe: RecipeChoice = None, **options: Any) -> ConversionReport:
    """Make transformers' `Trainer`, or TRL's `SFTTrainer`, `DPOTrainer` or `GRPOTrainer`, train in FP8, in place.

    Call it after making the trainer and before `train()`, also on a trainer that resumes. It converts the model, and
    makes each layer of any reference model match the model's layer of the same name, frozen or not. Reference
    log-probabilities that were precomputed are computed again. Calling it again changes the recipe. To undo it, call
    `revert` on `trainer.model` and any `trainer.ref_model`.

    The loss and its metrics come from the fused head, and evaluation builds logits only for `compute_metrics` and
    `predict`. A loss that needs all the logits, as with `label_smoothing_factor` or `compute_loss_func`, is left to the
    trainer, with a warning.

    Args:
        trainer: One of those trainers, or a subclass that overrides neither the loss nor `prediction_step`.
        recipe: As for `convert`, except that every converted layer gets one. With None, layers keep what is bound. The
            others get that same recipe if there is just one, and else `BlockScaling()`.
        **options: The keyword arguments of `convert`. Here `fuse` is "all" by default, and the layers that an earlier
            `convert` skipped are left too, unless a glob in `recipe` names them. So are those that `freeze` or an FP8
            folder kept in high precision, if they do not train.

    Returns:
        The `ConversionReport` of the model that is trained.

    Raises:
        TypeError: If `trainer` is not a `Trainer`, and where `convert` does.
        ValueError: If GRPO's temperature is not positive, and where `convert` does.
        UnsupportedError: Before anything has changed, for another trainer, an untested release of TRL, `model_init`,
            `use_liger_kernel`, or a reference model with transformers' own FP8 layers. Also for
            `precompute_ref_log_probs` with neither adapters nor a `ref_model`, under FSDP or after training has begun;
            and where `convert` does.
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
    recipe = _common_recipe(policy) if recipe is None else recipe
    if bypass := trainers.logits_reason(trainer):
        options["fuse"] = _without_head(options["fuse"])

    with trainers.taking_over(policy, scoring):
        report = _bind_the_rest(policy, _convert_keeping_skip(policy, recipe, **options))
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


def convert_and_bind(model: nn.Module, recipe: RecipeChoice, **options: Any) -> ConversionReport:
    """`convert`, for a loop that opens no `fp8_recipe` block: every layer gets a recipe, as in `convert_trainer`.

    The model may have been sharded already, so FSDP2 is hidden from `convert`, which would fuse less.
    """
    with as_if_unsharded(model):
        report = _convert_keeping_skip(model, _common_recipe(model) if recipe is None else recipe, **options)
    for layer in model.modules():
        if isinstance(layer, FSDPGatherMixin):
            for name in layer.fp8_gathers:
                layer.prepare_shard(name)
    return _bind_the_rest(model, report)


def _convert_keeping_skip(model: nn.Module, recipe: RecipeChoice, skip: Skip = (), **options: Any) -> ConversionReport:
    """`convert`, which also leaves what an earlier one skipped, unless a glob in `recipe` names it."""
    given = ModuleFilter("convert", model, recipe, skip)
    earlier = {layer for layer in given.names if earlier_left_reason(layer) == SKIPPED_EARLIER}
    earlier = (earlier | _kept_out_of_freezing(given)) - given.named_for_a_recipe
    return convert(model, recipe, skip=lambda name, layer: layer in earlier or given.skipped(name, layer), **options)


def _kept_out_of_freezing(given: ModuleFilter) -> set[nn.Module]:
    """The ordinary layers of a frozen model that are neither converted nor trained."""
    if not any(isinstance(layer, FrozenWeights) for layer in given.names):
        return set()
    roles, kinds = LayerRoles(given.model), replacements()
    return {
        layer
        for layer, names in given.names.items()
        if (type(layer) in kinds or is_experts(layer))
        and not (is_converted(layer) or any(roles.default_skip_reason(name, layer) for name in names))
        and not any(parameter.requires_grad for parameter in layer.parameters(recurse=False))
    }


def _common_recipe(model: nn.Module) -> Recipe | None:
    """The one recipe that is bound in the model, or the default if there is none. None if there are several."""
    bound = set(_recipes(model).values()) - {None}
    return None if len(bound) > 1 else next(iter(bound), DEFAULT_RECIPE)


def _recipe_name(module: nn.Module) -> str:
    return "head_recipe" if isinstance(module, FusedHead) else "recipe"


def _recipes(model: nn.Module) -> dict[nn.Module, Recipe | None]:
    """What is bound to each module that takes a recipe."""
    ours = (module for module in model.modules() if isinstance(module, FusedHead) or is_converted(module))
    return {module: getattr(module, _recipe_name(module)) for module in ours}


def _bind_the_rest(model: nn.Module, report: ConversionReport) -> ConversionReport:
    """The trainer opens no `fp8_recipe` block, so a layer without a recipe would not run in FP8."""
    layers = {line: model.get_submodule(line.name) for line in report.layers if line.converted}
    for module in (*layers.values(), *_recipes(model)):
        if getattr(module, name := _recipe_name(module), True) is None and not earlier_left_reason(module):
            vars(module)[name] = DEFAULT_RECIPE
    left = {line for line, layer in layers.items() if earlier_left_reason(layer)}
    with as_if_unpartitioned(model):
        share = share_of([layer for line, layer in layers.items() if line.fp8 and line not in left], model)
    skipped: Any = {"converted": False, "too_small": False, "note": "matched `skip`"}
    lines = [replace(line, **skipped) if line in left else line for line in report.layers]
    return ConversionReport(tuple(lines), bound=True, fp8_share=share)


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
