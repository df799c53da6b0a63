"""Decides what `convert` does with each module of a model."""

import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from quantlib._compat.peft import parameter_wrappers
from quantlib.formats import HIGH_PRECISION_DTYPES
from quantlib.modules.conversion.converters import Change, Context, Converter, Skipped
from quantlib.modules.conversion.filters import LayerRoles
from quantlib.modules.conversion.losing_layers import diffusion_layers
from quantlib.modules.conversion.report import ConversionReport, LayerReport
from quantlib.modules.core.grouped import scales_note
from quantlib.modules.core.naming import record_names
from quantlib.modules.core.triangle_checks import chosen_backend
from quantlib.modules.core.weights import check_frozen_kind
from quantlib.modules.frozen.base import FrozenWeights, check_frozen_recipe, intern_recipe
from quantlib.modules.grouped_linear import GroupedLinear
from quantlib.modules.integrations import linear_subclasses, peft_experts, protein_models
from quantlib.modules.integrations.huggingface.classes import ConvertedExperts
from quantlib.modules.integrations.linear_subclasses import ConvertedSubclass, is_foreign_subclass
from quantlib.modules.integrations.protein_models import FusedTriangle
from quantlib.modules.integrations.registry import experts_integration, is_experts, replacements
from quantlib.modules.linear_cross_entropy import LinearCrossEntropy, uses_fp8
from quantlib.modules.patching.hooks import has_patched_forward
from quantlib.modules.triangle import TriangleMultiplicativeUpdate
from quantlib.ops.triangle import break_even
from quantlib.recipes.recipe import Recipe
from quantlib.target import target_of

# A layer's GEMMs cost out * in for each token, and quantizing costs out + in. Below this harmonic mean of the two
# widths, quantizing takes about what FP8 saves, or more. docs/benchmarks.md has the measurements.
_SMALLEST_WIDTH_THAT_GAINS = 2048

# A layer's attribute that says why `skip` or `fuse="auto"` left it, so that `freeze` and named fusions leave it too.
LEFT_BY_DEFAULT = "quantlib_left_because"
SKIPPED_EARLIER = "matched an earlier `skip`"

_FUSED_ENCODER_NOTE = (
    "not in FP8 where eval mode takes PyTorch's fused path, which torch.backends.mha.set_fastpath_enabled(False) stops"
)
_HIGH_PRECISION_NOTE = "this recipe keeps it out of FP8"
_UNCHANGED_NOTE = "already a quantlib layer, and unchanged"
_BYPASS_NOTE = "not in FP8 where {} reads its weight without calling it"
_SETUP = re.compile("init|reset|tie|load|fuse_")


class NothingToConvertError(ValueError):
    """The model has no layer that `convert` would take."""


def earlier_left_reason(layer: nn.Module) -> str | None:
    """Why a call of `convert` left the layer, unless it has been given a recipe since."""
    return vars(layer).get(LEFT_BY_DEFAULT) if getattr(layer, "recipe", None) is None else None


