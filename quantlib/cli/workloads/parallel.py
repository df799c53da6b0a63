"""The kernels that only several ranks use. None of them needs a process group."""

import torch
from torch import Tensor

from quantlib.cli.workloads.workload import Workload, varied
from quantlib.quantize.quantizer import BlockQuantizer, SubchannelQuantizer
from quantlib.quantize.received import transposed, widen
from quantlib.target import Target

_ROWS = SubchannelQuantizer()


def _inputs(rows: int, columns: int) -> list[Tensor]:
    return [varied(rows, columns), torch.randperm(rows)]


def _received(target: Target, x: Tensor, order: Tensor) -> list[Tensor]:
    rows = _ROWS.quantize(x)
    results = [transposed(rows, order, quantizer) for quantizer in (_ROWS, BlockQuantizer())]
    wide = widen(rows._data[: len(x)], rows.scale.contiguous(), x.shape[1], x.dtype)
    return [wide, *(buffer for result in results for buffer in (result._data, result._scale))]


WORKLOADS = [
    Workload(
        name="rows from another rank",
        family="grouped",
        inputs=_inputs,
        call=_received,
        checked=(203, 400),
        checks=("gather",),
        tolerance=0,
        way_around="use PyTorch's parallel styles in place of quantlib's",
    )
]
