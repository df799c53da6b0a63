"""Work that a GEMM does on its fp32 result before storing it. Extra results go into the caller's tensors."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.formats import check_high_precision


@dataclass(frozen=True, eq=False)
class Bias:
    """An epilogue for `gemm` that computes `a @ b.T + bias`.

    Args:
        bias: The bias, (N,).
    """

    bias: Tensor


@dataclass(frozen=True, eq=False)
class Gelu:
    """An epilogue for `gemm` that computes `gelu(a @ b.T + bias)`.

    Args:
        bias: The bias, (N,), or None.
        pre_activation: A tensor of the result's shape, (..., N), to which the argument of `gelu` is written, or None.
        approximate: "none" or "tanh", as for `F.gelu`. With any other, `gemm` raises `ValueError`.
    """

    bias: Tensor | None = None
    pre_activation: Tensor | None = None
    _: KW_ONLY
    approximate: str = "none"


@dataclass(frozen=True, eq=False)
class DGelu:
    """An epilogue for `gemm` that computes `(a @ b.T) * gelu'(pre_activation)`, which is the backward of `Gelu`.

    Args:
        pre_activation: The argument of the forward's `gelu`, of the result's shape, (..., N).
        bias_grad: A tensor, (N,), to which the result's column sums are written, or None.
        approximate: "none" or "tanh", as for `F.gelu`. With any other, `gemm` raises `ValueError`.
    """

    pre_activation: Tensor
    bias_grad: Tensor | None = None
    _: KW_ONLY
    approximate: str = "none"


@dataclass(frozen=True, eq=False)
class BiasGrad:
    """An epilogue for `gemm` that leaves the result as it is, and also sums the dequantized `a` over K.

    In the GEMM for a weight's gradient, that sum is the gradient of the bias.

    Args:
        out: The tensor to which the sums are written, of shape `a.shape[:-1]`.
    """

    out: Tensor


@dataclass(frozen=True, eq=False)
class Accumulate:
    """An epilogue for `gemm` that computes `out += a @ b.T`, adding in float32.

    Args:
        out: The tensor to add to, of the result's shape, (..., N). `gemm` returns it.
    """

    out: Tensor


Epilogue = Bias | Gelu | DGelu | BiasGrad | Accumulate


class EpilogueArgs(NamedTuple):
    """Any epilogue, in the flat form that ops and backends take."""

    kind: str | None = None  # the epilogue's class name
    approximate: str = "none"
    bias: Tensor | None = None
    aux_in: Tensor | None = None  # DGelu's pre-activation, the factors of `low_rank`, `add_outer`'s rows, or a residual
    aux_out: Tensor | None = None  # the caller's tensor that takes a result
    residual: Tensor | None = None  # what LowRank adds besides

    @property
    def variant(self) -> tuple[torch.dtype | None, torch.dtype | None]:
        """What a kernel is compiled for, beyond what the `Problem` says."""
        aux_in, aux_out = self.aux_in, self.aux_out if self.residual is None else self.residual
        return None if aux_in is None else aux_in.dtype, None if aux_out is None else aux_out.dtype


NO_EPILOGUE = EpilogueArgs()
RANK_MULTIPLE = 16


def bias_epilogue(bias: Tensor | None) -> EpilogueArgs:
    return NO_EPILOGUE if bias is None else EpilogueArgs("Bias", bias=bias)


def low_rank(left: Tensor, right: Tensor, bias: Tensor | None = None) -> EpilogueArgs:
    """Adds `left @ right.T` and `bias`, for 16-bit factors (M, rank) and (N, rank). It is not public."""
    factors = torch.cat([left, right])
    if padding := -factors.shape[1] % RANK_MULTIPLE:
        factors = F.pad(factors, (0, padding))
    return EpilogueArgs("LowRank", bias=bias, aux_in=factors)


def add_residual(residual: Tensor, bias: Tensor | None = None) -> EpilogueArgs:
    """Adds `bias` and a matrix of the result's shape, which stays as it is. It is not public."""
    return EpilogueArgs("Residual", bias=bias, aux_in=residual)


def add_outer(rows: Tensor, columns: Tensor, total: Tensor | None = None) -> EpilogueArgs:
    """Adds the outer product of two float32 vectors, and accumulates into any `total`. It is not public."""
    return EpilogueArgs("Outer" if total is None else "Accumulate", bias=columns, aux_in=rows, aux_out=total)


def flatten_epilogue(epilogue: Epilogue | None, shape: tuple[int, ...], device: torch.device) -> EpilogueArgs:
    """Check `epilogue` against a result of this shape on this device."""
    if epilogue is None:
        return NO_EPILOGUE

    def checked(name: str, expected: tuple[int, ...], optional: bool = False, written: bool = False) -> Tensor | None:
        tensor = getattr(epilogue, name)
        if tensor is not None or not optional:
            _check_tensor(f"{type(epilogue).__name__}.{name}", tensor, expected, device, written)
        return tensor if tensor is None or written else tensor.detach()

    if isinstance(epilogue, Bias):
        return EpilogueArgs("Bias", bias=checked("bias", shape[-1:]))
    if isinstance(epilogue, BiasGrad):
        return EpilogueArgs("BiasGrad", aux_out=checked("out", shape[:-1], written=True))
    if isinstance(epilogue, Accumulate):
        return EpilogueArgs("Accumulate", aux_out=checked("out", shape, written=True))
    if not isinstance(epilogue, (Gelu, DGelu)):
        raise TypeError(
            f"gemm: epilogue is a {type(epilogue).__name__}. Pass one Bias, Gelu, DGelu, BiasGrad or Accumulate."
        )
    if epilogue.approximate not in ("none", "tanh"):
        raise ValueError(f'gemm: approximate is {epilogue.approximate!r}. Use "none" or "tanh".')
    if isinstance(epilogue, Gelu):
        aux_out = checked("pre_activation", shape, optional=True, written=True)
        return EpilogueArgs(
            "Gelu", epilogue.approximate, bias=checked("bias", shape[-1:], optional=True), aux_out=aux_out
        )
    aux_out = checked("bias_grad", shape[-1:], optional=True, written=True)
    return EpilogueArgs("DGelu", epilogue.approximate, aux_in=checked("pre_activation", shape), aux_out=aux_out)


def _check_tensor(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device, written: bool) -> None:
    check_high_precision("gemm", name, tensor)
    if tensor.shape != shape:
        raise ValueError(f"gemm: {name} has shape {tuple(tensor.shape)}, but this GEMM needs {tuple(shape)}.")
    if tensor.device != device:
        raise ValueError(f"gemm: {name} is on {tensor.device} and the operands are on {device}. Move it there.")
    if written and not tensor.is_contiguous():
        raise ValueError(f"gemm: {name} is written to, so it must be contiguous. Pass a contiguous tensor.")
    if written and tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"gemm: {name} requires grad, but autograd cannot follow a write to it. Pass its .detach().")
