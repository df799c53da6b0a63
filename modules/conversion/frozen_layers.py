"""Turns a layer into a frozen one and back, in place."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from quantlib.errors import UnsupportedError
from quantlib.formats import HIGH_PRECISION_DTYPES
from quantlib.modules.core.weights import suits_frozen
from quantlib.modules.frozen.base import SCALE, FrozenWeights, freeze_callbacks, intern_recipe
from quantlib.modules.frozen.tensor import FrozenTensor
from quantlib.modules.integrations.huggingface.classes import FrozenExperts
from quantlib.modules.integrations.registry import (
    experts_integration,
    frozen_classes,
    is_experts,
    replacements,
    swap_layer_class,
    weight_names,
)
from quantlib.modules.patching.hooks import (
    has_patched_forward,
    is_offloaded_by_accelerate,
)
from quantlib.quantize.quantizer import BlockQuantizer, MXQuantizer
from quantlib.quantize.stored import are_powers_of_two, is_mx, quantize_matrices
from quantlib.recipes.recipe import Recipe

PARTITIONED = "partitioned, as by DeepSpeed's ZeRO-3 or FSDP1"


def frozen_class(layer: Any) -> type[FrozenWeights] | None:
    if is_experts(layer):
        return experts_integration().frozen_class_of(layer)
    ours, classes = replacements(), frozen_classes().items()
    return next((new for unfrozen, new in classes if type(layer) in (unfrozen, ours.get(unfrozen), new)), None)


def freeze_unsupported_reason(layer: Any) -> str | None:
    """Why this module cannot hold FP8 weights, whatever its role."""
    if is_experts(layer) and (reason := experts_integration().unsupported_reason(layer)):
        return reason
    if frozen_class(layer) is None:
        return f"it is a {type(layer).__name__}, not a plain nn.Linear, Conv1D, GroupedLinear or layer of experts"
    if has_patched_forward(layer):
        return "its forward has been replaced"
    if is_offloaded_by_accelerate(layer):
        return "its weight is offloaded"
    if isinstance(layer, FrozenWeights):
        return None
    for name in (names := weight_names(layer)):
        weight = layer._parameters.get(name)
        if type(weight) is not nn.Parameter:
            return f"its {name} is not a plain parameter, so it may be sharded, pruned or quantized"
        if weight.ndim < 2:
            return f"its {name} is {PARTITIONED}"
        if weight.dtype not in HIGH_PRECISION_DTYPES:
            return f"its {name} is {weight.dtype}"
    return "its weights differ in dtype" if len({layer._parameters[name].dtype for name in names}) > 1 else None


def freeze_layer(layer: Any, weights: Mapping[str, FrozenTensor], recipe: Recipe) -> None:
    """Make a layer without a `freeze_unsupported_reason` hold these weights.

    `recipe` is bound unless it has one that reads them, which one that came with earlier weights may not.
    """
    kind = frozen_class(layer)
    assert kind is not None
    assert weights.keys() == set(kind.frozen_names)
    if not isinstance(layer, FrozenWeights):
        trained = {name: layer._parameters[name] for name in weights if layer._parameters[name].requires_grad}
        vars(layer)["trained_names"] = tuple(trained)
        # Weakly, so that their memory is freed unless something else, such as an optimizer, has them.
        vars(layer)["originals"] = {name: weakref.ref(parameter) for name, parameter in trained.items()}
    layer._parameters.update(weights)
    own, mx = getattr(layer, "recipe", None), is_mx(weights[kind.frozen_names[0]].scale)
    vars(layer)["recipe"] = intern_recipe(own if own and suits_frozen(own, mx) else recipe)
    swap_layer_class(layer, kind)
    layer.list_scales()
    for callback in freeze_callbacks:
        callback()


def _is_source_of(original: Tensor, weight: FrozenTensor, transposed: bool) -> bool:
    """Whether `weight` is still what freezing `original` gives."""
    outlines = [(tensor.shape, tensor.dtype, tensor.device) for tensor in (original, weight)]
    if outlines[0] != outlines[1] or weight.is_meta:
        return False
    quantizer = MXQuantizer() if is_mx(weight.scale) else BlockQuantizer(pow2=are_powers_of_two(weight.scale))
    data, scale = quantize_matrices(original, quantizer, transposed)
    return torch.equal(data.view(torch.uint8), weight.fp8_data) and torch.equal(scale, weight.scale)


def _original(layer: nn.Module, name: str) -> nn.Parameter | None:
    """The parameter from before freezing, if something still holds it.

    That may be an optimizer, which should go on training it, or another model, so it is never written to.
    """
    reference = vars(layer).get("originals", {}).get(name)
    original = None if reference is None else reference()
    return None if original is None or original.is_meta else original


def unfreeze_layers(layers: list[FrozenWeights]) -> tuple[int, int]:
    """Give each its original class and weights. Layers that shared a weight still do.

    Returns how many parameters from before freezing are back, and how many are alive but no longer fit.
    """
    unfrozen = {ours: theirs for theirs, ours in frozen_classes().items()}
    keys = {(layer, name): id(getattr(layer, name)) for layer in layers for name in layer.frozen_names}
    if not all(isinstance(weight := getattr(*key), FrozenTensor) and weight.is_whole for key in keys):
        raise UnsupportedError(
            "revert: the frozen weights are sharded. Load the model's full state dict into a frozen model that is not, "
            "and revert that one."
        )
    weights, kept, stale = dict[int, nn.Parameter](), 0, 0
    for layer in layers:
        for name in layer.frozen_names:
            if keys[layer, name] in weights:
                continue
            frozen, original = getattr(layer, name), _original(layer, name)
            with torch.inference_mode(False), torch.no_grad():
                if original is not None and _is_source_of(original, frozen, layer.transposed):
                    weights[keys[layer, name]], kept = original, kept + 1
                else:
                    weights[keys[layer, name]] = nn.Parameter(frozen.dequantize(), name in layer.trained_names)
                    stale += original is not None
        for name in layer.frozen_names:  # Only now, so that running out of memory leaves the layer whole.
            layer._parameters[name] = weights[keys[layer, name]]
            del layer._buffers[name + SCALE]
        for name in ("trained_names", "originals", "recipe", "unfused_activation"):
            vars(layer).pop(name, None)
        swap_layer_class(layer, layer.original_class if isinstance(layer, FrozenExperts) else unfrozen[type(layer)])
    return kept, stale
