"""Lets an attention module's query, key and value projections share their input.

The module's own forward runs on the module itself, inside a scope in which its projections notice that they are handed
the same tensor. So the result is right whichever of them it calls, in whatever order and on whatever inputs.
"""

import functools
from typing import Any, ClassVar

import torch
from torch import nn

from quantlib._compat.transformers import is_transformers_own
from quantlib.modules.conversion.converters import Change, Converter, Skipped, projections_unsupported_reason
from quantlib.modules.core.shared_input import SharedInput
from quantlib.modules.patching.swap import derived_class, has_child

_NAMINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("query_proj", "key_proj", "value_proj"),
    ("wq", "wk", "wv"),
    ("w_q", "w_k", "w_v"),
    ("to_q", "to_k", "to_v"),
    ("linear_q", "linear_k", "linear_v"),
    ("q_lin", "k_lin", "v_lin"),
    ("q", "k", "v"),
)
_PACKED = ("qkv_proj", "qkv", "wqkv", "Wqkv", "to_qkv", "c_attn", "query_key_value", "W_pack")

_UNVERIFIED = 'its forward is unknown; name "qkv" in `fuse` if it changes its input only through PyTorch'


def projections_of(module: nn.Module) -> tuple[str, ...]:
    """The names of its projections; or none, if it has fewer than two."""
    found = (tuple(name for name in naming if has_child(module, name)) for naming in _NAMINGS)
    return next((names for names in found if len(names) > 1), ())


@functools.cache
def fused_class(original: Any, names: tuple[str, ...]) -> Any:
    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Accelerate may keep this function after `revert`.
        if torch.compiler.is_compiling() or not isinstance(self, FusedAttention):
            return original.forward(self, *args, **kwargs)
        return SharedInput([self._modules.get(name) for name in names]).run(original.forward, (self, *args), kwargs)

    return derived_class(original, FusedAttention, forward, fused_class, names)


class FusedAttention(nn.Module):
    """Marks an attention module whose class has been swapped for one whose projections share their input."""

    original_class: type[nn.Module]


class QKVConverter(Converter):
    kind, none_found = "qkv", "no module has projections with names such as q_proj, k_proj and v_proj"
    markers: ClassVar = {FusedAttention: ()}

    def plan(self, module: Any) -> Change | Skipped | None:
        new, names = not isinstance(module, FusedAttention), projections_of(module)
        if module in self.context.in_blocks:
            return Change()  # Its block shares the input already.
        if not names:
            return self.packed(next((name for name in _PACKED if has_child(module, name)), None))
        if new and not self.wanted:
            return None
        layers = {name: getattr(module, name) for name in names}
        if reason := projections_unsupported_reason(self.context, module, layers, new):
            return Skipped(reason, names)
        # The scope cannot see a write that bypasses PyTorch, as by an extension's kernel. transformers makes none.
        if new and self.context.automatic and not is_transformers_own(type(module).forward):
            return Skipped(_UNVERIFIED, names)
        new_class = fused_class(module.__class__, names) if new else None
        return Change(new_class, note="fused: quantizes a shared input once", names=names)
