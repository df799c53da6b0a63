"""The class of the module that holds experts, in a model with converted ones."""

import functools
from typing import Any

from torch import nn

from quantlib.modules.integrations.huggingface import llama4
from quantlib.modules.integrations.peft_experts import take_later_wrappers
from quantlib.modules.patching.swap import derived_class


class ExpertsParent(nn.Module):
    """Marks a module whose class has been swapped for one that sees PEFT wrap its experts.

    Llama 4's also gives its experts only the routed rows.
    """

    original_class: type[nn.Module]


@functools.cache
def parent_class(original: Any) -> Any:
    def set_attribute(self: nn.Module, name: str, value: Any) -> None:
        original.__setattr__(self, name, value)
        take_later_wrappers(value)

    parent = derived_class(original, ExpertsParent, original.forward, parent_class)
    parent.__setattr__ = set_attribute
    if llama4.is_mixture(original):
        parent.forward = llama4.mixture_forward(original)
    else:
        del parent.forward  # It inherits the original's, also if that is patched later.
    return parent
