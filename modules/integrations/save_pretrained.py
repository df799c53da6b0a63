"""transformers' `save_pretrained`, for a model with frozen experts.

It splits each stack into the published matrices, but their scales only in some releases, and rightly only for whole
blocks. Otherwise the stacks are written as they are, with a config that `from_pretrained` rejects.
"""

import functools
import warnings
from typing import Any

import torch

from quantlib.errors import UnsupportedError
from quantlib.formats import BLOCK
from quantlib.modules.frozen_stacks import FrozenStacks
from quantlib.modules.frozen_weights import SCALE

STACKED_CAUTION = (
    "the frozen experts are stored stacked, a form whose scales transformers drops, so its from_pretrained will refuse "
    "this folder. Load it with quantlib.load_fp8; or for transformers, call quantlib.revert(model) and save again."
)


def _stacks(model: Any) -> dict[str, torch.Tensor]:
    """Meta tensors of the first two matrices of each frozen stack, and of their scales."""
    return {
        f"{path}.{name}{suffix}": torch.empty(part[:2].shape, device="meta")
        for path, layer in model.named_modules()
        if isinstance(layer, FrozenStacks)
        for name in layer.frozen_names
        for suffix, part in zip(("", SCALE), layer.fp8_parts(name), strict=True)
    }


def stays_stacked(model: Any) -> bool:
    """Whether transformers would fail to write each frozen matrix with the scales of its own whole blocks."""
    if not (stacks := _stacks(model)):
        return False
    try:
        from transformers.core_model_loading import revert_weight_conversion

        saved = revert_weight_conversion(model, stacks)
    except Exception:  # Each model's conversion fails in its own way.
        return True
    covered = {key: tuple(BLOCK * size for size in tensor.shape) for key, tensor in saved.items()}
    weights = {key: tensor.shape for key, tensor in saved.items() if not key.endswith(SCALE)}
    return any(len(shape) != 2 or shape != covered.get(key + SCALE) for key, shape in weights.items())


def _save_stacked(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    only_adapters = getattr(model, "_hf_peft_config_loaded", False)
    if not only_adapters and _stacks(model):
        if kwargs.setdefault("save_original_format", False):
            raise UnsupportedError(
                "save_pretrained: transformers would rearrange this model's frozen experts without their scales. "
                "Export the model with quantlib.save_fp8, or call quantlib.revert(model) first."
            )
        warnings.warn(
            f"save_pretrained: {STACKED_CAUTION} Or try quantlib.save_fp8, which stacks experts only where it must.",
            stacklevel=2,
        )
    return type(model).save_pretrained(model, *args, **kwargs)


def is_guarded(model: Any) -> bool:
    return getattr(vars(model).get("save_pretrained"), "func", None) is _save_stacked


def guard_save_pretrained(model: Any, stacked: bool) -> None:
    """The guard is a reference cycle. With a weak reference, `load().save_pretrained(...)` would find no model."""
    if stacked:
        model.save_pretrained = functools.partial(_save_stacked, model)
    elif is_guarded(model):
        del model.save_pretrained
