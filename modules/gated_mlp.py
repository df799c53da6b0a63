"""`GatedMLP`: `down(activation(gate(x)) * up(x))`, with only FP8 written after `gate` and `up`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantlib._compat.dynamo import class_of
from quantlib.formats import BLOCKWISE
from quantlib.modules.core.checks import check_linear_shapes, checked_dtype, common_dtype
from quantlib.modules.core.eager import remembered_plan
from quantlib.modules.core.functions import run_mlp
from quantlib.modules.core.naming import name_layer
from quantlib.modules.core.programs import NO_WEIGHT, MLPPlan, can_pack_gates, plan_mlp, split_weights
from quantlib.modules.core.shared_input import SharedInput
from quantlib.modules.core.weights import Weight
from quantlib.modules.linear import Linear, has_fp8, with_scaled_adapter
from quantlib.ops.glu.reference import ACTIVATIONS
from quantlib.recipes.recipe import Recipe, check_recipe


def fuses_activation(recipe: Recipe) -> bool:
    """Whether the recipe suits the fused kernel, which writes FP8 and sees one tile at a time."""
    return all(pair is not None and pair[0].block in BLOCKWISE for pair in (recipe.forward, recipe.dgrad, recipe.wgrad))


def _plan(recipe: Recipe, activation: str, x: Tensor, *parameters: Any) -> MLPPlan | None:
    if not fuses_activation(recipe):
        return None
    gate, up, down = weights = split_weights(parameters)
    dtype = checked_dtype("GatedMLP", x, gate.values, gate.bias, gate.scale is not None)
    if up.values is None:
        if not can_pack_gates(gate) or gate.values.shape[0] != 2 * down.values.shape[-1]:
            return None
    else:
        checked_dtype("GatedMLP", x, up.values, up.bias, up.scale is not None)
        if not gate.values.shape[:1] == up.values.shape[:1] == down.values.shape[1:]:
            raise ValueError(
                "GatedMLP: the weights must be (hidden, in), (hidden, in) and (out, hidden), not "
                f"{tuple(gate.values.shape)}, {tuple(up.values.shape)} and {tuple(down.values.shape)}."
            )
    check_linear_shapes("GatedMLP", down.values.shape[1:], down.values, down.bias)
    common_dtype("GatedMLP", x, down.values, down.bias, down.scale is not None)
    return plan_mlp(recipe, dtype, x, weights, activation)


def fusable_weights(x: Tensor, *layers: Any) -> tuple[Recipe | None, list[Any]]:
    """The layers' one active recipe, or None; and the entries of their `Weight`s."""
    recipe = None
    parameters: list[Any] = []
    for layer in layers:
        kind = class_of(layer)
        found = kind.fusable_weight(layer, x) if hasattr(kind, "fusable_weight") else None
        if found is None or (parameters and found[0] is not recipe and found[0] != recipe):
            return None, []
        recipe = found[0]
        parameters.extend(found[1])
    return recipe, parameters


def adapter_settings(layers: Sequence[Any], parameters: Sequence[Any]) -> tuple[tuple[float, float], ...]:
    """The dropout rate and the scaling of each layer's adapter, given what `fusable_weights` found."""
    factors = parameters[Weight._fields.index("lora_a") :: len(NO_WEIGHT)]
    pairs = zip(layers, factors, strict=True)
    return tuple([(0.0, 1.0) if factor is None else layer.adapter_settings() for layer, factor in pairs])


def fused_mlp(x: Tensor, layers: Sequence[Any], activation: str) -> Tensor | None:
    """The MLP of gate, up and down layers, of which the first two may be one.

    It is None where the caller must call them, since they do more or do not share FP8.
    """
    recipe, parameters = fusable_weights(x, *layers)
    if not has_fp8(recipe):
        return None
    for index, (rate, scaling) in enumerate(adapter_settings(layers, parameters)):
        if rate:
            return None
        own = slice(index * len(NO_WEIGHT), (index + 1) * len(NO_WEIGHT))
        if parameters[own][-1] is not None:
            parameters[own] = with_scaled_adapter(Weight(*parameters[own]), scaling, x)
    if len(layers) == 2:
        parameters = [*parameters[:5], *NO_WEIGHT, *parameters[5:]]
    plan, call = remembered_plan(_plan, recipe, activation, x, *parameters)
    if plan is not None:
        return run_mlp(plan, x, *parameters) if call is None else call(x, *parameters)
    if len(layers) == 2:
        return None
    gate, up, down = layers

    def unfused() -> Tensor:
        return down(ACTIVATIONS[activation](gate(x)) * up(x))

    return unfused() if torch.compiler.is_compiling() else SharedInput((gate, up)).run(unfused, (), {})


