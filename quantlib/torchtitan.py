"""A model converter for torchtitan, which calls such a thing a transform."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn
from torchtitan.config.transform import AsyncTensorParallelTransform
from torchtitan.config.transform.dist_moe import DistMoeTransform
from torchtitan.config.transform.quantization import QuantizationTransform
from torchtitan.models.common import lora

from quantlib.errors import UnsupportedError
from quantlib.modules.conversion.api import apply
from quantlib.modules.conversion.converters import Context
from quantlib.modules.conversion.filters import ModuleFilter, RecipeChoice, Skip
from quantlib.modules.conversion.layers import read_and_never_called
from quantlib.modules.conversion.report import ConversionReport
from quantlib.modules.grouped_linear import GroupedLinear
from quantlib.modules.integrations import torchtitan as layers
from quantlib.recipes.context import DEFAULT_RECIPE

__all__ = ["FP8Transform"]

_logger = logging.getLogger(__name__)


@dataclass
class FP8Transform(QuantizationTransform):
    """A transform for torchtitan's `apply_transforms` that runs a model's linear layers and experts in FP8.

    It rewrites the model's config, so the layers are converted as they are built. They keep their parameters, sharding
    and checkpoint keys. It leaves what `convert` leaves by default, such as the head and routers, and logs the report.

    Args:
        recipe: A recipe, or a dict from name globs to recipes, as for `convert`. Layers that get none from it have
            `BlockScaling()`.
        skip: More layers to leave, as for `convert`. A predicate gets a stand-in for the layer, on the meta device.

    Attributes:
        report: The report of the model that was transformed last, or None before then.

    Raises:
        ValueError: From `apply_transforms`, if the model has no layer to convert, or together with
            `AsyncTensorParallelTransform`, whose GEMMs are its own.
        UnsupportedError: If `LoRATransform` or another `FP8Transform` has been applied before it.
    """

    recipe: RecipeChoice = None
    skip: Skip = field(default=(), kw_only=True)
    report: ConversionReport | None = field(default=None, init=False, repr=False, compare=False)

    @classmethod
    def contribute_relations(cls, relations: Any) -> None:
        """Tell torchtitan which transforms must come first, and which cannot be combined with this one."""
        relations.add_conflict(cls, AsyncTensorParallelTransform)
        relations.add_precedence(before=DistMoeTransform, after=cls)

    def transform(self, model: Any) -> Any:
        """Rewrite the model's config in place, and return it."""
        slots = [_Slot(*found) for found in model.traverse(layers.LAYER_CONFIGS, recurse=True)]
        left = {slot.name: reason for slot in slots if (reason := _unsupported_reason(slot))}
        chosen = ModuleFilter("FP8Transform", outline := _outline(model, slots), self.recipe, self.skip)
        skipped = chosen.skipped
        chosen.skipped = lambda name, layer: name in left or skipped(name, layer)
        lines = [
            replace(line, converted=False, note=left[line.name]) if line.name in left else line
            for line in apply(Context(chosen, automatic=True)).layers
        ]
        converted = {outline.get_submodule(line.name) for line in lines if line.converted}
        for slot in slots:
            if (layer := outline.get_submodule(slot.name)) in converted:
                slot.fill(layers.converted_config(slot.config, chosen.recipes.get(layer, DEFAULT_RECIPE)))
        self.report = ConversionReport(tuple(lines), bound=True)
        _logger.info("%s", self.report)
        return model


class _Slot(NamedTuple):
    """A layer's config, and its place in the config or the list that holds it."""

    name: str
    config: Any
    parent: Any
    key: Any

    def fill(self, config: Any) -> None:
        if isinstance(self.parent, list):
            self.parent[self.key] = config
        else:
            setattr(self.parent, self.key, config)


def _unsupported_reason(slot: _Slot) -> str | None:
    """Why the layer would not run in FP8, or would lose something by it."""
    kind = layers.built_class(slot.config)
    adapted = kind.__module__ == lora.__name__
    if adapted or type(slot.config) is not kind.Config or issubclass(kind, layers.ConvertedLayer):
        raise UnsupportedError(
            f"FP8Transform: an earlier transform, such as LoRATransform or this one, has changed {slot.name}. Pass all "
            "transforms to one call of apply_transforms, with one FP8Transform."
        )
    if (owner := layers.built_class(slot.parent)) is not None:
        owner = next((base for base in owner.__mro__ if "forward" in vars(base)), owner)
        if slot.key in read_and_never_called(owner):
            return f"{owner.__name__} reads its weight without calling it"
    return layers.unsupported_reason(slot.config)


def _outline(model: Any, slots: list[_Slot]) -> nn.Module:
    """A tree with the layers' names and shapes, on the meta device, from which `convert`'s rules can choose."""
    root = type(layers.built_class(model).__name__, (nn.Module,), {})()
    made: dict[tuple[int, Any], nn.Module] = {}  # Blocks that share a config can only be converted together.
    for name, config, parent, key in slots:
        *path, last = name.split(".")
        module = root
        for part in path:
            module = module._modules.setdefault(part, nn.Module())
        sizes = config.in_features, config.num_linears * config.out_features
        groups = getattr(config, "group_size", None)
        layer = nn.Linear(*sizes, device="meta") if groups is None else GroupedLinear(groups, *sizes, device="meta")
        module._modules[last] = made.setdefault((id(parent), key), layer)
    return root
