"""What a Hugging Face config says of FP8 weights, in the form of DeepSeek-V3 and Qwen3."""

import sys
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

from quantlib.formats import TILE
from quantlib.modules.frozen_stacks import FrozenExperts
from quantlib.modules.frozen_weights import FrozenWeights
from quantlib.modules.grouped import GroupedLinear
from quantlib.modules.integrations.save_pretrained import guard_save_pretrained, is_guarded, stays_stacked
from quantlib.modules.survey import holds_experts
from quantlib.modules.swap import replacements

# transformers rejects a `scale_fmt` that it does not know, and quotes it.
STACKED_FORMAT = "stacked experts, which only quantlib.load_fp8 reads"


def quantization_config(left: list[str], stacked: bool = False) -> dict[str, Any]:
    """`left` names the layers that are not FP8. Readers differ in which of the two lists they use."""
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(TILE),
        "ignored_layers": list(left),
        "modules_to_not_convert": list(left),
        **({"scale_fmt": STACKED_FORMAT} if stacked else {}),
    }


def is_pretrained(module: nn.Module) -> bool:
    """Without importing transformers."""
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def _pretrained_models(module: nn.Module) -> Iterator[Any]:
    """The outermost ones, since those inside them may share their config."""
    if is_pretrained(module):
        yield module
    else:
        for child in module.children():
            yield from _pretrained_models(child)


def note_in_config(model: nn.Module) -> None:
    """Keep each Hugging Face config true, or what `save_pretrained` writes would load without its scales."""
    kinds = (*replacements(), GroupedLinear, FrozenExperts)
    for owner in _pretrained_models(model):
        stacked = stays_stacked(owner)
        for part in filter(is_pretrained, owner.modules()):
            guard_save_pretrained(part, stacked)
        modules = owner.named_modules()
        layers = {name: layer for name, layer in modules if isinstance(layer, kinds) or holds_experts(layer)}
        left = [name for name, layer in layers.items() if not isinstance(layer, FrozenWeights)]
        if len(left) < len(layers):
            names = [name.replace(".base_layer", "") for name in left if ".lora_" not in name]
            owner.config.quantization_config = quantization_config(names, stacked)
        elif getattr(owner, "hf_quantizer", None) is None:
            vars(owner.config).pop("quantization_config", None)


def warn_if_part(caller: str, model: nn.Module) -> None:
    """Nothing leads from a part of a Hugging Face model to the whole, whose config is then out of date."""
    theirs = any(type(module).__module__.startswith("transformers.models.") for module in model.modules())
    if theirs and not any(_pretrained_models(model)):
        warnings.warn(
            f"{caller}: this is only a part of a Hugging Face model, whose config must say which weights are FP8. "
            "What its save_pretrained writes would load without the scales, so export it with quantlib.save_fp8.",
            stacklevel=3,
        )
    elif is_guarded(model) and model.base_model is model:
        warnings.warn(
            f"{caller}: if this {type(model).__name__} is a part of a larger model, that one's save_pretrained may cut "
            f"the experts' scales. Pass the whole model to quantlib.{caller}, or export it with quantlib.save_fp8.",
            stacklevel=3,
        )
