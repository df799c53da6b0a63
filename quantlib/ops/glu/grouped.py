"""A grouped GEMM and the gated activation after it, which the "hopper" backend does in its epilogue."""

import torch
from torch import Tensor

from quantlib.custom_ops import needs_dispatcher
from quantlib.formats import format_named
from quantlib.launch import allocate, count_gemm
from quantlib.matmul.backends.hopper import launch as hopper
from quantlib.matmul.dispatch import choose
from quantlib.matmul.grouped.op import GroupedOperand, describe_grouped, m_grouped_gemm
from quantlib.ops.glu.op import gated
from quantlib.quantize.grouped.metadata import GroupMetadata
from quantlib.quantize.op import layout_of
from quantlib.quantize.quantizer import Quantizer
from quantlib.target import target_of
from quantlib.tensor import QuantizedTensor


# A dense MLP's activation is 2% to 4% slower in the epilogue than in a kernel of its own.
def gated_grouped_gemm(
    a: QuantizedTensor,
    b: GroupedOperand,
    metadata: GroupMetadata,
    dtype: torch.dtype,
    activation: str,
    quantizer: Quantizer,
    keeps_gates: bool,
    backend: str | None = None,
) -> tuple[Tensor | None, QuantizedTensor]:
    """`m_grouped_gemm` into aligned rows, if the caller `keeps_gates`; and `gated` of that, with both side by side."""
    rows, matrix = metadata.out_rows, b.matrix
    if isinstance(matrix, QuantizedTensor) and not needs_dispatcher(a._data, matrix._data, metadata.groups):
        problem = describe_grouped(a, matrix, None, (metadata.groups, metadata.tiles), (rows, b.n, b.pitch), dtype)
        target, scaling = target_of(a.device), format_named(quantizer._scheme)
        fits = dtype.itemsize == 2 and problem.tiled[1]  # in shared memory
        if fits and scaling.is_blockwise_by_row and choose(problem, target, backend) == "hopper":
            count_gemm("hopper")
            gates = allocate([((rows, b.n), dtype)], a.device)[0] if keeps_gates else None
            data, scales = allocate(layout_of(torch.Size((rows, b.n // 2)), quantizer._scheme, None), a.device)
            hopper.run_gated(
                problem, (a, matrix), metadata.tiles, gates, (data, scales), activation, scaling.pow2, target
            )
            return gates, quantizer._wrap(data, scales, (rows, b.n // 2))
    gates = m_grouped_gemm(a, b, metadata, dtype, backend=backend)
    return gates if keeps_gates else None, gated(gates, None, activation, quantizer)
