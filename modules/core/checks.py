"""Checks the arguments that several layers share."""

import functools
import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from quantlib import custom_ops
from quantlib.errors import UnsupportedError
from quantlib.formats import FP8_DTYPES, check_high_precision
from quantlib.ops.cross_entropy.labels import Options

_LABEL_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32)
_MOST_CLASSES = 2**30


def _number(caller: str, name: str, value: object, largest: float) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{caller}: {name} is {value!r}. Pass a float.")
    if not 0 <= value <= largest or value == math.inf:
        rule = "finite and not negative" if largest == math.inf else f"from 0 to {largest}"
        raise ValueError(f"{caller}: {name} is {value}, but must be {rule}.")
    return float(value)


def check_positive(caller: str, name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{caller}: {name} is {value!r}. Pass a float.")
    if not 0 < value < math.inf:
        raise ValueError(f"{caller}: {name} is {value}, but must be positive and finite. Pass 1.0 for no effect.")


def checked_options(
    caller: str, ignore_index: int, reduction: str, label_smoothing: float, softcap: float | None, z_loss: float
) -> Options:
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, int):
        raise TypeError(f"{caller}: ignore_index is {ignore_index!r}. Pass an int.")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'{caller}: reduction is {reduction!r}. Use "mean", "sum" or "none".')
    cap = 0.0 if softcap is None else _number(caller, "softcap", softcap, math.inf)
    if softcap is not None and cap == 0:
        raise ValueError(f"{caller}: softcap is 0, but must be positive. Pass None for no softcap.")
    smoothing = _number(caller, "label_smoothing", label_smoothing, 1)
    return Options(ignore_index, reduction == "mean", smoothing, cap, _number(caller, "z_loss", z_loss, math.inf))


def checked_labels(caller: str, target: Tensor, name: str, rows: Tensor) -> Tensor:
    """`target` as int64, if it has one label for each of the `rows`."""
    if not isinstance(target, Tensor) or target.dtype not in _LABEL_DTYPES:
        found = target.dtype if isinstance(target, Tensor) else f"a {type(target).__name__}"
        raise TypeError(
            f"{caller}: target is {found}, but must be a tensor of integer class indices. "
            "For class probabilities, use F.cross_entropy."
        )
    if target.shape != rows.shape[:-1]:
        raise ValueError(
            f"{caller}: target has shape {tuple(target.shape)}, but {name} {tuple(rows.shape)} needs "
            f"{tuple(rows.shape[:-1])}: a label for each position before the last axis."
        )
    if target.device != rows.device:
        raise ValueError(f"{caller}: target is on {target.device} and {name} on {rows.device}. Move one of them.")
    return target.long()


def check_classes(caller: str, classes: int, class_weight: Tensor | None, device: torch.device | None) -> None:
    if not 0 < classes <= _MOST_CLASSES:
        raise ValueError(f"{caller}: there are {classes} classes, but there must be from 1 to {_MOST_CLASSES:,}.")
    if class_weight is None:
        return
    if not isinstance(class_weight, Tensor) or not class_weight.is_floating_point():
        found = class_weight.dtype if isinstance(class_weight, Tensor) else f"a {type(class_weight).__name__}"
        raise TypeError(f"{caller}: class_weight is {found}. Pass a floating-point tensor.")
    if class_weight.shape != (classes,):
        raise ValueError(f"{caller}: class_weight has shape {tuple(class_weight.shape)}, but needs ({classes},).")
    if device is not None and class_weight.device != device:
        raise ValueError(f"{caller}: class_weight is on {class_weight.device}, not on {device}. Move it there.")
    if class_weight.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(f"{caller}: class_weight requires grad, but gets none. Pass its .detach().")


def refuse_loss_double_backward(caller: str) -> None:
    custom_ops.refuse_double_backward(caller, "through its kernels. Use F.cross_entropy")


def check_model(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{caller}: model is a {type(model).__name__}. Pass a torch.nn.Module, such as a pipeline's transformer. "
            "For a Trainer there is quantlib.convert_trainer."
        )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Autocast's dtype on the device of `x`, or None outside it."""
    enabled = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if enabled else None


def common_dtype(caller: str, x: Tensor, weight: Tensor, bias: Tensor | None, frozen: bool = False) -> torch.dtype:
    """Check the dtypes and devices by `F.linear`'s rules, and give the output's dtype. A `frozen` weight suits any."""
    check_high_precision(caller, "the input", x)
    device, autocast = x.device, autocast_dtype(x)
    for name, tensor in (("weight", weight),) if bias is None else (("weight", weight), ("bias", bias)):
        high_precision = not frozen or name == "bias"
        if high_precision:
            check_high_precision(caller, name, tensor)
        if tensor.device != device:
            raise ValueError(f"{caller}: the input is on {device} and {name} on {tensor.device}. Move one of them.")
        if high_precision and tensor.dtype != x.dtype and autocast is None:
            raise TypeError(
                f"{caller}: the input is {x.dtype} and {name} is {tensor.dtype}. Cast one of them, or use autocast."
            )
    return x.dtype if autocast is None else autocast


def check_linear_shapes(caller: str, x_shape: tuple[int, ...], weight: Tensor, bias: Tensor | None) -> None:
    if weight.ndim != 2 or len(x_shape) == 0 or x_shape[-1] != weight.shape[1]:
        raise ValueError(
            f"{caller}: the input must be (..., in) and weight (out, in), "
            f"not {tuple(x_shape)} and {tuple(weight.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"{caller}: bias has shape {tuple(bias.shape)}, but weight needs ({weight.shape[0]},).")


def checked_dtype(caller: str, x: Tensor, weight: Tensor, bias: Tensor | None, frozen: bool = False) -> torch.dtype:
    """`common_dtype`, after the shapes are checked too."""
    dtype = common_dtype(caller, x, weight, bias, frozen)
    check_linear_shapes(caller, x.shape, weight, bias)
    return dtype


def refuse_fp8_weight(state_dict: Any, prefix: str, name: str = "weight") -> None:
    """Refuse to load an FP8 weight, which PyTorch would cast, and with `strict=False` without its scales."""
    if getattr(state_dict.get(prefix + name), "dtype", None) in FP8_DTYPES:
        raise TypeError(
            f"load_state_dict: {prefix}{name} is FP8, and means nothing without its scales. Call quantlib.freeze on "
            "the model first, with the `skip` that the saved model had, or load a folder with quantlib.load_fp8."
        )


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)
