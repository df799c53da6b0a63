"""The fused halves of a decoder block: `RMSNormLinear`, `RMSNormMLP`, and the same for other modules' parts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantlib._compat.dynamo import is_exporting
from quantlib.errors import check_switch
from quantlib.formats import HIGH_PRECISION_DTYPES, MX, SUBCHANNEL, TILE
from quantlib.matmul.backends.triton.small_m import MAX_SMALL_M
from quantlib.modules.core.checks import check_linear_shapes, checked_dtype, common_dtype
from quantlib.modules.core.eager import remembered_plan, trace_forward, unwrapping_call
from quantlib.modules.core.halves import Heads, MLPHalfPlan, Norm, NormedLinears, OutputPlan, ProjectionPlan, weights_in
from quantlib.modules.core.naming import name_layer
from quantlib.modules.core.plan import LinearPlan, plan_linear, takes_mx_layout, trains
from quantlib.modules.core.programs import MLPPlan, can_pack_gates
from quantlib.modules.core.weights import Weight
from quantlib.modules.gated_mlp import (
    GatedMLP,
    adapter_settings,
    bind_to_layers,
    check_activation,
    common_recipe,
    fusable_weights,
    fuses_activation,
)
from quantlib.modules.linear import Linear, has_fp8
from quantlib.modules.patching.hooks import is_unhooked
from quantlib.ops.rms_norm.op import WIDEST
from quantlib.ops.rotary.op import WIDEST_HEAD
from quantlib.quantize.stacked import can_stack
from quantlib.recipes.recipe import Recipe, check_recipe

_CALLER = "fused block"


class NormParts(NamedTuple):
    """An RMSNorm, as the functions here take it."""

    settings: Norm | None = None
    weight: Any = None


def _norm(settings: Any, weight: Any) -> Any:
    return settings and Norm(float(settings.eps), float(settings.offset), trains(weight))


def _takes(x: Tensor, width: int, *norm_weights: Any) -> bool:
    """Whether the kernels take this input, and norms of this width."""
    plain = all(type(t) in (Tensor, nn.Parameter) and t.dtype in HIGH_PRECISION_DTYPES for t in (x, *norm_weights))
    fit = all(weight.shape == (width,) and weight.device == x.device for weight in norm_weights)
    return plain and fit and x.ndim > 0 and x.numel() > 0 and 0 < width <= WIDEST


def _with_adapter(layer: LinearPlan, dropout: float, scaling: float) -> LinearPlan:
    return layer._replace(dropout=dropout, scaling=scaling)


def _decodes(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim == 3 and x.shape[1] == 1


def _stacks_frozen(layer: Any, x: Tensor) -> bool:
    """Whether frozen layers like this one are one GEMM. That sums in another order, so only decoding does."""
    plain = not (layer.trains or layer.row_scales) and layer.lora is None and layer.fprop[0].block == SUBCHANNEL
    return plain and _decodes(x) and (torch.compiler.is_compiling() or x.numel() <= MAX_SMALL_M * x.shape[-1])


def _plan_linears(
    recipe: Any, norm: Norm, x: Tensor, norm_weight: Tensor, weights: Sequence[Weight], adapters: Any, may_stack: bool
) -> NormedLinears:
    dtype, *_ = [checked_dtype(_CALLER, x, w.values, w.bias, w.scale is not None) for w in weights]
    of_input = dtype, x.requires_grad or trains(norm_weight), False, takes_mx_layout(*weights)
    layers = tuple(
        _with_adapter(plan_linear(recipe, dtype, weight, *of_input), *adapter)
        for weight, adapter in zip(weights, adapters, strict=False)
    )
    alike = all(layer == layers[0] for layer in layers) and len({weight.bias is None for weight in weights}) == 1
    if weights[0].scale is not None:
        alike = alike and _stacks_frozen(layers[0], x)
    tiled = recipe.forward[1].block == recipe.dgrad[1].block in (TILE, MX) and layers[0].source != "gathered"
    if may_stack and alike and tiled and can_stack([weight.values for weight in weights]):
        return NormedLinears(_norm(norm, norm_weight), layers[:1], tuple(len(weight.values) for weight in weights))
    return NormedLinears(_norm(norm, norm_weight), layers, ())


def _plan_heads(
    heads: Any, x: Tensor, weights: Sequence[Weight], cos: Tensor, sin: Tensor, *norms: Any
) -> Heads | None:
    heights, width = [len(weight.values) for weight in weights], heads.width
    keys = heads.keys if len(heights) == 1 else heights[1] // width
    queries = sum(heights) // width - 2 * keys
    whole = heights in ([(queries + 2 * keys) * width], [queries * width, keys * width, keys * width])
    tables = cos.shape == sin.shape and cos.shape[:-1] in (x.shape[:-1], (1, x.shape[-2])) and cos.shape[-1] % 2 == 0
    constant = all(_takes(t, t.shape[-1]) and t.device == x.device and not trains(t) for t in (cos, sin))
    if not (whole and queries > 0 < keys and tables and constant and cos.shape[-1] <= width <= WIDEST_HEAD):
        return None
    if heads.norm is None:
        return Heads(queries, keys, width, None)
    norm = _norm(heads.norm, norms[0])._replace(trains=any(map(trains, norms)))
    return Heads(queries, keys, width, norm) if _takes(x, width, *norms) and norms[0].dtype == norms[1].dtype else None


def _plan_projection(recipe: Any, settings: Any, x: Tensor, norm_weight: Tensor, *tensors: Any) -> Any:
    (norm, heads, adapters), weights = settings, weights_in(tensors[4:])
    if not (fuses_activation(recipe) and _takes(x, x.shape[-1] if x.ndim else 0, norm_weight)):
        return None
    if any(0 in weight.values.shape for weight in weights):
        return None
    if heads is not None and (x.ndim != 3 or (heads := _plan_heads(heads, x, weights, *tensors[:4])) is None):
        return None
    return ProjectionPlan(_plan_linears(recipe, norm, x, norm_weight, weights, adapters, True), heads)


def _plan_ending(linear: LinearPlan, norm: Norm | None, norm_weight: Any, residual: Tensor) -> OutputPlan:
    return OutputPlan(linear, _norm(norm, norm_weight), linear.trains or trains(norm_weight) or trains(residual))


def _plan_output(recipe: Any, settings: Any, x: Tensor, residual: Tensor, norm_weight: Any, *parameters: Any) -> Any:
    (norm, (adapter,)), weight = settings, Weight(*parameters)
    norms = [] if norm is None else [norm_weight]
    if not (fuses_activation(recipe) and _takes(x, 1) and _takes(residual, len(weight.values), *norms)):
        return None
    if (residual.shape, residual.device) != ((*x.shape[:-1], len(weight.values)), x.device):
        return None
    dtype = checked_dtype(_CALLER, x, weight.values, weight.bias, weight.scale is not None)
    linear = _with_adapter(plan_linear(recipe, dtype, weight, x.dtype, x.requires_grad, keeps_input=True), *adapter)
    return _plan_ending(linear, norm, norm_weight, residual)


def _plan_mlp(recipe: Any, settings: Any, x: Tensor, norm_weight: Tensor, last_norm_weight: Any, *tensors: Any) -> Any:
    (norm, last_norm, activation, adapters), (*weights, down) = settings, weights_in(tensors)
    norms = [norm_weight] if last_norm is None else [norm_weight, last_norm_weight]
    if not (fuses_activation(recipe) and _takes(x, len(down.values), *norms) and x.shape[-1] == len(down.values)):
        return None
    hidden, packed = down.values.shape[1], len(weights) == 1
    fit = all(len(weight.values) == hidden * (1 + packed) for weight in weights)
    if hidden == 0 or not fit or (packed and not can_pack_gates(weights[0])):
        return None
    linears = _plan_linears(recipe, norm, x, norm_weight, weights, adapters, weights[0].bias is None)
    check_linear_shapes(_CALLER, (hidden,), down.values, down.bias)
    dtype = common_dtype(_CALLER, x, down.values, down.bias, down.scale is not None)
    last = _with_adapter(plan_linear(recipe, dtype, down, dtype, linears.trains), *adapters[-1])
    gate, up = linears.layers[0], linears.layers[1] if len(linears.layers) == 2 else None
    mlp = MLPPlan(gate, up, last, activation, getattr(recipe, "fp8_activations", False))
    return MLPHalfPlan(linears, mlp, _plan_ending(last, last_norm, last_norm_weight, x))


def runs_halves(x: Any) -> bool:
    """Whether this call may be fused. A compiler fuses the modules itself, but leaves too many launches to decode."""
    return not torch.compiler.is_compiling() or (_decodes(x) and not (torch.is_grad_enabled() or is_exporting()))


def _run(build: Any, settings: Any, layers: Sequence[Any], *tensors: Any) -> Any:
    """The half's outputs; or None where the caller must call the modules."""
    if not runs_halves(tensors[0]):
        return None
    recipe, parameters = fusable_weights(tensors[0], *layers)
    if not has_fp8(recipe):
        return None
    plan, call = remembered_plan(
        build, recipe, (*settings, adapter_settings(layers, parameters)), *tensors, *parameters
    )
    if plan is not None and torch.compiler.is_compiling():
        return trace_forward(plan, *tensors, *parameters)
    return None if plan is None else (call or unwrapping_call(plan))(*tensors, *parameters)


