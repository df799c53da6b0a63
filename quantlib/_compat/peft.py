"""PEFT's internal classes. Nothing here imports PEFT before the user has.

PEFT adds an adapter in `target_parameters` to the weight on each call, and quantizing the sum would round most of the
update away. So an FP8 layer takes the adapter's factors, as transformers' experts do, or refuses it.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from quantlib.errors import UnsupportedError

_CONVERT_AGAIN = "Call quantlib.revert(model) and convert it again, which leaves adapted layers out"
LINEAR_FIX = f"{_CONVERT_AGAIN}; or name the layer in target_modules, and not its weight in target_parameters."
EXPERTS_FIX = (
    "Call quantlib.convert on the whole model now that it has its adapters. The experts then add them in high "
    "precision, or the report says why they cannot; in that case call quantlib.revert(model) and convert it again."
)
SHARDED_EXPERTS_FIX = 'Name only Linear layers in target_modules: "all-linear" may include the experts.'
FROZEN_GROUPED_FIX = "Take the weight out of target_parameters, or call quantlib.revert on the layer."
GROUPED_FIX = "Take the weight out of target_parameters, or call the layer under quantlib.fp8_recipe(enabled=False)."


def refuse_adapters(layer: Any, fix: str) -> None:
    """Raise if PEFT has parametrized, for this call, a weight that the layer is about to quantize."""
    if "parametrizations" not in layer._modules:
        return
    if any(type(part).__module__.startswith("peft.") for part in layer.parametrizations.modules()):
        raise UnsupportedError(
            "PEFT adds an adapter to the weight of an FP8 layer, and quantizing the sum would round the update away. "
            + fix
        )


def param_wrapper_class() -> Any:
    """PEFT's wrapper of a layer in `target_parameters`; or `()`, of which nothing is an instance, without PEFT."""
    return getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", ())


def parameter_wrappers(modules: Iterable[Any]) -> dict[nn.Module, list[Any]]:
    """Each layer that is in `target_parameters`, with its wrappers, which nest: one for each adapted parameter."""
    found: dict[nn.Module, list[Any]] = {}
    for module in modules:
        if isinstance(module, param_wrapper_class()):
            found.setdefault(module.get_base_layer(), []).append(module)
    return found


def wrappers_and_layer(module: Any) -> tuple[list[Any], Any]:
    """PEFT's nested wrappers of parameters, from `module` inwards, and the layer inside them."""
    wrappers, kind = [], param_wrapper_class()
    while isinstance(module, kind):
        wrappers.append(module)
        module = module.base_layer
    return wrappers, module


def gives_factors() -> bool:
    """Whether this release of PEFT has what `adapter_factors` calls."""
    return hasattr(param_wrapper_class(), "get_delta_factors")


def adapter_factors(wrapper: Any) -> list[tuple[Tensor, Tensor, float]]:
    """`(left, right, scaling)` of each active adapter, which adds `scaling * left @ right` to the stack as stored."""
    names = () if wrapper.disable_adapters else wrapper.active_adapters
    return [wrapper.get_delta_factors(name) for name in names if name in wrapper.lora_A]


def has_adapters(model: nn.Module) -> bool:
    if sys.modules.get("peft") is None:
        return False
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

    return any(isinstance(module, (PeftModel, BaseTunerLayer)) for module in model.modules())


def lora_linear_class() -> Any:
    """PEFT's LoRA layer around a Linear; or `()`, of which nothing is an instance, if PEFT is not imported."""
    return getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", ())


def has_pefts_forward(kind: Any = None) -> bool:
    """Whether the `forward` of that class, or of this other LoRA layer, is PEFT's own and no patch."""
    forward = (lora_linear_class() if kind is None else kind).forward
    own = isinstance(forward, FunctionType) and forward.__globals__.get("__name__") == "peft.tuners.lora.layer"
    return own and not hasattr(forward, "__wrapped__")


def _is_pefts(kind: type, name: str) -> bool:
    return kind.__name__ == name and kind.__module__.startswith("peft.")


def is_trainable_tokens_layer(kind: type) -> bool:
    return _is_pefts(kind, "TrainableTokensLayer")


def wrapped_layers(module: Any, kind: type) -> list[nn.Module]:
    """The layers of which `modules_to_save` or `trainable_token_indices` calls one, and returns its result as it is."""
    if _is_pefts(kind, "ModulesToSaveWrapper"):
        return [module.original_module, *module.modules_to_save.values()]
    if _is_pefts(kind, "TrainableTokensWrapper"):
        return [module.token_adapter]
    return [module.base_layer] if is_trainable_tokens_layer(kind) else []


def weight_with_trained_tokens(layer: Any) -> Tensor | None:
    """The weight that a `TrainableTokensLayer` multiplies by, or None if it calls its base layer."""
    adapters = [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]
    if layer.disable_adapters or layer.merged or not adapters:
        return None
    layer._check_overlapping_tokens(adapters)
    return layer.get_merged_weights(adapters)


def without_adapter_names(name: str) -> str:
    """A module's name as it was before PEFT wrapped the model and the layer."""
    return name.removeprefix("base_model.model.").replace(".base_layer", "")


def check_before_merges(check: Callable[[nn.Module], None]) -> None:
    """Have PEFT pass `check` each layer that it would merge into, before it changes the first."""
    if (tuners := sys.modules.get("peft.tuners.tuners_utils")) is not None:
        for name in ("merge_adapter", "merge_and_unload"):
            _wrap_merge(tuners, name, check)


@functools.cache
def _wrap_merge(tuners: Any, name: str, check: Callable[[nn.Module], None]) -> None:
    @functools.wraps(original := getattr(tuners.BaseTuner, name))
    def merge(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(self, *args, **kwargs).arguments.get("adapter_names")
        for layer in (module for module in self.modules() if isinstance(module, tuners.BaseTunerLayer)):
            if set(layer.active_adapters if given is None else given) & set(layer._all_available_adapter_names()):
                check(layer.get_base_layer())
        return original(self, *args, **kwargs)

    setattr(tuners.BaseTuner, name, merge)
