"""How FP8 folders describe and store their weights: with a scale for each 128x128 block, row or tensor, or as MXFP8."""

import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.checkpoint.tensor_file import TensorFile
from quantlib.errors import UnsupportedError
from quantlib.formats import BLOCK, E4M3, HIGH_PRECISION_DTYPES, MX, TILE, dtype_name
from quantlib.modules.frozen.base import SCALE
from quantlib.quantize.stored import dequantize, mx_grid, tile_grid

_SCALE_SUFFIXES = (SCALE, "_scale")
_EXPONENT_DTYPES = (torch.float8_e8m0fnu, torch.uint8)
_REQUANTIZE = "Quantize the 16-bit model with `python -m quantlib quantize` instead."
# What calibration leaves beside the weights: the scales of a layer's input and output, and of the KV cache.
_STATIC_SCALE = re.compile(r"(\w+_)?(input|activation)_scale|input_scale_ub|(output|q|k|v|kv|prob)_scale")
MX_BLOCK = "MXFP8 block"
# Each tool's names for the scales' granularities.
_COMPRESSED_NAMES = {"block": "block", "channel": "row", "tensor": "tensor", "group": MX_BLOCK}
_MODELOPT_NAMES = {
    **{"FP8": "tensor", "FP8_PER_CHANNEL_PER_TOKEN": "row"},
    **{"FP8_PB_WO": "block", "fp8_pb_wo": "block", "MXFP8": MX_BLOCK},
}


class Scales(NamedTuple):
    """A stored weight's float32 multipliers, or MXFP8's bytes. A tensor's one scale is repeated for each block."""

    values: Tensor
    granularity: str


def declared_quantization(config: Mapping[str, Any]) -> Any:
    """What config.json says of quantization, or None. A multimodal model may say it for its text part."""
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    return next(
        filter(None, (part.get(key) for part in parts for key in ("quantization_config", "compression_config"))), None
    )


def check_config(config: Mapping[str, Any], path: Path) -> set[str]:
    """The granularities of the E4M3 weights that a config declares. Raises if it declares anything else."""
    declared = declared_quantization(config)
    if not isinstance(declared, dict):
        raise ValueError(
            f'{path} has no "quantization_config" object, so this is not an FP8 folder. Load the model as usual and '
            "call quantlib.freeze, or convert the folder with `python -m quantlib quantize`. If this file was "
            "written after save_fp8, as by save_config, save the model again with save_fp8 last."
        )

    def expect(part: Any, key: str, *allowed: object) -> Any:
        found = part.get(key) if isinstance(part, dict) else None
        if found not in allowed:
            wanted = " or ".join(json.dumps(value) for value in allowed if value is not None) or "none"
            raise UnsupportedError(
                f'{path} has "{key}": {json.dumps(found):.80}, but quantlib needs {wanted}. {_REQUANTIZE}'
            )
        return found

    if "quant_method" not in declared and "quant_algo" in declared:  # ModelOpt's older exports
        declared = declared | {"quant_method": "modelopt"}
    method = expect(declared, "quant_method", "fp8", "compressed-tensors", "modelopt", "fbgemm_fp8", "mxfp8")
    if method == "fbgemm_fp8":
        return {"row"}
    if method == "modelopt":
        return {_MODELOPT_NAMES[expect(declared, "quant_algo", *_MODELOPT_NAMES)]}
    if method in ("fp8", "mxfp8"):
        expect(declared, "fmt", "e4m3", None, "float8_e4m3fn")
        if declared.get("activation_scheme") == REFUSING_SCHEME:
            return {"block", "row", MX_BLOCK}
        block = expect(declared, "weight_block_size", *[list(TILE)] * (method == "fp8"), list(MX), None)
        return {MX_BLOCK if method == "mxfp8" or block == list(MX) else "block" if block else "tensor"}
    expect(declared, "transform_config", None, {})
    granularities, groups = set(), declared.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) and groups else [None]:
        weights = group.get("weights") if isinstance(group, dict) else None
        expect(weights, "type", "float")
        expect(weights, "num_bits", 8)
        expect(weights, "symmetric", True, None)
        granularities.add(granularity := _COMPRESSED_NAMES[expect(weights, "strategy", *_COMPRESSED_NAMES)])
        if granularity == "block":
            expect(weights, "block_structure", list(TILE), f"{BLOCK}x{BLOCK}")
        if granularity == MX_BLOCK:
            expect(weights, "group_size", MX[1])
    return granularities


def is_weight_only(config: Mapping[str, Any]) -> bool:
    """Whether a config that `check_config` has passed leaves some layers' activations in high precision."""
    declared = declared_quantization(config)
    if declared.get("quant_method") == "compressed-tensors":
        return not all(group.get("input_activations") for group in declared["config_groups"].values())
    return declared.get("quant_algo") in ("FP8_PB_WO", "fp8_pb_wo")


def is_fp8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 1


def check_grouped_weights(config: Mapping[str, Any], files: Mapping[str, TensorFile], path: Path) -> None:
    """Refuse experts whose scales were cut across their blocks, which can still have the right shapes."""
    stacks = (key for key, file in files.items() if is_fp8(tensor := file.describe(key)) and tensor.ndim == 3)
    if declared_quantization(config).get("quant_method") == "fbgemm_fp8" and (key := next(stacks, None)):
        raise UnsupportedError(
            f"{key} is a stack of experts, whose scales fbgemm lays along either axis. {_REQUANTIZE}"
        )
    if declared_quantization(config).get("scale_fmt") == STACKED_FORMAT and not any(stacks):
        raise ValueError(
            f"{path} says that the experts are stacked, but they were split, which spoils their scales. "
            "save_pretrained does that if only a part of the model was frozen: export it with quantlib.save_fp8."
        )


