"""transformers' stacked experts, through its registry of expert implementations; and Llama 4's, which bypass it."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations
from transformers.integrations import moe

from quantlib._compat.peft import EXPERTS_FIX, refuse_adapters
from quantlib._compat.transformers import (
    OUR_EXPERTS,
    ConfigView,
    experts_implementation,
    experts_registry_of,
    gate_function,
    has_default_gate,
    llama4_class,
    post_expert_norm,
)
from quantlib.formats import HIGH_PRECISION_DTYPES
from quantlib.modules.core.checks import refuse_fp8_weight
from quantlib.modules.core.grouped import grouped_recipe, scales_note
from quantlib.modules.core.naming import name_layer
from quantlib.modules.core.weights import Weight
from quantlib.modules.frozen.base import SCALE, scale_property
from quantlib.modules.integrations.huggingface import llama4
from quantlib.modules.integrations.huggingface.classes import ConvertedExperts, FrozenExperts
from quantlib.modules.linear import has_fp8
from quantlib.modules.moe import Adapter, Experts, fuses, run_experts
from quantlib.modules.patching.hooks import has_hooks, has_patched_forward
from quantlib.modules.patching.swap import derived_class
from quantlib.recipes.context import DEFAULT_RECIPE, active_recipe
from quantlib.recipes.recipe import Recipe

# For each stack that PEFT has wrapped, what `adapter_factors` gives.
Factors = Mapping[str, Sequence[tuple[Tensor, Tensor, float]]]

_KNOWN_OPTIONS = {
    *("experts_class", "experts_interface", "is_concatenated", "is_transposed"),
    *("has_bias", "has_gate", "has_post_expert_norm"),
}
_ACTIVATIONS = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
}


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if llama4.is_experts(module) or module.has_gate else "up_proj", "down_proj"


def _is_transposed(module: Any) -> bool:
    """Whether its matrices are (in, out). Llama 4's get no such attribute, which would change PEFT's factors."""
    return llama4.is_experts(module) or module.is_transposed


def _registry_unsupported_reason(module: Any) -> str | None:
    if experts_registry_of(type(module)) is not moe.ALL_EXPERTS_FUNCTIONS or has_patched_forward(module):
        return "its forward does not go through transformers' registry of expert implementations"
    for name, option in inspect.signature(moe.use_experts_implementation).parameters.items():
        if name not in _KNOWN_OPTIONS and getattr(module, name, option.default) != option.default:
            return f"it uses {name}, an option of transformers that this release of quantlib does not know"
    return None


def unsupported_reason(module: Any) -> str | None:
    """Why the module would not really run in FP8, or would compute something else there."""
    if reason := (llama4.unsupported_reason if llama4.is_experts(module) else _registry_unsupported_reason)(module):
        return reason
    if "recipe" in vars(module) and not isinstance(module, ConvertedExperts):
        return "it has a `recipe` of its own"
    for name in weight_names(module):
        weight = getattr(module, name, None)
        if not isinstance(weight, Tensor) or weight.ndim != 3:
            return f"its {name} is not a stack of matrices"
        if weight.dtype not in HIGH_PRECISION_DTYPES:
            return f"its {name} is {weight.dtype}"
    return None


def bias_of(module: Any, name: str) -> Tensor | None:
    return getattr(module, f"{name}_bias") if not llama4.is_experts(module) and module.has_bias else None


def _stacked_weight(module: Any, name: str) -> Weight:
    values = getattr(module, name)
    return Weight(values.mT if _is_transposed(module) else values, None, bias_of(module, name))


def _frozen_weight(module: Any, name: str) -> Weight:
    values, scale = module.fp8_buffers(name)
    return Weight(values, scale, bias_of(module, name))


def _activation(module: Any) -> str | None:
    """Its name, if the gate is transformers' default one with an activation that the gated kernels have."""
    if not (llama4.is_experts(module) or (module.has_gate and has_default_gate(module))):
        return None
    function = module.act_fn
    if not isinstance(function, nn.Module):
        return "silu" if function is F.silu else None
    return None if has_hooks(function) else _ACTIVATIONS.get(type(function))


def _activation_fn(module: Any) -> Callable[[Tensor], Tensor]:
    if llama4.is_experts(module):
        return functools.partial(llama4.apply_gate, module)
    return gate_function(module) if module.has_gate else module.act_fn


