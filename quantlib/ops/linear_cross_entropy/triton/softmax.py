"""From a chunk's stored logits to its losses, and to the logits' gradient."""

import triton
import triton.language as tl

from quantlib.jit.activations import LOG2_E
from quantlib.jit.fp8 import ROW_MULTIPLE, interleaved, round_up, store_quantized
from quantlib.ops.cross_entropy.kernels import LOWEST, capped, class_weights, exp, row_terms, through_cap
from quantlib.ops.linear_cross_entropy.triton.storage import grouped, stored_pointers


@triton.jit
def _statistics(
    inputs: tl.tuple,
    row: tl.tensor,
    label: tl.tensor,
    here: tl.tensor,
    sizes: tl.tuple,
    softcap: tl.tensor,
    CAPPED: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """The log-sum-exp of the classes but the label, the label's logit where it is `here`, and the sum of `w z`."""
    hidden, weight, bias, block_lse, block_sums = inputs[0], inputs[1], inputs[2], inputs[3], inputs[4]
    rows, classes, width = sizes
    ROWS: tl.constexpr = row.shape[0]
    kept = label >= 0
    terms = tl.zeros((ROWS, STEP), tl.float32)
    for start in range(0, width, STEP):
        column = start + tl.arange(0, STEP)[None, :]
        inside = here[:, None] & (column < width)
        x = tl.load(hidden + row[:, None] * width + column, mask=inside, other=0.0)
        terms += x.to(tl.float32) * tl.load(weight + label[:, None] * width + column, inside, 0.0).to(tl.float32)
    own = tl.sum(terms, 1)
    if bias is not None:
        own += tl.load(bias + label, mask=here, other=0.0)
    own = capped(own, softcap, CAPPED)

    top, total, weighted_sum = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros_like(own), tl.zeros_like(own)
    for start in range(0, tl.cdiv(classes, 128), STEP):
        block = start + tl.arange(0, STEP)[:, None]
        offsets, present = block.to(tl.int64) * rows + row[None, :], kept[None, :] & (block < tl.cdiv(classes, 128))
        part = tl.load(block_lse + offsets, mask=present, other=LOWEST)
        new_top = tl.maximum(top, tl.max(part, 0))
        top, total = new_top, total * exp(top - new_top) + tl.sum(exp(part - new_top[None, :]), 0)
        if block_sums is not None:
            weighted_sum += tl.sum(tl.load(block_sums + offsets, mask=present, other=0.0), 0)
    return top + tl.log(total), own, weighted_sum


@triton.jit
def _store_terms(
    statistics: tl.tuple,
    info: tl.tuple,
    results: tl.tensor,
    row: tl.tensor,
    label: tl.tensor,
    here: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    options: tl.tuple,
    SMOOTHED: tl.constexpr,
    CAPPED: tl.constexpr,
) -> None:
    others, own, weighted_sum = statistics
    class_weight, totals, upstream = info[0], info[1], info[2]
    smoothing, softcap, z_loss = options
    kept = label >= 0
    own_weight = class_weights(class_weight, label, kept)
    loss, lse, mass, floor, miss = row_terms(
        others, own, weighted_sum, own_weight, totals, classes, smoothing, z_loss, SMOOTHED
    )
    factor = 1.0 if upstream is None else tl.load(upstream + row)
    values = loss, lse, mass * factor, floor * factor, through_cap(miss, own, softcap, CAPPED) * factor
    for index in tl.static_range(5):
        tl.store(results + index * rows + row, tl.where(here if index == 4 else kept, values[index], 0.0))


@triton.jit(do_not_specialize=["rows", "classes"])
def losses_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    class_weight: tl.tensor,
    totals: tl.tensor,
    upstream: tl.tensor,
    block_lse: tl.tensor,
    block_sums: tl.tensor,
    results: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    width: tl.tensor,
    smoothing: tl.tensor,
    softcap: tl.tensor,
    z_loss: tl.tensor,
    CAPPED: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write the five `row_terms` to `results`, (5, rows), and zeros for a row that is ignored."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    label = tl.load(target + row)
    inputs, info = (hidden, weight, bias, block_lse, block_sums), (class_weight, totals, upstream)
    statistics = _statistics(inputs, row, label, label >= 0, (rows, classes, width), softcap, CAPPED, STEP)
    options = smoothing, softcap, z_loss
    _store_terms(
        statistics, info, results, row, label, label >= 0, rows, classes, options, block_sums is not None, CAPPED
    )


@triton.jit(do_not_specialize=["rows", "classes"])
def own_statistics_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    block_lse: tl.tensor,
    block_sums: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    width: tl.tensor,
    softcap: tl.tensor,
    CAPPED: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The first half of `losses_kernel`, into (3, rows), for one rank's classes. Another rank's label is past them."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    label, inputs = tl.load(target + row), (hidden, weight, bias, block_lse, block_sums)
    here = (label >= 0) & (label < classes)
    statistics = _statistics(inputs, row, label, here, (rows, classes, width), softcap, CAPPED, STEP)
    for index in tl.static_range(3):
        tl.store(out + index * rows + row, statistics[index])


@triton.jit(do_not_specialize=["rows", "ranks", "first", "count", "classes"])
def shared_losses_kernel(
    statistics: tl.tensor,
    target: tl.tensor,
    class_weight: tl.tensor,
    totals: tl.tensor,
    upstream: tl.tensor,
    results: tl.tensor,
    rows: tl.tensor,
    ranks: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    classes: tl.tensor,
    smoothing: tl.tensor,
    softcap: tl.tensor,
    z_loss: tl.tensor,
    SMOOTHED: tl.constexpr,
    CAPPED: tl.constexpr,
) -> None:
    """The second half, from every rank's statistics. This rank has `count` classes from `first` on."""
    row = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    top, total = tl.full((128,), LOWEST, tl.float32), tl.zeros((128,), tl.float32)
    own, weighted_sum = tl.zeros_like(total), tl.zeros_like(total)
    for rank in range(ranks):
        theirs = statistics + rank * 3 * rows + row
        part = tl.load(theirs)
        new_top = tl.maximum(top, part)
        top, total = new_top, total * exp(top - new_top) + exp(part - new_top)
        own, weighted_sum = own + tl.load(theirs + rows), weighted_sum + tl.load(theirs + 2 * rows)
    label, info, options = tl.load(target + row), (class_weight, totals, upstream), (smoothing, softcap, z_loss)
    here, merged = (label >= first) & (label < first + count), (top + tl.log(total), own, weighted_sum)
    _store_terms(merged, info, results, row, label, here, rows, classes, options, SMOOTHED, CAPPED)


@triton.jit
def clear_transposed(
    data_t: tl.tensor, scales_t: tl.tensor, row_block: tl.tensor, column: tl.tensor, rows: tl.tensor, classes: tl.tensor
) -> None:
    """Zero a tile of the transposed gradient that is not live. cuBLASLt cannot be told to skip its terms."""
    lines = column.to(tl.int64)[:, None] * (rows // 128) + row_block
    tl.store(data_t.to(tl.pointer_type(tl.int32)) + lines * 32 + tl.arange(0, 32)[None, :], 0)
    padded = round_up(classes, ROW_MULTIPLE)
    tl.store(scales_t + row_block * padded + column, 1.0, mask=column < padded)


@triton.jit(do_not_specialize=["rows", "classes"])
def gradient_kernel(
    stored: tl.tensor,
    stored_t: tl.tensor,
    live: tl.tensor,
    target: tl.tensor,
    class_weight: tl.tensor,
    block_lse: tl.tensor,
    results: tl.tensor,
    bias_sums: tl.tensor,
    unit: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    data_t: tl.tensor,
    scales_t: tl.tensor,
    column_sums: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    softcap: tl.tensor,
    SMOOTHED: tl.constexpr,
    CAPPED: tl.constexpr,
    WAYS: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    """Replace a 128x128 tile of `stored` by its gradient. `data` and `data_t` are views of it and of `stored_t`.

    With `data_t` the gradient is in FP8 and leaves out the labels' entries, and the tile's row sums replace its
    `block_lse`. `bias_sums` and `column_sums` have a row for each row of tiles, and start as zeros.
    """
    SPLIT: tl.constexpr = data_t is not None
    row_block, column_block = grouped(tl.program_id(0), rows // 128, tl.cdiv(classes, 128), 16)
    row_block, column_block = row_block.to(tl.int64), column_block.to(tl.int64)
    within = interleaved(WAYS)
    row, column = row_block * 128 + within, column_block.to(tl.int32) * 128 + tl.arange(0, 128)
    real = column < classes
    if row_block * 128 >= tl.load(live):
        if SPLIT:
            clear_transposed(data_t, scales_t, row_block, column, rows, classes)
        return

    pointers = stored_pointers(stored, stored_t, row_block, column_block, within, rows, classes)
    log2_p, base = tl.load(pointers).to(tl.float32), tl.load(block_lse + column_block * rows + row)
    label, lse = tl.load(target + row).to(tl.int32), tl.load(results + rows + row)
    factor = tl.where(label >= 0, tl.load(results + 2 * rows + row) * exp(base - lse), 0.0)
    tl.debug_barrier()  # All of the tile is read before any of it is overwritten.
    grad = tl.exp2(log2_p) * factor[:, None]  # 0 at the label and past the last class
    is_label = column[None, :] == label[:, None]
    if SMOOTHED:
        grad -= tl.load(results + 3 * rows + row)[:, None] * class_weights(class_weight, column, real)[None, :]
    if SMOOTHED or CAPPED:
        grad = through_cap(grad, log2_p * (1.0 / LOG2_E) + base[:, None], softcap, CAPPED)
        grad = tl.where(real[None, :] & ~is_label, grad, 0.0)
    whole = tl.where(is_label, tl.load(results + 4 * rows + row)[:, None], grad)
    if bias_sums is not None:
        tl.store(bias_sums + row_block * classes + column, tl.sum(whole, 0), mask=real)

    if SPLIT:
        x = grad.to(tl.bfloat16)  # Half the registers, and an error far below FP8's.
        tl.store(column_sums + row_block * classes + column, tl.sum(grad, 0), mask=real)
        tl.store(block_lse + column_block * rows + row, tl.sum(grad, 1) if SMOOTHED or CAPPED else factor)
        store_quantized(x, data, scales, row_block, column_block, rows, classes, WAYS, 1, "none", True, VIA_FP16)
        store_quantized(x.T, data_t, scales_t, column_block, row_block, classes, rows, 1, WAYS, "none", True, VIA_FP16)
    else:
        pointers = stored_pointers(data, None, row_block, column_block, within, rows, classes)
        tl.store(pointers, whole if unit is None else whole * (1.0 / tl.load(unit)))
