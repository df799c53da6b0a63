"""transformers' `save_pretrained`, for a model with frozen experts.

By default it splits each stack into the published matrices, and then misnames or misshapes their scales.
"""

import warnings
import weakref
from typing import Any

from quantlib.errors import UnsupportedError
from quantlib.modules.frozen_stacks import FrozenExperts

STACKED_CAUTION = (
    "transformers drops the scales of FP8 experts that are stored stacked when it dequantizes, and on a GPU has no FP8 "
    "layer for those with biases or transposed weights."
)


def _frozen_keys(model: Any) -> list[str]:
    layers = ((path, layer) for path, layer in model.named_modules() if isinstance(layer, FrozenExperts))
    return [f"{path}.{name}" for path, layer in layers for name in layer.frozen_names]


def _loads_as_it_is(model: Any, keys: list[str]) -> bool:
    """A step with `check_dims` passes a tensor that fits."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return not any(
        transform.rename_source_key(key)[1] is not None
        for transform in get_model_conversion_mapping(model)
        if not all(getattr(step, "check_dims", False) for step in getattr(transform, "operations", ()))
        for key in keys
    )


class _SaveStacked:
    """Stands in for one model's method. A strong reference would keep the model's memory after `del`."""

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SaveStacked, (self._model(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (model := self._model()) is None:
            raise ReferenceError("save_pretrained: the model has been freed. Keep it in a variable while you save it.")
        only_adapters = getattr(model, "_hf_peft_config_loaded", False)
        if not only_adapters and (keys := _frozen_keys(model)):
            if kwargs.setdefault("save_original_format", False) or not _loads_as_it_is(model, keys):
                raise UnsupportedError(
                    "save_pretrained: transformers would rearrange this model's frozen experts without their scales. "
                    "Export the model with quantlib.save_fp8, or call quantlib.revert(model) first."
                )
            warnings.warn(
                f"save_pretrained: {STACKED_CAUTION} Load this folder with quantlib.load_fp8, or export the model "
                "with quantlib.save_fp8, which writes the published form.",
                stacklevel=2,
            )
        return type(model).save_pretrained(model, *args, **kwargs)


def guard_save_pretrained(model: Any) -> None:
    """For as long as the model has frozen experts."""
    if _frozen_keys(model):
        model.save_pretrained = _SaveStacked(model)
    elif isinstance(vars(model).get("save_pretrained"), _SaveStacked):
        del model.save_pretrained