def _adapters(module: Any, factors: Sequence[tuple[Tensor, Tensor, float]]) -> list[Adapter]:
    if _is_transposed(module):
        return [Adapter(left.mT, right.mT, scaling) for left, right, scaling in factors]
    return [Adapter(right, left, scaling) for left, right, scaling in factors]


def experts_of(module: Any, adapters: Factors | None = None) -> Experts:
    converted, names = isinstance(module, ConvertedExperts), weight_names(module)
    read = type(module).stacked_weight if converted else _stacked_weight
    up, down = (read(module, name) for name in names)
    on_up, on_down = (_adapters(module, adapters.get(name, ())) if adapters else () for name in names)
    # A model with its adapters disabled is its own reference, so it must take the same kernels.
    activation = None if adapters or (converted and module.unfused_activation) else _activation(module)
    return Experts(up, down, _activation_fn(module), activation, post_expert_norm(module), on_up, on_down)


def fuses_activation(module: Any, recipe: Recipe | None) -> bool:
    """Whether the activation is fused under this bound recipe, if the experts have no adapters."""
    return fuses(experts_of(module), grouped_recipe(recipe or DEFAULT_RECIPE))


def describe(module: Any, recipe: Recipe | None, adapted: bool) -> tuple[tuple[int, ...], str]:
    """The shape and the note for the conversion report."""
    fused = "fused with their activation" if fuses_activation(module, recipe) else ""
    path = "with adapters in high precision" if adapted else fused
    notes = "MoE experts", "frozen" if isinstance(module, FrozenExperts) else "", path, scales_note(recipe)
    return tuple(experts_of(module).up.values.shape), ", ".join(filter(None, notes))


def _original_implementation(module: Any) -> Callable[..., Tensor]:
    config = module.config
    name = experts_implementation(config.viewed if isinstance(config, ConfigView) else config)
    if name == OUR_EXPERTS:  # The user chose it for the whole model.
        return moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"]
    return moe.ALL_EXPERTS_FUNCTIONS.get_interface(name, module.eager_forward)


def experts_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: Factors | None = None
) -> Tensor:
    try:
        recipe = self.current_recipe() if isinstance(self, ConvertedExperts) else active_recipe(None, self)
        # transformers' implementations would dequantize a frozen stack each time that they index it.
        if not has_fp8(recipe) and not isinstance(self, FrozenExperts):
            return _original_implementation(self)(self, hidden_states, top_k_index, top_k_weights)
        refuse_adapters(self, EXPERTS_FIX)
        experts = experts_of(self, adapters)
        return run_experts(experts, hidden_states, top_k_index, top_k_weights, grouped_recipe(recipe))
    except Exception as error:
        name_layer(error, self)
        raise


moe.ALL_EXPERTS_FUNCTIONS.register(OUR_EXPERTS, experts_forward)


def _forward_of(original: Any) -> Callable[..., Tensor]:
    return llama4.experts_forward(original) if original is llama4_class("Llama4TextExperts") else original.forward


@functools.cache
def converted_class(original: Any) -> Any:
    def load(self: Any, state_dict: Any, prefix: str, *rest: Any) -> None:
        for name in weight_names(self):
            refuse_fp8_weight(state_dict, prefix, name)
        original._load_from_state_dict(self, state_dict, prefix, *rest)

    converted = derived_class(original, ConvertedExperts, _forward_of(original), converted_class)
    converted.eager_forward = staticmethod(converted.forward.__wrapped__)
    converted.grouped_forward = experts_forward
    converted.current_recipe = lambda self: active_recipe(self.recipe, self)
    converted.stacked_weight, converted._load_from_state_dict = _stacked_weight, load
    return converted


@functools.cache
def _frozen_class(original: Any, names: tuple[str, ...], transposed: bool) -> Any:
    frozen = derived_class(original, FrozenExperts, _forward_of(original), _frozen_class, names, transposed)
    frozen.frozen_names, frozen.transposed = names, transposed
    frozen.stacked_weight, frozen.grouped_forward = _frozen_weight, experts_forward
    for name in names:
        setattr(frozen, name + SCALE, scale_property(name))
    return frozen


def frozen_class_of(module: Any) -> Any:
    """The frozen class for these experts. None for a subclass of one of ours, as sharding and parametrizing make."""
    original: Any = vars(type(module)).get("original_class") if isinstance(module, ConvertedExperts) else type(module)
    return None if original is None else _frozen_class(original, weight_names(module), _is_transposed(module))
