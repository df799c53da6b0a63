"""`linear` and `Linear`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantlib.formats import check_wide
from quantlib.library import refuse_double_backward
from quantlib.modules.products import forms, from_saved, operands, product, to_saved
from quantlib.recipes.context import active_recipe
from quantlib.recipes.recipe import Recipe, check_recipe
from quantlib.tensor import matrix_shape


class _FP8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe, dtype: torch.dtype, training: bool
    ) -> Tensor:
        x_form, weight_form = forms(recipe.forward, dtype)
        dgrad = forms(recipe.dgrad, dtype, training and x.requires_grad)
        wgrad = forms(recipe.wgrad, dtype, training and weight.requires_grad)
        # The weight is quantized on every call: fused optimizers and FSDP2 change it without changing its version.
        weight_plain, weight_t = operands(weight, weight_form, dgrad[1])
        x_plain, x_t = operands(x, x_form, wgrad[1])

        ctx.save_for_backward(*to_saved(x_t), *to_saved(weight_t))
        ctx.forms, ctx.in_features = (dgrad, wgrad), weight.shape[1]
        ctx.dtypes = x.dtype, weight.dtype, bias.dtype if bias is not None and bias.requires_grad else None
        ctx.column_major = weight.stride(0) == 1 and weight.stride(1) != 1
        return product(x_plain, weight_plain, dtype, None if bias is None else bias.to(dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        refuse_double_backward("linear")
        (dgrad, wgrad), (x_dtype, weight_dtype, bias_dtype) = ctx.forms, ctx.dtypes
        x_data, x_scale, weight_data, weight_scale = ctx.saved_tensors
        tokens, out_features = grad.shape
        grad_plain, grad_t = operands(grad, dgrad[0], wgrad[0])

        x_grad = weight_grad = None
        if grad_plain is not None:
            weight_t = from_saved(weight_data, weight_scale, (ctx.in_features, out_features), dgrad[1])
            x_grad = product(grad_plain, weight_t, x_dtype)
            del grad_plain  # Its memory can now hold the weight's gradient.
        if grad_t is not None:
            x_t = from_saved(x_data, x_scale, (ctx.in_features, tokens), wgrad[1])
            # In the weight's own layout, so that autograd need not copy it.
            if ctx.column_major:
                weight_grad = product(x_t, grad_t, weight_dtype).t()
            else:
                weight_grad = product(grad_t, x_t, weight_dtype)
        bias_grad = None if bias_dtype is None else grad.sum(0, dtype=bias_dtype)
        return x_grad, weight_grad, bias_grad, None, None, None


def checked_dtype(caller: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """Check the arguments by `F.linear`'s rules, and return the dtype of the output."""
    check_wide(caller, "the input", x)
    device = x.device
    autocast = device.type != "meta" and torch.is_autocast_enabled(device.type)
    for name, tensor in (("weight", weight),) if bias is None else (("weight", weight), ("bias", bias)):
        check_wide(caller, name, tensor)
        if tensor.device != device:
            raise ValueError(f"{caller}: the input is on {device} and {name} on {tensor.device}. Move one of them.")
        if tensor.dtype != x.dtype and not autocast:
            raise TypeError(
                f"{caller}: the input is {x.dtype} and {name} is {tensor.dtype}. Cast one of them, or use autocast."
            )
    if weight.ndim != 2 or x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"{caller}: the input must be (..., in) and weight (out, in), "
            f"not {tuple(x.shape)} and {tuple(weight.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"{caller}: bias has shape {tuple(bias.shape)}, but weight needs ({weight.shape[0]},).")
    return torch.get_autocast_dtype(device.type) if autocast else x.dtype


def linear_under(recipe: Recipe | None, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if recipe is None or (recipe.forward is None and recipe.dgrad is None and recipe.wgrad is None):
        return F.linear(x, weight, bias)
    dtype = checked_dtype("linear", x, weight, bias)
    if x.ndim == 2:
        return _FP8Linear.apply(x, weight, bias, recipe, dtype, torch.is_grad_enabled())
    # Reshaped out here, since autograd forbids changing in place a view that was made inside a Function.
    y = _FP8Linear.apply(x.reshape(matrix_shape(x.shape)), weight, bias, recipe, dtype, torch.is_grad_enabled())
    return y.view((*x.shape[:-1], weight.shape[0]))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, in FP8 inside `fp8_recipe`. `x` is (..., in), `weight` (out, in) and `bias` (out,)."""
    return linear_under(active_recipe(None, linear), x, weight, bias)


class Linear(nn.Linear):
    """An `nn.Linear` that runs in FP8 inside `fp8_recipe`, or wherever it is called if it has a bound `recipe`.

    With no recipe active it is `nn.Linear`, bit for bit. The recipe is not part of the state dict.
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
        return linear_under(active_recipe(self.recipe, self), input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, fp8={self.recipe or 'inside fp8_recipe'}"