class ConversionPlanner:
    """Decides what becomes of each layer."""

    def __init__(self, context: Context) -> None:
        module_filter, self._linear_classes = context.module_filter, context.linear_classes
        self._freezing, self._named = context.freezing, module_filter.named_for_a_recipe
        self._keeps_left = context.freezing or (bool(context.fuse) and not context.automatic)
        model, self._fused_heads, self._recipes = module_filter.model, context.head_recipes, module_filter.recipes
        self._skipped, self._roles, self._replacements = module_filter.skipped, LayerRoles(model), replacements()
        self._experts, self._adapted = experts_integration(), parameter_wrappers(module_filter.names)
        self._bypass_notes = bypass_notes(model)
        stock = [layer for layer in module_filter.names if type(layer) in self._replacements]
        self._sensitive = diffusion_layers(module_filter.names, stock) if context.leaves_sensitive else {}
        self._triangles = {layer: pattern for layer in model.modules() if (pattern := protein_models.pattern_of(layer))}
        self._in_triangles = {
            part
            for layer, pattern in self._triangles.items()
            for name in pattern.names
            for part in getattr(layer, name).modules()
        }

    def examine(self, module: nn.Module, names: list[str]) -> tuple[LayerReport, type[nn.Module] | None] | None:
        """The module's line in the report and the class to give it; None if it is not a kind of linear layer."""
        if module in self._triangles:
            return self._examine_triangle(module, names)
        if module in self._in_triangles:
            return None
        if module in self._fused_heads or isinstance(module, LinearCrossEntropy):
            return self._examine_head(module, names)
        if isinstance(module, GroupedLinear):
            return self._examine_grouped(module, names)
        if is_experts(module):
            return self._examine_experts(module, names)
        if not isinstance(module, tuple(self._replacements)):
            reason = _other_matmul(module)
            return None if reason is None else (LayerReport(names[0], (), False, note=reason), None)

        shape = _shape(module)
        frozen = isinstance(module, FrozenWeights)
        if not frozen and (unsupported_reason := self._unsupported_reason(module)):
            return LayerReport(names[0], shape, False, note=unsupported_reason), None
        skipped, ours = self._skip_reason(module, names), isinstance(module, tuple(self._replacements.values()))
        if skipped and not ours:
            return LayerReport(names[0], shape, False, note=skipped), None
        if not skipped:
            self._check_new_recipe(module, names)
        notes = ["frozen" if frozen else _UNCHANGED_NOTE if skipped else "", self._bypass_notes.get(module, "")]
        entry = LayerReport(names[0], shape, True, is_too_small(shape), "; ".join(filter(None, notes)))
        return entry, None if skipped else self._new_class(module)

    def _new_class(self, layer: Any) -> type[nn.Module]:
        if is_foreign_subclass(layer):
            return linear_subclasses.converted_class(layer.__class__)
        return self._replacements.get(type(layer), type(layer))

    def _recipe_after(self, layer: nn.Module, skipped: bool) -> Recipe | None:
        """The recipe that will be bound to the layer."""
        return (None if skipped else self._recipes.get(layer)) or getattr(layer, "recipe", None)

    def _check_new_recipe(self, module: nn.Module, names: list[str]) -> None:
        if isinstance(module, FrozenWeights) and module in self._recipes:
            check_frozen_recipe(names[0] or "The model", self._recipes[module])
            check_frozen_kind(names[0] or "The model", self._recipes[module], module.holds_mxfp8())

    def _examine_grouped(self, layer: Any, names: list[str]) -> tuple[LayerReport, type[nn.Module] | None]:
        if not (skipped := bool(self._left_reason(layer, names))):
            self._check_new_recipe(layer, names)
        state = "frozen" if isinstance(layer, FrozenWeights) else _UNCHANGED_NOTE if skipped else ""
        note = "; ".join(filter(None, [state, scales_note(self._recipe_after(layer, skipped))]))
        return LayerReport(names[0], tuple(layer.weight.shape), True, note=note), None if skipped else type(layer)

    def _examine_experts(self, module: Any, names: list[str]) -> tuple[LayerReport, type[nn.Module] | None]:
        ours, left = isinstance(module, ConvertedExperts), self._left_reason(module, names)
        skipped, wrappers = bool(left), self._adapted.get(module, [])
        unsupported_reason = self._experts.unsupported_reason(module) or peft_experts.unsupported_reason(
            module, wrappers
        )
        if reason := unsupported_reason or (not ours and left):
            return LayerReport(names[0], (), False, note=f"MoE experts: {reason}"), None
        if not skipped:
            self._check_new_recipe(module, names)
        shape, note = self._experts.describe(module, self._recipe_after(module, skipped), bool(wrappers))
        new_class = None if skipped else type(module) if ours else self._experts.converted_class(type(module))
        return LayerReport(names[0], shape, True, note=note), new_class

    def _examine_head(self, head: Any, names: list[str]) -> tuple[LayerReport, type[nn.Module] | None]:
        skipped, own = any(self._skipped(name, head) for name in names), isinstance(head, LinearCrossEntropy)
        if skipped and not own:
            raise ValueError(
                f"convert: `skip` matches {names[0]}, which is a fused head. Take it out of `skip`; to keep it out of "
                "FP8, use BlockScaling(head=False)."
            )
        recipe = self._recipe_after(head, skipped) if own else self._fused_heads[head]
        fp8 = recipe is None or uses_fp8(recipe)
        note = "fused with the loss" + ("" if fp8 else f"; {_HIGH_PRECISION_NOTE}")
        entry = LayerReport(names[0], tuple(head.weight.shape), True, note=note, fp8=fp8)
        return entry, type(head) if own and not skipped else None

    def _examine_triangle(self, layer: Any, names: list[str]) -> tuple[LayerReport, type[nn.Module] | None]:
        pattern, left = self._triangles[layer], self._left_reason(layer, names)
        shape, new_class = protein_models.shape(layer, pattern), None if left else type(layer)
        if not isinstance(layer, (FusedTriangle, TriangleMultiplicativeUpdate)):
            found = left or protein_models.fused_class(layer, pattern)
            if isinstance(found, str):
                return LayerReport(names[0], shape, False, note=f"triangle update, with its Linears: {found}"), None
            new_class = found
        recipe = self._recipe_after(layer, bool(left))
        choice = "auto" if recipe is None else break_even.fp8_choice(recipe)
        note = f"fused triangle update; {_triangle_note(layer, shape, choice)}"
        return LayerReport(
            names[0], shape, True, note=note, fp8=choice is True, fp8_by_size=choice == "auto"
        ), new_class

    def _left_reason(self, layer: nn.Module, names: list[str]) -> str | None:
        """Why `skip` or an earlier `convert` leaves the layer."""
        if any(self._skipped(name, layer) for name in names):
            return "matched `skip`"
        keeps = self._keeps_left and names[0] and layer not in self._named and not isinstance(layer, FrozenWeights)
        return earlier_left_reason(layer) if keeps else None

    def _skip_reason(self, layer: nn.Module, names: list[str]) -> str | None:
        if self._freezing and isinstance(layer, ConvertedSubclass):
            return _UNCHANGED_NOTE
        roles = (self._roles.default_skip_reason(name, layer) for name in names)
        sensitive = None if layer in self._named else self._sensitive.get(layer)
        return self._left_reason(layer, names) or next(filter(None, roles), sensitive)

    def _unsupported_reason(self, layer: nn.Module) -> str | None:
        """Why the layer would not really run in FP8."""
        kind = type(layer)
        if kind is nn.modules.linear.NonDynamicallyQuantizableLinear:
            return "nn.MultiheadAttention reads its weight without calling it"
        forwards = linear_subclasses.converted_forward, *(ours.forward for ours in self._replacements.values())
        if is_foreign_subclass(layer):
            if self._freezing:
                return f"{kind.__name__} is a subclass of nn.Linear, which cannot be frozen"
            if reason := linear_subclasses.unsupported_reason(layer, self._linear_classes):
                return reason
        elif kind not in self._replacements and kind.forward not in forwards:
            return f"{kind.__name__} is a subclass, which may compute something else"
        if has_patched_forward(layer):
            return "its forward has been replaced"
        if isinstance(layer.weight, Tensor) and layer.weight.dtype not in HIGH_PRECISION_DTYPES:
            return f"its weight is {layer.weight.dtype}"
        return self._adapter_unsupported_reason(layer)

    def _adapter_unsupported_reason(self, layer: nn.Module) -> str | None:
        if layer not in self._adapted:
            return None
        name = self._adapted[layer][-1].parameter_name
        return f"PEFT adds an adapter to its {name}, and quantizing the sum would round the update away"


