"""A GEMM's operands, each quantized or in high precision, and `a @ b.T` of either kind."""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.formats import HIGH_PRECISION_DTYPES
from quantlib.matmul.epilogues import NO_EPILOGUE, EpilogueArgs
from quantlib.matmul.op import run_gemm
from quantlib.quantize.quantizer import Quantizer, quantize_orientations, quantizer_named
from quantlib.quantize.weight_cache import LazyQuantizedWeight
from quantlib.recipes.recipe import GemmQuantizers
from quantlib.tensor import QuantizedTensor, buffers_of, from_buffers

Operand = Tensor | QuantizedTensor | LazyQuantizedWeight
# How a GEMM takes an operand: quantized, in a high-precision dtype, or not at all.
OperandSpec = Quantizer | torch.dtype | None
# An operand as two entries for `save_for_backward`.
Saved = tuple[Tensor | None, Tensor | None]

_DTYPE_NAMES = {dtype: str(dtype) for dtype in HIGH_PRECISION_DTYPES}
_NAMED: dict[str, OperandSpec] = {"": None, **{name: dtype for dtype, name in _DTYPE_NAMES.items()}}


def operand_specs(pair: GemmQuantizers, dtype: torch.dtype, needed: bool = True) -> tuple[OperandSpec, OperandSpec]:
    """The specs of a GEMM's two operands, where `dtype` is the layer's high precision."""
    if not needed:
        return None, None
    return (dtype, dtype) if pair is None else pair


def spec_name(spec: OperandSpec) -> str:
    """What an op takes for it."""
    return "" if spec is None else spec._scheme if isinstance(spec, Quantizer) else _DTYPE_NAMES[spec]


def spec_named(name: str) -> OperandSpec:
    return _NAMED[name] if name in _NAMED else quantizer_named(name)


def as_quantizer(spec: OperandSpec) -> Quantizer | None:
    return spec if isinstance(spec, Quantizer) else None


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`. Compiled by torch 2.11, a Function that returns a `.to` that did nothing gets a zero gradient."""
    return x if x.dtype == dtype else x.to(dtype)


def make_operands(x: Tensor, rowwise: OperandSpec, columnwise: OperandSpec) -> tuple[Operand | None, Operand | None]:
    """`x` and `x.T` as specified, with at most one quantizing pass and one cast."""
    quantizer, quantizer_t = as_quantizer(rowwise), as_quantizer(columnwise)
    first: Operand | None = None
    second: Operand | None = None
    if quantizer is not None or quantizer_t is not None:
        quantized = quantize_orientations(x, quantizer, quantizer_t)
        first = None if quantizer is None else quantized[0]
        second = None if quantizer_t is None else quantized[-1]
    if isinstance(rowwise, torch.dtype):
        first = x = x.to(rowwise)
    if isinstance(columnwise, torch.dtype):
        second = x.to(columnwise).t()
    return first, second


def matmul(a: Operand | None, b: Operand | None, dtype: torch.dtype, epilogue: EpilogueArgs = NO_EPILOGUE) -> Tensor:
    """`a @ b.T`, for two matrices that are both quantized or both not. The latter take only Bias and Accumulate."""
    into = epilogue.aux_out
    if isinstance(a, QuantizedTensor) and isinstance(b, (QuantizedTensor, LazyQuantizedWeight)):
        result = run_gemm(a, b, epilogue, dtype, None)
        return result if into is None else into
    assert isinstance(a, Tensor)
    assert isinstance(b, Tensor)
    # The operands are already cast; an autocast around `backward()` must not cast them again.
    with contextlib.nullcontext() if a.is_meta else torch.autocast(a.device.type, enabled=False):
        result = cast(F.linear(a, b, epilogue.bias), dtype)
    return result if into is None else into.add_(result)


def to_saved(operand: Operand | None) -> Saved:
    assert not isinstance(operand, LazyQuantizedWeight)
    return buffers_of(operand) if isinstance(operand, QuantizedTensor) else (operand, None)


def from_saved(data: Tensor | None, scale: Tensor | None, shape: tuple[int, int], spec: OperandSpec) -> Operand | None:
    if isinstance(spec, Quantizer) and data is not None and scale is not None:
        return from_buffers(data, scale, shape, spec.block, spec._shared)
    return data
