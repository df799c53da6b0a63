"""Dense layers that hold only an FP8 weight."""

from typing import Any

import torch
from torch import Tensor, nn

from quantlib.errors import UnsupportedError
from quantlib.library import refuse_double_backward
from quantlib.modules.frozen_weights import FrozenWeights, weight_properties
from quantlib.modules.linear import Linear, checked_dtype
from quantlib.modules.outputs import shaped
from quantlib.modules.parallel.gathered import is_dtensor
from quantlib.modules.products import Form, Operand, forms, operands, product
from quantlib.quantize import repack
from quantlib.quantize.quantizer import Quantizer
from quantlib.recipes.context import DEFAULT_RECIPE
from quantlib.recipes.presets import BlockScaling
from quantlib.recipes.recipe import Recipe
from quantlib.tensor import matrix_shape

# A model that was not trained in FP8 depends on its largest values, which an fp32 scale keeps exact.
POST_TRAINING_RECIPE = BlockScaling(pow2=False)


def _dequantized(stored: Tensor, bits: Tensor, dtype: torch.dtype) -> Tensor:
    """In plain PyTorch, so that it works on a GPU without FP8."""
    return repack.reference(stored, bits.view(torch.float32), False).dequantize(dtype)


def _weight_as(form: Form, stored: Tensor, bits: Tensor, grad: Tensor | None = None) -> Operand:
    """For forward; or, given the output's gradient, transposed for dgrad."""
    if isinstance(form, torch.dtype):
        weight = _dequantized(stored, bits, form)
        return weight if grad is None else weight.t()
    return repack.repack(stored, bits.view(torch.float32), grad is not None, grad)


def _output(x: Tensor, stored: Tensor, bits: Tensor, bias: Tensor | None, recipe: Recipe, dtype: torch.dtype) -> Tensor:
    x_form, weight_form = forms(recipe.forward, dtype)
    weight = _weight_as(weight_form, stored, bits)
    return product(operands(x, x_form, None)[0], weight, dtype, None if bias is None else bias.to(dtype))


class _FrozenProduct(torch.autograd.Function):
    """Backward transposes the weight anew, since a second copy would take back the memory that FP8 saved."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, stored: Tensor, bits: Tensor, bias: Tensor | None, recipe: Recipe, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(stored, bits)
        ctx.forms, ctx.x_dtype = forms(recipe.dgrad, dtype, x.requires_grad), x.dtype
        ctx.bias_dtype = bias.dtype if bias is not None and bias.requires_grad else None
        return _output(x, stored, bits, bias, recipe, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (grad_form, weight_form), (stored, bits), x_grad = ctx.forms, ctx.saved_tensors, None
        if isinstance(grad_form, Quantizer):
            refuse_double_backward("linear")
        if grad_form is not None:
            x_grad = product(
                operands(grad, grad_form, None)[0], _weight_as(weight_form, stored, bits, grad), ctx.x_dtype
            )
        return x_grad, None, None, None if ctx.bias_dtype is None else grad.sum(0, dtype=ctx.bias_dtype), None, None


class Frozen(FrozenWeights):
    """A linear layer whose weight is FP8."""

    bias: Any
    weight_bytes: nn.Parameter
    weight_scale_bits: nn.Parameter
    weight, weight_scale_inv = weight_properties("weight")
    _subject = "linear"
    _dequantize = staticmethod(_dequantized)

    def forward(self, input: Tensor) -> Tensor:
        recipe, (stored, bits) = self.current_recipe(), self.stored("weight")
        if is_dtensor(stored) or is_dtensor(input):
            raise UnsupportedError(
                "linear: a frozen layer does not take tensor parallelism, which could cut its tiles. Shard it with "
                "fully_shard, or call quantlib.revert before parallelize_module."
            )
        settings = stored, bits, self.bias, recipe, checked_dtype("linear", input, stored, self.bias, True)
        run = _FrozenProduct.apply if torch.is_grad_enabled() else _output  # Decoding is bound by the host's time.
        if input.ndim == 2:
            return run(input, *settings)
        y = run(input.reshape(matrix_shape(input.shape)), *settings)
        return shaped(y, (*input.shape[:-1], stored.shape[0]))


class FrozenLinear(Frozen, Linear):  # type: ignore[override]
    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, fp8={self.recipe or DEFAULT_RECIPE}"
