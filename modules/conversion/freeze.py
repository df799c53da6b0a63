"""`freeze`."""

from typing import Any

from torch import Tensor, nn

from quantlib.errors import UnsupportedError
from quantlib.formats import MX, is_finite
from quantlib.modules.conversion.api import apply, check_frozen_fuse, fuse_frozen
from quantlib.modules.conversion.converters import Context
from quantlib.modules.conversion.filters import ModuleFilter, RecipeChoice, Skip
from quantlib.modules.conversion.frozen_layers import PARTITIONED, freeze_layer, freeze_unsupported_reason, frozen_class
from quantlib.modules.conversion.layers import ConversionPlanner
from quantlib.modules.conversion.report import ConversionReport
from quantlib.modules.core.naming import describe_layer
from quantlib.modules.core.weights import check_frozen_kind
from quantlib.modules.frozen.base import FrozenWeights, check_frozen_recipe
from quantlib.modules.frozen.layers import POST_TRAINING_RECIPE
from quantlib.modules.frozen.tensor import FrozenTensor
from quantlib.modules.grouped_linear import GroupedLinear
from quantlib.modules.integrations.huggingface.classes import ConvertedExperts
from quantlib.modules.integrations.registry import is_experts, replacements, weight_names
from quantlib.quantize.quantizer import BlockQuantizer, Quantizer
from quantlib.quantize.stored import quantize_matrices
from quantlib.recipes.context import DEFAULT_RECIPE
from quantlib.recipes.recipe import Recipe

_UNPARTITIONED = (
    "Load the model outside deepspeed.zero.Init, and shard the frozen model with fully_shard, or use ZeRO-2."
)


def freeze(
    model: nn.Module, recipe: RecipeChoice = None, *, skip: Skip = (), fuse: str | tuple[()] = "auto"
) -> ConversionReport:
    """Convert a model, and replace the weights of its converted layers and experts with FP8 ones that do not train.

    It works in place, for inference and LoRA. A frozen layer runs in FP8 with no `fp8_recipe` block, and gives
    gradients to its input and its bias. Embeddings, norms, biases, heads, routers and subclasses of `nn.Linear` stay as
    they are. So do the layers that an earlier `convert` left, by its `skip` or by default, and a diffusion
    transformer's timestep, modulation and output layers, unless a glob in `recipe` names them. The original weights are
    freed unless something else, such as an optimizer, holds them.

    A frozen weight is a parameter with the original's name, shape and dtype, which holds E4M3 values and their scales.
    Reading it dequantizes it. Changing its values, merging an adapter into it and `requires_grad_(True)` raise
    `UnsupportedError`. The state dict has `weight` in E4M3 and `weight_scale_inv`, and loads into a frozen model only.
    `save_pretrained` on a transformers model writes an FP8 folder.

    Args:
        model: The `nn.Module` to change. Freeze it before `fully_shard`.
        recipe: A `Recipe` or a dict from globs to recipes, as for `convert`. By default a layer keeps its bound recipe.
            Without one, a converted layer gets `BlockScaling()`, and any other gets `BlockScaling(pow2=False)`, which
            loses less on a model that was not trained in FP8. The weights have 128x128 scales, or with `MXScaling()`
            are MXFP8.
        skip: Layers to leave, as for `convert`. Name those of PEFT's `modules_to_save` here.
        fuse: "auto", "all" or `()`, as for `convert`. PEFT's adapters run inside fused blocks, also if they are added
            later. With `()`, those layers of a diffusion transformer are frozen too, unless `convert` left them.

    Returns:
        A `ConversionReport` of every layer, which prints as a table.

    Raises:
        TypeError: If an argument has another type.
        ValueError: If there is no layer to freeze, a weight holds inf or NaN, `fuse` has another value, or a glob in
            `recipe` matches nothing.
        UnsupportedError: If a weight is sharded, partitioned by ZeRO-3, offloaded, or tied to one that stays as it is.
            Also if the recipe has row or tensor scales, or would change a frozen weight to or from MXFP8.
    """
    module_filter = ModuleFilter("freeze", model, recipe, skip)
    check_frozen_fuse("freeze", fuse)
    context = Context(module_filter, freezing=True, leaves_sensitive=bool(fuse))
    layers = _find_freezable(context)
    if not layers:
        raise ValueError(
            f"freeze: {type(model).__name__} has no nn.Linear or Conv1D layer to freeze, and no experts. Check the "
            "model and `skip`; a subclass of nn.Linear cannot be frozen. To freeze a head, a router, an adapter or a "
            "layer that convert left, pass that layer itself."
        )
    recipes = {layer: module_filter.recipes.get(layer) or recipe_of(layer) for layer in layers}
    for layer, names in layers.items():
        check_frozen_recipe(subject := f"freeze: {names[0] or 'the model'}", recipes[layer])
        if not isinstance(layer, FrozenWeights):
            check_frozen_kind(subject, recipes[layer], _weight_quantizer(recipes[layer]).block == MX)
            _check_finite(names[0], layer)
    apply(context)
    _quantize({layer: recipe for layer, recipe in recipes.items() if not isinstance(layer, FrozenWeights)})
    return fuse_frozen(module_filter, fuse)


