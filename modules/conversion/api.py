"""`convert` and `revert`."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from quantlib._compat.distributed import as_if_unpartitioned
from quantlib.errors import UnsupportedError, check_switch
from quantlib.modules.conversion.around_experts import AroundExpertsConverter
from quantlib.modules.conversion.converters import Change, Context, Converter, Skipped
from quantlib.modules.conversion.filters import ModuleFilter, RecipeChoice, Skip, as_list
from quantlib.modules.conversion.fp8_all_gather import GatherConverter, forget_gathers
from quantlib.modules.conversion.frozen_layers import unfreeze_layers
from quantlib.modules.conversion.fuse_block import BlockConverter
from quantlib.modules.conversion.fuse_head import HeadConverter, LossConverter, restore_loss
from quantlib.modules.conversion.fuse_lora import LoRAConverter
from quantlib.modules.conversion.fuse_mlp import MLPConverter
from quantlib.modules.conversion.fuse_qkv import QKVConverter
from quantlib.modules.conversion.layers import LEFT_BY_DEFAULT, LayerConverter
from quantlib.modules.conversion.losing_layers import losing_layers
from quantlib.modules.conversion.report import ConversionReport
from quantlib.modules.core.checks import check_model
from quantlib.modules.frozen.base import FrozenWeights
from quantlib.modules.grouped_linear import GroupedLinear
from quantlib.modules.integrations.registry import frozen_classes, replacements, swap_layer_class
from quantlib.modules.linear_cross_entropy import LinearCrossEntropy
from quantlib.modules.patching.hooks import remove_scoped_forward
from quantlib.modules.triangle import TriangleMultiplicativeUpdate

# In the order in which they plan: each sees what those before it will change.
_CONVERTERS = (
    HeadConverter,
    LayerConverter,
    GatherConverter,
    LoRAConverter,
    BlockConverter,
    MLPConverter,
    QKVConverter,
    AroundExpertsConverter,
)
_FUSED = {marker: attributes for converter in _CONVERTERS for marker, attributes in converter.markers.items()}
_KINDS = sorted(converter.kind for converter in _CONVERTERS if converter.kind)
_AUTOMATIC = {"auto": [kind for kind in _KINDS if kind != "head"], "all": _KINDS}


def convert(
    model: nn.Module,
    recipe: RecipeChoice = None,
    *,
    skip: Skip = (),
    fuse: str | Iterable[str] = "auto",
    fp8_all_gather: bool = False,
    linear_classes: type[nn.Linear] | Iterable[type[nn.Linear]] = (),
) -> ConversionReport:
    """Make a model's linear layers and experts run in FP8, and fuse the operations around them, in place.

    It changes the class of each `nn.Linear`, GPT-2 `Conv1D` and layer of transformers' experts. They then run in FP8
    inside `fp8_recipe`, or everywhere if a recipe is given here. Parameters, state-dict keys, ties, hooks and an
    optimizer made earlier all stay valid. The triangle updates of Boltz, OpenFold, Protenix and ESMFold get the fused
    kernels, with or without a recipe. Converting again keeps what is fused, and an error leaves the model as it was.
    Call it before `parallelize_module`, `fully_shard` and Accelerate's `prepare`.

    These layers are left as they are, and the report gives each one's reason:

    - Output heads, MoE routers and LoRA adapters. They are recognized by `get_output_embeddings()`, by a tie to an
      embedding, and by names such as `lm_head`, `classifier`, `router` and `lora_A`. To convert one anyway, pass that
      layer as `model`.
    - Layers that may compute something else: one with a replaced `forward`; a subclass with its own `forward`,
      `__call__`, `__getattr__`, `weight` or `recipe`; a lazy, parametrized or FSDP2-wrapped layer; and a Linear that
      PEFT's `target_parameters` has adapted.
    - `nn.MultiheadAttention`, and stacked experts that are neither Llama 4's nor in transformers' registry of expert
      implementations.
    - With `fuse="auto"` or `"all"`: a diffusion transformer's timestep, modulation and output layers, and unfused
      layers that are too small to gain, if others in the model do gain. A later call that names kinds in `fuse` leaves
      them too. A glob in `recipe` that names them, or `fuse=()`, converts them.

    Args:
        model: The `nn.Module` to change.
        recipe: A `Recipe` to bind to the layers, which then need no `fp8_recipe` block. None keeps what is bound. With
            a dict from globs to recipes, a layer gets that of the last glob that matches its name, and keeps what is
            bound if none does.
        skip: More layers to leave: a glob, a list of globs, or a function of `(name, module)`. A glob matches whole
            parts of a name, so "down_proj" matches every layer of that name, and "layers.0" everything in that block.
            One that matches nothing warns. `freeze`, and a later call that names kinds in `fuse`, leave these too.
        fuse: What to fuse. "auto" takes each kind below except "head", and gives a Hugging Face causal language model's
            default loss the kernel of `cross_entropy`. "all" adds "head". With either, the report says what could not
            be fused. `()` fuses nothing. Or name one kind or several, each of which must then be found:
            - "block": transformers' decoder layers run their norms, projections, rotary embedding, MLP and residuals in
              fused kernels. That needs blockwise scales in all three GEMMs, and a width of at most 8,192.
            - "mlp": gated MLPs run as `GatedMLP` does.
            - "qkv": an attention's projections quantize and save their common input once. "auto" and "all" take only
              the attentions of transformers' own models.
            - "lora": PEFT's adapters on frozen layers are added inside those layers' GEMMs, in 16-bit models or under
              autocast.
            - "head": a Hugging Face causal language model that is given `labels` computes its loss with
              `linear_cross_entropy`, and returns `logits=None`. Without labels, and in eval mode under `no_grad`, it
              returns logits as usual. A head with hooks, an adapter or a replaced `forward` is not fused, nor is one
              whose model has a custom `loss_function`.
        fp8_all_gather: Whether FSDP2 gathers the weights in FP8. A weight must be untied, have rows that divide by 128
            times the number of shards, and have 128x128 scales in both forward and dgrad; the report names the others.
            The first forward fixes the form. From then on, running such a layer outside FP8 or with another weight
            quantizer, or reading its gathered weight, raises `UnsupportedError`.
        linear_classes: One or several subclasses of `nn.Linear` whose own `forward` is only `F.linear` of their weight
            and bias. They are converted, and in FP8 that `forward` is not called. A subclass that inherits `forward`
            need not be named.

    Returns:
        A `ConversionReport` of every layer, which prints as a table.

    Raises:
        TypeError: If an argument has another type.
        ValueError: If there is no layer to convert, `fuse` has an unknown name, a glob in `recipe` matches nothing, or
            `skip` matches a fused head.
        UnsupportedError: If nothing of a kind named in `fuse` can be fused, a frozen layer cannot run the recipe, or
            FSDP2 has already run the model and a weight would now be gathered in another form.
    """
    module_filter, wanted = ModuleFilter("convert", model, recipe, skip), as_list(fuse)
    automatic = len(wanted) == 1 and wanted[0] in tuple(_AUTOMATIC)
    if not automatic and any(name not in _KINDS for name in wanted):
        raise ValueError(
            f'convert: fuse is {fuse!r}. Pass "auto" or "all", or () to fuse nothing; or name any of '
            f'{", ".join(_KINDS)}, as in fuse=("mlp", "qkv").'
        )
    check_switch("convert", "fp8_all_gather", fp8_all_gather)
    kinds = _AUTOMATIC[str(wanted[0])] if automatic else wanted
    return apply(Context(module_filter, kinds, fp8_all_gather, automatic, _checked_classes(linear_classes)))


def fuse_frozen(module_filter: ModuleFilter, fuse: str | tuple[()]) -> ConversionReport:
    """Fuse around the layers that `freeze` or `load_fp8` has frozen. `check_frozen_fuse` has passed `fuse`."""
    kinds = _AUTOMATIC[fuse] if fuse else ()
    return apply(Context(module_filter, kinds, automatic=bool(fuse), freezing=True, leaves_sensitive=bool(fuse)))


def check_frozen_fuse(caller: str, fuse: object) -> None:
    if fuse not in (*_AUTOMATIC, (), []):
        raise ValueError(
            f'{caller}: fuse is {fuse!r}. Pass "auto", "all" or (). To name kinds, pass () and then call convert.'
        )


def _checked_classes(given: Any) -> list[Any]:
    classes = [given] if isinstance(given, type) else as_list(given)
    if not all(isinstance(kind, type) and issubclass(kind, nn.Linear) for kind in classes):
        raise TypeError(
            f"convert: linear_classes is {given!r:.80}. Pass subclasses of nn.Linear, not layers or names. In a layer "
            "of another kind, call quantlib.linear."
        )
    return classes


def _plan(converter: Converter) -> list[tuple[Converter, nn.Module, Change]]:
    context, planned, changes = converter.context, {}, []
    for module in context.module_filter.names:
        if (result := converter.plan(module)) is not None:
            planned[module] = result
            if isinstance(result, Skipped):
                result = Change(note=f'"{converter.kind}" not fused: {result.reason}', names=result.names, skipped=True)
            context.add(module, result)
            changes.append((converter, module, result))
    converter.check(planned)
    return changes


def apply(context: Context) -> ConversionReport:
    """Plan every change and then make it, so that an error leaves the model as it was."""
    with as_if_unpartitioned(model := context.module_filter.model):
        changes, left = [change for kind in _CONVERTERS for change in _plan(kind(context))], {}
        if context.automatic:
            for layer, reason in (left := losing_layers(context)).items():
                context.lines[layer] = replace(context.lines[layer], converted=False, too_small=False, note=reason)
                del context.new_classes[layer]
            changes += _plan(LossConverter(context))
        share = share_of([layer for layer, line in context.lines.items() if line.converted and line.fp8], model)
    for converter, module, change in changes:
        if module not in left:
            converter.apply(module, change)
    for layer in context.new_classes:
        vars(layer).pop(LEFT_BY_DEFAULT, None)
    for layer, reason in left.items():
        vars(layer)[LEFT_BY_DEFAULT] = reason
    converted = [layer for layer, line in context.lines.items() if line.converted]
    bound = all(context.head_recipes.get(layer, getattr(layer, "recipe", None)) is not None for layer in converted)
    return ConversionReport(tuple(context.lines.values()), bound, share)


def share_of(layers: Iterable[nn.Module], model: nn.Module) -> float:
    """How much of the model's parameters are these layers' own matrices."""
    sizes = {id(parameter): parameter.numel() for parameter in model.parameters() if not is_lazy(parameter)}
    own = {
        id(part) for layer in layers for part in layer.parameters(recurse=False) if id(part) in sizes and part.ndim > 1
    }
    return sum(map(sizes.__getitem__, own)) / max(sum(sizes.values()), 1)


def unfuse(module: Any) -> None:
    """Give one fused module its original class again. Its layers stay converted."""
    _restore_class(module, module.original_class)


def _restore_class(module: nn.Module, original: type[nn.Module]) -> None:
    for name in next((names for kind, names in _FUSED.items() if isinstance(module, kind)), ("recipe",)):
        vars(module).pop(name, None)
    swap_layer_class(module, original)


def revert(model: nn.Module) -> None:
    """Undo `convert` and `freeze` in place, so that every layer has its original class and no recipe.

    Frozen weights are dequantized, and train if they did before. If an optimizer or another model still holds a
    trainable weight from before `freeze`, that very parameter comes back with its own values, and a warning says so. If
    either weight has been loaded, trained, cast or moved since, a new parameter is made, and a warning says that you
    need a new optimizer.

    Args:
        model: The `nn.Module` to change. A `Linear` in it becomes an `nn.Linear`. A `GroupedLinear`,
            `LinearCrossEntropy` or `TriangleMultiplicativeUpdate` only loses its bound recipe.

    Raises:
        TypeError: If `model` is not an `nn.Module`.
        UnsupportedError: If a converted layer has been given a subclass, as by `fully_shard` or a parametrization; if
            frozen weights are sharded; or if FSDP2 has gathered the weights in FP8.
    """
    check_model("revert", model)
    originals = {ours: theirs for classes in (replacements(), frozen_classes()) for theirs, ours in classes.items()}
    # Around stock experts, their parent and PEFT's wrappers do nothing of ours, so they may stay under another class.
    must_revert = *(_FUSED.keys() - AroundExpertsConverter.markers.keys()), *originals
    for name, module in model.named_modules():
        if "original_class" in vars(type(module)) and issubclass(type(module), tuple(_FUSED)):
            originals[type(module)] = vars(type(module))["original_class"]
        if isinstance(module, must_revert) and type(module) not in originals:
            raise UnsupportedError(
                f"revert: {name or 'the model'} is a {type(module).__name__}, a subclass of a quantlib layer. Revert "
                "before sharding or parametrizing a layer, or turn FP8 off with fp8_recipe(enabled=False)."
            )
    forget_gathers(model)
    kept, stale = unfreeze_layers([module for module in model.modules() if isinstance(module, FrozenWeights)])
    for module in model.modules():
        remove_scoped_forward(module)
        restore_loss(module)
        vars(module).pop(LEFT_BY_DEFAULT, None)
        if type(module) in originals:
            _restore_class(module, originals[type(module)])
        elif isinstance(module, (GroupedLinear, LinearCrossEntropy, TriangleMultiplicativeUpdate)):
            module.recipe = None  # They have no original class.
    if kept:
        warnings.warn(
            f"revert: {kept:,} weights are as they were before freeze, and not rounded to FP8, since an optimizer, "
            "another model or a loss's graph has kept them. For the rounded ones, freeze and revert a copy.deepcopy of "
            "the model.",
            stacklevel=2,
        )
    if stale:
        warnings.warn(
            f"revert: {stale:,} weights are new parameters, since they or the old ones were loaded, trained, cast or "
            "moved after freeze. An optimizer from before does not train them, so make a new one.",
            stacklevel=2,
        )
