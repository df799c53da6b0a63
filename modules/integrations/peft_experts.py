"""PEFT's adapters on stacked experts, which reach the experts as factors. Nothing here imports PEFT.

PEFT wraps the experts once for each name in `target_parameters`, and its wrapper adds `B @ A` to the whole stack before
it calls them. So that wrapper gets another class: from `convert`, or from the experts' parent if it comes later.
"""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from quantlib._compat.peft import (
    adapter_factors,
    gives_factors,
    has_pefts_forward,
    param_wrapper_class,
    wrappers_and_layer,
)
from quantlib.modules.core.checks import warn_once
from quantlib.modules.integrations.huggingface.classes import ConvertedExperts
from quantlib.modules.integrations.registry import experts_integration, weight_names
from quantlib.modules.patching.hooks import has_patched_forward
from quantlib.modules.patching.swap import derived_class, swap_class


class FactorsWrapper(nn.Module):
    """Marks PEFT's wrapper of a stack, whose class has been swapped for one that passes its factors to the experts."""

    original_class: type[nn.Module]


def unsupported_reason(experts: nn.Module, wrappers: Iterable[Any]) -> str | None:
    """Why these wrappers' adapters cannot be added beside the experts' FP8 products."""
    for wrapper in wrappers:
        adapts = f"PEFT adds an adapter to its {wrapper.parameter_name}"
        if wrapper.parameter_name not in weight_names(experts):
            return f"{adapts}, which is not one of its two stacks"
        if not gives_factors():
            return f"{adapts}, and this release of PEFT does not give its factors, so upgrade PEFT"
        own = type(wrapper) is param_wrapper_class() and has_pefts_forward(type(wrapper))
        if has_patched_forward(wrapper) or not (own or isinstance(wrapper, FactorsWrapper)):
            return f"{adapts}, through a wrapper that is a subclass or has another forward"
    return None


@functools.cache
def wrapper_class(original: Any) -> Any:
    @functools.wraps(original.forward)
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        experts = self.get_base_layer()
        # Accelerate may keep this function after `revert`. PEFT refuses `adapter_names` by itself.
        ours = isinstance(self, FactorsWrapper) and isinstance(experts, ConvertedExperts)
        if not ours or self.merged or "adapter_names" in kwargs or not experts.runs_grouped():
            return original.forward(self, x, *args, **kwargs)
        adapters = {**kwargs.pop("adapters", {}), self.parameter_name: adapter_factors(self)}
        return self.base_layer(x, *args, **kwargs, adapters=adapters)

    return derived_class(original, FactorsWrapper, forward, wrapper_class)


def take_later_wrappers(child: object) -> None:
    """Swap the classes of PEFT's new wrappers, if that is what a module's new child is."""
    wrappers, experts = wrappers_and_layer(child)
    new = [wrapper for wrapper in wrappers if not isinstance(wrapper, FactorsWrapper)]
    if not new or not isinstance(experts, ConvertedExperts) or unsupported_reason(experts, wrappers):
        return
    for wrapper in new:
        swap_class(wrapper, wrapper_class(wrapper.__class__))
    if experts_integration().fuses_activation(experts, experts.recipe):
        warn_once(
            "Experts that have got LoRA adapters stay in FP8, but are no longer fused with their activation. "
            "quantlib.convert(model) gives the report as it is now."
        )
