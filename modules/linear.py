"""`linear` and `Linear`."""

from functools import partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantlib._compat.distributed import is_dtensor
from quantlib._compat.peft import LINEAR_FIX, refuse_adapters
from quantlib.modules.core.checks import autocast_dtype, checked_dtype, refuse_fp8_weight
from quantlib.modules.core.dense import DENSE
from quantlib.modules.core.eager import remembered_plan
from quantlib.modules.core.fsdp import FSDPGatherMixin
from quantlib.modules.core.functions import run_linear
from quantlib.modules.core.naming import IN_HIGH_PRECISION, name_layer, refuse_transforms
from quantlib.modules.core.plan import LinearPlan, is_smaller_unquantized, plan_linear
from quantlib.modules.core.shared_input import scope_of
from quantlib.modules.core.weights import Weight
from quantlib.modules.patching.hooks import is_unhooked
from quantlib.recipes.context import active_recipe
from quantlib.recipes.recipe import Recipe, check_recipe


def has_fp8(recipe: Recipe | None) -> TypeGuard[Recipe]:
    return recipe is not None and not (recipe.forward is None and recipe.dgrad is None and recipe.wgrad is None)


def _plan(recipe: Recipe, _: None, x: Tensor, dropped: Tensor | None, *parameters: Any) -> LinearPlan:
    weight = Weight(*parameters)
    dtype = checked_dtype("linear", x, weight.values, weight.bias, weight.scale is not None)
    return plan_linear(recipe, dtype, weight, x.dtype, x.requires_grad, is_smaller_unquantized(DENSE, recipe, x))


def with_scaled_adapter(weight: Weight, scaling: float, x: Tensor) -> Weight:
    """The weight with its adapter as `dense_linear` takes it: scaled, and in the dtype in which it multiplies `x`."""
    dtype, factors = autocast_dtype(x) or x.dtype, (weight.lora_a, weight.lora_b * scaling)  # type: ignore[operator]
    return Weight(*weight[:3], *[factor.to(dtype) for factor in factors])  # type: ignore[union-attr]


def dense_linear(
    recipe: Recipe, x: Tensor, weight: Weight, layer: nn.Module | None = None, dropped: Tensor | None = None
) -> Tensor:
    """Run a layer on local tensors. `layer` may share its input, and an adapter may read `dropped`."""
    scope = scope_of(layer, x)
    plan, call = remembered_plan(_plan, recipe, None, x, dropped, *weight)
    if scope is not None:
        return scope.project(plan, x, weight)
    return run_linear(plan, DENSE, x, weight, dropped) if call is None else call(x, dropped, *weight)


def linear_with_recipe(
    recipe: Recipe | None, x: Tensor, weight: Tensor, bias: Tensor | None, layer: nn.Module | None = None
) -> Tensor:
    if not has_fp8(recipe):
        return F.linear(x, weight, bias)
    if is_dtensor(weight) or is_dtensor(x):
        from quantlib.modules.core.dtensor import sharded_linear  # PyTorch may lack torch.distributed.

        return sharded_linear(partial(linear_with_recipe, recipe), x, weight, bias)
    return dense_linear(recipe, x, Weight(weight, None, bias), layer)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear(x, weight, bias)`, in FP8 inside `fp8_recipe`. Outside, it is `F.linear` bit for bit.

    In FP8, the tensors are float32, bfloat16 or float16, and must share one dtype unless autocast is on. They may be
    DTensors if all of them are. `torch.func` transforms do not work.

    Args:
        x: The input, (..., in_features).
        weight: The weight, (out_features, in_features). Do not change it in place before backward.
        bias: The bias, (out_features,), or None.

    Returns:
        The output, (..., out_features), in autocast's dtype or else the input's.

    Raises:
        TypeError: In FP8, if the dtypes are not as above, or a tensor is sparse or nested.
        ValueError: In FP8, if shapes or devices disagree.
        UnsupportedError: In FP8, on a GPU that cannot run the recipe, and in a backward with `create_graph=True`.
    """
    try:
        return linear_with_recipe(active_recipe(None, linear), x, weight, bias)
    except RuntimeError as error:
        refuse_transforms(error, "linear", IN_HIGH_PRECISION)
        raise


class Linear(FSDPGatherMixin, nn.Linear):
    """An `nn.Linear` that runs in FP8 inside `fp8_recipe`, or everywhere if it has a bound recipe.

    With no recipe active it is `nn.Linear`, bit for bit. Its parameters, their gradients and its state dict keep their
    dtype. Loading a state dict whose weight is FP8 raises `TypeError`; call `freeze` first.

    Args:
        in_features: The width of the input.
        out_features: The width of the output.
        bias: Whether the layer has a bias.
        device: The parameters' device.
        dtype: The parameters' dtype.
        recipe: A `Recipe` to bind to the layer, which then needs no `fp8_recipe` block. It is kept as the attribute
            `recipe`, and not in the state dict.

    Attributes:
        weight: The weight, (out_features, in_features).
        bias: The bias, (out_features,), or None.

    Raises:
        TypeError: If `recipe` is not a `Recipe` or None.
    """

    recipe: Recipe | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | None = None,
    ) -> None:
        check_recipe("Linear", recipe)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = recipe

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer.

        Args:
            input: (..., in_features). In FP8 it is float32, bfloat16 or float16, and has the parameters' dtype unless
                autocast is on.

        Returns:
            The output, (..., out_features), in autocast's dtype or else the input's.

        Raises:
            TypeError: Where `linear` does.
            ValueError: Where `linear` does.
            UnsupportedError: Where `linear` does; and in FP8, if PEFT's `target_parameters` has adapted the weight.
                Name the layer in `target_modules` instead.
        """
        try:
            if has_fp8(recipe := active_recipe(self.recipe, self)):
                refuse_adapters(self, LINEAR_FIX)
            return linear_with_recipe(recipe, input, *self._weight_and_bias(), self)
        except Exception as error:
            name_layer(error, self)
            raise

    def _weight_and_bias(self) -> tuple[Any, Any]:
        """The two parameters, without the failed lookup after which `nn.Module` finds them, which is slow."""
        own = self._parameters
        if type(self) is Linear and "weight" in own and "bias" in own:
            return own["weight"], own["bias"]
        return self.weight, self.bias

    def fusable_weight(self, x: Tensor) -> tuple[Recipe | None, Weight] | None:
        """The active recipe and the parameters, if a call on rows like `x`'s is `dense_linear` of them and no more."""
        if type(self) is not Linear or not is_unhooked(self):
            return None
        weight, bias = self._weight_and_bias()
        return active_recipe(self.recipe, self), Weight(weight, None, bias)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        refuse_fp8_weight(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, fp8={self.recipe or 'inside fp8_recipe'}"
