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
    """Write a model as a Hugging Face folder in the FP8 layout of DeepSeek-V3 and Qwen3. The model does not change.

    Frozen layers keep their bytes and scales. Converted layers and experts, other than heads and routers, are stored
    with 128x128 float32 scales, which are powers of two if their recipe's blockwise scales are. If the model has no
    converted or frozen layer, the layers that `freeze` would take are stored so, with plain float32 scales. To keep
    MXFP8, freeze the model first.

    Layers that transformers, vLLM or SGLang would not load correctly stay in high precision, with a warning. If those
    layers are frozen, or are all that the model has, they are stored in FP8, and a reader that cannot load them raises
    an error. `load_fp8` reads every such folder.

    A transformers model gets its config, its generation config and the keys that `save_pretrained` would write. Any
    other module gets the keys of its state dict. Save the tokenizer yourself.

    Args:
        model: The `nn.Module` to save, which may be compiled or wrapped in DDP. In a distributed job, save from one
            rank. Under ZeRO-3, do so inside `deepspeed.zero.GatheredParameters`.
        folder: The folder to write. An FP8 model in it is replaced all at once, so a failure leaves the old one whole.
            Other files stay.
        skip: Layers to store unquantized, as for `convert`. It does not apply to frozen layers.
        shard_bytes: The size of each file of weights. One such file is in memory at a time.

    Raises:
        TypeError: If `model` or `skip` has another type.
        ValueError: If there is no layer to store in FP8, a weight holds inf or NaN, a tensor is on the meta device, or
            `shard_bytes` is not a positive int.
        UnsupportedError: If the model has PEFT adapters, is sharded, or has frozen weights that transformers rearranges
            on loading.
        FileExistsError: If the folder holds a model that is not FP8, a high-precision weight that would become FP8,
            other weights that would share the new config, or a `config.json` that is not a model's.
        BlockingIOError: If another process is writing the folder.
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
