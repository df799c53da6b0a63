"""`freeze`."""

from typing import Any

from torch import nn

from quantlib.errors import UnsupportedError
from quantlib.formats import is_finite
from quantlib.modules.convert import apply
from quantlib.modules.frozen import POST_TRAINING_RECIPE, Frozen, check_weight_forms
from quantlib.modules.integrations.fp8_config import note_in_config, warn_if_part
from quantlib.modules.report import ConversionReport
from quantlib.modules.selection import RecipeChoice, Selection, Skip
from quantlib.modules.survey import Survey
from quantlib.modules.swap import replacements
from quantlib.modules.thaw import freeze_obstacle, install
from quantlib.quantize.quantizer import BlockQuantizer, Quantizer
from quantlib.recipes.context import DEFAULT_RECIPE
from quantlib.recipes.recipe import Recipe


def freeze(model: nn.Module, recipe: RecipeChoice = None, *, skip: Skip = ()) -> ConversionReport:
    """Convert `model`, and keep only an FP8 copy of each converted layer's weight, in place.

    Those layers run in FP8 with no `fp8_recipe` block, and give gradients to their inputs and biases but not to their
    weights. Other parameters stay as they are. `revert` gives the dequantized weights, not the original ones.

    Args:
        recipe: As for `convert`. By default a converted layer keeps the recipe that it runs inside `fp8_recipe()`, and
            a stock one gets `BlockScaling(pow2=False)`, which harms a model that was not trained in FP8 least.
        skip: As for `convert`.
    """
    selection = Selection("freeze", model, recipe, skip)
    layers = _freezable(selection)
    if not layers:
        raise ValueError(
            f"freeze: {type(model).__name__} has no nn.Linear or Conv1D layer to freeze. Check the model and `skip`. "
            "To freeze a head, router or adapter, pass that layer itself."
        )
    sharing: dict[int, list[Any]] = {}
    recipes = {layer: selection.recipes.get(layer) or _recipe_of(layer) for layer in layers}
    for layer, names in layers.items():
        check_weight_forms(f"freeze: {names[0] or 'the model'}", recipes[layer])
        if not isinstance(layer, Frozen):
            _check_finite(names[0], layer)
            sharing.setdefault(id(layer.weight), []).append(layer)
    apply(selection, ())
    for first, *others in sharing.values():  # One at a time, so that each weight's memory is free for the next.
        quantized = _weight_quantizer(recipes[first]).quantize(first.weight)
        for layer in (first, *others):
            data = quantized.data.clone()  # The copy leaves the padding behind.
            install(layer, data, quantized.scale, recipes[layer])
            if type(layer) is type(first):
                layer.weight_bytes, layer.weight_scale_bits = first.weight_bytes, first.weight_scale_bits
    note_in_config(model)
    warn_if_part("freeze", model)
    return apply(selection, ())


def _check_finite(name: str, layer: Any) -> None:
    if not layer.weight.is_meta and not is_finite(layer.weight.detach()):
        raise ValueError(
            f"freeze: the weight of {name or 'the model'} holds inf or NaN, which would spoil its whole block. Repair "
            "it, or add the layer to `skip`."
        )


def _recipe_of(layer: Any) -> Recipe:
    return POST_TRAINING_RECIPE if type(layer) in replacements() else layer.recipe or DEFAULT_RECIPE


def _weight_quantizer(recipe: Recipe) -> Quantizer:
    pair = recipe.forward or recipe.dgrad
    return BlockQuantizer() if pair is None else pair[1]


def weight_quantizer(layer: nn.Module) -> Quantizer:
    """What `freeze` quantizes this layer's weight with."""
    recipe = _recipe_of(layer)
    check_weight_forms("The layer's bound recipe", recipe)
    return _weight_quantizer(recipe)


def freezable(model: nn.Module, skip: Skip = ()) -> dict[nn.Module, list[str]]:
    """The layers that are frozen or that `freeze` would freeze, each with all its names. Changes nothing."""
    return _freezable(Selection("freeze", model, None, skip))


def _freezable(selection: Selection) -> dict[nn.Module, list[str]]:
    survey, linear = Survey(selection, {}), tuple(replacements())
    layers = {
        layer: names
        for layer, names in selection.names.items()
        if isinstance(layer, Frozen) or (isinstance(layer, linear) and (survey.examine(layer, names) or (0, None))[1])
    }
    elsewhere = {
        id(parameter): ".".join(filter(None, (names[0], name)))
        for module, names in selection.names.items()
        if module not in layers
        for name, parameter in module.named_parameters(recurse=False)
    }
    for layer, names in layers.items():
        tied = elsewhere.get(id(layer._parameters.get("weight")))
        reason = freeze_obstacle(layer) or (tied and f"its weight is also {tied}, which stays as it is")
        if reason and not isinstance(layer, Frozen):
            raise UnsupportedError(f"{names[0] or 'The model'} cannot hold an FP8 weight: {reason}. Add it to `skip`.")
    return layers