def scale_keys(stored: Mapping[str, Tensor]) -> dict[str, str]:
    """The key of the scales of each FP8 tensor that has some."""
    candidates = ((key, key + suffix) for suffix in reversed(_SCALE_SUFFIXES) for key in stored)
    return {key: scale for key, scale in candidates if scale in stored and is_fp8(stored[key])}


def static_scale_keys(stored: Collection[str], own_names: Collection[str]) -> list[str]:
    """The keys of calibrated scales. `own_names` end the model's keys, since a parameter may have such a name."""
    return [key for key in stored if _STATIC_SCALE.fullmatch(name := key.rpartition(".")[2]) and name not in own_names]


def _scale_shapes(granularity: str, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The shapes that tools give the scales of a weight of this shape, the usual one first."""
    *groups, rows, _ = shape
    if granularity == "tensor":
        return [(*groups,), (*groups, 1), (*groups, 1, 1), (), (1,)]
    if granularity == "row":
        return [(*groups, rows, 1), (*groups, rows)]
    if granularity == MX_BLOCK:
        return [mx_grid(shape), mx_grid(shape, transposed=True)]
    *_, height, width = grid = tile_grid(shape)
    return [grid, (*groups, height, 1, width, 1)]


def read_scale(
    files: Mapping[str, TensorFile], key: str, scale_key: str | None, granularities: Collection[str]
) -> Scales:
    """The checked multipliers of the FP8 tensor `key`. Every stored format converts to `Scales` exactly."""
    data, where = files[key].describe(key), f"{key} in {files[key].path}"
    if data.dtype != E4M3 or data.ndim < 2:
        raise UnsupportedError(
            f"{where} is a {data.ndim}-D {dtype_name(data.dtype)} tensor, but FP8 weights must be E4M3 matrices. "
            + _REQUANTIZE
        )
    if scale_key is None:
        names = " or ".join(key + suffix for suffix in _SCALE_SUFFIXES)
        raise ValueError(f"{where} is FP8, but its scales, {names}, are missing. Download or write the folder again.")
    scale, where = files[scale_key].read(scale_key), f"{scale_key} in {files[scale_key].path}"
    # A narrow matrix's scales may have a shape that fits both MXFP8 and another granularity.
    exponents = scale.dtype in _EXPONENT_DTYPES
    ordered = sorted(granularities, key=lambda granularity: ((granularity == MX_BLOCK) != exponents, granularity))
    shapes = {granularity: _scale_shapes(granularity, tuple(data.shape)) for granularity in ordered}
    if (
        granularity := next((granularity for granularity in shapes if scale.shape in shapes[granularity]), None)
    ) is None:
        needed = " or ".join(str(options[0]) for options in shapes.values())
        raise ValueError(
            f"{where} has shape {tuple(scale.shape)}, but scales for each {' or '.join(shapes)} of a "
            f"{tuple(data.shape)} weight need {needed}. The folder is damaged, or is not as its config says. "
            + _REQUANTIZE
        )
    if not exponents and (granularity == MX_BLOCK or scale.dtype not in HIGH_PRECISION_DTYPES):
        kinds = "MXFP8's scales must be" if granularity == MX_BLOCK else "scales must be float32, bfloat16, float16,"
        raise ValueError(
            f"{where} is {dtype_name(scale.dtype)}, but {kinds} E8M0 or E8M0's bytes as uint8. {_REQUANTIZE}"
        )
    stored, scale = scale, (scale.view(torch.float8_e8m0fnu) if exponents else scale).float()
    if not (scale.isfinite() & (scale >= 0)).all():
        raise ValueError(f"{where} holds a negative, infinite or NaN scale. Download or write the folder again.")
    if granularity == MX_BLOCK:
        return Scales(stored.view(torch.uint8), granularity)
    grid = tile_grid(data.shape)
    if granularity == "tensor" or (granularity == "row" and data.shape[-2] == 1):
        scale, granularity = scale.reshape(-1, 1, 1).expand(math.prod(grid[:-2]), *grid[-2:]), "tensor"
    scale = scale.reshape((*data.shape[:-1], 1) if granularity == "row" else grid)
    if (zero := scale == 0).any() and dequantize(files[key].read(key), zero.float(), torch.float16).any():
        raise ValueError(f"{where} is zero for values that are not. Download or write the folder again.")
    return Scales(scale, granularity)


def listing(names: Collection[str]) -> str:
    """The first few names, for a message."""
    shown = sorted(names)[:3]
    return ", ".join(shown) + (f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else "")


# transformers, vLLM and SGLang each reject an `activation_scheme` that they do not know, and quote it.
# An unknown `quant_method` would not do: transformers only warns of it, and loads the bytes without their scales.
REFUSING_SCHEME = "of a folder that only quantlib.load_fp8 reads"
# The `scale_fmt` with which earlier releases marked stacked experts.
STACKED_FORMAT = "stacked experts, which only quantlib.load_fp8 reads"


def quantization_config(left: list[str], aliases: list[str], *, pow2: bool, refuse: bool) -> dict[str, Any]:
    """`left` names the layers that are not FP8. The servers read the first of the two lists.

    transformers reads the second, which also has their `aliases` in other classes that can open the folder.
    """
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": REFUSING_SCHEME if refuse else "dynamic",
        "weight_block_size": list(TILE),
        **({"scale_fmt": "ue8m0"} if pow2 else {}),
        "ignored_layers": list(left),
        "modules_to_not_convert": [*left, *aliases],
    }


def is_own(label: Any) -> bool:
    """Whether a `quantization_config` has the form that `quantization_config` gives."""
    return isinstance(label, dict) and {"fmt", "ignored_layers", "modules_to_not_convert"} <= label.keys()
