"""Plans an FP8 folder: the names and shapes under which its tensors are stored, and which of them are quantized."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from quantlib._compat.transformers import (
    as_published,
    is_pretrained,
)
from quantlib.checkpoint import huggingface
from quantlib.checkpoint.fp8_formats import listing
from quantlib.checkpoint.key_mapping import KeyMapping, ParamRef, find_slices, match, mismatch
from quantlib.checkpoint.label import Contents, is_grouped_weight
from quantlib.checkpoint.readers import Harm, joined_group
from quantlib.errors import UnsupportedError
from quantlib.formats import HIGH_PRECISION_DTYPES, dtype_name, is_finite
from quantlib.modules.conversion.filters import Predicate
from quantlib.modules.conversion.freeze import find_freezable, is_converted
from quantlib.modules.conversion.frozen_layers import freeze_unsupported_reason
from quantlib.modules.conversion.layers import holds_experts
from quantlib.modules.frozen.base import SCALE, FrozenWeights
from quantlib.modules.frozen.layers import FrozenGroupedWeights
from quantlib.modules.grouped_linear import GroupedLinear
from quantlib.mx import from_e8m0
from quantlib.quantize.quantizer import Quantizer
from quantlib.quantize.stored import is_mx, quantize_matrices


def published_contents(caller: str, model: nn.Module, refs: Mapping[str, ParamRef]) -> Contents:
    """What the folder will hold, and how that would load, which says what each stored tensor is made from."""
    ties = huggingface.declared_ties(model).items()
    tied = {key for key, other in ties if {key, other} <= refs.keys() and refs[key].identity == refs[other].identity}
    own = {key: torch.empty(ref.tensor.shape, dtype=ref.tensor.dtype, device="meta") for key, ref in refs.items()}
    own = {key: tensor for key, tensor in own.items() if key not in tied}
    found = match(model, refs, stored := as_published(model, own))
    # Frozen experts whose blocks the published form would cut are stored as the model has them.
    cut = {refs[key].module for key in _misaligned_experts(refs, stored, found.mappings)}
    if whole := {key: own.pop(key) for key in list(own) if refs[key].frozen and refs[key].module in cut}:
        found = match(model, refs, stored := as_published(model, own) | whole)
        if keys := _misaligned_experts(refs, stored, found.mappings):
            raise UnsupportedError(
                f"{caller}: transformers rearranges {listing(keys)} on loading, across their 128x128 blocks, so their "
                "frozen bytes cannot be stored. Call quantlib.revert on those experts first, or use save_file."
            )
    if fault := mismatch(found):
        raise UnsupportedError(
            f"{caller}: transformers' names for {type(model).__name__} would not load back, as {fault} Convert the "
            "model's 16-bit folder with `python -m quantlib quantize`, or keep its state dict with save_file."
        )
    return Contents(model, refs, stored, found.mappings)


def _misaligned_experts(
    refs: Mapping[str, ParamRef], stored: Mapping[str, Tensor], mappings: list[KeyMapping]
) -> list[str]:
    return [
        key
        for mapping in mappings
        for key in mapping.targets
        if refs[key].frozen and isinstance(refs[key].module, FrozenGroupedWeights)
        if isinstance(find_slices(mapping, stored, refs[key].tensor.shape), str)
    ]


class ExportPlan(NamedTuple):
    """The stored keys of the FP8 weights, and what to say of those that are left."""

    fp8: set[str]
    cautions: list[str]


def make_plan(contents: Contents, skipped: Predicate) -> ExportPlan:
    model, refs, stored, mappings = contents
    wanted, pretrained = _wanted(model, skipped), is_pretrained(model)
    chosen, rearranged, unreadable = [], [], dict[nn.Module, str]()
    for mapping in mappings:
        ref = refs[mapping.targets[0]]
        if ref.module not in wanted:
            continue
        freezes = ref.is_weight and freeze_unsupported_reason(ref.module) is None
        slices = find_slices(mapping, stored, ref.tensor.shape) if freezes else None
        if pretrained and freezes and not ref.frozen and stored[mapping.sources[0]].ndim == 3:
            unreadable[ref.module] = "they are stored stacked, a form whose FP8 scales transformers drops"
        elif isinstance(slices, str) and _stacks_experts(mapping, ref, stored):
            unreadable[ref.module] = slices
        elif isinstance(slices, dict) or _stacks_experts(mapping, ref, stored):
            chosen.append((mapping, ref.module))
        elif freezes:
            rearranged += mapping.sources
    fp8 = {key for mapping, layer in chosen if layer not in unreadable for key in mapping.sources}
    cautions = _reasons_to_leave(model, unreadable, rearranged)
    if not fp8:
        raise ValueError(
            f"{type(model).__name__} has no layer to store in FP8, which takes a plain nn.Linear or Conv1D (not a "
            "subclass), or experts, that are not skipped. "
            + (" ".join(cautions) or "quantlib.convert(model) gives the reason for each layer.")
        )
    plan = _leave_out(contents, fp8, set(Harm))
    # Where the model's own width or its frozen layers rule the other readers out, leaving more layers gains nothing.
    if not plan.fp8 or any(fault.harm is not Harm.REFUSED for fault in contents.faults(plan.fp8)):
        plan = _leave_out(contents, fp8, {Harm.ROLE})
    return ExportPlan(plan.fp8, cautions + plan.cautions) if plan.fp8 else ExportPlan(fp8, cautions)


def _leave_out(contents: Contents, wanted: set[str], harms: Collection[Harm]) -> ExportPlan:
    """The plan without the layers that have such faults. Leaving one can give a fault to the rest of its group."""
    layers = {key: layer.module for key, layer in contents.layers(wanted).items()}
    frozen = {joined_group(key) for key, layer in layers.items() if isinstance(layer, FrozenWeights)}
    fp8, left = set(wanted), defaultdict(list)
    while causes := {
        layers[key]: fault.cause
        for fault in contents.faults(fp8)
        for key in fault.keys
        if fault.harm in harms and joined_group(key) not in frozen
    }:
        for key in sorted(key for key in fp8 if layers[key] in causes):
            left[causes[layers[key]]].append(key)
            fp8.remove(key)
    return ExportPlan(fp8, [f"{listing(keys)} are not stored in FP8, since {cause}." for cause, keys in left.items()])


def _reasons_to_leave(model: nn.Module, experts: Mapping[nn.Module, str], rearranged: list[str]) -> list[str]:
    reasons = []
    if names := [name for name, layer in model.named_modules() if layer in experts]:
        reasons.append(
            f"{listing(names)} are not stored in FP8, since {next(iter(experts.values()))}. For a folder that has "
            "them in FP8, which only quantlib.load_fp8 reads, call quantlib.freeze on the model and then save_fp8."
        )
    if rearranged:
        reasons.append(f"{listing(rearranged)} are not stored in FP8, since transformers rearranges them on loading.")
    return reasons


def _wanted(model: nn.Module, skipped: Predicate) -> set[nn.Module]:
    """The converted layers. If there are none, those that `freeze` would take, and experts that it would not."""
    layers = set(find_freezable(model, skipped))
    converted = set(filter(is_converted, layers))
    # A GroupedLinear has no original class, so without a recipe it is no sign that the model was converted.
    if any(not isinstance(layer, GroupedLinear) or layer.recipe is not None for layer in converted):
        return converted
    experts = {layer for name, layer in model.named_modules() if holds_experts(layer) and not skipped(name, layer)}
    return layers | experts


def _stacks_experts(mapping: KeyMapping, ref: ParamRef, stored: Mapping[str, Tensor]) -> bool:
    matrices = all(key.endswith(".weight") and stored[key].ndim == 2 for key in mapping.sources)
    return mapping.convert is not None and matrices and is_grouped_weight(ref)


def fp8_entries(key: str, weight: Tensor, quantizer: Quantizer) -> dict[str, Tensor]:
    if weight.dtype not in HIGH_PRECISION_DTYPES:
        raise ValueError(f"{key} is {dtype_name(weight.dtype)}. Cast the model to float32, bfloat16 or float16 first.")
    return entries(key, *quantize_matrices(weight, quantizer))


def high_precision_entries(key: str, tensor: Tensor) -> dict[str, Tensor]:
    """What the folder stores for any other tensor. Only weights must be finite: a buffer may be a mask of -inf."""
    if key.endswith(("weight", "_proj")) and tensor.is_floating_point():
        _check_finite(key, tensor)
    return {key: tensor}


def entries(key: str, data: Tensor, scale: Tensor) -> dict[str, Tensor]:
    """What the folder stores for one FP8 weight."""
    _check_finite(key, from_e8m0(scale) if is_mx(scale) else scale)
    return {key: data.cpu(), key + SCALE: scale.cpu()}


def _check_finite(key: str, values: Tensor) -> None:
    if not is_finite(values):
        raise ValueError(f"{key} holds inf or NaN, so nothing was written. Use a checkpoint from before it diverged.")
