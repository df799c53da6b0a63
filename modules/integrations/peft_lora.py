"""PEFT's LoRA layers on frozen weights. Nothing here imports PEFT."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantlib._compat.peft import has_pefts_forward, lora_linear_class
from quantlib.modules.core.checks import autocast_dtype
from quantlib.modules.core.naming import name_layer
from quantlib.modules.core.weights import Weight
from quantlib.modules.frozen.layers import Frozen, FrozenLinear
from quantlib.modules.linear import dense_linear, with_scaled_adapter
from quantlib.modules.patching.hooks import has_patched_forward, is_unhooked
from quantlib.modules.patching.swap import derived_class
from quantlib.quantize.stored import has_row_scales
from quantlib.recipes.recipe import Recipe

_NOT_FROZEN = "base_layer is not frozen, so call quantlib.freeze first"


def is_lora_layer(module: nn.Module) -> bool:
    return isinstance(module, lora_linear_class())


def _active(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer._modules["lora_A"]._modules]


def _parts(layer: Any, name: str) -> tuple[Any, Any, Any]:
    """An adapter's two layers and its dropout. `nn.Module` finds an attribute only after a failed lookup."""
    own = layer._modules
    return own["lora_A"]._modules[name], own["lora_B"]._modules[name], own["lora_dropout"]._modules[name]


def _adapter_unsupported_reason(layer: Any, name: str) -> str | None:
    lora_a, lora_b, dropout = _parts(layer, name)
    if name in layer.lora_variant or getattr(lora_b, "bias", None) is not None:
        return "its adapter has a bias, or is a variant such as DoRA"
    if type(lora_a) is not nn.Linear or type(lora_b) is not nn.Linear or type(dropout) not in (nn.Dropout, nn.Identity):
        return "a part of its adapter has been converted, wrapped or sharded"
    return None


def _passing_unsupported_reason(layer: Any) -> str | None:
    """Why this call cannot be fused, which may change by the next one."""
    base, names = layer._modules["base_layer"], _active(layer)
    if not isinstance(base, Frozen):
        return _NOT_FROZEN
    if not has_pefts_forward():
        return "PEFT's forward has been patched"
    if len(names) != 1:
        return f"it has {len(names)} active adapters"
    lora_a, lora_b, dropout = _parts(layer, names[0])
    if not (is_unhooked(base) and is_unhooked(lora_a) and is_unhooked(lora_b) and is_unhooked(dropout)):
        return "a part of it has hooks or is sharded"
    return _adapter_unsupported_reason(layer, names[0])


def unsupported_reason(layer: Any) -> str | None:
    """Why no call could be fused, whichever adapter were active."""
    if not isinstance(layer, FusedLoRA) and (type(layer) is not lora_linear_class() or has_patched_forward(layer)):
        return "it is a subclass, or its forward has been replaced"
    if not isinstance(layer.base_layer, Frozen):
        return _NOT_FROZEN
    if has_row_scales(layer.base_layer.weight, layer.base_layer.weight_scale_inv):
        return "its weight has a scale for each row"
    reasons = [_adapter_unsupported_reason(layer, name) for name in layer.lora_A]
    return reasons[0] if reasons and all(reasons) else None


def note(layer: Any) -> str:
    """The report's note for a layer with no `unsupported_reason`."""
    if reason := _passing_unsupported_reason(layer):
        return f"fused with its adapter, but not while {reason}"
    needs_autocast = _factors(layer)[0].itemsize > 2 and layer.base_layer.weight.dtype != torch.bfloat16
    return "fused with its adapter" + (", under autocast only" if needs_autocast else "")


def _factors(layer: Any) -> tuple[Tensor, Tensor]:
    lora_a, lora_b, _ = _parts(layer, _active(layer)[0])
    return lora_a.weight, lora_b.weight


def _adapter_settings(layer: Any) -> tuple[float, float]:
    """The active adapter's dropout rate and scaling."""
    dropout, scaling = _parts(layer, name := _active(layer)[0])[2], layer.scaling[name]
    return dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0, scaling


def call_unsupported_reason(layer: Any, x: Tensor) -> str | None:
    """Why the active adapter cannot be fused for rows like `x`'s, whatever the recipe."""
    if reason := _passing_unsupported_reason(layer):
        return reason
    base, dtype = layer._modules["base_layer"], autocast_dtype(x)
    # PEFT's factors are float32, and only training has autocast. In float16 they would need a loss scale.
    suits = x.dtype == torch.bfloat16 or all(factor.dtype == x.dtype for factor in _factors(layer))
    if (dtype or x.dtype).itemsize != 2 or not (dtype is not None or suits):
        return "its adapter does not compute in 16 bits, as it would under autocast"
    return "its weight has a scale for each row" if has_row_scales(*base.fp8_buffers("weight")) else None


def _lora_weight(layer: Any, x: Tensor) -> tuple[Recipe, Weight] | None:
    """The recipe and the weight with its adapter's own factors; or None where PEFT's own forward must run."""
    if layer.disable_adapters or layer.merged or call_unsupported_reason(layer, x) is not None:
        return None
    base = layer._modules["base_layer"]
    recipe, (fp8_data, scale) = base.current_recipe(), base.fp8_buffers("weight")
    if recipe.forward is None or recipe.dgrad is None:
        return None
    return recipe, Weight(fp8_data, scale, base.bias, *_factors(layer))


def _fusable_weight(layer: Any, x: Tensor) -> tuple[Recipe | None, Weight] | None:
    """`Linear.fusable_weight` for a LoRA layer. The caller applies its `adapter_settings`, or calls the layer."""
    own = type(layer) is lora_linear_class() or type(layer).__base__ is layer.original_class
    if not own or not is_unhooked(layer) or layer.merged or not has_pefts_forward():
        return None
    if (layer.disable_adapters or not _active(layer)) and isinstance(layer.base_layer, FrozenLinear):
        # A model with its adapters disabled is its own reference, so it must take the same kernels.
        return None if _active(layer) and call_unsupported_reason(layer, x) else layer.base_layer.fusable_weight(x)
    return _lora_weight(layer, x)


class _LaterAdapter:
    """A layer of PEFT's own class, with the methods of a fused one."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def fusable_weight(self, x: Tensor) -> tuple[Recipe | None, Weight] | None:
        return _fusable_weight(self.layer, x)

    def adapter_settings(self) -> tuple[float, float]:
        return _adapter_settings(self.layer)


def with_later_adapters(layers: Iterable[Any]) -> list[Any]:
    """A block's projections, for `fusable_weights`. PEFT may have wrapped them since the block was fused."""
    kind = lora_linear_class()
    return [_LaterAdapter(layer) if type(layer) is kind else layer for layer in layers]


@functools.cache
def fused_class(original: Any) -> Any:
    @functools.wraps(original.forward)
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            found = None if args or kwargs or not isinstance(self, FusedLoRA) else _lora_weight(self, x)
            if found is None:
                return original.forward(self, x, *args, **kwargs)
            rate, scaling = _adapter_settings(self)
            return dense_linear(
                found[0], x, with_scaled_adapter(found[1], scaling, x), None, F.dropout(x, rate) if rate else None
            )
        except Exception as error:
            name_layer(error, self)
            raise

    fused = derived_class(original, FusedLoRA, forward, fused_class)
    fused.fusable_weight, fused.adapter_settings = _fusable_weight, _adapter_settings
    return fused


class FusedLoRA(nn.Module):
    """Marks a PEFT layer whose class has been swapped for one that adds its adapter inside the frozen layer's GEMMs."""

    original_class: type[nn.Module]