def common_recipe(module: nn.Module) -> Recipe | None:
    """The recipe that is bound to all the module's Linears, or None if they have none or differ."""
    recipes = {layer.recipe for layer in module.modules() if isinstance(layer, Linear)}
    return recipes.pop() if len(recipes) == 1 else None


def bind_to_layers(caller: str, recipe: Recipe | None, *children: nn.Module) -> None:
    """Bind the recipe to the Linears in these children, which may have been wrapped."""
    check_recipe(caller, recipe)
    layers = [layer for child in children for layer in child.modules() if isinstance(layer, Linear)]
    if recipe is not None and not layers:
        raise ValueError(f"{caller}: its projections were reverted, and take no recipe. Use convert(layer, recipe).")
    for layer in layers:
        layer.recipe = recipe


class GatedMLP(nn.Module):
    """The MLP `down_proj(activation(gate_proj(x)) * up_proj(x))`, fused in FP8. It loads a Llama MLP's state dict.

    In FP8 the input is quantized and saved once, and the activation and the product are computed in float32 and written
    only as FP8. Under row or tensor scales, or with a GEMM in high precision, only the input is shared. If a projection
    has hooks or is wrapped, the projections are called one by one, still in FP8. With no recipe active it is the
    formula above, bit for bit.

    Args:
        in_features: The width of the input and the output.
        hidden_features: The width of the outputs of `gate_proj` and `up_proj`.
        activation: "silu", "gelu" or "gelu_tanh".
        bias: Whether the three projections have biases.
        device: The parameters' device.
        dtype: The parameters' dtype.
        recipe: A `Recipe` to bind to the three projections, which then need no `fp8_recipe` block.

    Attributes:
        gate_proj: A `Linear` from `in_features` to `hidden_features`.
        up_proj: A `Linear` from `in_features` to `hidden_features`.
        down_proj: A `Linear` from `hidden_features` to `in_features`.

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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | None = None,
    ) -> None:
        check_activation("GatedMLP", activation)
        check_recipe("GatedMLP", recipe)
        super().__init__()
        self.in_features, self.hidden_features, self.activation = in_features, hidden_features, activation
        self.gate_proj = Linear(in_features, hidden_features, bias, device, dtype, recipe=recipe)
        self.up_proj = Linear(in_features, hidden_features, bias, device, dtype, recipe=recipe)
        self.down_proj = Linear(hidden_features, in_features, bias, device, dtype, recipe=recipe)

    @property
    def recipe(self) -> Recipe | None:
        """The recipe that is bound to all three projections, or None if they have none or differ.

        Setting it binds a recipe to them. After `revert`, that raises `ValueError`.
        """
        return common_recipe(self)

    @recipe.setter
    def recipe(self, recipe: Recipe | None) -> None:
        bind_to_layers("GatedMLP", recipe, self.gate_proj, self.up_proj, self.down_proj)

    def fusable_layers(self) -> tuple[Sequence[Any], str]:
        """The arguments of `fused_mlp`."""
        check_activation("GatedMLP", self.activation)
        children = self._modules  # `nn.Module` finds an attribute only after a failed lookup.
        return (children["gate_proj"], children["up_proj"], children["down_proj"]), self.activation

    def forward(self, input: Tensor) -> Tensor:
        """Apply the MLP. The rules for dtypes, and the errors, are those of `Linear`.

        Args:
            input: (..., in_features).

        Returns:
            The output, (..., in_features).
        """
        (gate, up, down), activation = self.fusable_layers()
        try:
            y = fused_mlp(input, (gate, up, down), activation)
        except Exception as error:
            name_layer(error, self)
            raise
        return down(ACTIVATIONS[activation](gate(input)) * up(input)) if y is None else y

    def extra_repr(self) -> str:
        return f"activation={self.activation}"


def check_activation(caller: str, activation: object) -> None:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f'{caller}: activation is {activation!r}. Use "silu", "gelu" or "gelu_tanh".')
