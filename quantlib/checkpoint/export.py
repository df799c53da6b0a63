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
from quantlib.modules.integrations.save_pretrained import STACKED_CAUTION
from quantlib.modules.selection import Predicate
from quantlib.modules.stacks import quantize_matrices
from quantlib.modules.survey import holds_experts
from quantlib.modules.swap import replacements
from quantlib.modules.thaw import freeze_obstacle
from quantlib.quantize.quantizer import Quantizer


class Plan(NamedTuple):
    """`layers` has the stored key of each FP8 weight, with its layer."""

    layers: dict[str, nn.Module]
    left: list[str]
    cautions: list[str]


def make_plan(
    model: nn.Module, slots: Mapping[str, Slot], stored: Mapping[str, Tensor], routes: list[Route], skipped: Predicate
) -> Plan:
    layers: dict[str, nn.Module] = {}
    wanted, done, rearranged, misaligned = _wanted(model, skipped), set(), [], dict[str, str]()
    for route in routes:
        slot = slots[route.targets[0]]
        if slot.module not in wanted:
            continue
        freezes = slot.is_weight and freeze_obstacle(slot.module) is None
        pieces = find_pieces(route, stored, slot.tensor.shape) if freezes else None
        if isinstance(pieces, dict) or _stacks_experts(route, slot, stored):
            layers.update(dict.fromkeys(route.sources, slot.module))
            done.update(route.targets)
            misaligned |= {route.targets[0]: pieces} if isinstance(pieces, str) else {}
        elif freezes:
            rearranged += route.sources
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no layer to store in FP8, which takes a plain nn.Linear or Conv1D, or "
            "experts, that are not skipped. quantlib.convert(model) gives the reason for each layer."
        )
    cautions = _transformers_faults(model, layers, stored) if hugging_face.is_pretrained(model) else []
    if rearranged:
        cautions.append(f"{listing(rearranged)} are not stored in FP8, since transformers rearranges them on loading.")
    if misaligned:
        cautions.append(
            f"load_fp8 will dequantize {listing(misaligned)}, since {next(iter(misaligned.values()))}. To keep them in "
            "FP8, call quantlib.freeze on the model and then save_fp8."
        )
    return Plan(layers, _left(slots, stored, routes, done), cautions)


def _wanted(model: nn.Module, skipped: Predicate) -> set[nn.Module]:
    """The converted layers. If there are none, those that `freeze` would take, and experts that it would not."""
    layers = set(freezable(model, skipped))
    experts = {layer for name, layer in model.named_modules() if holds_experts(layer) and not skipped(name, layer)}
    return set(filter(is_converted, layers)) or layers | experts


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
    if any(stored[key].ndim == 3 for key in layers):
        faults.append(f"{STACKED_CAUTION} Load this folder with quantlib.load_fp8, or leave them with skip.")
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
