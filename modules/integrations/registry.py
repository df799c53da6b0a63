"""The classes that run each original layer in FP8. Those of an optional package count once the user has imported it."""

import sys
from typing import Any

from torch import nn

from quantlib._compat.transformers import (
    ConfigView,
    uses_experts_registry,
)
from quantlib.modules.frozen.base import FrozenWeights
from quantlib.modules.frozen.layers import FrozenGroupedLinear, FrozenLinear
from quantlib.modules.grouped_linear import GroupedLinear
from quantlib.modules.integrations.huggingface import llama4
from quantlib.modules.integrations.huggingface.classes import ConvertedExperts
from quantlib.modules.linear import Linear
from quantlib.modules.patching.swap import swap_class


def replacements() -> dict[type[nn.Module], type[nn.Module]]:
    """Each original class, and the class that runs it in FP8."""
    classes: dict[type[nn.Module], type[nn.Module]] = {nn.Linear: Linear}
    if sys.modules.get("transformers.pytorch_utils") is not None:
        from quantlib.modules.integrations.huggingface import conv1d

        classes[conv1d.ORIGINAL] = conv1d.Conv1D
    return classes


def experts_integration() -> Any:
    """The module, once transformers has defined any experts; until then None."""
    if sys.modules.get("transformers.integrations.moe") is None:
        return None
    from quantlib.modules.integrations.huggingface import experts

    return experts


def frozen_classes() -> dict[type[nn.Module], type[FrozenWeights]]:
    """For each original class, the frozen one. Those of experts are made as they are needed."""
    classes: dict[type[nn.Module], type[FrozenWeights]] = {nn.Linear: FrozenLinear, GroupedLinear: FrozenGroupedLinear}
    if len(replacements()) > 1:
        from quantlib.modules.integrations.huggingface import conv1d

        classes[conv1d.ORIGINAL] = conv1d.FrozenConv1D
    return classes


def is_experts(layer: nn.Module) -> bool:
    return experts_integration() is not None and (uses_experts_registry(layer) or llama4.is_experts(layer))


def weight_names(layer: nn.Module) -> tuple[str, ...]:
    """The weights that freezing the layer would replace."""
    return experts_integration().weight_names(layer) if is_experts(layer) else ("weight",)


def swap_layer_class(layer: nn.Module, new: type[nn.Module]) -> None:
    """`swap_class` for a linear layer or experts, which hold a view of their config for as long as they are ours."""
    swap_class(layer, new)
    config = vars(layer).get("config")
    if uses_experts_registry(layer) and isinstance(layer, ConvertedExperts) != isinstance(config, ConfigView):
        vars(layer)["config"] = config.viewed if isinstance(config, ConfigView) else ConfigView(config)
