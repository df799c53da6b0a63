"""torchtitan's linear layers in FP8.

Only the local product is replaced, which torchtitan keeps in a method of its own for that purpose. The parameters, the
collectives and the regions of activation checkpointing stay the original class's.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache, partial
from typing import Any

import spmd_types as spmd
import torch
import torch.nn.functional as F
from torch import Tensor
from torchtitan.models.common.linear import ColumnParallelLinear, GroupedLinear, Linear, RowParallelLinear
from torchtitan.models.common.linear.inplace_wgrad_accum import reject_inplace_wgrad_accum

from quantlib.modules.core.weights import Weight
from quantlib.modules.grouped_linear import grouped_linear
from quantlib.modules.linear import has_fp8, linear_with_recipe
from quantlib.recipes.context import active_recipe
from quantlib.recipes.recipe import Recipe

LAYER_CONFIGS = Linear.Config, GroupedLinear.Config


def _typed_like(stock: Callable[..., Tensor], ours: Callable[..., Tensor], *operands: Any) -> Tensor:
    """Our product. torchtitan's debugging checker of shardings cannot see into it, so it is shown the stock one."""
    if not spmd.is_type_checking():
        return ours(*operands)
    with torch.no_grad():
        typed = stock(*operands)
    with spmd.no_typecheck():
        result = ours(*operands)
    spmd.assert_type_like(result, typed)
    return result


class ConvertedLayer:
    """The first base of a converted class. It overrides the product of whichever kind of layer comes after it."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        self.recipe: Recipe = config.recipe

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        operands = input, *Linear._flatten_weight_and_bias(weight, bias)
        return _typed_like(F.linear, partial(linear_with_recipe, active_recipe(self.recipe, self)), *operands)

    def _grouped_mm(self, *, input_RI: Tensor, weight_EOI: Tensor, offsets_E: Tensor) -> Tensor:
        def stock(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
            return GroupedLinear._grouped_mm(self, input_RI=x, weight_EOI=weight, offsets_E=offsets)

        def ours(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
            return grouped_linear(recipe, x, Weight(weight.to(x.dtype), None, None), offsets)

        recipe, operands = active_recipe(self.recipe, self), (input_RI, weight_EOI, offsets_E)
        return _typed_like(stock, ours, *operands) if has_fp8(recipe) else stock(*operands)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"fp8={self.recipe}"]))  # type: ignore[misc]


@cache
def converted_class(original: Any) -> Any:
    @dataclass(kw_only=True, slots=True)
    class Config(original.Config):
        recipe: Recipe

        def __post_init__(self) -> None:
            original.Config.__post_init__(self)
            reject_inplace_wgrad_accum(self, "quantlib computes the weight's gradient")

    name = f"FP8{original.__name__}"
    Config.__qualname__ = f"{name}.Config"
    return type(original)(name, (ConvertedLayer, original), {"Config": Config, "__module__": __name__})


def converted_config(config: Any, recipe: Recipe) -> Any:
    """The config of the same layer in FP8, with `recipe` bound."""
    values = {field.name: getattr(config, field.name) for field in fields(config)} | {"recipe": recipe}
    if isinstance(config, Linear.Config):
        values["inplace_wgrad_accum"] = False
    return converted_class(built_class(config)).Config(**values)


def built_class(config: Any) -> Any:
    """The class of the module that a config builds. None for a list of configs."""
    return getattr(config, "_owner", None)


def unsupported_reason(config: Any) -> str | None:
    """Why the layer that this config builds must keep its own product."""
    kind = built_class(config)
    if config.preserve_dtype_params:
        return "it has preserve_dtype_params"
    if isinstance(config, GroupedLinear.Config):
        return None if kind._grouped_mm is GroupedLinear._grouped_mm else f"{kind.__name__} has its own grouped GEMM"
    if kind not in (Linear, ColumnParallelLinear, RowParallelLinear):
        return f"{kind.__name__} is a subclass, which may compute something else"
    return "it has one output" if config.out_features == 1 else None  # Some models read such a weight as a vector.
