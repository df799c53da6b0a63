"""`load_fp8`."""

import os
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quantlib._compat.peft import has_adapters
from quantlib._compat.transformers import (
    kept_in_float32,
)
from quantlib.checkpoint import fp8_formats
from quantlib.checkpoint.fp8_formats import MX_BLOCK, listing
from quantlib.checkpoint.huggingface import read_generation_configs
from quantlib.checkpoint.key_mapping import (
    KeyMapping,
    ParamRef,
    WeightSlice,
    find_param_refs,
    find_slices,
    match,
    mismatch,
    unwrap_model,
)
from quantlib.checkpoint.model_folder import CONFIG, open_weights, read_config, read_json
from quantlib.checkpoint.tensor_file import Device, TensorFile
from quantlib.errors import UnsupportedError, check_switch
from quantlib.formats import E4M3
from quantlib.modules.conversion.api import check_frozen_fuse, fuse_frozen
from quantlib.modules.conversion.filters import LayerRoles, ModuleFilter
from quantlib.modules.conversion.freeze import is_converted, weight_quantizer
from quantlib.modules.conversion.frozen_layers import (
    freeze_layer,
    freeze_unsupported_reason,
    frozen_class,
    unfreeze_layers,
)
from quantlib.modules.core.naming import describe_layer
from quantlib.modules.core.weights import check_frozen_kind
from quantlib.modules.frozen.base import FrozenWeights
from quantlib.modules.frozen.tensor import FrozenTensor
from quantlib.modules.integrations.registry import weight_names
from quantlib.quantize.stored import are_powers_of_two, dequantize, is_mx, mx_grid, tile_grid
from quantlib.recipes.presets import BlockScaling, MXScaling

# For each weight of a layer, the slice that each stored key fills.
_Weights = dict[str, dict[str, WeightSlice]]

_PARTLY_FP8 = "only some of their layer's matrices are FP8"
_PARTLY_MX = "only some of their layer's matrices are MXFP8"
_NOT_A_WEIGHT = "they are not the weights of a layer that quantlib.freeze takes"


@dataclass(frozen=True, repr=False)
class LoadReport:
    """The result of `load_fp8`. It prints as a summary.

    Attributes:
        frozen: The names of the layers that now hold the folder's FP8 weights.
        dequantized: The folder's keys of FP8 weights that were loaded in high precision instead.
        static_scales: The folder's keys of static scales for activations and the KV cache, which were not loaded.
    """

    frozen: tuple[str, ...]
    dequantized: tuple[str, ...]
    static_scales: tuple[str, ...]

    def __repr__(self) -> str:
        lines = [f"Loaded {len(self.frozen):,} layers frozen in FP8, with the folder's own bytes and scales."]
        lines += [f"Dequantized: {listing(self.dequantized)}."] if self.dequantized else []
        lines += [_static_note(self.static_scales)] if self.static_scales else []
        return "\n".join(lines)


def _static_note(keys: Collection[str]) -> str:
    return (
        f"The static activation scales ({listing(keys)}) are replaced by dynamic ones, and the KV cache stays "
        "in high precision."
    )