def _quantize(recipes: dict[Any, Recipe]) -> None:
    """Freeze one layer at a time, so that its weights' memory is free for the next. Tied weights stay tied."""
    keys = {(layer, name): id(getattr(layer, name)) for layer in recipes for name in weight_names(layer)}
    weights: dict[int, FrozenTensor] = {}
    for layer, recipe in recipes.items():
        for name in weight_names(layer):
            if keys[layer, name] not in weights:
                weights[keys[layer, name]] = _frozen_weight(layer, getattr(layer, name), recipe)
        freeze_layer(layer, {name: weights[keys[layer, name]] for name in weight_names(layer)}, recipe)


def _frozen_weight(layer: nn.Module, weight: Tensor, recipe: Recipe) -> FrozenTensor:
    kind: Any = frozen_class(layer)
    return kind.make_weight(*quantize_matrices(weight, _weight_quantizer(recipe), kind.transposed), weight.dtype)


def _check_finite(path: str, layer: Any) -> None:
    for name in weight_names(layer):
        weight = getattr(layer, name)
        if not weight.is_meta and not is_finite(weight.detach()):
            raise ValueError(
                f"freeze: the {name} of {path or 'the model'} holds inf or NaN, which would spoil its whole block. "
                "Repair it, or add the layer to `skip`."
            )


def is_converted(layer: nn.Module) -> bool:
    """Whether the layer is one of quantlib's linear layers or experts, frozen or not."""
    return isinstance(layer, (*replacements().values(), GroupedLinear, ConvertedExperts))


def recipe_of(layer: Any) -> Recipe:
    """The recipe that `freeze` gives the layer by default."""
    return layer.recipe or DEFAULT_RECIPE if is_converted(layer) else POST_TRAINING_RECIPE


def _weight_quantizer(recipe: Recipe) -> Quantizer:
    pair = recipe.forward or recipe.dgrad
    return BlockQuantizer() if pair is None else pair[1]


def weight_quantizer(layer: nn.Module) -> Quantizer:
    """What `freeze` quantizes this layer's weight with."""
    recipe = recipe_of(layer)
    check_frozen_recipe(f"{describe_layer(layer)}, with its bound recipe", recipe)
    return _weight_quantizer(recipe)


def find_freezable(model: nn.Module, skip: Skip = ()) -> dict[nn.Module, list[str]]:
    """The layers that are frozen or that `freeze` would freeze, each with all its names. Changes nothing."""
    return _find_freezable(Context(ModuleFilter("freeze", model, None, skip), freezing=True, leaves_sensitive=True))


def _find_freezable(context: Context) -> dict[nn.Module, list[str]]:
    module_filter, planner, kinds = context.module_filter, ConversionPlanner(context), (*replacements(), GroupedLinear)
    layers = {
        layer: names
        for layer, names in module_filter.names.items()
        if isinstance(layer, FrozenWeights)
        or ((isinstance(layer, kinds) or is_experts(layer)) and (planner.examine(layer, names) or (0, None))[1])
    }
    elsewhere = {
        id(parameter): ".".join(filter(None, (names[0], name)))
        for module, names in module_filter.names.items()
        if module not in layers
        for name, parameter in module.named_parameters(recurse=False)
    }
    for layer, names in layers.items():
        reason = freeze_unsupported_reason(layer) or _other_use(layer, elsewhere)
        if reason and not isinstance(layer, FrozenWeights):
            fix = _UNPARTITIONED if PARTITIONED in reason else "Add it to `skip`."
            raise UnsupportedError(f"{names[0] or 'The model'} cannot hold an FP8 weight: {reason}. {fix}")
    return layers


def _other_use(layer: nn.Module, elsewhere: dict[int, str]) -> str | None:
    for name in weight_names(layer):
        if tied := elsewhere.get(id(layer._parameters.get(name))):
            return f"its {name} is also {tied}, which stays as it is"
    return None
