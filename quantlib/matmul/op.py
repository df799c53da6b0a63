"""`torch.ops.quantlib.gemm` and its fused forms. The backend is chosen inside, so a compiled graph fits any size."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from quantlib.custom_ops import define_op, needs_dispatcher
from quantlib.formats import MX, ScalingFormat, format_named
from quantlib.launch import count_gemm
from quantlib.matmul.dispatch import BACKENDS, select
from quantlib.matmul.epilogues import EpilogueArgs, bias_epilogue
from quantlib.matmul.problem import NO_BOUNDS, DynamicBounds, describe
from quantlib.quantize.weight_cache import LazyQuantizedWeight, weight_buffers
from quantlib.target import target_of
from quantlib.tensor import QuantizedTensor, as_mx

OPERANDS = (
    "Tensor a, Tensor a_scale, int[] a_block, Tensor b, Tensor? b_scale, int[] b_block, str? b_scheme, "
    "SymInt m, SymInt n, SymInt k, ScalarType out_dtype, str? backend"
)


def dispatch_and_run(
    a: QuantizedTensor,
    b: QuantizedTensor,
    epilogue: EpilogueArgs,
    out_dtype: torch.dtype,
    requested: str | None,
    bounds: DynamicBounds = NO_BOUNDS,
    batch: int = 1,
) -> Tensor:
    """What the ops do, for them and for code that is itself inside an op. `bounds` is for a single GEMM."""
    problem, target = describe(a, b, epilogue, out_dtype, batch), target_of(a.device)
    backend = select(problem, a.device, requested)
    count_gemm(backend)
    return BACKENDS[backend].run(problem, a, b, epilogue, bounds, target)


def gemm_of_powers_of_two(
    a: QuantizedTensor,
    b: QuantizedTensor,
    epilogue: EpilogueArgs,
    out_dtype: torch.dtype,
    bounds: DynamicBounds = NO_BOUNDS,
    batch: int = 1,
) -> Tensor:
    """`dispatch_and_run`, for blockwise scales that are known to be such. On Blackwell it copies them into MXFP8's."""
    operands = (as_mx(a), as_mx(b)) if target_of(a.device).prefers_mx else (a, b)
    return dispatch_and_run(*operands, epilogue, out_dtype, None, bounds, batch)


def flatten_operands(a: QuantizedTensor, b: QuantizedTensor | LazyQuantizedWeight) -> tuple[Any, ...]:
    """`OPERANDS`, up to `out_dtype`. `b_scheme` is given for a `b` still to be quantized, or with shared scales."""
    second: tuple[Any, ...]
    if isinstance(b, LazyQuantizedWeight):
        second = b.matrix.detach(), None, b.quantizer.block, b.quantizer._scheme
    else:
        second = b._data, b._scale, b._block, ScalingFormat(b._block, b.dtype, shared=True).name if b._shared else None
    return a._data, a._scale, a._block, *second, a.shape[0], b.shape[0], a.shape[1]


def unflatten_operands(operands: tuple[Any, ...]) -> tuple[QuantizedTensor, QuantizedTensor]:
    a_data, a_scale, a_block, b_data, b_scale, b_block, b_format, m, n, k = operands[:10]
    if b_scale is None:
        b_data, b_scale = weight_buffers(b_data, b_format)
    a = QuantizedTensor(a_data.contiguous(), a_scale.contiguous(), (m, k), tuple(a_block))
    shared = b_format is not None and format_named(b_format).shared and tuple(b_block) != MX
    b = QuantizedTensor(b_data.contiguous(), b_scale.contiguous(), (n, k), tuple(b_block), shared)
    return a, b


def _run_flat(operands: tuple[Any, ...], epilogue: EpilogueArgs) -> Tensor:
    return dispatch_and_run(*unflatten_operands(operands), epilogue, *operands[-2:])


def _gemm(bias: Tensor | None, *operands: Any) -> Tensor:
    return _run_flat(operands, bias_epilogue(bias))


def _gemm_fake(bias: Tensor | None, *operands: Any) -> Tensor:
    a, *_, m, n, _, out_dtype, _ = operands
    return a.new_empty((m, n), dtype=out_dtype)


def _gemm_fused(*arguments: Any) -> Tensor:
    epilogue = EpilogueArgs(*arguments[:5])
    out = _run_flat(arguments[5:], epilogue)
    if epilogue.aux_out is not None:
        torch.autograd.graph.increment_version(epilogue.aux_out)
    return out.new_empty(0) if epilogue.kind == "Accumulate" else out  # An op may not return its argument.


def _gemm_fused_fake(*arguments: Any) -> Tensor:
    out = _gemm_fake(None, *arguments[5:])
    return out.new_empty(0) if arguments[0] == "Accumulate" else out


# Compilers treat an op that may write to an argument more cautiously, and torch 2.11's Inductor fails if that is None.
_gemm_op = define_op(f"gemm(Tensor? bias, {OPERANDS}) -> Tensor", _gemm, _gemm_fake)
_gemm_fused_op = define_op(
    f"gemm_fused(str kind, str approximate, Tensor? bias, Tensor? read, Tensor(a!)? written, {OPERANDS}) -> Tensor",
    _gemm_fused,
    _gemm_fused_fake,
)
_gemm_reading_op = define_op(
    f"gemm_reading(str kind, str approximate, Tensor? bias, Tensor? read, {OPERANDS}) -> Tensor",
    lambda *arguments: _run_flat(arguments[4:], EpilogueArgs(*arguments[:4])),
    lambda *arguments: _gemm_fake(None, *arguments[4:]),
)
_gemm_adding_op = define_op(
    f"gemm_adding(Tensor? bias, Tensor factors, Tensor residual, {OPERANDS}) -> Tensor",
    lambda bias, factors, residual, *rest: _run_flat(
        rest, EpilogueArgs("LowRank", "none", bias, factors, None, residual)
    ),
    lambda *arguments: _gemm_fake(None, *arguments[3:]),
)


@register_flop_formula([getattr(torch.ops.quantlib, f"gemm{form}") for form in ("", "_fused", "_reading", "_adding")])
def _flops(*arguments: Any, **_: Any) -> int:
    m, n, k = arguments[-5:-2]
    return 2 * m * n * k


def run_gemm(
    a: QuantizedTensor,
    b: QuantizedTensor | LazyQuantizedWeight,
    epilogue: EpilogueArgs,
    out_dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    """The GEMM of two checked matrices. With Accumulate, the result is in `epilogue.aux_out` alone."""
    tensors = a._data, epilogue.bias, epilogue.aux_in, epilogue.aux_out, epilogue.residual
    if not isinstance(b, LazyQuantizedWeight) and not needs_dispatcher(b._data, *tensors):
        if epilogue.aux_out is not None:
            torch.autograd.graph.increment_version(epilogue.aux_out)
        return dispatch_and_run(a, b, epilogue, out_dtype, backend)
    operands = *flatten_operands(a, b), out_dtype, backend
    if epilogue.kind is None or epilogue.kind == "Bias":
        return _gemm_op(epilogue.bias, *operands)
    if epilogue.residual is not None:
        return _gemm_adding_op(epilogue.bias, epilogue.aux_in, epilogue.residual, *operands)
    if epilogue.aux_out is None:
        return _gemm_reading_op(*epilogue[:4], *operands)
    return _gemm_fused_op(*epilogue[:5], *operands)
