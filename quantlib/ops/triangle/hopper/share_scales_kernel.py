"""Gives each 128x128 tile of an FP8 operand one scale, in place of its rows' own.

No block of the projection sees a whole tile. So it raises each row's scale to one of every fourth power of two, on
which most rows of a tile then agree, and this kernel rewrites only the others. A row of zeros has the scale 0.
"""

import triton
import triton.language as tl

from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.jit.fp8 import store_tile_scale


@dependent_launch
@triton.jit(do_not_specialize=["rows", "steps"])
def share_scales_kernel(
    data: tl.tensor, row_scales: tl.tensor, scales: tl.tensor, rows: tl.tensor, steps: tl.tensor
) -> None:
    wait_for_previous_kernel()
    row_block, step = (tl.program_id(0) // steps).to(tl.int64), (tl.program_id(0) % steps).to(tl.int64)
    row = row_block * 128 + tl.arange(0, 128)
    own = tl.load(row_scales + step * rows + row)
    largest = tl.max(own.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)  # As bits, NaN sorts last.
    store_tile_scale(tl.where(largest == 0, 1.0, largest), scales, row_block, step, steps)
    stale = (own > 0) & (own < largest)
    if tl.max(stale.to(tl.int32)) > 0:
        pointers = data + (row * steps + step)[:, None] * 128 + tl.arange(0, 128)[None, :]
        values = tl.load(pointers, stale[:, None]).to(tl.float16) * tl.div_rn(own, largest).to(tl.float16)[:, None]
        tl.store(pointers, values.to(data.dtype.element_ty), stale[:, None])