def load_fp8(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    device: Device | None = None,
    strict: bool = True,
    fuse: str | tuple[()] = "auto",
) -> LoadReport:
    """Load a folder of FP8 weights into a model, in place, so that its FP8 layers are frozen as by `freeze`.

    It reads E4M3 weights with a scale for each 128x128 block, row or tensor, and MXFP8, in the layouts of DeepSeek-V3,
    compressed-tensors, ModelOpt and fbgemm. It runs no code from the folder. The folder is checked first, so a bad one
    leaves the model as it was.

    As with `from_pretrained`, a transformers model gets the folder's generation config, and any model that has that
    method is left in eval mode. Call `model.train()` before a training loop of your own.

    Each layer whose stored weights are FP8 keeps those very bytes and scales, and runs its bound recipe. Without one it
    gets `BlockScaling()` if all the folder's scales are powers of two, `BlockScaling(pow2=False)` if not, and
    `MXScaling()` for MXFP8. These quantize the activations even for a weight-only folder, which warns; to avoid that,
    run under `fp8_recipe(enabled=False)`. Static scales of activations and of the KV cache are dropped, and FP8 weights
    that no frozen layer can hold are dequantized, each with a warning. Other tensors take the model's dtypes, or
    float32 where transformers keeps them so.

    Args:
        model: An `nn.Module` that is unconverted, converted or frozen. If it is built under Accelerate's
            `init_empty_weights`, its 16-bit weights are never allocated.
        folder: A local folder with `config.json` and safetensors files, such as one from
            `huggingface_hub.snapshot_download`.
        device: Where the model ends up. By default each tensor stays where it is, and meta tensors go to the CPU.
        strict: If False, missing and unexpected keys give a warning in place of an error. A transformers model's keys
            are first renamed as `from_pretrained` would.
        fuse: "auto", "all" or `()`, as for `convert`.

    Returns:
        A `LoadReport`.

    Raises:
        TypeError: If `model` or `strict` has another type.
        ValueError: If the folder is not FP8, is damaged, exceeds a size limit or does not fit the model; if a tensor
            would stay on the meta device; if the model was built under `inference_mode` and is loaded outside it; or if
            `fuse` has another value.
        UnsupportedError: If the folder has another kind of quantization or another block size, the model has PEFT
            adapters or is sharded, or a layer's bound recipe does not suit its stored weight.
        OSError: If the folder or one of its files is missing or cannot be read.
    """
    model, folder = unwrap_model("load_fp8", model), Path(folder)
    check_switch("load_fp8", "strict", strict)
    check_frozen_fuse("load_fp8", fuse)
    if has_adapters(model):
        raise UnsupportedError("load_fp8: the model has PEFT adapters. Load the base model first, and then add them.")
    if device is not None and torch.empty(0, device=device).is_meta:
        raise ValueError("load_fp8: device is meta, which holds no values. Name a real device, or leave it unset.")
    if any(tensor.is_inference() for tensor in model.parameters()) and not torch.is_inference_mode_enabled():
        raise ValueError("load_fp8: the model was built under inference_mode. Load it there too, or build it outside.")
    config, path = _config(folder)
    granularities = fp8_formats.check_config(config, path)
    generation_configs = read_generation_configs(model, folder)
    with open_weights(folder) as files, torch.no_grad():
        fp8_formats.check_grouped_weights(config, files, path)
        report = _Load(model, files, granularities, device, strict).run()
    for owner, generation_config in generation_configs.items():
        owner.generation_config = generation_config
    if hasattr(model, "from_pretrained"):
        model.eval()
    if device is not None:
        model.to(device)
    if report.frozen and fp8_formats.is_weight_only(config):
        warnings.warn(
            "load_fp8: the folder quantizes only its weights, but frozen layers also quantize their activations. To "
            "keep those in high precision, run the model inside quantlib.fp8_recipe(enabled=False).",
            stacklevel=2,
        )
    if report.frozen:
        fuse_frozen(ModuleFilter("load_fp8", model, None, partial(_is_left_unfrozen, LayerRoles(model))), fuse)
    return report


def _is_left_unfrozen(roles: LayerRoles, name: str, module: nn.Module) -> bool:
    """Whether the folder leaves this layer in high precision, where `convert` would not."""
    return not isinstance(module, FrozenWeights) and not roles.default_skip_reason(name, module)


def _config(folder: Path) -> tuple[dict[str, Any], Path]:
    """The config, and the file that declares its quantization, which for ModelOpt may be one of its own."""
    config, modelopt = read_config(folder), folder / "hf_quant_config.json"
    if fp8_formats.declared_quantization(config) or not modelopt.is_file():
        return config, folder / CONFIG
    return {"quantization_config": read_json(modelopt).get("quantization")}, modelopt


