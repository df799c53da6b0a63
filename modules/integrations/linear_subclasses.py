"""Other libraries' subclasses of `nn.Linear`, which keep their own methods and gain `Linear`'s."""

import functools
import inspect
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from quantlib.modules.core.weights import Weight
from quantlib.modules.linear import Linear, has_fp8
from quantlib.modules.patching.hooks import is_unhooked
from quantlib.modules.patching.swap import derived_class
from quantlib.recipes.context import active_recipe
from quantlib.recipes.recipe import Recipe

# With one of these, a call is more than `forward` on the two parameters, or the layer has no room for our recipe.
_RESERVED = "__call__", "_call_impl", "__getattr__", "__getattribute__", "weight", "bias", "recipe"


class ConvertedSubclass(Linear):
    """The last base of a converted subclass. It is `Linear` in FP8, and otherwise the class that it was."""

    original_class: type[nn.Linear]

    def fusable_weight(self, x: Tensor) -> tuple[Recipe | None, Weight] | None:
        if ConvertedSubclass not in type(self).__bases__ or not is_unhooked(self):
            return None
        return active_recipe(self.recipe, self), Weight(self.weight, None, self.bias)


class _Unannounced(nn.Module):
    """The first base, which keeps the original's `__init_subclass__` from registering or refusing our class."""

    def __init_subclass__(cls) -> None:
        pass


def converted_forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
    if has_fp8(active_recipe(self.recipe, self)):
        return Linear.forward(self, *args, *kwargs.values())  # Its own forward may have another name for the input.
    return self.original_class.forward(self, *args, **kwargs)


@functools.cache
def converted_class(original: type[nn.Linear]) -> type[nn.Module]:
    return derived_class(original, ConvertedSubclass, converted_forward, converted_class, first=(_Unannounced,))


def is_foreign_subclass(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and type(layer) is not nn.Linear and not isinstance(layer, Linear)


def unsupported_reason(layer: nn.Module, linear_classes: Collection[type[nn.Linear]]) -> str | None:
    """Why a foreign subclass may be no plain linear layer. The user vouches for the `forward` of `linear_classes`."""
    kind = type(layer)
    added = [base for base in kind.__mro__ if base not in nn.Linear.__mro__]
    if any(base.__module__.startswith("torch.") for base in added):
        return f"{kind.__name__} is lazy, parametrized, sharded or quantized by PyTorch; convert the plain layer"
    if found := [name for name in _RESERVED if any(name in vars(owner) for owner in (layer, *added))]:
        return f"{kind.__name__} has its own `{found[0]}`"
    if kind.forward not in (nn.Linear.forward, *(known.forward for known in linear_classes)):
        return f"{kind.__name__} has its own forward; if that is only F.linear, name the class in `linear_classes`"
    if len(inspect.signature(kind.forward).parameters) != 2:
        return f"{kind.__name__}'s forward takes more than the input"
    return None
