"""Writes a folder's config from the tensors that were written to it. Every export ends here."""

import contextlib
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from quantlib._compat.transformers import (
    is_pretrained,
)
from quantlib.checkpoint.fp8_formats import is_fp8, listing, quantization_config
from quantlib.checkpoint.key_mapping import KeyMapping, ParamRef
from quantlib.checkpoint.model_folder import CONFIG, write_json
from quantlib.checkpoint.readers import Fault, Harm, Layer, find_faults, is_taken_for
from quantlib.checkpoint.tensor_file import TensorFile
from quantlib.errors import UnsupportedError
from quantlib.modules.conversion.freeze import is_converted
from quantlib.modules.conversion.layers import holds_experts
from quantlib.modules.frozen.base import SCALE, FrozenWeights
from quantlib.quantize.stored import are_powers_of_two, has_row_scales, is_mx, mx_grid, tile_grid

_LABELS = ("quantization_config", "compression_config")
_PREDICTION_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_REFUSAL = "So this folder's config makes transformers, vLLM and SGLang refuse it."


class Contents(NamedTuple):
    """A folder's tensors, as meta tensors without the scales, and where they load in the model."""

    model: nn.Module
    refs: Mapping[str, ParamRef]
    stored: Mapping[str, Tensor]
    mappings: list[KeyMapping]

    def layers(self, keys: Collection[str]) -> dict[str, Layer]:
        places = ((key, mapping.targets[0]) for mapping in self.mappings for key in mapping.sources if key in keys)
        return {key: Layer(_owner(target), self.refs[target].module) for key, target in places}

    def unused(self) -> set[str]:
        return self.stored.keys() - {key for mapping in self.mappings for key in mapping.sources}

    def faults(self, fp8: Collection[str]) -> list[Fault]:
        return find_faults(self.model, self.stored, self.layers(fp8), set(map(_owner, self._unquantized(fp8))) - {""})

    def left(self, fp8: Collection[str]) -> list[str]:
        """The layers in which a reader might expect FP8 and finds none, by the model's names and by the stored ones."""
        own = self._unquantized(fp8)
        published = {key for mapping in self.mappings if own.intersection(mapping.targets) for key in mapping.sources}
        foreign = {key for key in self.unused() if key not in fp8 and _looks_multiplied(key, self.stored[key])}
        return sorted({_owner(key) for key in own | published | foreign} - {""})

    def aliases(self, fp8: Collection[str]) -> list[str]:
        """More names for those, since a base model's class opens the folder of one with a head, and the reverse."""
        model: Any = self.model
        if not is_pretrained(model):
            return []
        left, quantized = self.left(fp8), {layer.name for layer in self.layers(fp8).values()}
        names = (
            {"lm_head"} if model.base_model is model else {n.removeprefix(f"{model.base_model_prefix}.") for n in left}
        )
        return sorted(name for name in names.difference(left) if not any(is_taken_for(q, name) for q in quantized))

    def _unquantized(self, fp8: Collection[str]) -> set[str]:
        done = {self.refs[key] for mapping in self.mappings if mapping.sources[0] in fp8 for key in mapping.targets}
        return {key for key, ref in self.refs.items() if ref not in done and _is_multiplied(ref)}


def _owner(key: str) -> str:
    return key.rpartition(".")[0]


def is_grouped_weight(ref: ParamRef) -> bool:
    """Whether it is the weight of experts, or of a GroupedLinear."""
    return ref.tensor.ndim == 3 and (holds_experts(ref.module) or is_converted(ref.module))


def _is_multiplied(ref: ParamRef) -> bool:
    matrix = ref.name == "weight" and ref.tensor.ndim == 2 and not isinstance(ref.module, nn.Embedding)
    return matrix or is_grouped_weight(ref)


def _looks_multiplied(key: str, tensor: Tensor) -> bool:
    return (tensor.ndim == 2 and key.endswith(".weight")) or (tensor.ndim == 3 and _owner(key).endswith("experts"))


def scaled_keys(tensors: Mapping[str, Any]) -> set[str]:
    """The FP8 tensors that have scales."""
    return {key for key, tensor in tensors.items() if key + SCALE in tensors and is_fp8(tensor)}


