"""`convert` and `revert`."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from quantlib.errors import UnsupportedError
from quantlib.formats import WIDE_DTYPES
from quantlib.modules.head import LinearCrossEntropy, uses_fp8
from quantlib.modules.integrations import folding
from quantlib.modules.report import ConversionReport, LayerReport
from quantlib.modules.roles import Roles
from quantlib.modules.swap import FusedHead, FusedTriangle, has_foreign_forward, replacements, swap_class
from quantlib.modules.triangle import TriangleMultiplicativeUpdate, contracts_in_fp8
from quantlib.recipes.recipe import Recipe, check_recipe

Predicate = Callable[[str, nn.Module], bool]

# A layer's GEMMs cost out * in for each token, and quantizing costs out + in. Below this harmonic mean of the two
# widths, quantizing takes about what FP8 saves, or more. docs/performance.md has the measurements.
_SMALLEST_WIDTH_THAT_GAINS = 2048

_FUSED_ENCODER_NOTE = (
    "not in FP8 where eval mode takes PyTorch's fused path, which torch.backends.mha.set_fastpath_enabled(False) stops"
)
_TRIANGLE_NOTE = "FP8 pays from about N = 1,300, and BlockScaling(triangle=False) turns it off"
_WIDE_NOTE = "this recipe keeps it out of FP8"
_MAMBA_NOTE = "not in FP8 where Mamba reads its weight without calling it"


def convert(
    model: nn.Module,
    recipe: Recipe | None = None,
    *,
    skip: str | Iterable[str] | Predicate = (),
    fuse: str | Iterable[str] = (),
) -> ConversionReport:
    """Make the `nn.Linear` and GPT-2 `Conv1D` layers of `model` follow `fp8_recipe`, in place.

    The triangle updates of ESMFold, OpenFold, Protenix and Boltz get the fused kernels, with or without a recipe.
    Output heads, MoE routers and LoRA adapters are left alone; to convert one, pass that layer as `model`.

    Args:
        recipe: Bind this recipe to the layers, which then need no `fp8_recipe` block. None keeps what is bound.
        skip: More layers to leave: globs that match whole parts of a name, or a predicate of (name, module).
        fuse: With "head", a Hugging Face causal language model that is given labels in training computes its loss
            with `linear_cross_entropy`, and returns no logits.

    Returns:
        A report of every layer, which prints as a table.
    """
    _check_model("convert", model)
    check_recipe("convert", recipe)
    names: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    skipped = _predicate(skip, [name for aliases in names.values() for name in aliases])

    # Everything is decided before anything changes, so an error leaves the model as it was.
    fusions = _head_fusions(model, fuse)
    head_recipes = {head: recipe or getattr(owner, "head_recipe", None) for owner, head, _ in fusions}
    survey = _Survey(model, skipped, head_recipes, recipe)
    plan = [(module, *found) for module, aliases in names.items() if (found := survey.examine(module, aliases))]
    entries = tuple(entry for _, entry, _ in plan)
    if not any(entry.converted for entry in entries):
        raise ValueError(
            f"convert: {type(model).__name__} has no nn.Linear or Conv1D layer to convert, and no triangle update. "
            "Check the model and `skip`. To convert a head, router or adapter, pass that layer itself; in a layer of "
            f"your own, call quantlib.linear.\n{ConversionReport(entries)}"
        )
    for module, _, new_class in plan:
        if new_class is not None:
            swap_class(module, new_class)
            if recipe is not None:
                vars(module)["recipe"] = recipe
    for owner, head, fused_class in fusions:
        swap_class(owner, fused_class)
        vars(owner)["head_recipe"] = head_recipes[head]
    recipes = (
        head_recipes.get(module, getattr(module, "recipe", None)) for module, entry, _ in plan if entry.converted
    )
    return ConversionReport(entries, all(bound is not None for bound in recipes))


def _head_fusions(model: nn.Module, fuse: str | Iterable[str]) -> list[tuple[nn.Module, nn.Module, type[nn.Module]]]:
    """The language models whose heads are to be fused, or already are; each with its head and its class."""
    wanted = _listed(fuse)
    if any(name != "head" for name in wanted):
        raise ValueError(f'convert: fuse is {fuse!r}, but the only thing to fuse is "head". Pass fuse=("head",).')
    if not wanted:
        owners: list[Any] = [module for module in model.modules() if isinstance(module, FusedHead)]
        return [(owner, owner.get_output_embeddings(), type(owner)) for owner in owners]
    if sys.modules.get("transformers") is not None:
        from quantlib.modules.integrations import causal_lm

        if fusions := causal_lm.fusions(model):
            return fusions
    raise UnsupportedError(
        f"convert: {type(model).__name__} holds no Hugging Face causal language model whose head could be fused. "
        "In a model of your own, use quantlib.LinearCrossEntropy or quantlib.linear_cross_entropy."
    )


def revert(model: nn.Module) -> None:
    """Turn every quantlib layer of `model` back into its stock class, in place."""
    _check_model("revert", model)
    stock = {ours: theirs for theirs, ours in replacements().items()}
    for name, module in model.named_modules():
        if "stock_class" in vars(type(module)) and isinstance(module, (FusedHead, FusedTriangle)):
            stock[type(module)] = module.stock_class
        if isinstance(module, (FusedHead, FusedTriangle, *stock)) and type(module) not in stock:
            raise UnsupportedError(
                f"revert: {name or 'the model'} is a {type(module).__name__}, a subclass of a quantlib layer. Revert "
                "before sharding or parametrizing a layer, or turn FP8 off with fp8_recipe(enabled=False)."
            )
    for module in model.modules():
        if type(module) in stock:
            vars(module).pop("head_recipe" if isinstance(module, FusedHead) else "recipe", None)
            if isinstance(module, FusedTriangle):
                vars(module).pop("backend", None)
            swap_class(module, stock[type(module)])
        elif isinstance(module, (LinearCrossEntropy, TriangleMultiplicativeUpdate)):  # They have no stock class.
            module.recipe = None


def _check_model(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model is a {type(model).__name__}. Pass a torch.nn.Module.")


def _listed(names: object) -> list[object]:
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def _matches(name: str, glob: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{glob}.*")


def _predicate(skip: str | Iterable[str] | Predicate, names: list[str]) -> Predicate:
    if callable(skip) and not isinstance(skip, (nn.Module, type)):
        return skip
    globs = _listed(skip)
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError("convert: skip must be a name glob, a list of them, or a function of (name, module).")
    for glob in globs:
        if not any(_matches(name, str(glob)) for name in names):
            warnings.warn(f"convert: skip={glob!r} matches no name in model.named_modules().", stacklevel=3)
    return lambda name, _: any(_matches(name, str(glob)) for glob in globs)


class _Survey:
    """Decides what becomes of each module."""

    def __init__(
        self, model: nn.Module, skipped: Predicate, fused_heads: dict[nn.Module, Recipe | None], recipe: Recipe | None
    ) -> None:
        self._fused_heads, self._recipe = fused_heads, recipe
        self._skipped, self._roles, self._replacements = skipped, Roles(model), replacements()
        self._bypass_notes = {
            layer: note for parent in model.modules() if (note := _bypass_note(parent)) for layer in parent.children()
        }
        self._triangles = {layer: form for layer in model.modules() if (form := folding.form_of(layer))}
        self._in_triangles = {
            part
            for layer, form in self._triangles.items()
            for name in form.names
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
        if not isinstance(module, tuple(self._replacements)):
            reason = _other_matmul(module)
            return None if reason is None else (LayerReport(names[0], (), False, note=reason), None)

        shape = _shape(module)
        if obstacle := self._obstacle(module):
            return LayerReport(names[0], shape, False, note=obstacle), None
        spared, ours = self._reason_to_spare(module, names), isinstance(module, tuple(self._replacements.values()))
        if spared and not ours:
            return LayerReport(names[0], shape, False, note=spared), None
        notes = ["already a quantlib layer, and unchanged" if spared else "", self._bypass_notes.get(module, "")]
        too_small = 2 * shape[0] * shape[1] < _SMALLEST_WIDTH_THAT_GAINS * sum(shape)
        entry = LayerReport(names[0], shape, True, too_small, "; ".join(filter(None, notes)))
        return entry, None if spared else self._replacements.get(type(module), type(module))

    def _examine_head(self, head: Any, names: list[str]) -> tuple[LayerReport, type[nn.Module] | None]:
        skipped, own = any(self._skipped(name, head) for name in names), isinstance(head, LinearCrossEntropy)
        if skipped and not own:
            raise ValueError(
                f"convert: `skip` matches {names[0]}, which is a fused head. Take it out of `skip`; to keep it out of "
                "FP8, use BlockScaling(head=False)."
            )
        recipe = ((None if skipped else self._recipe) or head.recipe) if own else self._fused_heads[head]
        fp8 = recipe is None or uses_fp8(recipe)
        note = "fused with the loss" + ("" if fp8 else f"; {_WIDE_NOTE}")
        entry = LayerReport(names[0], tuple(head.weight.shape), True, note=note, fp8=fp8)
        return entry, type(head) if own and not skipped else None

    def _examine_triangle(self, layer: Any, names: list[str]) -> tuple[LayerReport, type[nn.Module] | None]:
        form, skipped = self._triangles[layer], any(self._skipped(name, layer) for name in names)
        shape, new_class = folding.shape(layer, form), None if skipped else type(layer)
        if not isinstance(layer, (FusedTriangle, TriangleMultiplicativeUpdate)):
            found = "matched `skip`" if skipped else folding.fused_class(layer, form)
            if isinstance(found, str):
                return LayerReport(names[0], shape, False, note=f"triangle update, with its Linears: {found}"), None
            new_class = found
        recipe = (None if skipped else self._recipe) or getattr(layer, "recipe", None)
        fp8 = recipe is None or contracts_in_fp8(recipe)
        note = f"fused triangle update; {_TRIANGLE_NOTE if fp8 else _WIDE_NOTE}"
        return LayerReport(names[0], shape, True, note=note, fp8=fp8), new_class

    def _reason_to_spare(self, layer: nn.Module, names: list[str]) -> str | None:
        for name in names:
            if reason := "matched `skip`" if self._skipped(name, layer) else self._roles.of(name, layer):
                return reason
        return None

    def _obstacle(self, layer: nn.Module) -> str | None:
        """Why the layer would not really run in FP8."""
        kind = type(layer)
        if kind is nn.modules.linear.NonDynamicallyQuantizableLinear:
            return "nn.MultiheadAttention reads its weight without calling it"
        if kind not in self._replacements and all(kind.forward is not c.forward for c in self._replacements.values()):
            return f"{kind.__name__} is a subclass, which may compute something else"
        if has_foreign_forward(layer):
            return "its forward has been replaced"
        if isinstance(layer.weight, Tensor) and layer.weight.dtype not in WIDE_DTYPES:
            return f"its weight is {layer.weight.dtype}"
        return None


def _bypass_note(parent: nn.Module) -> str | None:
    """For modules that are known to use their layers' weights directly on some paths."""
    if isinstance(parent, nn.TransformerEncoderLayer):
        return _FUSED_ENCODER_NOTE
    kind = type(parent).__name__
    return _MAMBA_NOTE if "Mamba" in kind and kind.endswith("Mixer") else None


def _shape(layer: Any) -> tuple[int, int]:
    return (layer.out_features, layer.in_features) if isinstance(layer, nn.Linear) else (layer.nf, layer.nx)


def _other_matmul(module: nn.Module) -> str | None:
    """Modules that hold a model's matrices outside any Linear, which the report should not pass over."""
    if isinstance(module, nn.MultiheadAttention):
        return "its input projection is not a Linear"
    kind = type(module).__name__
    ranks = {parameter.ndim for parameter in module._parameters.values() if parameter is not None and _sized(parameter)}
    if "Experts" in kind and 3 in ranks:
        return "MoE experts stacked in one parameter"
    if kind.endswith(("Router", "MoEGate")) and 2 in ranks:
        return "MoE router"
    return None


def _sized(parameter: Tensor) -> bool:
    return not nn.parameter.is_lazy(parameter)
