"""Registers launchers as `torch.ops.quantlib.*`, so that compilers and dispatch modes see them as single ops."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("quantlib", "FRAGMENT")


def define_op(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Define an op without a derivative. `run` must not record autograd history itself.

    `torch.library.custom_op` would add two Python frames of autograd and aliasing checks to every launch.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"quantlib::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.quantlib, name).default
