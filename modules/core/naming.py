"""Names the user's layer in an error that was raised below it."""

import re
import weakref
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from quantlib._compat.autograd import are_transforms_active
from quantlib.errors import UnsupportedError

# What the code that several layers share calls itself.
_SHARED_SUBJECT = re.compile(r"(linear|GroupedLinear|GatedMLP|experts|fused block): ")
IN_HIGH_PRECISION = "Call it under quantlib.fp8_recipe(enabled=False)"
WITHOUT_LOSS_KERNELS = "Use F.cross_entropy, or convert the model with fuse=()"

# Beside the modules, since a copy of one may lie elsewhere in its model.
_names: "weakref.WeakKeyDictionary[nn.Module, str]" = weakref.WeakKeyDictionary()


def record_names(names: Mapping[nn.Module, Sequence[str]]) -> None:
    """Keep each module's name, unless it has one in a larger model."""
    for module, (name, *_) in names.items():
        if name and not _names.get(module, "").endswith(f".{name}"):
            _names[module] = name


def describe_layer(layer: nn.Module) -> str:
    """Its class, with its name in the model that was converted, or else with the shape of its first matrix."""
    kind = type(layer).__name__
    if layer in _names:
        return f'{kind} "{_names[layer]}"'
    shape = next((parameter.shape for parameter in layer.parameters() if parameter.ndim > 1), None)
    return kind if shape is None else f"{kind} of shape {tuple(shape)}"


def named_layers() -> list[nn.Module]:
    return list(_names)


def _is_transform_error(error: Exception) -> bool:
    """Whether it is PyTorch's request for a `setup_context` or a `jvp`, which the user cannot meet."""
    transforming = not torch.compiler.is_compiling() and are_transforms_active()
    return transforming and isinstance(error, RuntimeError) and "autograd.Function" in str(error)


def refuse_transforms(error: Exception, subject: str, fix: str) -> None:
    """Raise our own error in place of that one."""
    if _is_transform_error(error):
        refusal = UnsupportedError(
            f"{subject}: torch.func transforms and forward-mode AD do not work through its kernels. {fix}."
        )
        vars(refusal)["names_layer"] = True
        raise refusal from None


def name_layer(error: Exception, layer: nn.Module, transform_fix: str | None = None) -> None:
    """Make one of our errors start with this layer, unless it names one inside it. The caller raises it again."""
    if torch.compiler.is_compiling() or "names_layer" in vars(error):
        return
    if _is_transform_error(error):
        frozen = any(hasattr(part, "frozen_names") for part in layer.modules())
        fix = transform_fix or ("Call quantlib.revert(model) first" if frozen else IN_HIGH_PRECISION)
        refuse_transforms(error, describe_layer(layer), fix)
    shared = _SHARED_SUBJECT.match(message := str(error))
    if shared or isinstance(error, UnsupportedError):
        error.args = (f"{describe_layer(layer)}: {message[shared.end() if shared else 0 :]}",)
        vars(error)["names_layer"] = True
