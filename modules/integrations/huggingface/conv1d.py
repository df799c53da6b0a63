"""GPT-2's `Conv1D`: a linear layer whose weight is stored as (in, out)."""

from typing import Any

from torch import Tensor
from transformers import pytorch_utils

from quantlib._compat.peft import LINEAR_FIX, refuse_adapters
from quantlib.modules.core.checks import refuse_fp8_weight
from quantlib.modules.core.fsdp import FSDPGatherMixin
from quantlib.modules.core.naming import name_layer
from quantlib.modules.frozen.layers import Frozen
from quantlib.modules.linear import has_fp8, linear_with_recipe
from quantlib.recipes.context import active_recipe
from quantlib.recipes.recipe import Recipe


class Conv1D(FSDPGatherMixin, pytorch_utils.Conv1D):
    weight: Tensor
    bias: Tensor
    recipe: Recipe | None = None

    def forward(self, x: Tensor) -> Tensor:
        try:
            if has_fp8(recipe := active_recipe(self.recipe, self)):
                refuse_adapters(self, LINEAR_FIX)
            if recipe is None:
                return super().forward(x)
            return linear_with_recipe(recipe, x, self.weight.t(), self.bias)
        except Exception as error:
            name_layer(error, self)
            raise

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        refuse_fp8_weight(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.nf}, nx={self.nx}, fp8={self.recipe or 'inside fp8_recipe'})"


class FrozenConv1D(Frozen, Conv1D):
    transposed = True

    def forward(self, x: Tensor) -> Tensor:
        return Frozen.forward(self, x)

    def __repr__(self) -> str:
        return f"Frozen{super().__repr__()}"


ORIGINAL = pytorch_utils.Conv1D
