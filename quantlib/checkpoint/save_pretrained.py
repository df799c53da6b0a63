"""`save_pretrained` of transformers, diffusers and huggingface_hub, for a model that holds frozen layers.

Nothing leads from a frozen layer to the models around it, so the method is wrapped on their base classes, once the
first layer is frozen. For any other model and folder the wrapper only calls it.
"""

import contextvars
import copy
import functools
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quantlib._compat.distributed import CHECKPOINTED_CHILD, FSDP1_CHILD
from quantlib._compat.dynamo import COMPILED_CHILD
from quantlib._compat.transformers import (
    as_published,
    keys_never_saved,
    saves_only_adapters,
    without_ties,
)
from quantlib.checkpoint import fp8_formats
from quantlib.checkpoint.export_plan import published_contents
from quantlib.checkpoint.fp8_formats import is_own, listing
from quantlib.checkpoint.key_mapping import ParamRef, find_slices, match
from quantlib.checkpoint.label import Contents, check_scale, read_staged, scaled_keys, without_label, write_label
from quantlib.checkpoint.model_folder import CONFIG, holds_fp8_weights, holds_model, read_json, staged_model, write_json
from quantlib.errors import UnsupportedError
from quantlib.formats import E4M3
from quantlib.modules.frozen.base import SCALE, FrozenWeights
from quantlib.quantize.stored import is_mx

_Method = Callable[..., Any]

# What torch.compile, activation checkpointing, FSDP and PEFT add to the name of a layer that they wrap.
_WRAPPERS = re.compile(rf"(?<![^.])({COMPILED_CHILD}|{CHECKPOINTED_CHILD}|{FSDP1_CHILD}|base_layer)\.")
_saving_weights = contextvars.ContextVar("saving_weights", default=False)


def guard_save_pretrained() -> None:
    """Wrap the method of each library that is imported. A model of any other does not exist."""
    for module, name, wrap in (
        ("transformers.modeling_utils", "PreTrainedModel", _wrap_to_label),
        ("transformers.configuration_utils", "PreTrainedConfig", _wrap_to_keep_label),
        ("diffusers.models.modeling_utils", "ModelMixin", _wrap_to_refuse),
        ("huggingface_hub.hub_mixin", "PyTorchModelHubMixin", _wrap_to_refuse),
    ):
        if base := getattr(sys.modules.get(module), name, None):
            _wrap_once(base, wrap)


@functools.cache
def _wrap_once(base: Any, wrap: Callable[[_Method], _Method]) -> None:
    base.save_pretrained = functools.wraps(base.save_pretrained)(wrap(base.save_pretrained))


def has_frozen_layers(model: object) -> bool:
    return isinstance(model, nn.Module) and any(isinstance(module, FrozenWeights) for module in model.modules())


def _wrap_to_refuse(original: _Method) -> _Method:
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if has_frozen_layers(self):
            raise UnsupportedError(
                f"save_pretrained: {type(self).__name__} has frozen layers, whose FP8 weights its from_pretrained "
                "would load without their scales. Use quantlib.save_fp8, and quantlib.load_fp8 into a newly built "
                "model; or call quantlib.revert(model) first, to save dequantized weights."
            )
        return original(self, *args, **kwargs)

    return save_pretrained


def _wrap_to_label(original: _Method) -> _Method:
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(self, *args, **kwargs)
        bound.apply_defaults()
        options = dict(list(bound.arguments.items())[1:])
        options |= options.pop("kwargs", {})
        token, ours = _saving_weights.set(True), _concerns_us(self, options["state_dict"])
        try:
            # The original method would write a config without the label, and could leave the FP8 files beside it.
            if saves_only_adapters(self) or not (ours or is_own(_label_in(Path(options["save_directory"])))):
                return original(self, *args, **kwargs)
            for caution in _save(functools.partial(original, self), self, options, ours):
                warnings.warn(f"save_pretrained: {caution}", stacklevel=2)
            return None
        finally:
            _saving_weights.reset(token)

    return save_pretrained


