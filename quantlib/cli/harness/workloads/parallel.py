"""The kernels that only several ranks use. None of them needs a process group."""

import torch
from torch import Tensor

from quantlib.cli.harness.workloads.base import (
    BY_1X128,
    BY_128X128,
    SHARED,
    Workload,
    backend_on,
    raw_buffers,
    varied_matrix,
)
from quantlib.cli.harness.workloads.grouped import hopper_workload
from quantlib.matmul.row_remap import RowRange, make_row_remap, remapped_gemms
from quantlib.quantize.requantize import dequantize_rows, requantize_columnwise
from quantlib.target import Target


def _inputs(rows: int, columns: int) -> list[Tensor]:
    return [varied_matrix(rows, columns), torch.randperm(rows)]


def _requantize(target: Target, x: Tensor, order: Tensor) -> list[Tensor]:
    rows = BY_1X128.quantize(x)
    results = [requantize_columnwise(rows, order, quantizer) for quantizer in (BY_1X128, SHARED, BY_128X128)]
    dequantized = dequantize_rows(rows._data[: len(x)], rows.scale.contiguous(), x.shape[1], x.dtype)
    return [dequantized, *raw_buffers(results)]


def _remap_inputs(n: int, k: int) -> list[Tensor]:
    return [varied_matrix(1024, k), varied_matrix(n, k)]


def _remapped_gemm(target: Target, x: Tensor, weight: Tensor) -> list[Tensor]:
    ranges, out = [RowRange(256, 0, 256), RowRange(768, 256, 256)], x.new_empty(512, len(weight))
    a, b = BY_1X128.quantize(x), BY_128X128.quantize(weight)
    remapped_gemms(a, b, None, [make_row_remap(ranges, x.device)], out, backend_on("hopper", target))(0)
    return [out]


WORKLOADS = [
    hopper_workload(name="gemm on hopper, spaced rows", inputs=_remap_inputs, call=_remapped_gemm, checked=(272, 656)),
    Workload(
        name="rows from another rank",
        family="grouped",
        inputs=_inputs,
        call=_requantize,
        checked=(203, 400),
        checks=("gather",),
        tolerance=0,
        way_around="use PyTorch's parallel styles in place of quantlib's",
    ),
]
