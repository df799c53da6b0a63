"""What a call of a module does besides its class's `forward`: its hooks, and a `forward` set on the instance."""

import contextlib
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import Tensor, nn

from quantlib._compat.distributed import is_dtensor, is_under_zero3
from quantlib._compat.dynamo import instance_attributes


class ParallelForward:
    """A style's `forward`. It is set on the instance, so that `convert` and `fully_shard` can change the class."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module


class ScopedForward:
    """A `forward` that acts only in its own scope. Outside, it is the one that it has `replaced`, or the class's."""

    def __init__(self, module: nn.Module, replaced: Any) -> None:
        self.module, self.replaced = module, replaced


# Accelerate's hooks store the bound `forward` under the second name, and under the first once they are removed.
STORED_FORWARDS = ("forward", "_old_forward")


def remove_scoped_forward(module: nn.Module) -> None:
    for name in STORED_FORWARDS:
        while isinstance(stored := vars(module).get(name), ScopedForward):
            vars(module)[name] = stored.replaced or MethodType(type(module).forward, module)
            if stored.replaced is None and name == "forward":
                del module.forward


def is_own_forward(layer: nn.Module, stored: object) -> bool:
    return isinstance(stored, MethodType) and stored.__self__ is layer and stored.__func__ is type(layer).forward


def has_patched_forward(layer: nn.Module) -> bool:
    """Whether something has replaced this instance's `forward`, so that a new class would not take effect."""
    stored = instance_attributes(layer)
    if "forward" not in stored or isinstance(stored["forward"], (ParallelForward, ScopedForward)):
        return False
    own = any(is_own_forward(layer, stored.get(name)) for name in STORED_FORWARDS)
    return not (own or isinstance(stored.get("_old_forward"), ScopedForward))


def forward_under_autocast(model: nn.Module) -> Any:
    """The `forward` that is set on the model, if any; or the one that Accelerate's `prepare` has wrapped."""
    return vars(model).get("_original_forward", vars(model).get("forward"))


@contextlib.contextmanager
def replace_forward(layer: nn.Module, forward: Callable[..., Tensor]) -> Iterator[None]:
    """Replace it for a block, inside any wrapper of Accelerate's, which moves the weights and inputs."""
    attributes = vars(layer)
    name = "_old_forward" if "_old_forward" in attributes else "forward"
    stored, attributes[name] = attributes.get(name), forward
    try:
        yield
    finally:
        del attributes[name]
        if stored is not None:
            attributes[name] = stored


def has_accelerate_hook(layer: nn.Module) -> bool:
    return "_hf_hook" in vars(layer)


def is_placed_by_accelerate(layer: nn.Module) -> bool:
    """Whether Accelerate has hooked it, and only to move tensors, as for a `device_map`."""
    hook = vars(layer).get("_hf_hook")
    return all(type(part).__name__ == "AlignDevicesHook" for part in getattr(hook, "hooks", [hook]))


def is_offloaded_by_accelerate(layer: nn.Module) -> bool:
    return getattr(vars(layer).get("_hf_hook"), "offload", False)


def forward_hooks(layer: nn.Module) -> list[Callable[..., Any]]:
    """The hooks that run before the layer's `forward`, and then those that run after it."""
    return [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]


def has_hooks(layer: nn.Module, allowed: int = 0) -> bool:
    """Whether a call of the layer does anything but its class's `forward` and Accelerate's placement."""
    count = len(layer._forward_hooks) + len(layer._forward_pre_hooks)
    return count + len(layer._backward_hooks) + len(layer._backward_pre_hooks) > allowed or has_patched_forward(layer)


def sees_output(layer: nn.Module, harmless: Callable[[Any], bool]) -> bool:
    """Whether a hook gets the layer's output or its gradient, other than the forward hooks that are `harmless`."""
    backward = len(layer._backward_hooks) + len(layer._backward_pre_hooks) > 0
    return backward or not all(harmless(hook) for hook in layer._forward_hooks.values())


def without_hooks(layer: nn.Module) -> nn.Module:
    """A shallow copy whose call is only its `forward`."""
    copy = object.__new__(type(layer))
    hooks = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    vars(copy).update(vars(layer), **{name: {} for name in hooks}, _compiled_call_impl=None)
    return copy


def hooks_reason(layer: nn.Module) -> str:
    """What to say of a layer that `has_hooks`."""
    if is_under_zero3(layer):
        return "has ZeRO-3's hooks (pass the fused module's class to deepspeed.utils.set_z3_leaf_modules)"
    return "has hooks or a replaced forward"


def bypass_reason(layer: nn.Module, allowed: int = 0) -> str | None:
    """What would be passed over by computing the module's result without calling it, besides `allowed` hooks."""
    if has_hooks(layer, allowed) or has_accelerate_hook(layer):
        return hooks_reason(layer)
    return "is sharded" if is_dtensor(layer._parameters.get("weight")) else None


def has_global_hooks() -> bool:
    hooks = nn.modules.module
    watched = hooks._global_forward_hooks or hooks._global_forward_pre_hooks or hooks._global_backward_hooks
    return len(watched or hooks._global_backward_pre_hooks) > 0


def only_calls_forward(layer: nn.Module) -> bool:
    """Whether a call runs the class's `forward` and no more. The first test settles the usual case in less time."""
    own = instance_attributes(layer)
    hooked = own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]
    plain = not (hooked or "forward" in own or "_hf_hook" in own)
    return (plain or not (has_hooks(layer) or has_accelerate_hook(layer))) and not has_global_hooks()


def is_unhooked(layer: nn.Module) -> bool:
    """Whether a fused layer may pass over a call of this one."""
    weight = vars(layer)["_parameters"].get("weight")
    return (type(weight) is nn.Parameter or not is_dtensor(weight)) and only_calls_forward(layer)
