"""Grouped layers that hold only FP8 weights."""

import sys
from typing import Any

import torch
from torch import Tensor

from quantlib.modules.frozen_weights import FrozenWeights, weight_properties
from quantlib.modules.grouped import GroupedLinear, grouped_linear
from quantlib.modules.integrations.parameter_adapters import maps_targets, refuse_if_targeted
from quantlib.modules.stacks import Weight, dequantized
from quantlib.modules.swap import ConvertedExperts


class FrozenStacks(FrozenWeights):
    """Each matrix of a weight has its own blocks."""

    @staticmethod
    def _dequantize(values: Tensor, bits: Tensor, dtype: torch.dtype) -> Tensor:
        return dequantized(Weight(values, bits), dtype)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            refuse_if_targeted(self, caller := sys._getframe(1))
            if maps_targets(caller):
                return ((name, self.stand_in(name)) for name in self.frozen_names)
        return super().named_parameters(*args, **kwargs)


class FrozenGroupedLinear(FrozenStacks, GroupedLinear):  # type: ignore[misc]
    _subject = "GroupedLinear"
    weight, weight_scale_inv = weight_properties("weight")

    def forward(self, input: Tensor, offsets: Tensor) -> Tensor:
        return grouped_linear(self.current_recipe(), input, Weight(*self.stored("weight"), self.bias), offsets)


class FrozenExperts(FrozenStacks, ConvertedExperts):  # type: ignore[misc]
    """Marks transformers' stacked experts, once they are frozen."""

    _subject = "experts"

    def extra_repr(self) -> str:
        return f"frozen, fp8={self.recipe}"
