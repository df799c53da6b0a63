"""The table of an operand's shared scales, which the "hopper" kernel follows in place of the tiles' marks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantlib.formats import BLOCK, ceil_div
from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.launch import allocate, launch
from quantlib.tensor import QuantizedTensor
from quantlib.tuning import Config

_SPAN, _CONFIG = 128, Config(warps=4)
_READ_AHEAD = 2


@dependent_launch
@triton.jit(do_not_specialize=["entries", "steps", "stride"])
def shared_scales_kernel(
    scales: tl.tensor, table: tl.tensor, entries: tl.tensor, steps: tl.tensor, stride: tl.tensor, SPAN: tl.constexpr
) -> None:
    wait_for_previous_kernel()
    index = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    marks, inside = scales + ((index % steps).to(tl.int64) * stride + index // steps * 128), index < entries
    scale = tl.load(marks, inside)
    tl.store(table + index, tl.where(scale == tl.load(marks + 1, inside), scale, 0.0), inside)


def list_shared_scales(b: QuantizedTensor, rows: int, columns: int) -> Tensor:
    """For each 128 rows of `b` and each step along them, the scale that they share, or 0."""
    steps, stride = ceil_div(columns, BLOCK), b._scale.shape[1]
    entries = ceil_div(rows, BLOCK) * steps
    (table,) = allocate([((1, entries + _READ_AHEAD), torch.float32)], b.device)
    launch(shared_scales_kernel, ceil_div(entries, _SPAN), _CONFIG, (b._scale, table), (entries, steps, stride, _SPAN))
    return table