def _triangle_note(layer: nn.Module, shape: tuple[int, ...], choice: bool | str) -> str:
    """When the layer contracts in FP8, on the device where it is now. Autocast may yet give it 16 bits."""
    if choice != "auto":
        return "in FP8 at every N, as triangle=True demands" if choice else _HIGH_PRECISION_NOTE
    target = target_of(next(layer.parameters()).device)
    if target.vendor in ("cpu", "meta"):
        return 'triangle="auto" takes FP8 only on a GPU, at an N where it is known to be faster'
    backend = chosen_backend(getattr(layer, "backend", None), None)
    return f'triangle="auto" takes FP8 {break_even.describe(target, max(shape), shape[0], backend)}'


class LayerConverter(Converter):
    markers: ClassVar = {
        FusedTriangle: ("recipe", "backend"),
        ConvertedExperts: ("recipe", "unfused_activation"),
        ConvertedSubclass: ("recipe",),
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._planner = ConversionPlanner(context)
        record_names(context.module_filter.names)

    def plan(self, module: nn.Module) -> Change | None:
        module_filter = self.context.module_filter
        if (found := self._planner.examine(module, module_filter.names[module])) is None:
            return None
        line, new_class = found
        skipped = any(module_filter.skipped(name, module) for name in module_filter.names[module])
        # `skip` keeps a quantlib layer out of FP8 only by withholding a recipe from it.
        left = not line.converted or (module_filter.recipes and getattr(module, "recipe", None) is None)
        if skipped and left and not self.context.freezing:
            return Change(new_class, {LEFT_BY_DEFAULT: SKIPPED_EARLIER}, line)
        bound = new_class is not None and module in module_filter.recipes
        return Change(new_class, {"recipe": intern_recipe(module_filter.recipes[module])} if bound else {}, line)

    def check(self, planned: Mapping[nn.Module, Change | Skipped]) -> None:
        lines = tuple(self.context.lines.values())
        if not any(line.converted for line in lines):
            raise NothingToConvertError(
                f"convert: {type(self.context.module_filter.model).__name__} has no nn.Linear or Conv1D layer to "
                "convert, no experts and no triangle update. Check the model and `skip`. To convert a head, router or "
                "adapter, pass that layer itself; in a layer of your own, call quantlib.linear.\n"
                f"{ConversionReport(lines)}"
            )


@functools.lru_cache(maxsize=1024)
def read_and_never_called(kind: type[nn.Module]) -> set[str]:
    """The children whose weights a class's methods use, and which they name in no other way."""
    try:
        methods = [
            method for name, method in vars(kind).items() if inspect.isfunction(method) and not _SETUP.search(name)
        ]
        source = "".join(map(inspect.getsource, methods))
    except OSError:  # It was typed at a prompt.
        return set()
    read = re.findall(r"\bself\.(\w+)\.weight\b(?!\.(?:dtype|device|shape|size|is_))", source)
    return {name for name in read if not re.search(rf"\bself\.{name}\b(?!\.)", source)}


def bypass_notes(model: nn.Module) -> dict[nn.Module, str]:
    """The report's note for each layer whose parent uses its weight directly, always or on some paths."""
    notes: dict[nn.Module, str] = {}
    for parent in model.modules():
        kind, children = getattr(parent, "original_class", type(parent)), dict(parent.named_children())
        if isinstance(parent, nn.TransformerEncoderLayer):
            notes |= dict.fromkeys(children.values(), _FUSED_ENCODER_NOTE)
        elif "Mamba" in kind.__name__ and kind.__name__.endswith("Mixer"):
            notes |= dict.fromkeys(children.values(), _BYPASS_NOTE.format("Mamba"))
        elif any(isinstance(child, nn.Linear) for child in children.values()):
            owner = next(base for base in kind.__mro__ if "forward" in vars(base))
            names = read_and_never_called(owner) & children.keys()
            notes |= {children[name]: _BYPASS_NOTE.format(kind.__name__) for name in names}
    return notes


def is_too_small(shape: tuple[int, ...]) -> bool:
    """Whether a lone linear layer of this shape gains nothing from FP8."""
    return 2 * shape[0] * shape[1] < _SMALLEST_WIDTH_THAT_GAINS * sum(shape)


def _shape(layer: Any) -> tuple[int, int]:
    return (layer.out_features, layer.in_features) if isinstance(layer, nn.Linear) else (layer.nf, layer.nx)


def _other_matmul(module: nn.Module) -> str | None:
    """Modules that hold a model's matrices outside any Linear, which the report should not pass over."""
    if isinstance(module, nn.MultiheadAttention):
        return "its input projection is not a Linear"
    if holds_experts(module):
        return "MoE experts that do not use transformers' registry of expert implementations"
    if type(module).__name__.endswith(("Router", "MoEGate")) and 2 in _ranks(module):
        return "MoE router"
    return None


def holds_experts(module: nn.Module) -> bool:
    """Whether the module holds stacked experts, even if they cannot be converted."""
    return ("Experts" in type(module).__name__ or is_experts(module)) and 3 in _ranks(module)


def _ranks(module: nn.Module) -> set[int]:
    parameters = (parameter for parameter in module._parameters.values() if parameter is not None)
    return {parameter.ndim for parameter in parameters if not nn.parameter.is_lazy(parameter)}