def _wrap_to_keep_label(original: _Method) -> _Method:
    """Wrap a config's method: saved by itself, after its model, it must still describe the folder's weights."""

    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        folder, config = Path(save_directory), self
        edited = hasattr(self, "quantization_config") and Path(self.name_or_path) == folder
        if not _saving_weights.get() and not edited and holds_model(folder):
            if is_own(label := _label_in(folder)):
                (config := copy.deepcopy(self)).quantization_config = label
            elif hasattr(self, "quantization_config") and _has_fp8_label(self) and not holds_fp8_weights(folder):
                del (config := copy.deepcopy(self)).quantization_config
        return original(config, save_directory, *args, **kwargs)

    return save_pretrained


def _label_in(folder: Path) -> Any:
    try:
        return read_json(folder / CONFIG).get("quantization_config")
    except (OSError, ValueError):
        return None


def _concerns_us(model: Any, given: Mapping[str, Any] | None) -> bool:
    """Whether the save would write frozen weights, or an FP8 label over weights that are not FP8."""
    if has_frozen_layers(model):
        frozen = given is None or _holds_fp8(given) or any(key.endswith(SCALE) for key in given)
        return frozen or _has_fp8_label(model.config)
    if getattr(model, "hf_quantizer", None) is not None or any(map(fp8_formats.is_fp8, model.parameters())):
        return False
    if given is not None and _holds_fp8(given):
        return bool(scaled_keys(given))
    return _has_fp8_label(model.config)


def _holds_fp8(state: Mapping[str, Any]) -> bool:
    return any(isinstance(tensor, Tensor) and fp8_formats.is_fp8(tensor) for tensor in state.values())


def _has_fp8_label(config: Any) -> bool:
    """Whether it declares FP8, as that of a model does that was built from a folder for `load_fp8`."""
    try:
        fp8_formats.check_config(config.to_dict(), Path(CONFIG))
    except (ValueError, UnsupportedError):
        return False
    return True


def _save(original: _Method, model: Any, options: dict[str, Any], ours: bool) -> list[str]:
    """Save, and return the cautions. Unless weights or label are `ours`, it only replaces the folder's FP8 model."""
    if options["push_to_hub"]:
        raise UnsupportedError(
            "save_pretrained: push_to_hub=True would upload the folder before its config says which weights are FP8. "
            "Call model.push_to_hub(repo_id), or save first and upload the folder."
        )
    state = dict(model.state_dict() if options["state_dict"] is None else options["state_dict"])
    refs = stock_refs(model)
    state |= {
        key: _as_fp8(key, state[key]) for key in state if key + SCALE in state and key in refs and refs[key].frozen
    }
    if fp8 := ours and _holds_fp8(state):
        _check_state(model, refs, state)
    if not model.should_save_on_this_rank(options["is_main_process"]):
        original(**options | {"state_dict": state, "save_original_format": False})
        return []
    if fp8 and options["save_original_format"]:
        state, options = _as_published(model, refs, state), options | {"save_original_format": False}
    folder = Path(options["save_directory"])
    with staged_model(folder, model.config.to_dict(), variant=options["variant"], fp8=fp8) as staging:
        original(**options | {"save_directory": str(staging), "state_dict": state})
        config = read_json(staging / CONFIG)
        if not fp8:
            if ours:
                write_json(without_label(config), staging / CONFIG)
            return []
        stored = _without_scales(read_staged(staging)[0])
        return write_label(Contents(model, refs, stored, match(model, refs, stored).mappings), config, staging)


def _as_fp8(key: str, values: Tensor) -> Tensor:
    """The values as FP8. A state dict may have been cast as a whole, which keeps them exact."""
    if fp8_formats.is_fp8(values):
        return values
    if not torch.equal(values.to(E4M3).to(values.dtype), values):
        raise ValueError(
            f"save_pretrained: state_dict has {key}{SCALE}, but {key} does not hold the FP8 values that those scales "
            "are for. Pass the model's own pair, or leave the scales out."
        )
    return values.to(E4M3)


def stock_name(key: str) -> str:
    """The key without the names that wrappers add."""
    return _WRAPPERS.sub("", key)


