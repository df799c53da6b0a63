"""Decides which weights `convert(..., fp8_all_gather=True)` has FSDP2 gather in FP8, and says so in the report."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from quantlib._compat.distributed import has_fsdp2_run, is_dtensor, is_fsdp1_flattened, is_fsdp2_managed
from quantlib.errors import UnsupportedError
from quantlib.formats import E4M3, MX, TILE
from quantlib.modules.conversion.converters import Change, Context, Converter
from quantlib.modules.conversion.layers import bypass_notes
from quantlib.modules.core.fsdp import FSDPGatherMixin, is_offloaded, row_shards, whole_tiles
from quantlib.modules.core.grouped import grouped_recipe
from quantlib.modules.frozen.base import FrozenWeights
from quantlib.modules.grouped_linear import GroupedLinear
from quantlib.modules.integrations.huggingface.classes import ConvertedExperts
from quantlib.modules.integrations.registry import experts_integration
from quantlib.quantize.quantizer import Quantizer
from quantlib.recipes.context import DEFAULT_RECIPE

_FP8, _NOT_FP8 = "gathered in FP8", "gathered in 16 bits or more"


def _quantizer(recipe: Any) -> Quantizer | None:
    """The weight's quantizer, if one set of E4M3 tiles serves both GEMMs that read it."""
    if recipe.forward is None or recipe.dgrad is None or recipe.forward[1] != recipe.dgrad[1]:
        return None
    quantizer = recipe.forward[1]
    return quantizer if (quantizer.block, quantizer.dtype) == (TILE, E4M3) else None


def _note(weight: Any, layer: nn.Module) -> str:
    """The report's note. Before `fully_shard` the mesh is unknown, but what holds for all ranks holds for a part."""
    tiles, sharded = whole_tiles(weight), is_fsdp2_managed(layer)
    if sharded and is_dtensor(weight):
        if is_offloaded(weight):
            return f"{_NOT_FP8}: its shards are offloaded"
        if next(placement.dim for placement in weight.placements if hasattr(placement, "dim")) != 0:
            return f"{_NOT_FP8}: it is sharded along another axis than the first"
        ranks = row_shards(weight)
        return _FP8 if tiles and tiles % ranks == 0 else f"{_NOT_FP8}: tiles would straddle its {ranks} shards"
    if tiles == 0:
        return f"{_NOT_FP8}: tiles would straddle ranks, since its rows do not divide by 128"
    rule = f"a number of shards that divides {tiles}"
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return f"{_FP8} under FSDP2 with {rule}, and else in 16 bits or more"
    ranks = torch.distributed.get_world_size()
    if tiles % ranks == 0:
        return f"{_FP8} if FSDP2 shards it"
    return f"{_NOT_FP8} if its rows are sharded over all {ranks} ranks, which tiles would straddle; FP8 needs {rule}"


class GatherConverter(Converter):
    """Plans `fp8_all_gather=True`. Layers that were asked to gather in FP8 before stay so."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        modules = context.module_filter.names
        self._owners = Counter(id(weight) for module in modules for weight in module._parameters.values())
        self._bypassed = bypass_notes(context.module_filter.model)

    def plan(self, module: Any) -> Change | None:
        line, kind = self.context.lines.get(module), self.context.new_classes.get(module)
        asked = kind is not None if "fp8_gathers" in vars(module) else self.context.fp8_all_gather
        if line is None or not line.converted or not asked or isinstance(module, FrozenWeights):
            return None
        if kind is None or not issubclass(kind, FSDPGatherMixin):
            return Change(note=_NOT_FP8)
        experts, recipe = issubclass(kind, ConvertedExperts), self.context.bound_recipe(module) or DEFAULT_RECIPE
        quantizer = _quantizer(grouped_recipe(recipe) if experts or issubclass(kind, GroupedLinear) else recipe)
        names = experts_integration().weight_names(module) if experts else ("weight",)
        weights = [module._parameters.get(name) for name in names]
        if any(is_fsdp1_flattened(getattr(module, name, None)) for name in names):
            reason = "FSDP1 holds it, and only FSDP2's fully_shard gathers in FP8"
        elif recipe.forward is not None and recipe.forward[1].block == MX:
            reason = "MXFP8 quantizes it anew along each axis, so use BlockScaling to gather it in FP8"
        elif quantizer is None:
            reason = "its recipe does not read the weight in one set of E4M3 tiles"
        elif module in self._bypassed or any(weight is None or self._owners[id(weight)] > 1 for weight in weights):
            reason = "its weight is tied or read elsewhere"
        else:
            return Change(None, {"fp8_gathers": dict.fromkeys(names, quantizer)}, note=_note(weights[0], module))
        return Change(None, {"fp8_gathers": {}}, note=f"{_NOT_FP8}: {reason}")

    def check(self, planned: Mapping[nn.Module, Any]) -> None:
        gathers = ((layer, change.attributes.get("fp8_gathers", {})) for layer, change in planned.items())
        changed = any(new != getattr(layer, "fp8_gathers", {}) for layer, new in gathers)
        if changed and has_fsdp2_run(self.context.module_filter.model):
            raise UnsupportedError(
                "convert: FSDP2 has already run this model, which fixed how each weight is gathered. Convert it with "
                "fp8_all_gather=True and its final recipe before the first forward."
            )

    def apply(self, module: nn.Module, change: Change) -> None:
        if change.attributes:
            _set_gathers(module, change.attributes["fp8_gathers"])


def _set_gathers(layer: Any, gathers: dict[str, Quantizer]) -> None:
    vars(layer)["fp8_gathers"] = gathers
    for name in layer._parameters:
        layer.prepare_shard(name)


def forget_gathers(model: nn.Module) -> None:
    """Turn FP8 all-gather off, for `revert`."""
    layers = [layer for layer in model.modules() if "fp8_gathers" in vars(layer)]
    if any(layer.fp8_gathers for layer in layers) and has_fsdp2_run(model):
        raise UnsupportedError(
            "revert: FSDP2 gathers this model's weights in FP8, which the original layers cannot read. Load its "
            "state dict into a new model."
        )
    for layer in layers:
        _set_gathers(layer, {})
        del vars(layer)["fp8_gathers"]
