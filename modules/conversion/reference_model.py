"""Converts a trainer's reference model so that it computes what the policy would with the same weights."""

import copy
import warnings
from typing import Any

import torch
from torch import nn

from quantlib._compat.distributed import as_if_unsharded
from quantlib._compat.peft import without_adapter_names
from quantlib.errors import UnsupportedError
from quantlib.formats import FP8_DTYPES
from quantlib.modules.conversion.api import convert, unfuse
from quantlib.modules.conversion.filters import RecipeChoice
from quantlib.modules.conversion.freeze import freeze, is_converted
from quantlib.modules.conversion.frozen_layers import freeze_layer, freeze_unsupported_reason
from quantlib.modules.conversion.fuse_mlp import FusedMLP
from quantlib.modules.conversion.report import ConversionReport
from quantlib.modules.frozen.base import FrozenWeights
from quantlib.modules.integrations.huggingface.classes import FusedBlock, FusedHead
from quantlib.modules.integrations.peft_lora import is_lora_layer, unsupported_reason
from quantlib.recipes.recipe import Recipe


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


def _fuse_alike(reference: nn.Module, twins: dict[str, Any]) -> None:
    """Leave fused only the blocks and MLPs that run so in both models, since fusing changes their roundings."""
    for name, twin in twins.items():
        for marker in (FusedBlock, FusedMLP):
            pair = [module for module in (reference.get_submodule(name), twin) if isinstance(module, marker)]
            parts = [part for module in pair for part in getattr(module, "self_attn", module).modules()]
            if len(pair) == 1 or any(is_lora_layer(part) and unsupported_reason(part) for part in parts):
                for module in pair:
                    unfuse(module)


def convert_reference(
    reference: nn.Module, policy: nn.Module, frozen: dict[nn.Module, Recipe], recipe: RecipeChoice, options: Any
) -> ConversionReport:
    """Each layer follows the converted policy's layer of its name. A model with other names gets `recipe`.

    TRL shards a reference at once and a policy later, so FSDP2 is hidden from `convert`, which would fuse less.
    """
    twins = _twins(policy, reference)
    recipes = {name: twin.recipe for name, twin in twins.items() if is_converted(twin) and twin.recipe}
    options = options | {"fp8_all_gather": False}  # Its weights are sharded already, if at all.
    if not recipes:
        with as_if_unsharded(reference):
            return convert(reference, recipe, **options)
    _freeze_alike(reference, twins, frozen)
    fused: Any = [module for module in policy.modules() if isinstance(module, FusedHead)]
    head_recipes = {owner.get_output_embeddings(): owner.head_recipe for owner in fused}
    recipes |= {name: head_recipes[twin] for name, twin in twins.items() if twin in head_recipes}
    options |= {"fuse": "all" if fused else "auto", "skip": lambda name, _: name in twins and name not in recipes}
    with as_if_unsharded(reference):
        report = convert(reference, recipes, **options)
        _fuse_alike(reference, twins)
    if left := [line for line in report.layers if line.name in recipes and not line.converted]:
        warnings.warn(
            f"convert_trainer: {len(left)} layers that are converted in the policy are not in the reference model, so "
            f"the two differ from the start. The first is {left[0].name}: {left[0].note}.",
            stacklevel=3,
        )
    return report