def stock_refs(model: nn.Module) -> dict[str, ParamRef]:
    """The parameters as transformers would build them. Unlike `find_param_refs`, it takes adapters and shards."""
    refs = {}
    for path, module in model.named_modules(remove_duplicate=False):
        tensors = (module._parameters | module._buffers).items()
        names = [name for name, tensor in tensors if tensor is not None and tensor.is_floating_point()]
        for name in (*getattr(module, "frozen_names", ()), *names) if "lora_" not in path else ():
            refs[stock_name(f"{path}.{name}".lstrip("."))] = ParamRef(module, name)
    return refs


def _check_state(model: Any, refs: Mapping[str, ParamRef], state: Mapping[str, Tensor]) -> None:
    if getattr(model, "hf_quantizer", None) is not None:
        raise UnsupportedError(
            "save_pretrained: the model has frozen layers beside those that transformers quantized, and a config can "
            "describe only one kind. Call quantlib.revert(model) first."
        )
    if sharded := [key for key, tensor in state.items() if hasattr(tensor, "device_mesh")]:
        raise UnsupportedError(
            f"save_pretrained: {listing(sharded)} are sharded. Gather the full state dict, as with PyTorch's "
            "get_model_state_dict, and pass it as state_dict."
        )
    scaled = scaled_keys(state)
    for key, tensor in state.items():
        if key in scaled:
            layer = refs[key].module if key in refs else None
            if isinstance(layer, FrozenWeights) and is_mx(state[key + SCALE]) != layer.holds_mxfp8():
                raise ValueError(
                    f"save_pretrained: {key}{SCALE} is {state[key + SCALE].dtype}, but MXFP8's scales, and no others, "
                    "are uint8. Pass the model's own scales, without a cast."
                )
            check_scale(key, tensor, state[key + SCALE])
        elif fp8_formats.is_fp8(tensor) and not (key in refs and fp8_formats.is_fp8(refs[key].tensor)):
            raise ValueError(f"save_pretrained: state_dict has {key} in FP8 without {key}{SCALE}. Pass both.")


def _without_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    scales = {key + SCALE for key in scaled_keys(tensors)}
    return {key: tensor for key, tensor in tensors.items() if key not in scales}


def _as_published(model: Any, refs: Mapping[str, ParamRef], state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The published tensors. transformers would split experts without their scales, or across their blocks."""
    fp8, ignored = scaled_keys(state), keys_never_saved(model)
    others = {key: tensor for key, tensor in _without_scales(state).items() if key not in fp8 and key not in ignored}
    contents = published_contents("save_pretrained", model, {key: refs[key] for key in state if key in refs})
    if any(contents.stored[key].ndim == 3 for key in contents.stored.keys() & fp8):
        return dict(state)  # Only load_fp8 reads such a folder, and Trainer resumes only from the model's own names.
    tensors = {key + suffix: state[key + suffix] for key in fp8 - refs.keys() for suffix in ("", SCALE)}
    for mapping in (mapping for mapping in contents.mappings if fp8.intersection(mapping.targets)):
        target = mapping.targets[0]
        if isinstance(slices := find_slices(mapping, contents.stored, state[target].shape), str):
            raise UnsupportedError(
                f"save_pretrained: the frozen bytes of {listing(mapping.targets)} cannot be stored, since "
                f"{slices}. Use quantlib.save_fp8, which stores such layers dequantized."
            )
        tensors |= {key + end: part.of(state[target + end]) for key, part in slices.items() for end in ("", SCALE)}
    return as_published(model, without_ties(model, others)) | _unshare(tensors)


def _unshare(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy shared tensors to the CPU. transformers would copy on their device, which may be full, or refuse ties."""
    result, seen = {}, set()
    for key, tensor in tensors.items():
        whole = tensor.nbytes == tensor.untyped_storage().nbytes() and tensor.data_ptr() not in seen
        result[key] = tensor if whole else tensor.to("cpu", copy=True)
        seen.add(tensor.data_ptr())
    return result