class _Load:
    """One load. Making it checks everything and changes nothing."""

    def __init__(
        self,
        model: nn.Module,
        files: Mapping[str, TensorFile],
        granularities: set[str],
        device: Device | None,
        strict: bool,
    ) -> None:
        self._model, self._files, self._device, self._refs = model, files, device, find_param_refs("load_fp8", model)
        stored = {key: file.describe(key) for key, file in files.items()}
        scale_keys = fp8_formats.scale_keys(stored)
        self._static = fp8_formats.static_scale_keys(stored, {ref.name for ref in self._refs.values()})
        for key in (*scale_keys.values(), *self._static):
            stored.pop(key, None)
        found = match(model, self._refs, stored)
        self._scales = {
            key: fp8_formats.read_scale(files, key, scale_keys.get(key), granularities)
            for mapping in found.mappings
            for key in mapping.sources
            if fp8_formats.is_fp8(stored[key]) and not fp8_formats.is_fp8(self._refs[mapping.targets[0]].tensor)
        }
        if (fault := mismatch(found)) and strict:
            raise ValueError(
                f"load_fp8: {fault} Build the model from the folder's config, or pass strict=False to load the rest."
            )
        self._by_row: set[ParamRef] = set()
        self._mx: set[nn.Module] = set()
        self._frozen, causes = self._layers_to_freeze(found.mappings, stored)
        self._kept = [mapping for mapping in found.mappings if self._stays_fp8(mapping)]
        self._high_precision = [mapping for mapping in found.mappings if not self._stays_fp8(mapping)]
        for layer in self._frozen:
            weight_quantizer(layer)  # Refuses a recipe that could not use the weight.
            if is_converted(layer) and layer.recipe is not None and not isinstance(layer, FrozenWeights):
                subject = f"load_fp8: {describe_layer(layer)}, with its bound recipe"
                check_frozen_kind(subject, layer.recipe, layer in self._mx)
        self._ties = self._remaining_ties(found.ties)
        self._float32 = kept_in_float32(model, self._refs)
        self._check_ties()
        self._check_meta(model)
        if fault:
            warnings.warn(f"load_fp8: {fault}", stacklevel=3)
        if self._static:
            warnings.warn(f"load_fp8: {_static_note(self._static)}", stacklevel=3)
        dequantized = defaultdict(list)
        for mapping in self._high_precision:
            for key in filter(self._scales.__contains__, mapping.sources):
                dequantized[causes.get(self._refs[mapping.targets[0]].module, _NOT_A_WEIGHT)].append(key)
        for cause, keys in dequantized.items():
            message = f"load_fp8: {listing(keys)} load dequantized, at twice the memory or more, since {cause}."
            warnings.warn(message, stacklevel=3)

    def _layers_to_freeze(
        self, mappings: list[KeyMapping], stored: Mapping[str, Tensor]
    ) -> tuple[dict[nn.Module, _Weights], dict[nn.Module, str]]:
        """The layers to freeze, with their weights' slices; and why each other layer with FP8 weights is not."""
        layers: dict[nn.Module, _Weights] = defaultdict(dict)
        causes = {}
        for mapping in mappings:
            ref, fp8 = self._refs[mapping.targets[0]], [key in self._scales for key in mapping.sources]
            if ref.is_weight and any(fp8):
                slices = self._slices(mapping, stored, ref) if all(fp8) else _PARTLY_FP8
                if unsupported_reason := freeze_unsupported_reason(ref.module):
                    causes[ref.module] = f"their layer cannot be frozen: {unsupported_reason}"
                elif isinstance(slices, str):
                    causes[ref.module] = slices
                else:
                    layers[ref.module][ref.name] = slices
        for layer, weights in layers.items():
            mx = [is_mx(self._scales[key].values) for slices in weights.values() for key in slices]
            if all(mx):
                self._mx.add(layer)
            elif any(mx):
                causes[layer] = _PARTLY_MX
        causes = {layer: _PARTLY_FP8 for layer in layers if len(layers[layer]) < len(weight_names(layer))} | causes
        return {layer: weights for layer, weights in layers.items() if layer not in causes}, causes

    def _slices(self, mapping: KeyMapping, stored: Mapping[str, Tensor], ref: ParamRef) -> dict[str, WeightSlice] | str:
        """The weight's slices. A matrix's one scale serves for its blocks where they line up, and else for its rows."""
        granularities = {self._scales[key].granularity for key in mapping.sources}
        if MX_BLOCK in granularities:
            return self._mx_slices(mapping, stored, ref) if len(granularities) == 1 else _PARTLY_MX
        slices = find_slices(mapping, stored, ref.tensor.shape)
        if "row" not in granularities and (isinstance(slices, dict) or "block" in granularities):
            return slices
        if isinstance(slices := find_slices(mapping, stored, ref.tensor.shape, 1), str):
            return slices
        whole_rows = all(not part.transposed and part.counts[-1:] in ((), (1,)) for part in slices.values())
        if "block" in granularities or not whole_rows or getattr(frozen_class(ref.module), "transposed", False):
            return "their scales are neither those of their layer's blocks nor those of its outputs"
        self._by_row.add(ref)
        return slices

    def _mx_slices(
        self, mapping: KeyMapping, stored: Mapping[str, Tensor], ref: ParamRef
    ) -> dict[str, WeightSlice] | str:
        """The same for MXFP8, whose blocks must run along the layer's inputs, as its forward contracts them."""
        if isinstance(slices := find_slices(mapping, stored, ref.tensor.shape, 1), str):
            return slices
        transposed = getattr(frozen_class(ref.module), "transposed", False)
        for key, part in slices.items():
            whole_inputs = not part.counts or part.counts[-1 - transposed] == 1
            if not whole_inputs or self._scales[key].values.shape != mx_grid(
                stored[key].shape, transposed != part.transposed
            ):
                return "their MXFP8 blocks do not run along their layer's inputs"
        return slices

    def _stays_fp8(self, mapping: KeyMapping) -> bool:
        ref = self._refs[mapping.targets[0]]
        return ref.module in self._frozen and ref.is_weight and mapping.sources[0] in self._scales

    def _remaining_ties(self, ties: list[list[str]]) -> dict[str, list[str]]:
        """The keys that each key fills. A layer that gets an FP8 weight of its own leaves its tie."""
        kept = {self._refs[mapping.targets[0]] for mapping in self._kept}
        groups = ([key for key in keys if self._refs[key] not in kept] for keys in ties)
        return {key: keys for keys in groups for key in keys}

    def _check_ties(self) -> None:
        first: dict[object, str] = {}
        for mapping in self._kept + self._high_precision:
            source, target = mapping.sources[0], mapping.targets[0]
            other = first.setdefault(self._ties[target][0] if target in self._ties else self._refs[target], source)
            if other != source and not torch.equal(self._read(other, torch.float32), self._read(source, torch.float32)):
                raise ValueError(
                    f"load_fp8: the checkpoint's {other} and {source} differ, but the model ties them. Build it "
                    "without the tie, as with tie_word_embeddings=False."
                )

    def _check_meta(self, model: nn.Module) -> None:
        keys = [
            key for mapping in self._high_precision for target in mapping.targets for key in self._ties.get(target, ())
        ]
        filled = {self._refs[key] for key in keys + [mapping.targets[0] for mapping in self._kept]}
        empty = [
            f"{path}.{name}".lstrip(".")
            for path, module in model.named_modules()
            for name, tensor in (module._parameters | module._buffers).items()
            if tensor is not None and tensor.is_meta and ParamRef(module, name) not in filled
        ]
        if empty:
            raise ValueError(
                f"load_fp8: {listing(empty)} would stay on the meta device, since the checkpoint does not hold "
                "them. Build the model under accelerate.init_empty_weights(), which gives buffers their values, and "
                "give any new layer real parameters."
            )

    def run(self) -> LoadReport:
        # The activations get the kind of scales that the weights have, as in training and in servers.
        pow2 = all(are_powers_of_two(scales.values) for scales in self._scales.values())
        for layer, weights in self._frozen.items():
            joined = {name: self._assemble_weight(ParamRef(layer, name), weights[name]) for name in weights}
            freeze_layer(layer, joined, MXScaling() if layer in self._mx else BlockScaling(pow2=pow2))
        for sources, targets, convert in self._high_precision:
            tensors = {key: self._read(key, self._dtype(targets[0])) for key in sources}
            tensors = {targets[0]: tensors[sources[0]]} if convert is None else convert(tensors)
            for key in filter(self._ties.__contains__, targets):
                self._fill([self._refs[alias] for alias in self._ties[key]], tensors[key], self._dtype(key))
        frozen = tuple(name for name, layer in self._model.named_modules() if layer in self._frozen)
        dequantized = tuple(key for mapping in self._high_precision for key in mapping.sources if key in self._scales)
        return LoadReport(frozen, dequantized, tuple(self._static))

    def _assemble_weight(self, ref: ParamRef, slices: Mapping[str, WeightSlice]) -> FrozenTensor:
        """Build a frozen weight from its slices. One stored tensor is in memory beside it at a time."""
        device, shape, first = torch.device(self._place(ref)), ref.tensor.shape, next(iter(slices))
        kind: Any = frozen_class(ref.module)
        if slices[first] == WeightSlice():
            return kind.make_weight(
                self._files[first].read(first, device), self._scales[first].values, ref.tensor.dtype
            )
        grid = (*shape[:-1], 1) if ref in self._by_row else tile_grid(shape)
        scale = self._scales[first].values.new_empty(
            mx_grid(shape, kind.transposed) if ref.module in self._mx else grid
        )
        data = torch.empty(shape, dtype=E4M3, device=device)
        for key, part in slices.items():
            values, granularity = self._scales[key]
            part.of(data).copy_(self._files[key].read(key))
            part.of(scale).copy_(values[..., :1, :1] if granularity == "tensor" else values)
        return kind.make_weight(data, scale, ref.tensor.dtype)

    def _dtype(self, key: str) -> torch.dtype:
        own = self._refs[key].tensor
        return torch.float32 if key in self._float32 and own.is_floating_point() else own.dtype

    def _place(self, ref: ParamRef) -> Device:
        if self._device is not None:
            return self._device
        return "cpu" if ref.tensor.is_meta else ref.tensor.device

    def _read(self, key: str, dtype: torch.dtype) -> Tensor:
        """Read a tensor to the CPU, dequantized to `dtype` if it is FP8."""
        tensor = self._files[key].read(key)
        return dequantize(tensor, self._scales[key].values, dtype) if key in self._scales else tensor

    def _fill(self, tied: list[ParamRef], value: Tensor, dtype: torch.dtype) -> None:
        if tied[0].frozen and isinstance(layer := tied[0].module, FrozenWeights):
            vars(layer).pop("originals", None)  # They may be tied to what this load does not fill.
            unfreeze_layers([layer])
        own = tied[0].tensor
        if own.is_meta:
            value = value.to(torch.device(self._place(tied[0])), dtype).contiguous()
            own = nn.Parameter(value, own.requires_grad) if isinstance(own, nn.Parameter) else value
        else:
            if own.dtype != dtype:
                own.data = own.to(dtype)
            own.copy_(value)
        for ref in tied:
            if ref.tensor is not own:
                setattr(ref.module, ref.name, own)
