"""PEFT's internal classes. Nothing here imports PEFT before the user has.

No FP8 layer takes an adapter in `target_parameters`. It is added to the weight on each call, and quantizing the sum
would round most of the update away.
"""

import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from quantlib.errors import UnsupportedError

_CONVERT_AGAIN = "Call quantlib.revert(model) and convert it again, which leaves adapted layers out"
LINEAR_FIX = f"{_CONVERT_AGAIN}; or name the layer in target_modules, and not its weight in target_parameters."
EXPERTS_FIX = f'{_CONVERT_AGAIN}; or name only Linear layers in target_modules: "all-linear" includes the experts.'
FROZEN_EXPERTS_FIX = (
    'PEFT also puts experts there for target_modules="all-linear" and for names such as down_proj. Call '
    "quantlib.revert(model) and then quantlib.freeze(model), which leaves adapted experts out; or unload the adapter, "
    'and name other layers, as in target_modules=["q_proj", "o_proj"].'
)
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


def adapted_parameters(modules: Iterable[nn.Module]) -> dict[nn.Module, str]:
    """Each layer that is in `target_parameters`, with the name of an adapted parameter. Several adapters nest."""
    return {
        module.get_submodule("base_layer"): vars(module)["parameter_name"]
        for module in modules
        if type(module).__name__ == "ParamWrapper" and "parameter_name" in vars(module)
    }


def has_adapters(model: nn.Module) -> bool:
    if sys.modules.get("peft") is None:
        return False
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

    return any(isinstance(module, (PeftModel, BaseTunerLayer)) for module in model.modules())


def lora_linear_class() -> Any:
    """PEFT's LoRA layer around a Linear; or `()`, of which nothing is an instance, if PEFT is not imported."""
    return getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", ())


def has_pefts_forward() -> bool:
    """Whether that class's `forward` is PEFT's own, and no patch."""
    forward = lora_linear_class().forward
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