def check_scale(key: str, data: Tensor, scale: Tensor) -> None:
    if is_mx(scale) and scale.shape in (mx_grid(data.shape), mx_grid(data.shape, transposed=True)):
        return
    if scale.shape not in (shapes := (tile_grid(data.shape), (*data.shape[:-1], 1))):
        raise UnsupportedError(
            f"{key} has scales of shape {tuple(scale.shape)}, but a folder has one for each 128x128 tile, {shapes[0]}, "
            f"or for each row, {shapes[1]}, so nothing was written. Call quantlib.revert(model) and export that."
        )


def read_staged(staging: Path) -> tuple[dict[str, Tensor], bool]:
    """A meta tensor for each written key, and whether all the scales are powers of two."""
    written, pow2 = dict[str, Tensor](), True
    for path in staging.glob("*.safetensors"):
        with contextlib.closing(TensorFile(path)) as file:
            written |= {key: file.describe(key) for key in file.keys}
            pow2 = pow2 and all(are_powers_of_two(file.read(key)) for key in file.keys if key.endswith(SCALE))
    return written, pow2


def write_label(contents: Contents, config: Mapping[str, Any], staging: Path) -> list[str]:
    """Check the staged tensors against the readers' rules, and write its config. Returns what to warn of."""
    written, pow2 = read_staged(staging)
    for key in (fp8 := scaled_keys(written)):
        check_scale(key, written[key], written[key + SCALE])
    faults, strays = contents.faults(fp8), {key for key in contents.unused() if key in fp8 or ".base_layer." in key}
    if by_row := sorted(key for key in fp8 if has_row_scales(written[key], written[key + SCALE])):
        faults.append(Fault("they have a scale for each row, where this layout has blocks", Harm.MISREAD, by_row))
    if mx := sorted(key for key in fp8 if is_mx(written[key + SCALE])):
        faults.append(Fault("they are MXFP8, where this layout has 128x128 blocks", Harm.MISREAD, mx))
    fatal = [fault for fault in faults if fault.harm is not Harm.REFUSED]
    config = without_label(config)
    if is_pretrained(contents.model) and not _holds_prediction_layers(contents):
        config = _without_prediction_layers(config)
    config["quantization_config"] = quantization_config(
        contents.left(fp8), contents.aliases(fp8), pow2=pow2, refuse=bool(fatal or strays)
    )
    write_json(config, staging / CONFIG)
    if strays:
        return [
            f"{listing(strays)} have no place in the model as transformers builds it. {_REFUSAL} Load it with "
            "load_state_dict into a model like this one. For a folder that others read, unload any adapters first."
        ]
    return [_caution(contents, fatal or faults, bool(fatal))] if faults else []


def _caution(contents: Contents, faults: list[Fault], refuses: bool) -> str:
    causes = " ".join(f"{listing(fault.keys)} are FP8, but {fault.cause}." for fault in faults)
    layers = contents.layers({key for fault in faults for key in fault.keys}).values()
    if any(isinstance(layer.module, FrozenWeights) for layer in layers):
        fix = "`skip` these layers when freezing, or call quantlib.revert(model) and save again"
    else:
        fix = "use the unquantized model"
    verdict = f"{_REFUSAL} Load it with quantlib.load_fp8." if refuses else "Other readers load this folder."
    return f"{causes} {verdict} For a reader that refuses it, {fix}."


def without_label(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config without its quantization, which a multimodal model may have in its text part too."""
    kept = {key: value for key, value in config.items() if key not in _LABELS}
    return kept | {key: without_label(kept[key]) for key in ["text_config"] if isinstance(kept.get(key), dict)}


def _holds_prediction_layers(contents: Contents) -> bool:
    """Whether there are MTP layers, named so or numbered after the model's own. transformers drops them on loading."""
    named = any(re.search("mtp|nextn", key) for key in contents.stored)
    return named or any(re.search(r"layers\.\d+\.", key) and key.endswith(".weight") for key in contents.unused())


def _without_prediction_layers(config: Mapping[str, Any]) -> dict[str, Any]:
    parts = {key: _without_prediction_layers(value) for key, value in config.items() if isinstance(value, dict)}
    return {**config, **parts, **{key: 0 for key in _PREDICTION_COUNTS if config.get(key)}}
