"""PEFT's `target_parameters`, which no FP8 layer takes. Nothing here imports PEFT.

Such an adapter is added to the weight on each call, and quantizing the sum would round most of the update away.
"""

from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch import nn

from quantlib.errors import UnsupportedError

_CONVERT_AGAIN = "Call quantlib.revert(model) and convert it again, which leaves adapted layers out"
LINEAR_FIX = f"{_CONVERT_AGAIN}; or name the layer in target_modules, and not its weight in target_parameters."
EXPERTS_FIX = f'{_CONVERT_AGAIN}; or name only Linear layers in target_modules: "all-linear" includes the experts.'
GROUPED_FIX = "Take the weight out of target_parameters, or call the layer under quantlib.fp8_recipe(enabled=False)."


def refuse_adapters(layer: Any, fix: str) -> None:
    """For a layer that is about to quantize its weight, which PEFT parametrizes for the length of one call."""
    if "parametrizations" not in layer._modules:
        return
    if any(type(part).__module__.startswith("peft.") for part in layer.parametrizations.modules()):
        raise UnsupportedError(
            "PEFT adds an adapter to the weight of an FP8 layer, and quantizing the sum would round the update away. "
            + fix
        )


def adapted_parameters(modules: Iterable[nn.Module]) -> dict[nn.Module, str]:
    """Each layer that has such an adapter, with the name of an adapted parameter. Several adapters nest."""
    return {
        module.get_submodule("base_layer"): vars(module)["parameter_name"]
        for module in modules
        if type(module).__name__ == "ParamWrapper" and "parameter_name" in vars(module)
    }


def maps_targets(caller: FrameType) -> bool:
    """Whether it is PEFT, which looks for parameters with the names in `target_modules`, to adapt those as well."""
    return caller.f_globals.get("__name__") == "peft.utils.transformers_weight_conversion"


def refuse_if_targeted(layer: Any, caller: FrameType) -> None:
    """`caller` is listing a frozen layer's parameters, as PEFT's `inject_adapter` does before it changes anything.

    PEFT would not find the weights among them, and would go on without those adapters, even to load a trained one. Its
    search has no hook, so this reads its arguments; tests/modules/test_frozen_experts.py shows when they move.
    """
    if caller.f_code.co_name not in ("inject_adapter", "_inject_parameters"):
        return
    if not (targets := getattr(caller.f_locals.get("peft_config"), "target_parameters", None)):
        return
    model = caller.f_locals["model"]
    paths = [path for path, module in model.named_modules() if module is layer]
    for key in (f"{path}.{name}".replace(".base_layer", "") for path in paths for name in layer.frozen_names):
        if any(f".{key}".endswith(f".{target}") for target in targets):
            if not hasattr(model, "peft_config"):  # transformers' `add_adapter` sets this before it has any.
                vars(model).pop("_hf_peft_config_loaded", None)
            raise UnsupportedError(
                f"PEFT cannot adapt {key}, which is frozen in FP8: quantizing the sum would round the update away. It "
                'is in target_parameters, where PEFT also puts experts for target_modules="all-linear" and for names '
                'such as down_proj. Make a new config that names other layers, as in target_modules=["q_proj", '
                '"o_proj"]; or call quantlib.revert(model) and then quantlib.freeze(model, skip="experts").'
            )