def fused_projection(
    x: Tensor, norm: NormParts, layers: Sequence[Any], heads: Heads | None = None, of_heads: Sequence[Any] = (None,) * 4
) -> Sequence[Tensor] | None:
    """`x` as the residual, and the output of one Linear on the norm; or with `heads`, the queries, keys and values.

    Those are (batch, tokens, heads, head width). `of_heads` are `cos`, `sin` and the weights of the two head norms.
    `heads.keys` counts only where one layer gives all three.
    """
    return _run(_plan_projection, (norm.settings, heads), layers, x, norm.weight, *of_heads)


def fused_output(x: Tensor, layer: Any, norm: NormParts, residual: Tensor) -> Tensor | None:
    """`residual + norm(layer(x))`, with or without the norm."""
    return _run(_plan_output, (norm.settings,), [layer], x, residual, norm.weight)


def fused_mlp_half(
    x: Tensor, norm: NormParts, layers: Sequence[Any], activation: str, last: NormParts
) -> Tensor | None:
    """`x + last(mlp(norm(x)))`, with or without the `last` norm. `layers` are as for `fused_mlp`."""
    return _run(_plan_mlp, (norm.settings, last.settings, activation), layers, x, norm.weight, last.weight)


def _parts_of(norm: Any, x: Any) -> NormParts | None:
    if type(norm) is not nn.RMSNorm or norm.eps is None or norm.weight is None or not is_unhooked(norm):
        return None
    return NormParts(Norm(norm.eps), norm.weight) if isinstance(x, Tensor) else None


