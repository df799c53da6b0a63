"""From a chunk's stored logits to their gradient."""

import triton
import triton.language as tl

from quantlib.jit.activations import LOG2_E
from quantlib.jit.fp8 import interleaved, store_quantized
from quantlib.ops.cross_entropy.kernels import through_cap
from quantlib.ops.linear_cross_entropy.triton.softmax import clear_transposed
from quantlib.ops.linear_cross_entropy.triton.storage import grouped, stored_pointers
from quantlib.ops.token_log_probs.triton.gemm import WIDEST_GAP


@triton.jit(do_not_specialize=["rows", "first", "classes"])
def score_gradient_kernel(
    stored: tl.tensor,
    tops: tl.tensor,
    live: tl.tensor,
    target: tl.tensor,
    scale: tl.tensor,
    level: tl.tensor,
    mass: tl.tensor,
    slope: tl.tensor,
    own: tl.tensor,
    rival: tl.tensor,
    unit: tl.tensor,
    bias_sums: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    data_t: tl.tensor,
    scales_t: tl.tensor,
    row_sums: tl.tensor,
    column_sums: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    classes: tl.tensor,
    softcap: tl.tensor,
    CAPPED: tl.constexpr,
    WAYS: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    """Write a 128x128 tile of the gradient that `RowTerms` describes. Each of the sums has a row for each block.

    With `data_t` it is in FP8, without the labels' and the rivals' entries.
    """
    row_block, column_block = grouped(tl.program_id(0), rows // 128, tl.cdiv(classes, 128), 16)
    row_block, column_block, within = row_block.to(tl.int64), column_block.to(tl.int64), interleaved(WAYS)
    row, column = row_block * 128 + within, column_block.to(tl.int32) * 128 + tl.arange(0, 128)
    if row_block * 128 >= tl.load(live):
        if data_t is not None:
            clear_transposed(data_t, scales_t, row_block, column, rows, classes)
        return

    gaps = tl.load(stored_pointers(stored, None, row_block, column_block, within, rows, classes)).to(tl.float32)
    top, to_log2 = tl.load(tops + column_block * rows + row), tl.load(scale) * LOG2_E
    log2_top = tl.minimum(tl.maximum((top - tl.load(level + row)) * to_log2, WIDEST_GAP), 0.0)
    p_top, per_gap = tl.exp2(log2_top), tl.load(slope + row) * (1.0 / LOG2_E)
    at_top = p_top * (tl.load(mass + row) + per_gap * log2_top)
    # This is 0 at the label and past the last class.
    grad = tl.exp2(gaps) * (at_top[:, None] + (p_top * per_gap)[:, None] * tl.maximum(gaps, WIDEST_GAP))
    if CAPPED:
        z = tl.maximum(top[:, None] + gaps * (1.0 / to_log2), -softcap)
        grad = through_cap(grad, z, softcap, CAPPED)
    real, label = column < classes, tl.load(target + row).to(tl.int32) - first
    whole = tl.where(
        column[None, :] == tl.where(label < classes, label, -1)[:, None], tl.load(own + row)[:, None], grad
    )
    if bias_sums is not None:
        tl.store(bias_sums + row_block * classes + column, tl.sum(whole, 0), mask=real)

    if data_t is None:
        pointers = stored_pointers(data, None, row_block, column_block, within, rows, classes)
        tl.store(pointers, whole if unit is None else whole * (1.0 / tl.load(unit)))
    else:
        grad = tl.where(column[None, :] == (tl.load(rival + row).to(tl.int32) - first)[:, None], 0.0, grad)
        rest = grad.to(tl.bfloat16)
        tl.store(row_sums + column_block * rows + row, tl.sum(grad, 1))
        tl.store(column_sums + row_block * classes + column, tl.sum(grad, 0), mask=real)
        store_quantized(rest, data, scales, row_block, column_block, rows, classes, WAYS, 1, "none", True, VIA_FP16)
        store_quantized(
            rest.T, data_t, scales_t, column_block, row_block, classes, rows, 1, WAYS, "none", True, VIA_FP16
        )
