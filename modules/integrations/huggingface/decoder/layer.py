"""Which decoder layers are fused, and the class that runs one fused wherever that would pass over nothing."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from quantlib._compat.transformers import is_capturing_hook
from quantlib.modules.block import fused_projection, runs_halves
from quantlib.modules.core.naming import name_layer
from quantlib.modules.integrations.huggingface.classes import FusedBlock
from quantlib.modules.integrations.huggingface.decoder.check import pattern_of
from quantlib.modules.integrations.huggingface.decoder.halves import (
    DROPOUTS,
    norms_of,
    note_bypass,
    note_unfused_call,
    run_halves,
)
from quantlib.modules.patching.hooks import bypass_reason, is_unhooked
from quantlib.modules.patching.swap import derived_class, has_child, original_class_of

# In each, the layer and its attention have the code of Llama, Mistral, Qwen2, Qwen3, Gemma 2, Gemma 3 or Phi-3.
_FAMILIES = (
    "Arcee AriaText Csm Cwm Dots1 EuroBert Gemma Gemma2 Gemma3 Llama Mellum Ministral Mistral Mixtral "
    "Phi3 Phi4Multimodal Qwen2 Qwen2Moe Qwen3 Qwen3Moe SolarOpen"
)
_CLASS_NAMES = {f"{family}DecoderLayer" for family in _FAMILIES.split()}
_CHILDREN = "input_layernorm", "self_attn", "post_attention_layernorm", "mlp"


def is_decoder_layer(module: nn.Module) -> bool:
    kind = original_class_of(module)
    known = kind.__name__ in _CLASS_NAMES and kind.__module__.startswith("transformers.models.")
    return known and all(has_child(module, name) for name in _CHILDREN)


def parts_bypass_reason(layer: Any, norms: Sequence[Any] = ()) -> str | None:
    """What the fused halves would pass over in the attention, the norms and the dropouts."""
    for norm in norms or norms_of(layer):
        if norm is not None and not is_unhooked(norm):
            return f"a norm {bypass_reason(norm) or 'is watched by a global hook'}"
    for name in DROPOUTS:
        part = layer._modules.get(name)
        if part is not None and (type(part) is not nn.Dropout or (part.p and part.training) or not is_unhooked(part)):
            return f"its {name} is in use"
    attention = layer._modules["self_attn"]
    if not is_unhooked(attention):  # transformers leaves its own hooks in place, once it has recorded any outputs.
        capturing = sum([is_capturing_hook(hook) for hook in attention._forward_hooks.values()])
        if reason := bypass_reason(attention, capturing):
            return f"self_attn {reason}"
    return None


def _try_fused(layer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    pattern = pattern_of(layer, norms := norms_of(layer))
    if isinstance(pattern, str) or (reason := parts_bypass_reason(layer, norms)):
        note_bypass(layer, pattern if isinstance(pattern, str) else str(reason))
        return None
    given = dict(zip(pattern.arguments, args, strict=False), **kwargs)
    complete = isinstance(given.get("hidden_states"), Tensor) and given.get("position_embeddings") is not None
    renamed = pattern.cache == "cache" and "past_key_values" in given
    if not complete or renamed or len(given) < len(args) + len(kwargs):  # The layer's own forward warns or raises.
        return None
    try:
        y = run_halves(layer, pattern, norms, given, fused_projection)
    except Exception as error:
        name_layer(error, layer)
        raise
    if y is None and given["hidden_states"].numel() > 0:
        note_unfused_call(layer, given["hidden_states"])
    return y


@functools.cache
def fused_class(original: Any) -> Any:
    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Accelerate may keep this function after `revert`.
        fused = isinstance(self, FusedBlock) and runs_halves(args[0] if args else kwargs.get("hidden_states"))
        y = _try_fused(self, args, kwargs) if fused else None
        return original.forward(self, *args, **kwargs) if y is None else y

    return derived_class(original, FusedBlock, forward, fused_class)
