"""GPT-2's `Conv1D`: a linear layer whose weight is stored as (in, out)."""

from torch import Tensor
from transformers import pytorch_utils

from quantlib.modules.linear import linear_under
from quantlib.recipes.context import active_recipe
from quantlib.recipes.recipe import Recipe


class Conv1D(pytorch_utils.Conv1D):
    recipe: Recipe | None = None

    def forward(self, x: Tensor) -> Tensor:
        recipe = active_recipe(self.recipe, self)
        return super().forward(x) if recipe is None else linear_under(recipe, x, self.weight.t(), self.bias)

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.nf}, nx={self.nx}, fp8={self.recipe or 'inside fp8_recipe'})"


STOCK = pytorch_utils.Conv1D
