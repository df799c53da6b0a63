"""`convert` and `revert`."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from quantlib.errors import UnsupportedError
from quantlib.modules.groups import find_groups, noted
from quantlib.modules.head import LinearCrossEntropy
from quantlib.modules.report import ConversionReport
from quantlib.modules.survey import Predicate, Survey
from quantlib.modules.swap import FusedAttention, FusedHead, FusedMLP, FusedTriangle, replacements, swap_class
from quantlib.modules.triangle import TriangleMultiplicativeUpdate
from quantlib.recipes.recipe import Recipe, check_recipe

# Each kind of swapped class that `revert` undoes, and the attributes that go with it.
_FUSED: dict[type[nn.Module], tuple[str, ...]] = {
    FusedHead: ("head_recipe",),
    FusedTriangle: ("recipe", "backend"),
    FusedMLP: ("gated_form",),
    FusedAttention: (),
}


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
        fuse: Any of "head", "mlp" and "qkv". With "head", a Hugging Face causal language model that is given labels
            in training computes its loss with `linear_cross_entropy`, and returns no logits. With "mlp", gated MLPs
            run as `GatedMLP` does. With "qkv", an attention's projections quantize and save their input once.

    Returns:
        A report of every layer, which prints as a table.
    """
    _check_model("convert", model)
    check_recipe("convert", recipe)
    wanted = _listed(fuse)
    if any(name not in ("head", "mlp", "qkv") for name in wanted):
        raise ValueError(f'convert: fuse is {fuse!r}. Name any of "head", "mlp" and "qkv", as in fuse=("mlp", "qkv").')
    names: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    skipped = _predicate(skip, [name for aliases in names.values() for name in aliases])

    # Everything is decided before anything changes, so an error leaves the model as it was.
    fusions = _head_fusions(model, "head" in wanted)
    head_recipes = {head: recipe or getattr(owner, "head_recipe", None) for owner, head, _ in fusions}
    survey = Survey(model, skipped, head_recipes, recipe)
    plan = {module: found for module, aliases in names.items() if (found := survey.examine(module, aliases))}
    entries = tuple(entry for entry, _ in plan.values())
    if not any(entry.converted for entry in entries):
        raise ValueError(
            f"convert: {type(model).__name__} has no nn.Linear or Conv1D layer to convert, and no triangle update. "
            "Check the model and `skip`. To convert a head, router or adapter, pass that layer itself; in a layer of "
            f"your own, call quantlib.linear.\n{ConversionReport(entries)}"
        )
    groups = find_groups(model, wanted, plan, recipe)
    for group in groups:
        group.fuse()
    for module, (_, new_class) in plan.items():
        if new_class is not None:
            swap_class(module, new_class)
            if recipe is not None:
                vars(module)["recipe"] = recipe
    for owner, head, fused_class in fusions:
        swap_class(owner, fused_class)
        vars(owner)["head_recipe"] = head_recipes[head]
    recipes = (
        head_recipes.get(module, getattr(module, "recipe", None)) for module in plan if plan[module][0].converted
    )
    return ConversionReport(noted(plan, groups), all(bound is not None for bound in recipes))


def _head_fusions(model: nn.Module, wanted: bool) -> list[tuple[nn.Module, nn.Module, type[nn.Module]]]:
    """The language models whose heads are to be fused, or already are; each with its head and its class."""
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
        if "stock_class" in vars(type(module)) and issubclass(type(module), tuple(_FUSED)):
            stock[type(module)] = vars(type(module))["stock_class"]
        if isinstance(module, (*_FUSED, *stock)) and type(module) not in stock:
            raise UnsupportedError(
                f"revert: {name or 'the model'} is a {type(module).__name__}, a subclass of a quantlib layer. Revert "
                "before sharding or parametrizing a layer, or turn FP8 off with fp8_recipe(enabled=False)."
            )
    for module in model.modules():
        if type(module) in stock:
            for name in next((names for kind, names in _FUSED.items() if isinstance(module, kind)), ("recipe",)):
                vars(module).pop(name, None)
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
