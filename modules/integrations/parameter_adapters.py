"""PEFT's `target_parameters`, which frozen stacks refuse. Nothing here imports PEFT.

Such an adapter is added to the weight on each call, and quantizing the sum would round most of the update away.
"""

from collections.abc import Iterable
from types import FrameType

from torch import nn

from quantlib.errors import UnsupportedError


def adapted_parameters(modules: Iterable[nn.Module]) -> dict[nn.Module, str]:
    """Each layer that has such an adapter, with the name of an adapted parameter. Several adapters nest."""
    return {
        module.get_submodule("base_layer"): vars(module)["parameter_name"]
        for module in modules
        if type(module).__name__ == "ParamWrapper" and "parameter_name" in vars(module)
    }


def refuse_if_targeted(names: Iterable[str], caller: FrameType) -> None:
    """`caller` is listing a frozen layer's parameters.

    PEFT would not find the weights `names` among them, and would go on without those adapters, even to load a trained
    one. Its search has no hook, so this reads its variables; tests/modules/test_frozen_experts.py shows when they move.
    """
    if caller.f_code.co_name != "_inject_parameters":
        return
    path, targets = caller.f_locals.get("unwrapped_module_name"), caller.f_locals.get("target_names", ())
    for key in (f"{path}.{name}" for name in names):
        if any(f".{key}".endswith(f".{target}") for target in targets):
            raise UnsupportedError(
                f"PEFT's target_parameters cannot adapt {key}, which is frozen in FP8: quantizing the sum would round "
                f"the update away. Adapt only Linear layers; or call quantlib.revert on {path}, or `skip` it when you "
                "freeze."
            )
