"""Decides which tensors of an FP8 folder are quantized, for `save_fp8` and the `quantize` command alike."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from quantlib.checkpoint import hugging_face
from quantlib.checkpoint.layout import listing
from quantlib.checkpoint.pieces import find_pieces
from quantlib.checkpoint.routes import Route
from quantlib.checkpoint.slots import Slot
from quantlib.formats import BLOCK, WIDE_DTYPES, dtype_name, is_finite
from quantlib.modules.freezing import freezable, is_converted
from quantlib.modules.frozen_weights import SCALE
from quantlib.modules.grouped import GroupedLinear
from quantlib.modules.integrations.save_pretrained import STACKED_CAUTION
from quantlib.modules.selection import Predicate
from quantlib.modules.stacks import quantize_matrices
from quantlib.modules.survey import holds_experts
from quantlib.modules.swap import replacements
from quantlib.modules.thaw import freeze_obstacle
from quantlib.quantize.quantizer import Quantizer


class Plan(NamedTuple):
    """`layers` has the stored key of each FP8 weight, with its layer. If `stacked`, transformers cannot read them."""

    layers: dict[str, nn.Module]
    left: list[str]
    cautions: list[str]
    stacked: bool


def make_plan(
    model: nn.Module, slots: Mapping[str, Slot], stored: Mapping[str, Tensor], routes: list[Route], skipped: Predicate
) -> Plan:
    wanted, pretrained = _wanted(model, skipped), hugging_face.is_pretrained(model)
    chosen, rearranged, unreadable = [], [], dict[nn.Module, str]()
    for route in routes:
        slot = slots[route.targets[0]]
        if slot.module not in wanted:
            continue
        freezes = slot.is_weight and freeze_obstacle(slot.module) is None
        pieces = find_pieces(route, stored, slot.tensor.shape) if freezes else None
        if pretrained and freezes and not slot.frozen and stored[route.sources[0]].ndim == 3:
            unreadable[slot.module] = "they are stored stacked, a form whose FP8 scales transformers drops"
        elif isinstance(pieces, str) and _stacks_experts(route, slot, stored):
            unreadable[slot.module] = pieces
        elif isinstance(pieces, dict) or _stacks_experts(route, slot, stored):
            chosen.append((route, slot.module))
        elif freezes:
            rearranged += route.sources
    chosen = [(route, layer) for route, layer in chosen if layer not in unreadable]
    layers = {key: layer for route, layer in chosen for key in route.sources}
    cautions = _reasons_to_leave(model, unreadable, rearranged)
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no layer to store in FP8, which takes a plain nn.Linear or Conv1D, or "
            "experts, that are not skipped. "
            + (" ".join(cautions) or "quantlib.convert(model) gives the reason for each layer.")
        )
    if stacked := pretrained and any(stored[key].ndim == 3 for key in layers):
        cautions.append(STACKED_CAUTION)
    elif pretrained:
        cautions += _transformers_faults(model, layers, stored)
    done = {key for route, _ in chosen for key in route.targets}
    return Plan(layers, _left(slots, stored, routes, done), cautions, stacked)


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
    layers = set(freezable(model, skipped))
    converted = set(filter(is_converted, layers))
    # A GroupedLinear has no stock class, so without a recipe it is no sign that the model was converted.
    if any(not isinstance(layer, GroupedLinear) or layer.recipe is not None for layer in converted):
        return converted
    experts = {layer for name, layer in model.named_modules() if holds_experts(layer) and not skipped(name, layer)}
    return layers | experts


def _owner(key: str) -> str:
    return key.rpartition(".")[0]


def _stacks_experts(route: Route, slot: Slot, stored: Mapping[str, Tensor]) -> bool:
    matrices = all(key.endswith(".weight") and stored[key].ndim == 2 for key in route.sources)
    return route.convert is not None and matrices and _holds_experts(slot)


def _holds_experts(slot: Slot) -> bool:
    return slot.tensor.ndim == 3 and (holds_experts(slot.module) or is_converted(slot.module))


def _is_multiplied(slot: Slot) -> bool:
    matrix = slot.name == "weight" and slot.tensor.ndim == 2 and not isinstance(slot.module, nn.Embedding)
    return matrix or _holds_experts(slot)


def _left(slots: Mapping[str, Slot], stored: Mapping[str, Tensor], routes: list[Route], done: set[str]) -> list[str]:
    """The layers in which a reader might expect FP8 and finds none, by the model's names and by the stored ones."""
    own = {key for key, slot in slots.items() if key not in done and _is_multiplied(slot)}
    published = {key for route in routes if own.intersection(route.targets) for key in route.sources}
    unused = stored.keys() - {key for route in routes for key in route.sources}
    foreign = {key for key in unused if key.endswith(".weight") and stored[key].ndim == 2}
    return sorted({_owner(key) for key in own | published | foreign} - {""})


def _transformers_faults(model: nn.Module, layers: Mapping[str, nn.Module], stored: Mapping[str, Tensor]) -> list[str]:
    faults = []
    if ragged := [key for key in layers if any(size > BLOCK and size % BLOCK for size in stored[key].shape[-2:])]:
        faults.append(
            f"transformers misreads or refuses FP8 weights whose sizes are not multiples of 128, such as {ragged[0]}, "
            f"{tuple(stored[ragged[0]].shape)}. Load this folder with quantlib.load_fp8."
        )
    if any(isinstance(layer, tuple(replacements())) and not isinstance(layer, nn.Linear) for layer in layers.values()):
        faults.append(
            "transformers has no FP8 Conv1D, so on a GPU it drops the scales. Load this folder with quantlib.load_fp8, "
            "or with FineGrainedFP8Config(dequantize=True)."
        )
    wide = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    if names := {name for key in layers for name in wide.intersection(key.split("."))}:
        faults.append(
            f"transformers keeps {listing(names)} out of FP8, so on a GPU it drops their scales. Skip them, or load "
            "this folder with quantlib.load_fp8."
        )
    return faults


def quantized(key: str, weight: Tensor, quantizer: Quantizer) -> dict[str, Tensor]:
    if weight.dtype not in WIDE_DTYPES:
        raise ValueError(f"{key} is {dtype_name(weight.dtype)}. Cast the model to float32, bfloat16 or float16 first.")
    return entries(key, *quantize_matrices(weight, quantizer))


def unquantized(key: str, tensor: Tensor) -> dict[str, Tensor]:
    """Only weights must be finite: a buffer may be a mask of -inf."""
    if key.endswith(("weight", "_proj")) and tensor.is_floating_point():
        _check_finite(key, tensor)
    return {key: tensor}


def entries(key: str, data: Tensor, scale: Tensor) -> dict[str, Tensor]:
    """What the folder stores for one FP8 weight."""
    _check_finite(key, scale)
    return {key: data.cpu(), key + SCALE: scale.cpu()}


def _check_finite(key: str, values: Tensor) -> None:
    if not is_finite(values):
        raise ValueError(f"{key} holds inf or NaN, so nothing was written. Use a checkpoint from before it diverged.")
