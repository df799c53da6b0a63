"""Changes a layer's class in place, which keeps its parameters, ties, hooks and state-dict keys."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from quantlib._compat.dynamo import class_of
from quantlib.modules.patching.hooks import STORED_FORWARDS, is_own_forward


def derived_class(
    original: Any,
    marker: type,
    forward: Callable[..., Any],
    maker: Callable[..., Any],
    *key: Any,
    first: tuple[type, ...] = (),
) -> Any:
    """A subclass of `original` with another `forward`. Unpickling gets it from `maker(original, *key)`."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _unpickled, (maker, original, *key), self.__getstate__()

    # transformers writes the class's name into saved configs, and looks up its features by name and module.
    members = {"__module__": original.__module__, "__qualname__": original.__qualname__, "__reduce_ex__": reduce}
    members |= {"original_class": original, "forward": forward}
    return type(original)(original.__name__, (*first, original, marker), members)


def _unpickled(maker: Callable[..., Any], *arguments: Any) -> nn.Module:
    return object.__new__(maker(*arguments))


def original_class_of(module: nn.Module) -> Any:
    """The class that defines the module's own `forward`, or did before it was fused."""
    kind = getattr(own := class_of(module), "original_class", own)
    return next(base for base in kind.__mro__ if "forward" in vars(base))


def shallow_copy(module: nn.Module, **attributes: Any) -> Any:
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **attributes)
    return copy


def has_child(module: nn.Module, name: str) -> bool:
    """Whether the module has this child. A scripted module's `_modules` is no dict, and has no `get`."""
    return name in module._modules and module._modules[name] is not None


def swap_class(layer: nn.Module, new: type[nn.Module]) -> None:
    stale = [name for name in STORED_FORWARDS if is_own_forward(layer, vars(layer).get(name))]
    layer.__class__ = new
    for name in stale:
        setattr(layer, name, MethodType(new.forward, layer))
