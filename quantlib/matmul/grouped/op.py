"""`torch.ops.quantlib.grouped_gemm`, and the two kinds of GEMM that it computes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from quantlib.custom_ops import define_op, needs_dispatcher
from quantlib.launch import count_gemm
from quantlib.matmul.backends.outputs import grouped_output
from quantlib.matmul.dispatch import GROUPED_BACKENDS, select
from quantlib.matmul.op import OPERANDS, flatten_operands, unflatten_operands
from quantlib.matmul.problem import Grouping, Problem
from quantlib.quantize.grouped.metadata import GroupMetadata
from quantlib.quantize.weight_cache import LazyQuantizedWeight
from quantlib.target import target_of
from quantlib.tensor import QuantizedTensor


class GroupedOperand(NamedTuple):
    """A matrix of `n` rows for each group. Each starts `pitch` rows below the last, or with a pitch of 0 beside it."""

    matrix: QuantizedTensor | LazyQuantizedWeight
    n: int
    pitch: int


def describe_grouped(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: Tensor | None,
    tables: tuple[Tensor, Tensor],
    sizes: tuple[int, int, int | None],
    out_dtype: torch.dtype,
) -> Problem:
    """`tables` are the metadata's `groups` and `tiles`, and `sizes` are M, N and the pitch."""
    m, n, pitch = sizes
    grouping = Grouping(tables[0].shape[0] - 1, pitch, tables[1].shape[0] - 1, (a._scale.shape[1], b._scale.shape[1]))
    epilogue, bias_dtype = (None, None) if bias is None else ("Bias", bias.dtype)
    formats = (a._block, b._block), (a.dtype, b.dtype), out_dtype
    return Problem(m, n, a.shape[1], *formats, epilogue, bias_dtype, grouping=grouping, shared=b._shared)


def _dispatch_and_run(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: Tensor | None,
    tables: tuple[Tensor, Tensor],
    sizes: tuple[int, int, int | None],
    out_dtype: torch.dtype,
    requested: str | None,
) -> Tensor:
    problem, pitch, target = describe_grouped(a, b, bias, tables, sizes, out_dtype), sizes[2], target_of(a.device)
    backend = select(problem, a.device, requested)
    count_gemm(backend)
    bias = None if bias is None else bias.detach().contiguous()
    table = tables[0] if pitch is None or backend == "reference" else tables[1]
    out = grouped_output(problem, a.device)
    GROUPED_BACKENDS[backend].grouped_launcher(problem, a, b, bias, out, target)(table.contiguous())
    return out


def _run(
    bias: Tensor | None, groups: Tensor, tiles: Tensor, m: int, n: int, pitch: int | None, *operands: Any
) -> Tensor:
    return _dispatch_and_run(*unflatten_operands(operands), bias, (groups, tiles), (m, n, pitch), *operands[-2:])


def _fake(
    bias: Tensor | None, groups: Tensor, tiles: Tensor, m: int, n: int, pitch: int | None, *operands: Any
) -> Tensor:
    return operands[0].new_empty((groups.shape[0] - 1, m, n) if pitch is None else (m, n), dtype=operands[-2])


_op = define_op(
    f"grouped_gemm(Tensor? bias, Tensor groups, Tensor tiles, SymInt rows, SymInt width, SymInt? pitch, {OPERANDS})"
    " -> Tensor",
    _run,
    _fake,
)


@register_flop_formula(torch.ops.quantlib.grouped_gemm)
def _flops(*arguments: Any, **_: Any) -> int:
    """The FLOPs, with an aligned matrix's padding, since the host does not know how much that is."""
    return 2 * arguments[3] * arguments[4] * arguments[-3]


def _call(
    a: QuantizedTensor,
    b: QuantizedTensor | LazyQuantizedWeight,
    bias: Tensor | None,
    metadata: GroupMetadata,
    sizes: tuple[int, int, int | None],
    out_dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    if isinstance(b, LazyQuantizedWeight) or needs_dispatcher(a._data, b._data, bias, metadata.groups):
        return _op(bias, metadata.groups, metadata.tiles, *sizes, *flatten_operands(a, b), out_dtype, backend)
    return _dispatch_and_run(a, b, bias, (metadata.groups, metadata.tiles), sizes, out_dtype, backend)


def m_grouped_gemm(
    a: QuantizedTensor,
    b: GroupedOperand,
    metadata: GroupMetadata,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Each group of `a`'s rows by its own matrix, plus its row of `bias`. Rows past the last offset give zeros.

    An `a` with 128x128 or 1x32 scales must be aligned, and such a `b` must have a pitch that is a multiple of 128.
    """
    return _call(a, b.matrix, bias, metadata, (metadata.out_rows, b.n, b.pitch), out_dtype, backend)


def k_grouped_gemm(
    a: QuantizedTensor, b: QuantizedTensor, metadata: GroupMetadata, out_dtype: torch.dtype, backend: str | None = None
) -> Tensor:
    """(groups, M, N): `a @ b.T` over each group's columns, for the transposes of two aligned matrices."""
    return _call(a, b, None, metadata, (a.shape[0], b.shape[0], None), out_dtype, backend)
