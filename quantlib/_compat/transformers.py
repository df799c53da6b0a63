"""transformers' private names. Importing this does not import transformers.

transformers renames, stacks and splits published tensors as it loads them. The rules come from its own conversion
mapping, since a copy of them would drift.
"""

import copy
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantlib.errors import UnsupportedError

OUR_EXPERTS = "quantlib"  # The name in transformers' registry of expert implementations.
_OLDEST = (5, 17)
_OWN_PACKAGES = "transformers.", "kernels."


class Conversion(NamedTuple):
    """Makes the model's tensors from stored ones. `patterns` has the converter's pattern for each stored key."""

    model: Any
    converter: Any
    target: str
    patterns: Mapping[str, str]

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.target, key, pattern, tensors[key])
        results = converter.convert(self.target, model=self.model, config=self.model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

    @property
    def only_joins(self) -> bool:
        return all(type(step).__name__ in ("MergeModulelist", "Concatenate") for step in self.converter.operations)

    @property
    def only_transposes(self) -> bool:
        """Whether it only transposes each matrix of a grouped weight."""
        step, *others = self.converter.operations
        return not others and type(step).__name__ == "Transpose" and {step.dim0 % 3, step.dim1 % 3} == {1, 2}

    def transposes(self, stored: torch.Size, own: torch.Size) -> bool:
        """Whether one that `only_transposes` does so here. It may pass a tensor that fits as it is."""
        return stored != own or not self.converter.operations[0].check_dims


def _check_release() -> None:
    version = sys.modules["transformers"].__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        raise UnsupportedError(
            "FP8 folders need transformers {}.{} or later, not {}. Run `pip install -U transformers`.".format(
                *_OLDEST, version
            )
        )


def is_pretrained(model: nn.Module) -> bool:
    if not isinstance(model, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())):
        return False
    _check_release()
    return True


def group_keys(model: Any, stored: Collection[str], own: Collection[str]) -> list[tuple[list[str], str | Conversion]]:
    """The stored keys that load together; each group with the model's key for it, or with what rearranges it."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    context = model.base_model_prefix, dict.fromkeys(own, True)
    groups: list[tuple[list[str], str | Conversion]] = []
    patterns: dict[str, dict[str, str]] = defaultdict(dict)
    for key in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, *context)
        if target not in own and key in own:
            target, pattern = key, None
        if pattern is None or target not in own:
            groups.append(([key], target))
        else:
            patterns[target][key] = pattern
    for target, found in patterns.items():
        converter = by_pattern[next(iter(found.values()))]
        groups.append((list(found), Conversion(model, converter, target, found)))
    return groups


def as_published(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of the model's tensors, with the names and shapes that `save_pretrained` would give them."""
    if not is_pretrained(model):
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    # After dequantizing a folder, transformers 5.17 remembers that step too, and would quantize to reverse it.
    conversions = getattr(model, "_weight_conversions", None) or ()
    if any(hasattr(step, "hf_quantizer") for each in conversions for step in getattr(each, "operations", ())):
        model = copy.copy(model)
        del model._weight_conversions
    return revert_weight_conversion(model, tensors)


def without_ties(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors with one key for each tied tensor, the one that `save_pretrained` would keep."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    return remove_tied_weights_from_state_dict(tensors, model)


def drop_ignored_keys(model: Any, missing: set[str], unexpected: set[str]) -> tuple[set[str], set[str]]:
    """The missing and the unexpected keys, less those that `from_pretrained` would pass over."""
    keys = SimpleNamespace(missing_keys=missing, unexpected_keys=unexpected)
    if is_pretrained(model):
        model._adjust_missing_and_unexpected_keys(keys)
    return keys.missing_keys, keys.unexpected_keys


def kept_in_float32(model: Any, keys: Collection[str]) -> set[str]:
    """The keys that `from_pretrained` loads in float32 though `from_config` does not, such as a routing bias."""
    globs = model._get_dtype_plan(model.dtype) if is_pretrained(model) else ()
    return {key for key in keys if any(fnmatchcase(key, f"*{glob}*") for glob in globs)}


def float32_modules(model: Any) -> set[str]:
    """Parts of the names of what transformers keeps in float32, and so never builds as an FP8 layer."""
    return {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}


def keys_never_saved(model: Any) -> Collection[str]:
    return model._keys_to_ignore_on_save or ()


def saves_only_adapters(model: Any) -> bool:
    """Whether the model has adapters from its own `add_adapter` or `load_adapter`."""
    return getattr(model, "_hf_peft_config_loaded", False)


def is_transformers_own(function: Any) -> bool:
    """Whether it and all that it wraps are from transformers, or from `kernels`, which makes a function a module."""
    function = type(function).forward if isinstance(function, nn.Module) else function
    own = isinstance(function, FunctionType) and function.__globals__.get("__name__", "").startswith(_OWN_PACKAGES)
    return own and (not hasattr(function, "__wrapped__") or is_transformers_own(function.__wrapped__))


def assigned_loss_function(model: Any, default: Any) -> Any:
    """The `loss_function` that was set on the model. That property may log, which a compiler cannot trace."""
    return getattr(model, "_loss_function", default)


def remove_loss_function(model: Any) -> None:
    """Remove one that was set on this very module, and not on a model that it wraps."""
    vars(model).pop("_loss_function", None)


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def is_capturing_hook(hook: Any) -> bool:
    """Whether it is a hook by which transformers records a module's outputs, in the calls that ask for them."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def uses_experts_registry(module: nn.Module) -> bool:
    """Whether transformers' `use_experts_implementation` has set the module up."""
    return hasattr(type(module), "_apply_gate") and "is_transposed" in vars(module)


def llama4_class(name: str) -> Any:
    """A class of Llama 4's, or None until the user has imported that model."""
    return getattr(sys.modules.get("transformers.models.llama4.modeling_llama4"), name, None)


def experts_registry_of(kind: Any) -> object:
    """The registry in which the `forward` of a class of experts looks its implementation up, or None."""
    forward = kind.forward
    return inspect.getclosurevars(forward).nonlocals.get("experts_interface") if inspect.isfunction(forward) else None


def experts_implementation(config: Any) -> str | None:
    return getattr(config, "_experts_implementation", None)


def gate_function(experts: Any) -> Callable[[Tensor], Tensor]:
    """What turns the rows of `gate_up_proj` into those that `down_proj` takes."""
    return experts._apply_gate


def has_default_gate(experts: Any) -> bool:
    """Whether that is `act_fn` of a row's first half, times its second half."""
    default = sys.modules["transformers.integrations.moe"]._default_apply_gate
    # To Dynamo, `getattr` finds no `__func__` on a method.
    return type(experts)._apply_gate is default and "_apply_gate" not in vars(experts)


def post_expert_norm(experts: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """What normalizes the rows of `down_proj`, given their expert ids, if anything does."""
    return experts._apply_post_expert_norm if getattr(experts, "has_post_expert_norm", False) else None


class ConfigView:
    """A config for one layer of experts, which selects our implementation and leaves the model's other layers alone."""

    _experts_implementation = OUR_EXPERTS

    def __init__(self, config: Any) -> None:
        self.__dict__["viewed"] = config

    def __getattr__(self, name: str) -> Any:
        if name == "viewed" or name.startswith("__"):  # `copy` and `pickle` look into an empty instance.
            raise AttributeError(name)
        return getattr(self.viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.viewed, name, value)
