"""The quantizers, which must equal the reference byte for byte."""

from functools import partial

import torch
from torch import Tensor

from quantlib.cli.harness.workloads.base import (
    BY_1X128,
    HEAVY_TILE,
    LIGHT_TILE,
    SHARED,
    Workload,
    in_triton_and_gluon,
    raw_buffers,
    varied_matrix,
    with_tiny_channels,
)
from quantlib.formats import E4M3, E5M2, TILE, ScalingFormat
from quantlib.quantize import reference
from quantlib.quantize.quantizer import (
    BlockQuantizer,
    Quantizer,
    RowQuantizer,
    SubchannelQuantizer,
    TensorQuantizer,
    quantize_orientations,
)
from quantlib.quantize.repack import repack
from quantlib.target import Target


def _matrix(rows: int, columns: int, dtype: torch.dtype) -> list[Tensor]:
    return [with_tiny_channels(varied_matrix(rows, columns, dtype))]


def _quantize(quantizers: tuple[Quantizer, ...], target: Target, x: Tensor) -> list[Tensor]:
    """Quantize in both orientations."""
    return raw_buffers(result for quantizer in quantizers for result in quantizer.quantize_with_transpose(x))


def _quantize_by_default(target: Target, x: Tensor) -> list[Tensor]:
    """The input, a gradient and a weight."""
    return raw_buffers(quantize_orientations(x, BY_1X128, SHARED)) + _quantize((BY_1X128, BlockQuantizer()), target, x)


def _tiles(rows: int, columns: int) -> list[Tensor]:
    tiles = reference.quantize(varied_matrix(rows, columns), ScalingFormat(TILE, E4M3, pow2=True))
    return [tiles.data.view(torch.uint8).contiguous(), tiles.scale.contiguous()]


def _repack(target: Target, fp8_data: Tensor, scale: Tensor) -> list[Tensor]:
    return raw_buffers(repack(fp8_data, scale, transposed) for transposed in (False, True))


def _quantize_to_e5m2(target: Target, x: Tensor) -> list[Tensor]:
    return raw_buffers([SubchannelQuantizer(dtype=E5M2).quantize(x)])


_workload = partial(Workload, family="quantize", inputs=_matrix, checked=(203, 400, torch.bfloat16), tolerance=0)

WORKLOADS = [
    *in_triton_and_gluon(
        _workload(
            name="quantize",
            call=_quantize_by_default,
            timed=(16384, 4096, torch.bfloat16),
            tunes={"quantize": LIGHT_TILE},
        )
    ),
    _workload(
        name="quantize with fp32 scales",
        call=partial(_quantize, (SubchannelQuantizer(pow2=False), BlockQuantizer(pow2=False))),
        timed=(16384, 4096, torch.bfloat16),
        tunes={"quantize_heavy": HEAVY_TILE},
    ),
    _workload(
        name="quantize float32 to E5M2", call=_quantize_to_e5m2, checked=(203, 400, torch.float32), checks=("quantize",)
    ),
    _workload(
        name="quantize rows and tensors",
        call=partial(_quantize, (RowQuantizer(), TensorQuantizer(dtype=E5M2))),
        checks=("quantize",),
        way_around="use BlockScaling",
    ),
    _workload(name="repack a frozen weight", inputs=_tiles, call=_repack, checked=(203, 400), checks=("quantize",)),
]
