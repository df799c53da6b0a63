"""The quantizers, which must equal the reference byte for byte."""

from functools import partial

import torch
from torch import Tensor

from quantlib.cli.workloads.workload import HEAVY_TILE, LIGHT_TILE, Workload, varied
from quantlib.formats import E5M2
from quantlib.quantize.quantizer import BlockQuantizer, SubchannelQuantizer
from quantlib.target import Target


def _matrix(rows: int, columns: int, dtype: torch.dtype) -> list[Tensor]:
    return [varied(rows, columns, dtype)]


def _quantize(target: Target, x: Tensor, pow2: bool = True) -> list[Tensor]:
    """As Linear does to its input and its weight."""
    rows, tiles = SubchannelQuantizer(pow2=pow2), BlockQuantizer(pow2=pow2)
    results = *rows.quantize_with_transpose(x), *tiles.quantize_with_transpose(x)
    return [buffer for result in results for buffer in (result._data, result._scale)]


def _quantize_to_e5m2(target: Target, x: Tensor) -> list[Tensor]:
    result = SubchannelQuantizer(dtype=E5M2).quantize(x)
    return [result._data, result._scale]


_workload = partial(Workload, family="quantize", inputs=_matrix, tolerance=0)

WORKLOADS = [
    _workload(
        name="quantize",
        call=_quantize,
        checked=(203, 400, torch.bfloat16),
        timed=(16384, 4096, torch.bfloat16),
        tunes={"quantize": LIGHT_TILE},
    ),
    _workload(
        name="quantize with fp32 scales",
        call=partial(_quantize, pow2=False),
        checked=(203, 400, torch.bfloat16),
        timed=(16384, 4096, torch.bfloat16),
        tunes={"quantize_heavy": HEAVY_TILE},
    ),
    _workload(
        name="quantize float32 to E5M2", call=_quantize_to_e5m2, checked=(203, 400, torch.float32), checks=("quantize",)
    ),
]
