"""The layers that `fuse="auto"` leaves in high precision, since FP8 would only make them slower or less accurate."""

import re
from collections.abc import Collection, Mapping

from torch import nn

from quantlib.modules.conversion.converters import Context
from quantlib.modules.conversion.filters import JOINED_WITH
from quantlib.modules.integrations.linear_subclasses import is_foreign_subclass
from quantlib.modules.integrations.registry import replacements

# These read one row for each image, and their errors scale or shift every token.
_CONDITIONING = re.compile(
    r"(^|\.)(time_text_embed|time_embed(ding)?|timestep_embedder|t_embedder|condition_embedder|(time|guidance|vector)_in"
    r"|adaLN_modulation|(img|txt)_mod|modulation)(\.|$)"
)
_DIFFUSION_OUTPUTS = re.compile(r"([^.\d]+\.)*(proj_out(_\d)?|final_layer)(\.[^\d]*)?")


def diffusion_layers(names: Mapping[nn.Module, list[str]], layers: Collection[nn.Module]) -> dict[nn.Module, str]:
    """Those of the `layers` that a diffusion model is sensitive to, each with its reason."""
    norms = [module for module in names if type(module).__name__.startswith("AdaLayerNorm")]
    modulating = {layer for norm in norms for layer in norm.children()}
    found = [layer for layer in layers if layer in modulating or _CONDITIONING.search(names[layer][0])]
    outputs = [layer for layer in layers if found and _DIFFUSION_OUTPUTS.fullmatch(names[layer][0])]
    reasons = dict.fromkeys(outputs, "a diffusion model's output layer")
    return reasons | dict.fromkeys(found, "timestep or modulation layer")


def _joined_group(name: str) -> tuple[str, object]:
    """A key shared by the layers that a server takes only if all or none are in FP8."""
    parent, _, last = name.rpartition(".")
    return parent, JOINED_WITH.get(last, last)


def losing_layers(context: Context) -> dict[nn.Module, str]:
    """Each with its reason. One that is fused, was converted earlier or has a recipe by name is never among them."""
    converted = {layer: line for layer, line in context.lines.items() if line.converted}
    reasons = diffusion_layers(context.module_filter.names, context.lines)
    body = [line for layer, line in converted.items() if layer not in reasons and layer not in context.head_recipes]
    if any((line.fp8 or line.fp8_by_size) and not line.too_small for line in body):
        gaining = {_joined_group(line.name) for line in body if not line.too_small}
        small = [
            layer for layer, line in converted.items() if line.too_small and _joined_group(line.name) not in gaining
        ]
        reasons = dict.fromkeys(small, "too small to gain") | reasons
    kept, originals = context.fused_layers | context.module_filter.named_for_a_recipe, replacements()
    left = {
        layer: why
        for layer, why in reasons.items()
        if layer in converted and layer not in kept and (type(layer) in originals or is_foreign_subclass(layer))
    }
    return left if len(left) < len(converted) else {}
