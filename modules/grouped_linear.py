"""`GroupedLinear`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from quantlib._compat.peft import GROUPED_FIX, refuse_adapters
from quantlib.modules.core.checks import common_dtype, refuse_fp8_weight
from quantlib.modules.core.fsdp import FSDPGatherMixin
from quantlib.modules.core.functions import run_linear
from quantlib.modules.core.grouped import GemmRecipe, GroupedGemms, grouped_gemms, grouped_recipe
from quantlib.modules.core.naming import name_layer
from quantlib.modules.core.plan import is_smaller_unquantized, plan_linear
from quantlib.modules.core.weights import Weight
from quantlib.modules.linear import has_fp8
from quantlib.quantize.grouped.metadata import check_offsets
from quantlib.recipes.context import active_recipe
from quantlib.recipes.recipe import Recipe, check_recipe

WITHOUT_GROUPS = "Call F.linear on each group's rows"


def run_grouped(recipe: GemmRecipe, dtype: torch.dtype, gemms: GroupedGemms, x: Tensor, weight: Weight) -> Tensor:
    """Run a grouped layer on checked arguments."""
    plan = plan_linear(recipe, dtype, weight, x.dtype, x.requires_grad, is_smaller_unquantized(gemms, recipe, x))
    return run_linear(plan, gemms, x, weight)


def grouped_linear(recipe: Recipe | None, x: Tensor, weight: Weight, offsets: Tensor) -> Tensor:
    caller, (values, scale, bias) = "GroupedLinear", weight[:3]
    dtype = common_dtype(caller, x, values, bias, frozen=scale is not None)
    if values.ndim != 3 or x.ndim != 2 or x.shape[1] != values.shape[2]:
        raise ValueError(
            f"{caller}: the input must be (rows, in), sorted by group, and weight (groups, out, in), "
            f"not {tuple(x.shape)} and {tuple(values.shape)}."
        )
    if bias is not None and bias.shape != values.shape[:2]:
        raise ValueError(f"{caller}: bias has shape {tuple(bias.shape)}, but weight needs {tuple(values.shape[:2])}.")
    check_offsets(caller, offsets, x.device, values.shape[0])
    blockwise = grouped_recipe(recipe)
    return run_grouped(blockwise, dtype, grouped_gemms(offsets, x.shape[0], blockwise), x, weight)


class GroupedLinear(FSDPGatherMixin):
    """A linear layer with a weight for each group of rows, as for the experts of a mixture.

    It runs in FP8 inside `fp8_recipe` or with a bound recipe, and otherwise on PyTorch's grouped matmul. Each group's
    results and gradients are those of `linear` on its rows. Under `RowScaling` and `TensorScaling` it uses the blocks
    of `BlockScaling`, since those scales would span several groups.

    Args:
        groups: The number of groups.
        in_features: The width of the input.
        out_features: The width of the output.
        bias: Whether each group has a bias.
        device: The parameters' device.
        dtype: The parameters' dtype.
        recipe: A `Recipe` to bind to the layer, which then needs no `fp8_recipe` block.

    Attributes:
        weight: The weights, (groups, out_features, in_features).
        bias: The biases, (groups, out_features), or None.

    Raises:
        TypeError: If `recipe` is not a `Recipe` or None.
        ValueError: If a size is below 1.
    """

    recipe: Recipe | None = None

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | None = None,
    ) -> None:
        check_recipe("GroupedLinear", recipe)
        if min(groups, in_features, out_features) < 1:
            raise ValueError(
                f"GroupedLinear: its sizes are {groups, in_features, out_features}. Each must be at least 1."
            )
        super().__init__()
        self.groups, self.in_features, self.out_features, self.recipe = groups, in_features, out_features, recipe
        self.weight = nn.Parameter(torch.empty(groups, out_features, in_features, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(groups, out_features, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialize each group's weight and bias as `nn.Linear` does."""
        bound = 1 / math.sqrt(self.in_features)
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offsets: Tensor) -> Tensor:
        """Apply each group's weight to its rows.

        Args:
            input: (rows, in_features), sorted by group. It is float32, bfloat16 or float16, and has the parameters'
                dtype unless autocast is on.
            offsets: The row at which each group ends, (groups,), with no leading 0, such as `lengths.cumsum(0)`. It is
                int32 or int64, on the input's device. An empty group's parameters get a gradient of zeros.

        Returns:
            The output, (rows, out_features), in autocast's dtype or else the input's. Rows past the last offset have
            zeros as their results and gradients.

        Raises:
            TypeError: If a dtype is not as above.
            ValueError: If shapes or devices disagree. Also if the offsets are negative, decrease or pass the last row;
                on CUDA that is a device-side assert.
            UnsupportedError: In a backward with `create_graph=True`, with or without a recipe. In FP8, if PEFT has
                adapted the weight, or `rows + 128 * groups` exceeds 2^31 - 2^20.
        """
        try:
            if has_fp8(recipe := active_recipe(self.recipe, self)):
                refuse_adapters(self, GROUPED_FIX)
            return grouped_linear(recipe, input, Weight(self.weight, None, self.bias), offsets)
        except Exception as error:
            name_layer(error, self, WITHOUT_GROUPS)
            raise

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        refuse_fp8_weight(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        sizes = f"groups={self.groups}, in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, fp8={self.recipe or 'inside fp8_recipe'}"
