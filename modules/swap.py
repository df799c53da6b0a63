"""Changes a layer's class in place, which keeps its parameters, ties, hooks and state-dict keys."""

import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from quantlib.modules.integrations.config_view import ConfigView
from quantlib.modules.linear import Linear
from quantlib.modules.parallel.fsdp import Shardable
from quantlib.modules.parallel.styled import StyledForward
from quantlib.recipes.recipe import Recipe

# Accelerate's hooks store the bound `forward` under the second name, and under the first once they are removed.
_STORED_FORWARDS = ("forward", "_old_forward")


class FusedHead(nn.Module):
    """Marks a language model whose class has been swapped for one that fuses its head and its loss."""

    stock_class: type[nn.Module]
    head_recipe: Recipe | None = None


class FusedTriangle(nn.Module):
    """Marks another library's triangle update whose class has been swapped for one that runs the fused kernels."""

    stock_class: type[nn.Module]
    recipe: Recipe | None = None
    backend: str | None = None


class FusedMLP(nn.Module):
    """Marks a gated MLP whose class has been swapped for one that runs `GatedMLP`'s kernels."""

    stock_class: type[nn.Module]
    gated_form: Any


class FusedAttention(nn.Module):
    """Marks an attention module whose class has been swapped for one whose projections share their input."""

    stock_class: type[nn.Module]


class FusedLoRA(nn.Module):
    """Marks a PEFT layer whose class has been swapped for one that adds its adapter inside the frozen layer's GEMMs."""

    stock_class: type[nn.Module]


class ConvertedExperts(Shardable):
    """Marks transformers' stacked experts, whose class has been swapped for one that selects our implementation."""

    stock_class: type[nn.Module]
    stacked_weight: Callable[[Any, str], Any]
    current_recipe: Callable[[], Recipe | None]
    recipe: Recipe | None = None


def derived_class(stock: Any, marker: type, forward: Callable[..., Any], maker: Callable[..., Any], *key: Any) -> Any:
    """A subclass of `stock` with another `forward`. Unpickling gets it from `maker(stock, *key)`."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _unpickled, (maker, stock, *key), self.__getstate__()

    # transformers writes the class's name into saved configs, and looks up its features by name and module.
    members = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__reduce_ex__": reduce}
    return type(stock)(stock.__name__, (stock, marker), members | {"stock_class": stock, "forward": forward})


def _unpickled(maker: Callable[..., Any], *arguments: Any) -> nn.Module:
    return object.__new__(maker(*arguments))


def replacements() -> dict[type[nn.Module], type[nn.Module]]:
    """Each stock class, and the class that runs it in FP8."""
    classes: dict[type[nn.Module], type[nn.Module]] = {nn.Linear: Linear}
    if sys.modules.get("transformers.pytorch_utils") is not None:
        from quantlib.modules.integrations import conv1d

        classes[conv1d.STOCK] = conv1d.Conv1D
    return classes


def experts_integration() -> Any:
    """The module, once transformers has defined any experts; until then None."""
    if sys.modules.get("transformers.integrations.moe") is None:
        return None
    from quantlib.modules.integrations import experts

    return experts


def has_child(module: nn.Module, name: str) -> bool:
    """A scripted module's `_modules` is no dict, and has no `get`."""
    return name in module._modules and module._modules[name] is not None


def _is_own_forward(layer: nn.Module, stored: object) -> bool:
    return isinstance(stored, MethodType) and stored.__self__ is layer and stored.__func__ is type(layer).forward


def has_foreign_forward(layer: nn.Module) -> bool:
    """Whether something has replaced this instance's `forward`, so that a new class would not take effect."""
    stored = vars(layer)
    if "forward" not in stored or isinstance(stored["forward"], StyledForward):
        return False
    return not any(_is_own_forward(layer, stored.get(name)) for name in _STORED_FORWARDS)


def has_hooks(layer: nn.Module) -> bool:
    """Whether a call of the layer does anything but its class's `forward` and Accelerate's placement."""
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    return any(len(kind) > 0 for kind in hooks) or has_foreign_forward(layer)


def swap_class(layer: nn.Module, new: type[nn.Module]) -> None:
    stale = [name for name in _STORED_FORWARDS if _is_own_forward(layer, vars(layer).get(name))]
    layer.__class__ = new
    config = vars(layer).get("config")
    if isinstance(layer, ConvertedExperts) != isinstance(config, ConfigView):
        vars(layer)["config"] = config.viewed if isinstance(config, ConfigView) else ConfigView(config)
    for name in stale:
        setattr(layer, name, MethodType(new.forward, layer))
