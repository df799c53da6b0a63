"""Layers that hold only an FP8 weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from quantlib.errors import UnsupportedError
from quantlib.formats import E4M3, TILE, WIDE_DTYPES
from quantlib.library import refuse_double_backward
from quantlib.modules.linear import Linear, checked_dtype
from quantlib.modules.products import Form, Operand, forms, operands, product
from quantlib.modules.read_only import ReadOnly, refuse_write
from quantlib.quantize import repack
from quantlib.quantize.quantizer import Quantizer
from quantlib.recipes.context import DEFAULT_RECIPE, active_recipe
from quantlib.recipes.presets import BlockScaling
from quantlib.recipes.recipe import Recipe
from quantlib.tensor import matrix_shape

# A model that was not trained in FP8 depends on its largest values, which an fp32 scale keeps exact.
POST_TRAINING_RECIPE = BlockScaling(pow2=False)
_HIGH_PRECISION = Recipe(forward=None, dgrad=None, wgrad=None)
_STORED = "weight_bytes", "weight_scale_bits"


def check_weight_forms(subject: str, recipe: Recipe) -> None:
    for pair in (recipe.forward, recipe.dgrad):
        if pair is not None and (pair[1].block != TILE or pair[1].dtype != E4M3):
            raise UnsupportedError(
                f"{subject}: a frozen weight is E4M3 in 128x128 blocks, but the recipe wants {pair[1]}, and quantizing "
                "it again would add error. Use BlockScaling for frozen layers, or quantlib.revert them."
            )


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


def stored_parts(data: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """An (out, in) weight and its scales as integers, which casts and mixed-precision policies pass over."""
    scale = scale.detach().to(data.device, torch.float32, copy=True).contiguous()
    return data.detach().view(torch.uint8).contiguous(), scale.view(torch.int32)


class Frozen(nn.Module):
    """A linear layer whose weight is FP8. Its state dict has `weight` in E4M3 and `weight_scale_inv`."""

    transposed = False  # whether the stock layer's weight is (in, out)
    recipe: Recipe | None
    bias: Any
    weight_bytes: nn.Parameter
    weight_scale_bits: nn.Parameter
    # What `revert` restores.
    weight_dtype: torch.dtype
    weight_trained: bool

    def current_recipe(self) -> Recipe:
        recipe = active_recipe(self.recipe or DEFAULT_RECIPE, self) or _HIGH_PRECISION
        check_weight_forms("linear", recipe)
        return recipe

    def forward(self, input: Tensor) -> Tensor:
        recipe, stored = self.current_recipe(), self.weight_bytes
        settings = (
            stored,
            self.weight_scale_bits,
            self.bias,
            recipe,
            checked_dtype("linear", input, stored, self.bias, True),
        )
        run = _FrozenProduct.apply if torch.is_grad_enabled() else _output  # Decoding is bound by the host's time.
        if input.ndim == 2:
            return run(input, *settings)
        y = run(input.reshape(matrix_shape(input.shape)), *settings)
        return y.view((*input.shape[:-1], stored.shape[0]))

    def _oriented(self, matrix: Tensor) -> Tensor:
        return matrix.t() if self.transposed else matrix

    def dequantized(self) -> Tensor:
        return self._reader()()

    def _reader(self) -> Callable[[], Tensor]:
        """It goes on working after `revert`."""
        parts, transposed = (self.weight_bytes, self.weight_scale_bits, self.weight_dtype), self.transposed
        return lambda: _dequantized(*parts).t().contiguous() if transposed else _dequantized(*parts)

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self.dequantized()
        like = torch.empty(self._oriented(self.weight_bytes).shape, dtype=self.weight_dtype, device="meta")
        return ReadOnly(like, self.weight_bytes.device, self._reader())

    @property
    def weight_scale_inv(self) -> Tensor:
        return self._oriented(self.weight_scale_bits.detach().view(torch.float32))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "weight_scale_inv"):
            refuse_write()
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_bits(tensor: Tensor) -> Tensor:  # `Module.type` casts integers too.
            result = fn(tensor)
            return result if tensor.is_floating_point() or result.dtype == tensor.dtype else tensor.to(result.device)

        dtype = fn(self.weight_bytes.new_empty(0, dtype=self.weight_dtype)).dtype
        super()._apply(keeping_bits, recurse)
        self.weight_dtype = dtype
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Both are views, since a distributed checkpoint loads into them."""
        destination[prefix + "weight"] = self._oriented(self.weight_bytes.detach().view(E4M3))
        destination[prefix + "weight_scale_inv"] = self.weight_scale_inv
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in _STORED:
            del destination[prefix + name]

    def _mismatch(self, data: Any, scale: Any) -> str | None:
        shapes = tuple(self._oriented(self.weight_bytes).shape), tuple(self.weight_scale_inv.shape)
        if getattr(data, "dtype", None) != E4M3 or getattr(scale, "dtype", None) not in WIDE_DTYPES:
            return (
                "is frozen, and needs a float8_e4m3fn `weight` and a floating-point `weight_scale_inv`. To load other "
                "weights, call quantlib.revert(model) first"
            )
        found = tuple(data.shape), tuple(scale.shape)
        return None if found == shapes else f"needs a weight and scales of shapes {shapes}, not {found}"

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        *_, missing, _, errors = rest
        keys = [prefix + "weight", prefix + "weight_scale_inv"]
        data, scale = (state_dict.get(key) for key in keys)
        state_dict = {key: value for key, value in state_dict.items() if key not in keys}
        own = [prefix + name for name in _STORED]
        if data is None and scale is None:
            missing.extend(keys)
        elif reason := self._mismatch(data, scale):
            errors.append(f"{prefix[:-1] or 'The layer'} {reason}.")
        else:
            state_dict |= zip(own, stored_parts(self._oriented(data), self._oriented(scale)), strict=True)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        missing[:] = [key for key in missing if key not in own]


class FrozenLinear(Frozen, Linear):  # type: ignore[override]
    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, fp8={self.recipe or DEFAULT_RECIPE}"
