"""Runs a decoder layer as fused halves, around the model's own attention function and cache."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantlib._compat.transformers import attention_implementation
from quantlib.modules.block import NormParts, fused_mlp_half, fused_output
from quantlib.modules.core.halves import Heads, Norm
from quantlib.modules.gated_mlp import fuses_activation
from quantlib.modules.integrations.peft_lora import (
    call_unsupported_reason,
    is_lora_layer,
    with_later_adapters,
)
from quantlib.modules.linear import Linear, has_fp8
from quantlib.modules.patching.hooks import bypass_reason, forward_hooks, has_global_hooks, is_unhooked
from quantlib.recipes.context import active_recipe
from quantlib.recipes.recipe import Recipe

UNSUITED_RECIPE = "its recipe does not have blockwise FP8 in all three GEMMs"
DROPOUTS = "resid_attn_dropout", "resid_mlp_dropout"


class BlockPattern(NamedTuple):
    """What the check has found of a kind of layer."""

    home: Any  # its Python module
    offset: float  # of the norms' weights
    arguments: tuple[str, ...]
    defaults: dict[str, Any]  # of the arguments that go on to the attention function
    cache: str  # the argument's name
    cache_takes_kwargs: bool = False
    options: tuple[str, ...] = ()  # of the attention function


def projection_names(attention: nn.Module) -> tuple[str, ...]:
    return ("qkv_proj",) if "qkv_proj" in attention._modules else ("q_proj", "k_proj", "v_proj")


def norms_of(layer: Any) -> list[Any]:
    """Those before and after the attention, before and after the MLP, and of the query and key heads; or None."""
    own, of_heads = layer._modules, map(layer._modules["self_attn"]._modules.get, ("q_norm", "k_norm"))
    first, second = own["input_layernorm"], own["post_attention_layernorm"]
    if "pre_feedforward_layernorm" in own:
        return [first, second, own["pre_feedforward_layernorm"], own["post_feedforward_layernorm"], *of_heads]
    return [first, None, second, None, *of_heads]


def norm_parts(norm: Any, offset: float) -> NormParts:
    if norm is None:
        return NormParts()
    own = vars(norm)
    return NormParts(Norm(own["variance_epsilon" if "variance_epsilon" in own else "eps"], offset), norm.weight)


def _option(attention: Any, name: str) -> Any:
    if name == "dropout":
        return attention.attention_dropout if attention.training else 0.0
    if name == "sliding_window" and name not in vars(attention):
        return getattr(attention.config, name, None)
    return getattr(attention, "attn_logit_softcapping" if name == "softcap" else name)


def run_halves(
    layer: Any, pattern: BlockPattern, norms: Sequence[Any], given: dict[str, Any], project: Any
) -> Tensor | None:
    """The layer's output; or None, before anything has run, if `project` does not take its input."""
    (attention, mlp), rest = map(layer._modules.get, ("self_attn", "mlp")), pattern.defaults | given
    x, mask, cache = rest.pop("hidden_states"), rest.pop("attention_mask", None), rest.pop(pattern.cache, None)
    first, after_attention, second, last, query, key = [norm_parts(norm, pattern.offset) for norm in norms]
    children: Any = attention._modules
    heads = Heads(0, vars(attention).get("num_key_value_heads", 0), attention.head_dim, query.settings)
    of_heads = *rest.pop("position_embeddings"), query.weight, key.weight
    *layers, output = with_later_adapters(map(children.get, (*projection_names(attention), "o_proj")))
    if query.settings != key.settings or not (found := project(x, first, layers, heads, of_heads)):
        return None
    residual, (q, k, v) = found[0], [part.transpose(1, 2) for part in found[1:]]
    if cache is not None:
        k, v = cache.update(k, v, attention.layer_idx, **({"kwargs": rest} if pattern.cache_takes_kwargs else {}))
    functions, name = pattern.home.ALL_ATTENTION_FUNCTIONS, attention_implementation(attention.config)
    options = {option: _option(attention, option) for option in pattern.options}
    attend = functions.get_interface(name, pattern.home.eager_attention_forward)
    attended, probabilities = attend(attention, q, k, v, mask, **options, **rest)
    for hook in forward_hooks(attention):  # Only transformers' own can be here, which record the probabilities.
        hook(attention, (), (None, probabilities))
    attended = attended.reshape(*x.shape[:-1], -1)
    del found, q, k, v, probabilities

    if (x := fused_output(attended, output, after_attention, residual)) is None:
        note_unfused_call(layer, residual)
        x = residual + _after(norms[1], children["o_proj"](attended))
    del attended, residual
    if hasattr(type(mlp), "fusable_layers"):
        found = is_unhooked(mlp) and mlp.fusable_layers()
        if found and (y := fused_mlp_half(x, second, with_later_adapters(found[0]), found[1], last)) is not None:
            return y
        note_unfused_call(layer, x)
    return x + _after(norms[3], mlp(norms[2](x)))


def _after(norm: Any, x: Tensor) -> Tensor:
    return x if norm is None else norm(x)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _projections_bypass_reason(layer: Any, x: Tensor) -> str:
    for name, part in layer.named_modules():
        if name.endswith("_proj") and not (isinstance(part, Linear) or is_lora_layer(part)):
            return f"{name} has been wrapped or replaced"
        if name.endswith(("_proj", "mlp")) and (reason := bypass_reason(part)):
            return f"{name} {reason}"
        if is_lora_layer(part) and (reason := call_unsupported_reason(part, x)):
            return f"{name} has been wrapped in an adapter, and {reason}"
    if has_global_hooks():
        return "a global module hook is set"
    return "its layers' recipes differ, or the kernels do not take its input or its MLP as they now are"


def _active_fp8_recipe(layer: Any) -> Recipe | None:
    linear = next((part for part in layer.modules() if isinstance(part, Linear)), None)
    return recipe if linear is not None and has_fp8(recipe := active_recipe(linear.recipe, linear)) else None


def note_bypass(layer: Any, reason: str) -> None:
    """Say once that the layer is not running as the report said, if it runs in FP8 at all."""
    if not torch.compiler.is_compiling() and _active_fp8_recipe(layer) is not None:
        _warn_once(
            f"A fused {type(layer).__name__} is running module by module, which is slower, since {reason}. To keep it "
            "so without this warning, pass fuse=() where you convert, freeze or load the model."
        )


def note_unfused_call(layer: Any, x: Tensor) -> None:
    """The same where a half has not taken `x`."""
    if not torch.compiler.is_compiling() and (recipe := _active_fp8_recipe(layer)) is not None:
        note_bypass(layer, _projections_bypass_reason(layer, x) if fuses_activation(recipe) else UNSUITED_RECIPE)
