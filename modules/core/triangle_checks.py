"""Checks of the triangle update's arguments."""

import enum
import os

import torch
from torch import Tensor

from quantlib._compat.autograd import are_transforms_active
from quantlib.errors import UnsupportedError
from quantlib.formats import HIGH_PRECISION_DTYPES, check_high_precision
from quantlib.ops.triangle.layout import Weights
from quantlib.ops.triangle.op import BACKENDS

CALLER = "triangle_multiplicative_update"
BACKEND_VARIABLE = "QUANTLIB_TRIANGLE_BACKEND"

_BACKENDS = (*BACKENDS, "reference")
_MATRICES = ("p_in_weight", "g_in_weight", "p_out_weight", "g_out_weight")


def is_outgoing(caller: str, direction: object) -> bool:
    if isinstance(direction, Tensor):
        raise ValueError(f"{caller}: direction is a Tensor. If that is the mask, pass it as mask=.")
    if not isinstance(direction, str) or direction not in ("outgoing", "incoming"):
        raise ValueError(f'{caller}: direction is {direction!r}. Use "outgoing" or "incoming".')
    return direction == "outgoing"


def checked_eps(caller: str, eps: object) -> float:
    if isinstance(eps, bool) or not isinstance(eps, (int, float)):
        raise TypeError(f"{caller}: eps is {eps!r}. Pass a float.")
    if not 1e-30 <= eps <= 1e30:  # A padded or fully masked pair has no variance.
        raise ValueError(f"{caller}: eps is {eps}, but must be from 1e-30 to 1e30. The usual value is 1e-5.")
    return float(eps)


def check_backend(caller: str, backend: object) -> None:
    if backend is not None and backend not in _BACKENDS:
        raise ValueError(f"{caller}: there is no backend {backend!r}. Use one of {list(_BACKENDS)}, or leave it unset.")


def chosen_backend(backend: str | None, x: object) -> str | None:
    """The backend's name. The environment overrides the argument, but nothing overrides the reference."""
    check_backend(CALLER, backend)
    forced = os.environ.get(BACKEND_VARIABLE, "").strip().lower() or None
    check_backend(BACKEND_VARIABLE, forced)
    if backend == "reference":
        return backend
    return forced or backend or ("reference" if isinstance(x, Tensor) and x.device.type == "cpu" else None)


def rounds_to_bfloat16(precision: object) -> bool:
    """Whether `precision` asks for bfloat16. cuEquivariance's values are strings, or members of its own enum."""
    name = precision.name if isinstance(precision, enum.Enum) else precision
    if name is None or (isinstance(name, str) and name.lower() in ("none", "default", "bfloat16")):
        return name is not None and name.lower() == "bfloat16"
    raise UnsupportedError(
        f'{CALLER}: precision {precision!r} is not supported. Pass None, or "bfloat16". With None, float32 inputs '
        "keep float32's accuracy unless torch.set_float32_matmul_precision allows TF32."
    )


def _check_tensor(name: str, tensor: Tensor, backend: str | None) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype != torch.float64:
        check_high_precision(CALLER, name, tensor)
    elif backend != "reference":
        raise TypeError(
            f'{CALLER}: {name} is float64. Cast it to one of {HIGH_PRECISION_DTYPES}, or use backend="reference".'
        )


def check_input(x: Tensor, backend: str | None) -> None:
    _check_tensor("x", x, backend)
    if x.ndim < 3 or x.shape[-3] != x.shape[-2]:
        raise ValueError(f"{CALLER}: x has shape {tuple(x.shape)}, but must be square: (..., N, N, dim).")


def check_weights(weights: Weights, x: Tensor, backend: str | None) -> None:
    for name, weight in zip(weights._fields, weights, strict=True):
        if weight is None and name in _MATRICES:
            raise ValueError(
                f"{CALLER}: {name} is missing, and is never drawn at random. Pass all of {', '.join(_MATRICES)}, or "
                "use quantlib.TriangleMultiplicativeUpdate, which owns its weights."
            )
        if weight is not None:
            _check_tensor(name, weight, backend)
            _check_device(name, weight, x)
    dim, p_in = x.shape[-1], weights.p_in_weight
    if p_in.ndim == 2 and p_in.shape[1] != dim and weights.g_out_weight.shape == (p_in.shape[1],) * 2:
        raise ValueError(
            f"{CALLER}: x has shape {tuple(x.shape)}, but the weights need a last axis of {p_in.shape[1]}."
        )
    if p_in.ndim != 2 or p_in.shape[0] % 2 or p_in.shape[1] != dim or p_in.numel() == 0:
        raise ValueError(
            f"{CALLER}: p_in_weight has shape {tuple(p_in.shape)}, but x {tuple(x.shape)} needs (2 * hidden, {dim}), "
            "and neither width may be 0."
        )
    hidden = p_in.shape[0] // 2
    inner, outer = [(2 * hidden, dim), (2 * hidden,)], [(dim, hidden), (dim,), (dim, dim), (dim,)]
    shapes = [(dim,), (dim,), *inner, *inner, (hidden,), (hidden,), *outer]
    for name, weight, shape in zip(weights._fields, weights, shapes, strict=True):
        if weight is not None and weight.shape != shape:
            raise ValueError(
                f"{CALLER}: {name} has shape {tuple(weight.shape)}, but dim {dim} and hidden {hidden} need {shape}."
            )


def _check_device(name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.device != x.device:
        raise ValueError(f"{CALLER}: x is on {x.device} and {name} on {tensor.device}. Move one of them.")


def check_mask(mask: Tensor, x: Tensor, differentiable: bool) -> None:
    """Only a mask's batch axes broadcast."""
    if not isinstance(mask, Tensor) or mask.is_complex():
        found = mask.dtype if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise TypeError(f"{CALLER}: mask is {found}. Pass a tensor of bools or real numbers, or None.")
    _check_device("mask", mask, x)
    shape = x.shape[:-1]
    while mask.ndim > len(shape) and mask.shape[0] == 1:
        mask = mask[0]
    batch_axes = zip(mask.shape[:-2][::-1], shape[:-2][::-1], strict=False)
    if mask.ndim > len(shape) or mask.shape[-2:] != shape[-2:] or any(m != 1 and m != size for m, size in batch_axes):
        raise ValueError(
            f"{CALLER}: mask has shape {tuple(mask.shape)}, but x {tuple(x.shape)} needs {tuple(shape)}. "
            "To make one from a mask of tokens, use mask[..., :, None] * mask[..., None, :]."
        )
    if mask.requires_grad and torch.is_grad_enabled() and not differentiable:
        raise UnsupportedError(
            f'{CALLER}: mask requires grad. Pass its .detach(), or use backend="reference" outside FP8.'
        )


def refuse_transforms() -> None:
    """Refuse forward-mode AD and `torch.func`: the kernels would drop a tangent, and cannot read their tensors."""
    if not torch.compiler.is_compiling() and are_transforms_active():
        raise UnsupportedError(
            f'{CALLER}: forward-mode AD and torch.func do not work through its kernels. Use backend="reference".'
        )
