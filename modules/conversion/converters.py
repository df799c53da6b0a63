"""The protocol of `convert`'s passes. Each plans a change for each module, and nothing changes until all have."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

from torch import nn

from quantlib.errors import UnsupportedError
from quantlib.modules.conversion.filters import ModuleFilter
from quantlib.modules.conversion.report import LayerReport
from quantlib.modules.frozen.layers import FrozenLinear
from quantlib.modules.integrations.linear_subclasses import ConvertedSubclass
from quantlib.modules.integrations.peft_lora import FusedLoRA
from quantlib.modules.integrations.registry import swap_layer_class
from quantlib.modules.linear import Linear
from quantlib.modules.patching.hooks import bypass_reason, has_patched_forward
from quantlib.recipes.recipe import Recipe


class Change(NamedTuple):
    """What becomes of a module: its class and attributes, and its `line` in the report if it is a layer.

    The `note` goes on the lines of the layers in the children `names`; or, with no names, on its own.
    """

    new_class: type[nn.Module] | None = None
    attributes: Mapping[str, Any] = {}
    line: LayerReport | None = None
    note: str = ""
    names: tuple[str, ...] = ()
    skipped: bool = False  # whether the note says that they are not fused


class Skipped(NamedTuple):
    """Why the children `names` are not fused."""

    reason: str
    names: tuple[str, ...]


@dataclass
class Context:
    """`convert`'s arguments, and what the earlier passes have planned."""

    module_filter: ModuleFilter
    fuse: Collection[object] = ()
    fp8_all_gather: bool = False
    automatic: bool = False  # Whether `fuse` is what "auto" or "all" stands for, so that no kind must be found.
    linear_classes: Collection[type[nn.Linear]] = ()
    freezing: bool = False
    leaves_sensitive: bool = False  # Whether freezing leaves the `diffusion_layers` that are not yet converted.
    head_recipes: dict[nn.Module, Recipe | None] = field(default_factory=dict)
    lines: dict[nn.Module, LayerReport] = field(default_factory=dict)
    new_classes: dict[nn.Module, type[nn.Module]] = field(default_factory=dict)
    in_blocks: set[nn.Module] = field(default_factory=set)  # the attentions and MLPs of fused blocks
    fused_layers: set[nn.Module] = field(default_factory=set)
    head_refusal: str = ""

    def add(self, module: nn.Module, change: Change) -> None:
        if change.new_class is not None:
            self.new_classes[module] = change.new_class
        if change.line is not None:
            self.lines[module] = change.line
        layers = [layer for name in change.names for layer in getattr(module, name).modules()] or [module]
        self.fused_layers.update(layers if change.names and not change.skipped else ())
        for layer in dict.fromkeys(layers) if change.note else ():
            if (line := self.lines.get(layer)) is not None and line.converted:
                self.lines[layer] = replace(line, note="; ".join(filter(None, [line.note, change.note])))

    def base_layer(self, layer: Any) -> nn.Module:
        """The layer to fuse. An adapter that is fused with its layer takes part in an MLP's or a block's fusion."""
        fused = issubclass(self.new_classes.get(layer, type(layer)), FusedLoRA)
        return layer.base_layer if fused and bypass_reason(layer) is None else layer

    def bound_recipe(self, layer: nn.Module) -> Recipe | None:
        """The recipe that will be bound to the layer."""
        chosen = self.module_filter.recipes.get(layer) if layer in self.new_classes else None
        return chosen or getattr(layer, "recipe", None)


class Converter:
    kind: ClassVar[str] = ""  # its name in `fuse`
    none_found: ClassVar[str] = ""
    # The base of each class that it derives, and the attributes that `revert` removes with that class.
    markers: ClassVar[Mapping[type[nn.Module], tuple[str, ...]]] = {}

    def __init__(self, context: Context) -> None:
        self.context, self.wanted = context, self.kind in context.fuse

    def plan(self, module: Any) -> Change | Skipped | None:
        raise NotImplementedError

    def check(self, planned: Mapping[nn.Module, Change | Skipped]) -> None:
        """Raise if the plan for the whole model will not do."""
        if (
            self.wanted
            and not self.context.automatic
            and all(isinstance(result, Skipped) for result in planned.values())
        ):
            skipped: Any = planned.items()
            reasons = "".join(dict.fromkeys(f"\n  {type(module).__name__}: {why.reason}" for module, why in skipped))
            raise UnsupportedError(
                f'convert: nothing in {type(self.context.module_filter.model).__name__} can be fused as "{self.kind}". '
                "Leave it out of `fuse`: the Linears run in FP8 without it."
                + (reasons or f" The cause: {self.none_found}.")
            )

    def apply(self, module: nn.Module, change: Change) -> None:
        if change.new_class is not None:
            swap_layer_class(module, change.new_class)
        vars(module).update(change.attributes)

    def packed(self, name: str | None) -> Change | None:
        """The report's note for a module whose projections are one layer of this name."""
        note = f'"{self.kind}" has nothing to fuse: already packed in one layer'
        asked = self.wanted and not self.context.automatic
        return Change(note=note, names=(name,), skipped=True) if asked and name is not None else None


def projections_unsupported_reason(
    context: Context, parent: nn.Module, layers: Mapping[str, nn.Module], new: bool
) -> str | None:
    """Why a fusion of these layers would pass over something. `new` says that `parent` is not fused yet."""
    for name, layer in layers.items():
        subclass = ConvertedSubclass in context.new_classes.get(layer, type(layer)).__bases__
        if not subclass and type(layer) not in (nn.Linear, Linear, FrozenLinear):
            kind = f"{type(layer).__module__}.{type(layer).__name__}"
            return f"{name} is a {kind}, not a plain nn.Linear, so it may hold an adapter or be sharded"
        if reason := bypass_reason(layer):
            return f"{name} {reason}"
        line = context.lines.get(layer)
        if line is None or not line.converted or (new and layer not in context.new_classes):
            return f"{name} is left as it is"
    if len({context.bound_recipe(layer) for layer in layers.values()}) > 1:
        return "its projections have different bound recipes"
    return "its forward has been replaced" if has_patched_forward(parent) else None
