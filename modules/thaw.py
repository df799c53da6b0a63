"""Turns a layer into a frozen one and back, in place."""

from typing import Any

import torch
from torch import Tensor, nn

from quantlib.formats import WIDE_DTYPES
from quantlib.modules.frozen import Frozen, FrozenLinear, stored_parts
from quantlib.modules.swap import has_foreign_forward, replacements, swap_class
from quantlib.recipes.recipe import Recipe


def frozen_classes() -> dict[type[nn.Module], type[Frozen]]:
    """For each stock class, the frozen one."""
    classes: dict[type[nn.Module], type[Frozen]] = {nn.Linear: FrozenLinear}
    if len(replacements()) > 1:
        from quantlib.modules.integrations import conv1d

        classes[conv1d.STOCK] = conv1d.FrozenConv1D
    return classes


def _frozen_class(layer: nn.Module) -> type[Frozen] | None:
    ours = replacements()
    return next((new for stock, new in frozen_classes().items() if type(layer) in (stock, ours[stock], new)), None)


def freeze_obstacle(layer: Any) -> str | None:
    """Why this module cannot hold an FP8 weight, whatever its role."""
    if _frozen_class(layer) is None:
        return f"it is a {type(layer).__name__}, not a plain nn.Linear or Conv1D"
    if has_foreign_forward(layer):
        return "its forward has been replaced"
    if getattr(getattr(layer, "_hf_hook", None), "offload", False):
        return "its weight is offloaded"
    if isinstance(layer, Frozen):
        return None
    weight = layer._parameters.get("weight")
    if type(weight) is not nn.Parameter:
        return "its weight is not a plain parameter, so it may be sharded, pruned or quantized"
    return None if weight.dtype in WIDE_DTYPES else f"its weight is {weight.dtype}"


def _replace_parameters(layer: nn.Module, old: tuple[str, ...], new: dict[str, nn.Parameter]) -> None:
    """The weight stays before the bias, since an optimizer's saved state goes by position."""
    rest = {name: parameter for name, parameter in layer._parameters.items() if name not in (*old, *new)}
    layer._parameters.clear()
    layer._parameters.update(new | rest)


def install(layer: Any, data: Tensor, scale: Tensor, recipe: Recipe) -> None:
    """Make a layer without a `freeze_obstacle` hold exactly these E4M3 values and scales, shaped as its own weight.

    `recipe` is bound unless it has one.
    """
    kind = _frozen_class(layer)
    assert kind is not None
    with torch.inference_mode(False), torch.no_grad():
        parts = stored_parts(data.t(), scale.t()) if kind.transposed else stored_parts(data, scale)
        stored, bits = (nn.Parameter(part.clone() if part.is_inference() else part, False) for part in parts)
    if not isinstance(layer, Frozen):
        vars(layer).update(weight_dtype=layer.weight.dtype, weight_trained=layer.weight.requires_grad)
    vars(layer)["recipe"] = getattr(layer, "recipe", None) or recipe
    _replace_parameters(layer, ("weight",), {"weight_bytes": stored, "weight_scale_bits": bits})
    swap_class(layer, kind)


def thaw(layers: list[Frozen]) -> None:
    """Give each its stock class and its dequantized weight. Layers that shared a weight still do."""
    stock = {ours: theirs for theirs, ours in frozen_classes().items()}
    weights: dict[int, nn.Parameter] = {}
    for layer, key in [(layer, id(layer.weight_bytes)) for layer in layers]:
        if key not in weights:
            with torch.inference_mode(False):
                weights[key] = nn.Parameter(layer.dequantized(), layer.weight_trained)
        _replace_parameters(layer, ("weight_bytes", "weight_scale_bits"), {"weight": weights[key]})
        for name in ("weight_dtype", "weight_trained", "recipe"):
            vars(layer).pop(name, None)
        swap_class(layer, stock[type(layer)])
