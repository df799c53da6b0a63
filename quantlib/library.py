"""Registers launchers as `torch.ops.quantlib.*`, so that compilers and dispatch modes see them as single ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_LIBRARY = torch.library.Library("quantlib", "FRAGMENT")
_PLAIN_TYPES = (Tensor, nn.Parameter)


def define_op(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Define an op without a derivative. `run` must not record autograd history itself."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"quantlib::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.quantlib, name).default


def needs_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether anything would see an op on these tensors. If not, the caller saves a fifth of a launch by skipping it."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN_TYPES or tensor.is_meta or tensor.is_neg()):
            return True
    return False
