"""`save_fp8`."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quantlib.checkpoint import hugging_face
from quantlib.checkpoint.export import Plan, entries, make_plan, quantized, unquantized
from quantlib.checkpoint.folder import CONFIG, SHARD_BYTES, read_json, write_model
from quantlib.checkpoint.layout import listing
from quantlib.checkpoint.pieces import find_pieces
from quantlib.checkpoint.routes import Route, match, mismatch
from quantlib.checkpoint.slots import Slot, find_slots, has_adapters, unwrapped
from quantlib.errors import UnsupportedError
from quantlib.modules.freezing import recipe_of, weight_quantizer
from quantlib.modules.frozen_stacks import FrozenStacks
from quantlib.modules.frozen_weights import FrozenWeights
from quantlib.modules.grouped_products import products_of
from quantlib.modules.integrations.fp8_config import quantization_config
from quantlib.modules.selection import Selection, Skip
from quantlib.quantize.quantizer import BlockQuantizer, Quantizer


def save_fp8(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    skip: Skip = (),
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Write `model` as a Hugging Face folder in the FP8 layout of DeepSeek-V3 and Qwen3. The model does not change.

    Its converted and frozen layers and experts are stored in FP8, or if it has none, those that `freeze` would take.
    Frozen layers keep their bytes and scales. Experts that transformers cannot read in FP8 are stored so only if they
    are frozen. A failure leaves the folder's old files whole.

    Args:
        skip: Layers to store unquantized, as for `convert`.
        shard_bytes: The size past which the weights go on in another file. One shard is in memory at a time.
    """
    model, folder = unwrapped("save_fp8", model), Path(folder)
    if type(shard_bytes) is not int or shard_bytes < 1:
        raise ValueError(f"save_fp8: shard_bytes is {shard_bytes!r}. Pass a number of bytes, such as 5 * 10**9.")
    slots = _slots_to_save(model)
    stored, routes = _published(model, slots)
    skipped = Selection("save_fp8", model, None, skip).skipped
    plan = make_plan(model, slots, stored, routes, skipped)
    config = _config(model, folder) | {"quantization_config": quantization_config(plan.left, plan.stacked)}
    for caution in plan.cautions:
        warnings.warn(f"save_fp8: {caution}", stacklevel=2)
    groups = _groups(model, slots, stored, routes, plan)
    with torch.no_grad(), write_model(folder, config, groups, shard_bytes) as draft:
        hugging_face.write_generation_config(model, draft)


def _slots_to_save(model: nn.Module) -> dict[str, Slot]:
    if has_adapters(model):
        raise UnsupportedError(
            "save_fp8: the model has PEFT adapters. Save them alone with save_pretrained, beside the FP8 base. For one "
            "merged model, call quantlib.revert(model) and then save what model.merge_and_unload() returns."
        )
    slots = find_slots("save_fp8", model)
    if empty := [key for key, slot in slots.items() if slot.tensor.is_meta]:
        raise ValueError(
            f"save_fp8: {listing(empty)} are on the meta device. Load the model without offloading, or convert its "
            "folder with `python -m quantlib quantize`."
        )
    return slots


def _published(model: nn.Module, slots: Mapping[str, Slot]) -> tuple[dict[str, Tensor], list[Route]]:
    """Meta tensors of what the folder will hold, and how they would load, which says what each is made from."""
    ties = hugging_face.declared_ties(model).items()
    tied = {key for key, other in ties if {key, other} <= slots.keys() and slots[key].identity == slots[other].identity}
    own = {key: torch.empty(slot.tensor.shape, dtype=slot.tensor.dtype, device="meta") for key, slot in slots.items()}
    own = {key: tensor for key, tensor in own.items() if key not in tied}
    found = match(model, slots, stored := hugging_face.as_published(model, own))
    # Frozen experts whose blocks the published form would cut are stored as the model has them.
    cut = {slots[key].module for key in _misaligned_stacks(slots, stored, found.routes)}
    if whole := {key: own.pop(key) for key in list(own) if slots[key].frozen and slots[key].module in cut}:
        found = match(model, slots, stored := hugging_face.as_published(model, own) | whole)
        if keys := _misaligned_stacks(slots, stored, found.routes):
            raise UnsupportedError(
                f"save_fp8: transformers rearranges {listing(keys)} on loading, across their 128x128 blocks, so their "
                "frozen bytes cannot be stored. Call quantlib.revert on those experts first, or use save_file."
            )
    if fault := mismatch(found):
        raise UnsupportedError(
            f"save_fp8: transformers' names for {type(model).__name__} would not load back, as {fault} Save it with "
            "save_pretrained, and convert that folder with `python -m quantlib quantize`."
        )
    return stored, found.routes


def _misaligned_stacks(slots: Mapping[str, Slot], stored: Mapping[str, Tensor], routes: list[Route]) -> list[str]:
    return [
        key
        for route in routes
        for key in route.targets
        if slots[key].frozen and isinstance(slots[key].module, FrozenStacks)
        if isinstance(find_pieces(route, stored, slots[key].tensor.shape), str)
    ]


def _config(model: nn.Module, folder: Path) -> dict[str, Any]:
    """Another kind of model has no config, so one in the folder is the user's."""
    if hugging_face.is_pretrained(model):
        return hugging_face.config_of(model)
    return read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}


def _quantizer_for(slot: Slot) -> Quantizer:
    """Dense layers with row or tensor scales have never run with the layout's blocks, but grouped ones have."""
    with contextlib.suppress(UnsupportedError):
        return weight_quantizer(slot.module)
    forward = products_of(recipe_of(slot.module)).forward if slot.tensor.ndim == 3 else None
    return BlockQuantizer(pow2=forward is not None and forward[1].pow2)


def _groups(
    model: nn.Module, slots: Mapping[str, Slot], stored: Mapping[str, Tensor], routes: list[Route], plan: Plan
) -> Iterator[dict[str, Tensor]]:
    for route in routes:
        (sources, targets, convert), slot = route, slots[route.targets[0]]
        if isinstance(layer := plan.layers.get(sources[0]), FrozenWeights):
            pieces, (data, scale) = find_pieces(route, stored, slot.tensor.shape), layer.fp8_parts(slot.name)
            assert not isinstance(pieces, str)
            yield from (entries(key, piece.of(data), piece.of(scale)) for key, piece in pieces.items())
            continue
        own = {key: slots[key].tensor.clone() if slots[key].frozen else slots[key].tensor.detach() for key in targets}
        tensors = {sources[0]: own[targets[0]]} if convert is None else hugging_face.as_published(model, own)
        for key in sources:
            if key in plan.layers:
                yield quantized(key, tensors[key], _quantizer_for(slot))
            else:
                yield unquantized(key, tensors[key])
