"""`numerics_report`: what quantizing would do to each layer's operands on one batch."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantlib.formats import dtype_name
from quantlib.modules.conversion.converters import Context
from quantlib.modules.conversion.filters import ModuleFilter, as_list
from quantlib.modules.conversion.layers import ConversionPlanner
from quantlib.modules.core.checks import check_model
from quantlib.modules.integrations.huggingface.classes import FusedHead
from quantlib.modules.numerics.hooks import attach, is_converted, unsupported_reason
from quantlib.modules.numerics.isolation import backward_without_trace, preserve_state
from quantlib.modules.numerics.probe import Probe
from quantlib.modules.numerics.table import NumericsReport, worst_first
from quantlib.recipes.context import fp8_recipe
from quantlib.recipes.presets import BlockScaling
from quantlib.recipes.recipe import Recipe

Recipes = Recipe | Sequence[Recipe] | Mapping[str, Recipe] | None


def numerics_report(model: nn.Module, run: Callable[[], Any], recipes: Recipes = None) -> NumericsReport:
    """Run one batch in high precision, and measure what FP8 would do to each layer's input, weight and output gradient.

    It covers the model's converted layers or, if there are none, those that `convert` would take. A layer of experts
    counts as its two projections, each pooled over the experts, and a layer's calls are pooled too. Fused heads,
    triangle updates, Llama 4's experts, calls of `linear` and frozen weights are not measured.

    A compiled model runs eagerly for this batch. Afterwards, the model's gradients and buffers and PyTorch's random
    generators are as they were.

    Args:
        model: The `nn.Module` to measure, which need not be converted. To measure a head or a router, pass that layer.
        run: A function without arguments that calls the model and returns the loss, or an output with a `loss`, as in
            `lambda: model(**batch)`. Put autocast and loss scaling inside it. To pool several batches, have it loop
            over them and call `backward()` itself. If it does neither, only the forward is measured.
        recipes: A `Recipe`, a list of them, or a dict from labels to recipes. Each is measured on every layer. If None,
            each layer takes its bound recipe, or else `BlockScaling()`.

    Returns:
        A `NumericsReport`, which prints its worst layers.

    Raises:
        TypeError: If an argument has another type, as when `run` is the model itself.
        ValueError: If the model has no layer to measure or has uninitialized lazy layers, `run` calls none of its
            layers, or a label is not a string or holds "*".
        UnsupportedError: If a layer's tensors are DTensors or on the meta device.
    """
    _check_arguments(model, run)
    given = None if recipes is None else _checked_recipes(recipes)
    layers, omitted = _layers(model)
    bound = {name: getattr(layer, "recipe", None) or BlockScaling() for name, layer in layers.items()}
    labelled = given or _label_recipes(bound.values())

    with preserve_state(model), contextlib.ExitStack() as hooks:
        probes = []
        for name, layer in layers.items():
            probes += attach(
                name, layer, given or {label: r for label, r in labelled.items() if r == bound[name]}, hooks
            )
        # A compiled graph neither notices new hooks nor shows its tensors to them.
        with torch.compiler.set_stance("force_eager"), fp8_recipe(enabled=False):
            loss = _loss_of(run())
            if loss is not None and not any(probe.got_gradient for probe in probes):
                backward_without_trace(loss)
    return _report(probes, omitted, tuple(labelled))


def _check_arguments(model: nn.Module, run: object) -> None:
    check_model("numerics_report", model)
    if not callable(run) or isinstance(run, nn.Module):
        raise TypeError(
            f"numerics_report: run is a {type(run).__name__}. Pass a function without arguments that calls the model "
            "and returns the loss, such as `lambda: model(**batch).loss`."
        )
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("numerics_report: the model has lazy layers that are not yet initialized. Call it once first.")


def _checked_recipes(recipes: object) -> dict[str, Recipe]:
    found: list[Any] = as_list(recipes.values() if isinstance(recipes, Mapping) else recipes)
    if not found or not all(isinstance(recipe, Recipe) for recipe in found):
        raise TypeError(
            f"numerics_report: recipes is {recipes!r}. Pass a Recipe instance such as BlockScaling(), a list of them, "
            "a dict from labels to them, or None."
        )
    if not isinstance(recipes, Mapping):
        return _label_recipes(found)
    for label in recipes:
        if not isinstance(label, str) or "*" in label:
            raise ValueError(
                f"numerics_report: recipes has the key {label!r}, but its keys are labels: strings, and not globs. "
                "For a recipe per layer, bind them with convert and leave `recipes` unset."
            )
    return dict(recipes)


def _label_recipes(recipes: Iterable[Recipe]) -> dict[str, Recipe]:
    """Each distinct recipe, under its class and the options that it changes; a `Recipe` of one's own under a number."""
    labelled = {}
    for number, recipe in enumerate(dict.fromkeys(recipes), 1):
        fields = [field for field in dataclasses.fields(recipe) if field.init]
        options = ", ".join(
            f"{field.name}={dtype_name(value) if isinstance(value, torch.dtype) else value}"
            for field in fields
            if (value := getattr(recipe, field.name)) != field.default
        )
        preset = all(field.default is not dataclasses.MISSING for field in fields)
        labelled[type(recipe).__name__ + (f"({options})" if preset else f" {number}")] = recipe
    return labelled


def _layers(model: nn.Module) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """The layers to measure, and the reason for each one that is not."""
    module_filter = ModuleFilter("numerics_report", model, None, ())
    names = module_filter.names
    owners: list[Any] = [module for module in names if isinstance(module, FusedHead)]
    heads = dict.fromkeys(owner.get_output_embeddings() for owner in owners)
    planner = ConversionPlanner(Context(module_filter, head_recipes=heads))
    converted = any(map(is_converted, names))

    layers, omitted = {}, {}
    for module, aliases in names.items():
        if (found := planner.examine(module, aliases)) is None:
            continue
        entry = found[0]
        if not entry.converted:
            omitted[entry.name] = entry.note
        elif reason := unsupported_reason(module, module in heads):
            omitted[entry.name] = reason
        elif converted and not is_converted(module):
            omitted[entry.name] = "not converted"
        else:
            layers[entry.name] = module
    if not layers:
        raise ValueError(
            f"numerics_report: {type(model).__name__} has no linear layer or experts that convert would take. To "
            "measure a head, router or adapter, pass that layer as `model`."
            + "".join(f"\n  {name}: {reason}" for name, reason in omitted.items())
        )
    return layers, omitted


def _loss_of(result: Any) -> Tensor | None:
    """The scalar to differentiate, if there is one."""
    if isinstance(result, Mapping):
        result = result.get("loss")
    elif hasattr(result, "loss"):
        result = result.loss
    elif isinstance(result, tuple) and result:
        result = result[0]
    return result if isinstance(result, Tensor) and result.numel() == 1 and result.requires_grad else None


def _report(probes: list[Probe], omitted: dict[str, str], labels: tuple[str, ...]) -> NumericsReport:
    called = [probe for probe in probes if probe.called]
    if not called:
        raise ValueError(
            "numerics_report: `run` called none of the model's layers. It must call this model, and not a copy or an "
            "exported program, as in `lambda: model(**batch).loss`."
        )
    notes = {probe.name: probe.weight_note if probe.called else "never called" for probe in probes}
    omitted = omitted | {name: note for name, note in notes.items() if note is not None}
    rows = sorted((row for probe in called for row in probe.rows()), key=worst_first)
    backward = any(probe.got_gradient for probe in called)
    return NumericsReport(rows, omitted, tuple(probe.name for probe in called), labels, backward)