class RMSNormLinear(nn.Module):
    """An RMSNorm and a linear layer, fused in FP8: the norm writes only FP8, and only the input is saved for backward.

    For attention, give it the width of queries, keys and values together, and split its output. It is fused in eager
    mode, if the recipe has blockwise scales in all three GEMMs, the input is at most 8,192 wide, and no child has hooks
    or is wrapped. Otherwise it calls its two children in turn.

    Args:
        in_features: The width of the input.
        out_features: The width of the output.
        bias: Whether the linear layer has a bias.
        eps: The norm's epsilon.
        device: The parameters' device.
        dtype: The parameters' dtype.
        return_residual: Whether to return the input too, for use as the residual. Its gradient is then added inside the
            norm's backward.
        recipe: A `Recipe` to bind to the linear layer, which then needs no `fp8_recipe` block.

    Attributes:
        norm: The `nn.RMSNorm`.
        linear: The `Linear`.

    Raises:
        TypeError: If `recipe` is not a `Recipe` or None, or `return_residual` is not a bool.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        return_residual: bool = False,
        recipe: Recipe | None = None,
    ) -> None:
        check_switch("RMSNormLinear", "return_residual", return_residual)
        check_recipe("RMSNormLinear", recipe)
        super().__init__()
        self.norm, self.return_residual = nn.RMSNorm(in_features, eps, device=device, dtype=dtype), return_residual
        self.linear = Linear(in_features, out_features, bias, device, dtype, recipe=recipe)

    @property
    def recipe(self) -> Recipe | None:
        """The recipe that is bound to the linear layer, or None.

        Setting it binds a recipe to that layer. After `revert`, that raises `ValueError`.
        """
        return common_recipe(self)

    @recipe.setter
    def recipe(self, recipe: Recipe | None) -> None:
        bind_to_layers("RMSNormLinear", recipe, self.linear)

    def forward(self, input: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """Apply the norm and then the linear layer, whose rules for dtypes and whose errors hold here too.

        Args:
            input: (..., in_features).

        Returns:
            The output, (..., out_features). With `return_residual`, a tuple of that and the input, which must not be
            changed in place.
        """
        try:
            fused = (norm := _parts_of(self.norm, input)) and fused_projection(input, norm, [self.linear])
        except Exception as error:
            name_layer(error, self)
            raise
        residual, y = fused or (input, self.linear(self.norm(input)))
        return (y, residual) if self.return_residual else y


class RMSNormMLP(nn.Module):
    """The second half of a decoder block, `x + mlp(norm(x))`, fused in FP8.

    It is fused under the same conditions as `RMSNormLinear`, and otherwise calls its two children in turn.

    Args:
        in_features: The width of the input and the output.
        hidden_features: The MLP's inner width.
        activation: "silu", "gelu" or "gelu_tanh".
        bias: Whether the three projections have biases.
        eps: The norm's epsilon.
        device: The parameters' device.
        dtype: The parameters' dtype.
        recipe: A `Recipe` to bind to the three projections, which then need no `fp8_recipe` block.

    Attributes:
        norm: The `nn.RMSNorm`.
        mlp: The `GatedMLP`.

    Raises:
        TypeError: If `recipe` is not a `Recipe` or None.
        ValueError: If `activation` has another value.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        activation: str = "silu",
        bias: bool = False,
        eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | None = None,
    ) -> None:
        check_activation("RMSNormMLP", activation)
        check_recipe("RMSNormMLP", recipe)
        super().__init__()
        self.norm = nn.RMSNorm(in_features, eps, device=device, dtype=dtype)
        self.mlp = GatedMLP(in_features, hidden_features, activation, bias, device, dtype, recipe=recipe)

    @property
    def recipe(self) -> Recipe | None:
        """The recipe that is bound to all three projections, or None if they have none or differ.

        Setting it binds a recipe to them. After `revert`, that raises `ValueError`.
        """
        return common_recipe(self)

    @recipe.setter
    def recipe(self, recipe: Recipe | None) -> None:
        bind_to_layers("RMSNormMLP", recipe, self.mlp)

    def forward(self, input: Tensor) -> Tensor:
        """Apply the norm and the MLP, and add the input. The rules for dtypes, and the errors, are those of `Linear`.

        Args:
            input: (..., in_features).

        Returns:
            The sum, (..., in_features).
        """
        mlp, y = self.mlp, None
        if type(mlp) is GatedMLP and is_unhooked(mlp) and (norm := _parts_of(self.norm, input)):
            try:
                y = fused_mlp_half(input, norm, *mlp.fusable_layers(), NormParts())
            except Exception as error:
                name_layer(error, self)
                raise
        return input + mlp(self.norm(input)) if y is None else y
