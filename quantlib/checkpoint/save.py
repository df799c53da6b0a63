"""`save_fp8`."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quantlib._compat.peft import has_adapters
from quantlib._compat.transformers import (
    as_published,
    is_pretrained,
)
from quantlib.checkpoint import huggingface
from quantlib.checkpoint.export_plan import (
    ExportPlan,
    entries,
    fp8_entries,
    high_precision_entries,
    make_plan,
    published_contents,
)
from quantlib.checkpoint.fp8_formats import listing
from quantlib.checkpoint.key_mapping import ParamRef, find_param_refs, find_slices, unwrap_model
from quantlib.checkpoint.label import Contents, write_label
from quantlib.checkpoint.model_folder import CONFIG, SHARD_BYTES, read_json, staged_model, write_shards
from quantlib.errors import UnsupportedError
from quantlib.formats import MX, TILE
from quantlib.modules.conversion.filters import ModuleFilter, Skip
from quantlib.modules.conversion.freeze import recipe_of, weight_quantizer
from quantlib.modules.core.grouped import grouped_recipe
from quantlib.modules.frozen.base import FrozenWeights
from quantlib.quantize.quantizer import BlockQuantizer, Quantizer


def save_fp8(
    model: nn.Module, folder: str | os.PathLike[str], *, skip: Skip = (), shard_bytes: int = SHARD_BYTES
) -> None:
    """Write `model` as a Hugging Face folder in the FP8 layout of DeepSeek-V3 and Qwen3. The model does not change.

    Its converted and frozen layers and experts are stored in FP8, or if it has none, those that `freeze` would take.
    Frozen layers keep their bytes and scales. Other layers that transformers, vLLM or SGLang would not load right stay
    in high precision, with a warning; where that cannot be, the config makes those readers refuse the folder. A failure
    leaves the folder's old files whole.

    Args:
        skip: Layers to store unquantized, as for `convert`.
        shard_bytes: The size past which the weights go on in another file. One shard is in memory at a time.
    """
    model, folder = unwrap_model("save_fp8", model), Path(folder)
    if type(shard_bytes) is not int or shard_bytes < 1:
        raise ValueError(f"save_fp8: shard_bytes is {shard_bytes!r}. Pass a number of bytes, such as 5 * 10**9.")
    contents = published_contents("save_fp8", model, _refs_to_save(model))
    plan = make_plan(contents, ModuleFilter("save_fp8", model, None, skip).skipped)
    with torch.no_grad(), staged_model(folder, config := _config(model, folder)) as staging:
        # The mixin's from_pretrained would load model.safetensors without the scales. It does not open shards.
        write_shards(_groups(contents, plan), staging, shard_bytes, indexed=huggingface.has_hub_mixin(model))
        huggingface.write_generation_config(model, staging)
        for caution in plan.cautions + _mx_cautions(contents, plan) + write_label(contents, config, staging):
            warnings.warn(f"save_fp8: {caution}", stacklevel=2)


def _refs_to_save(model: nn.Module) -> dict[str, ParamRef]:
    if has_adapters(model):
        raise UnsupportedError(
            "save_fp8: the model has PEFT adapters. Save them alone with save_pretrained, beside the FP8 base. For one "
            "merged model, call quantlib.revert(model) and then save what model.merge_and_unload() returns."
        )
    refs = find_param_refs("save_fp8", model)
    if empty := [key for key, ref in refs.items() if ref.tensor.is_meta]:
        raise ValueError(
            f"save_fp8: {listing(empty)} are on the meta device. Load the model without offloading, or convert its "
            "folder with `python -m quantlib quantize`."
        )
    return refs


def _config(model: nn.Module, folder: Path) -> dict[str, Any]:
    """The config to write. A model that is not transformers' has none, so one in the folder is the user's."""
    if is_pretrained(model):
        return huggingface.config_of(model)
    return read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}


def _mx_cautions(contents: Contents, plan: ExportPlan) -> list[str]:
    keys = [
        key
        for key, (_, layer) in contents.layers(plan.fp8).items()
        if not isinstance(layer, FrozenWeights) and (pair := recipe_of(layer).forward) and pair[1].block == MX
    ]
    caution = (
        f"{listing(keys)} run in MXFP8, but are stored in 128x128 blocks, which is the layout that this writes for "
        "other readers. To keep MXFP8, in a folder that only quantlib.load_fp8 reads, call quantlib.freeze first."
    )
    return [caution] if keys else []


def _quantizer_for(ref: ParamRef) -> Quantizer:
    """The weight's quantizer. With row or tensor scales, grouped layers have run with blocks, but dense ones never."""
    with contextlib.suppress(UnsupportedError):
        quantizer = weight_quantizer(ref.module)
        return quantizer if quantizer.block == TILE else BlockQuantizer(pow2=False)
    forward = grouped_recipe(recipe_of(ref.module)).forward if ref.tensor.ndim == 3 else None
    return BlockQuantizer(pow2=forward is not None and forward[1].pow2)


def _groups(contents: Contents, plan: ExportPlan) -> Iterator[dict[str, Tensor]]:
    model, refs, stored, mappings = contents
    for mapping in mappings:
        (sources, targets, convert), ref = mapping, refs[mapping.targets[0]]
        if sources[0] in plan.fp8 and isinstance(layer := ref.module, FrozenWeights):
            slices, (data, scale) = find_slices(mapping, stored, ref.tensor.shape), layer.fp8_parts(ref.name)
            assert not isinstance(slices, str)
            yield from (entries(key, part.of(data), part.of(scale)) for key, part in slices.items())
            continue
        own = {key: refs[key].tensor.clone() if refs[key].frozen else refs[key].tensor.detach() for key in targets}
        tensors = {sources[0]: own[targets[0]]} if convert is None else as_published(model, own)
        for key in sources:
            if key in plan.fp8:
                yield fp8_entries(key, tensors[key], _quantizer_for(ref))
            else:
                yield high_precision_entries(key, tensors[key])
