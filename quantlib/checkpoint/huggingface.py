"""What is asked of transformers through its public names. It is imported only for its own models."""

import copy
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantlib._compat.transformers import (
    is_pretrained,
)
from quantlib.checkpoint import limits
from quantlib.checkpoint.model_folder import CONFIG, read_json, write_json
from quantlib.errors import UnsupportedError

_OTHER_MODALITY = re.compile("vision|visual|image|video|audio|speech")
_GENERATION_CONFIG = "generation_config.json"
# The models that keep a part's generation settings in their own file: the part's name, and the prefix of its keys.
_GENERATING_PARTS = {"csm": ("depth_decoder", "depth_decoder_"), "kyutai_speech_to_text": ("codec_model", "codec_")}


def has_hub_mixin(model: nn.Module) -> bool:
    return isinstance(model, getattr(sys.modules.get("huggingface_hub.hub_mixin"), "PyTorchModelHubMixin", ()))


def declared_ties(model: Any) -> dict[str, str]:
    """For each key that a checkpoint may leave out, the key whose tensor it shares."""
    return model.get_expanded_tied_weights_keys(all_submodels=True) if is_pretrained(model) else {}


def towers(model: Any) -> set[str]:
    """The names of a multimodal model's modules outside its language model: its towers and their projectors."""
    parts = {name: part for name, part in model.named_modules() if is_pretrained(part)}
    if not any(_OTHER_MODALITY.search(name) for part in parts.values() for name in part.config.sub_configs):
        return set()
    names, text = [name for name, _ in model.named_modules()], type(model.config.get_text_config(decoder=True))
    language = tuple(
        f"{name}." for name, part in parts.items() if type(part.config) is text or name.endswith("text_model")
    )
    if language and text is not type(model.config):
        return {name for name in names if not name.startswith(language)}
    return set(filter(_OTHER_MODALITY.search, names))


def config_of(model: Any) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    return json.loads(config.to_json_string())


def _generating_part(model: Any) -> tuple[Any, str]:
    name, prefix = _GENERATING_PARTS.get(model.config.model_type, ("", ""))
    return getattr(model, name, None), prefix


def _settings(generation_config: Any) -> dict[str, Any]:
    """Those that differ from the defaults. transformers cannot read a `compile_config` back."""
    return json.loads(generation_config.to_json_string(use_diff=True, keys_to_pop=["compile_config"]))


def write_generation_config(model: Any, folder: Path) -> None:
    if is_pretrained(model) and model.can_generate():
        settings, (part, prefix) = _settings(model.generation_config), _generating_part(model)
        if part is not None:
            own = _settings(part.generation_config)
            settings |= {prefix + key: value for key, value in own.items() if key != "transformers_version"}
            settings.pop("_from_model_config", None)  # With it, transformers drops the keys that it does not know.
        write_json(settings, folder / _GENERATION_CONFIG)


def read_generation_configs(model: Any, folder: Path) -> dict[Any, Any]:
    """The generation config that `from_pretrained` would give the model, and any part of it. Changes nothing."""
    if not (is_pretrained(model) and model.can_generate()):
        return {}
    has_own_file = (folder / _GENERATION_CONFIG).is_file()
    stored = read_json(path := folder / (_GENERATION_CONFIG if has_own_file else CONFIG))
    stored.pop("compile_config", None)
    kind, (part, prefix) = model.generation_config_class, _generating_part(model)
    try:
        if has_own_file:
            config = kind.from_dict(stored)
        else:  # Older folders have the settings in config.json, and a model that is built from that drops them.
            vars(config := copy.deepcopy(model.generation_config)).update(kind.from_model_config(stored).to_diff_dict())
    except NotImplementedError:  # This kind has no settings in config.json.
        return {}
    except (TypeError, ValueError, AttributeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise ValueError(f"transformers refuses the generation settings in {path} ({cause}). Correct them.") from error
    if part is None:
        return {model: config}
    own = {key.removeprefix(prefix): vars(config).pop(key) for key in list(vars(config)) if key.startswith(prefix)}
    vars(part_config := copy.deepcopy(part.generation_config)).update(own)
    return {model: config, part: part_config}


def empty_model(config: dict[str, Any], path: Path, tensors: int) -> nn.Module:
    """The model that `config` describes for so many stored tensors, on the meta device, from transformers' code."""
    try:
        import transformers
    except ImportError:
        raise UnsupportedError("this needs transformers. Install it with `pip install transformers`.") from None
    kind, names = config.get("model_type"), config.get("architectures")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f'{path} has "model_type": {json.dumps(kind)}, which transformers {transformers.__version__} does not '
            "know, and a folder's own code is never run. Upgrade it, or load the model yourself and call save_fp8."
        )
    # transformers reads only UTF-8 without a byte order mark.
    with tempfile.TemporaryDirectory() as folder, torch.device("meta"), limits.building_for(tensors):
        write_json(_without_kernels(config), Path(folder, CONFIG))
        try:
            parsed = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            if not names:
                return transformers.AutoModelForCausalLM.from_config(parsed, trust_remote_code=False)
            original = getattr(transformers, names[0], None)
            if not (isinstance(original, type) and issubclass(original, transformers.PreTrainedModel)):
                raise ValueError(f'it has no class for "architectures": {json.dumps(names)}')
            return original(parsed)
        except Exception as error:  # Each model checks its config in its own way.
            cause = f"unknown value {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
            cause = cause or type(error).__name__
            raise ValueError(
                f"transformers cannot build a model from {path} ({cause}). Correct the file, or load the model "
                "yourself and call save_fp8."
            ) from error


def _without_kernels(config: Any) -> Any:
    """The config without any attention or experts kernel on the Hub, which transformers would download and run."""
    if not isinstance(config, dict):
        return config
    return {key: _without_kernels(value) for key, value in config.items() if "_implementation" not in key}
