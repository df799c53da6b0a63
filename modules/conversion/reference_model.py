"""Converts a trainer's reference model so that it computes what the policy would with the same weights."""

import copy
import re
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from quantlib._compat.distributed import as_if_unsharded
from quantlib._compat.peft import parameter_wrappers, without_adapter_names
from quantlib.errors import UnsupportedError
from quantlib.formats import FP8_DTYPES
from quantlib.modules.conversion.api import convert, unfuse
from quantlib.modules.conversion.filters import RecipeChoice
from quantlib.modules.conversion.freeze import freeze, is_converted
from quantlib.modules.conversion.frozen_layers import freeze_layer, freeze_unsupported_reason
from quantlib.modules.conversion.fuse_mlp import FusedMLP
from quantlib.modules.conversion.layers import is_too_small
from quantlib.modules.conversion.report import ConversionReport
from quantlib.modules.frozen.base import FrozenWeights
from quantlib.modules.integrations.huggingface.classes import ConvertedExperts, FusedBlock, FusedHead
from quantlib.modules.integrations.peft_lora import is_lora_layer, unsupported_reason
from quantlib.recipes.recipe import Recipe

# The report's notes for a fused block and for a fused MLP.
_BLOCK_NOTE, _MLP_NOTE = re.compile("fused block"), re.compile("fused gated MLP[^;]*(; this recipe keeps[^;]*)?")
_UNLIKE = "not fused: the reference model would not run it alike"


def check_reference(reference: nn.Module) -> None:
    if any(parameter.dtype in FP8_DTYPES for parameter in reference.parameters()):
        raise UnsupportedError(
            "convert_trainer: the reference model has transformers' own FP8 layers, which compute something else than "
            "the policy's. Give the trainer a ref_model from quantlib.load_fp8, or train adapters, which need none."
        )


def _twins(policy: nn.Module, reference: nn.Module) -> dict[str, Any]:
    """By name in the reference, the policy's module in the same place. An adapter stands for its base layer."""
    own = {without_adapter_names(name): module for name, module in policy.named_modules()}
    return {name: own[key] for name, _ in reference.named_modules() if (key := without_adapter_names(name)) in own}


def _is_dequantized(weight: torch.Tensor, frozen: Any) -> bool:
    if weight.shape != frozen.shape or weight.dtype != frozen.dtype:
        return False
    return torch.allclose(weight, frozen.dequantize().to(weight), rtol=2**-7, atol=0)


def frozen_recipes(policy: nn.Module) -> dict[nn.Module, Recipe]:
    """The recipe of each frozen layer, which tells how its weights were rounded until another is bound."""
    return {layer: layer.recipe for layer in policy.modules() if isinstance(layer, FrozenWeights) and layer.recipe}


def _freeze_alike(reference: nn.Module, twins: dict[str, Any], frozen: dict[nn.Module, Recipe]) -> None:
    layers = {name: reference.get_submodule(name) for name, twin in twins.items() if twin in frozen}
    recipes = {}
    for name, layer in layers.items():
        if isinstance(layer, FrozenWeights) or freeze_unsupported_reason(layer):
            continue
        weights = {key: getattr(twins[name], key) for key in twins[name].frozen_names}
        # Quantizing a folder's dequantized weights again would move their scales by a rounding.
        if all(_is_dequantized(getattr(layer, key), weight) for key, weight in weights.items()):
            freeze_layer(layer, copy.deepcopy(weights), frozen[twins[name]])
        else:
            recipes[name] = frozen[twins[name]]
    if recipes:
        freeze(reference, recipes, skip=lambda name, _: name not in recipes, fuse=())


def _fuse_alike(reference: nn.Module, twins: dict[str, Any]) -> list[nn.Module]:
    """Unfuse the blocks and MLPs that do not run fused in both models, since fusing changes their roundings.

    Returns those of the policy.
    """
    unfused = []
    for name, twin in twins.items():
        for marker in (FusedBlock, FusedMLP):
            pair = [module for module in (reference.get_submodule(name), twin) if isinstance(module, marker)]
            parts = [part for module in pair for part in getattr(module, "self_attn", module).modules()]
            if len(pair) == 1 or any(is_lora_layer(part) and unsupported_reason(part) for part in parts):
                for module in pair:
                    unfuse(module)
                unfused += [twin] if twin in pair else []
    return unfused


def _unfuse_adapted_experts(reference: nn.Module, policy: nn.Module, twins: dict[str, Any]) -> None:
    """Experts with adapters run their activation unfused, so their twins must too."""
    adapted = parameter_wrappers(policy.modules())
    for name, twin in twins.items():
        if twin in adapted and isinstance(experts := reference.get_submodule(name), ConvertedExperts):
            experts.unfused_activation = True


def note_unfused(policy: nn.Module, report: ConversionReport, unfused: list[nn.Module]) -> ConversionReport:
    """The policy's report, without the fusions that `convert_reference` has undone."""
    lines = {policy.get_submodule(line.name): line for line in report.layers}
    for module in unfused:
        kind, fused_note = ("block", _BLOCK_NOTE) if hasattr(module, "self_attn") else ("mlp", _MLP_NOTE)
        for layer in filter(lines.__contains__, module.modules()):
            line = replace(lines[layer], note=fused_note.sub(f'"{kind}" {_UNLIKE}', lines[layer].note))
            # Outside a fused block, a layer gains or not by its own size.
            alone = kind == "block" and line.converted and len(line.shape) == 2
            lines[layer] = replace(line, too_small=is_too_small(line.shape)) if alone else line
    return replace(report, layers=tuple(lines.values()))


def convert_reference(
    reference: nn.Module, policy: nn.Module, frozen: dict[nn.Module, Recipe], recipe: RecipeChoice, options: Any
) -> tuple[ConversionReport, list[nn.Module]]:
    """Each layer follows the converted policy's layer of its name. A model with other names gets `recipe`.

    TRL shards a reference at once and a policy later, so FSDP2 is hidden from `convert`, which would fuse less.
    Returns the reference's report, and the modules of the policy that are no longer fused.
    """
    twins = _twins(policy, reference)
    recipes = {name: twin.recipe for name, twin in twins.items() if is_converted(twin) and twin.recipe}
    options = options | {"fp8_all_gather": False}  # Its weights are sharded already, if at all.
    if not recipes:
        with as_if_unsharded(reference):
            return convert(reference, recipe, **options), []
    _freeze_alike(reference, twins, frozen)
    fused: Any = [module for module in policy.modules() if isinstance(module, FusedHead)]
    head_recipes = {owner.get_output_embeddings(): owner.head_recipe for owner in fused}
    recipes |= {name: head_recipes[twin] for name, twin in twins.items() if twin in head_recipes}
    options |= {"fuse": "all" if fused else "auto", "skip": lambda name, _: name in twins and name not in recipes}
    with as_if_unsharded(reference):
        report = convert(reference, recipes, **options)
        unfused = _fuse_alike(reference, twins)
    _unfuse_adapted_experts(reference, policy, twins)
    if left := [line for line in report.layers if line.name in recipes and not line.converted]:
        warnings.warn(
            f"convert_trainer: {len(left)} layers that are converted in the policy are not in the reference model, so "
            f"the two differ from the start. The first is {left[0].name}: {left[0].note}.",
            stacklevel=3,
        )
    return report, unfused
