"""The logits' GEMM, whose epilogue sums up each 128 classes, and the kernel that merges those sums for each token."""

import triton
import triton.language as tl

from quantlib.jit.activations import LOG2_E
from quantlib.ops.cross_entropy.kernels import LOWEST, capped
from quantlib.ops.linear_cross_entropy.triton.gemm import corner, logits_tile
from quantlib.ops.linear_cross_entropy.triton.storage import stored_pointers

# 2 to this power is 0 in float32. It stands in for a gap of -inf, which would give NaN when multiplied by that 0.
WIDEST_GAP = tl.constexpr(-200.0)


@triton.jit
def _sum_up_block(
    logits: tl.tensor,
    place: tl.tuple,
    label: tl.tensor,
    masked: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tuple,
    rows: tl.tensor,
    classes: tl.tensor,
    softcap: tl.tensor,
    to_log2: tl.tensor,
    CAPPED: tl.constexpr,
    FIELDS: tl.constexpr,
) -> None:
    """One block of 128 columns. The scale multiplies gaps, not logits, so that the top one's gap is exactly 0."""
    own, sums, tops, stored = outputs[0], outputs[1], outputs[2], outputs[3]
    first_row, first_column = place
    # Columns count from the block's first. Adding that to each of a thread's would spill.
    row, column, label = first_row + tl.arange(0, logits.shape[0]), tl.arange(0, 128), label - first_column
    real, wanted = column < classes - first_column, first_column < classes
    statistic, field = (first_column // 128).to(tl.int64) * rows + row, tl.cdiv(classes, 128).to(tl.int64) * rows
    if bias is not None and wanted:  # The branches keep the next block's work from moving up, which would spill.
        logits += tl.load(bias + first_column + column, mask=real, other=0.0)[None, :]
    z = logits
    if CAPPED and wanted:
        z = capped(logits, softcap, CAPPED)
    if FIELDS == 5:
        tl.store(sums + 4 * field + statistic, tl.sum(z, 1), mask=wanted)  # The padding's logits are 0.
    # Most tiles hold no label, and the tensor cores are idle meanwhile. As one branch, these two would spill.
    if FIELDS > 0 and masked:
        here = (label >= 0) & (label < tl.minimum(classes - first_column, 128))
        tl.store(own + row, tl.sum(tl.where(column[None, :] == label[:, None], z, 0.0), 1), mask=here)
    if masked:
        z = tl.where(real[None, :] & (column[None, :] != label[:, None]), z, -float("inf"))
    top = tl.maximum(tl.max(z, 1), LOWEST)
    tl.store(tops + statistic, top, mask=wanted)
    if FIELDS > 0:
        index = tl.min(tl.where(z == top[:, None], column[None, :], 127), 1)
        tl.store(sums + statistic, index.to(tl.float32), mask=wanted)
    gaps = (z - top[:, None]) * to_log2
    if FIELDS > 0:
        powers = tl.exp2(gaps)
        tl.store(sums + field + statistic, tl.sum(powers, 1), mask=wanted)
        if FIELDS > 2:
            tl.store(sums + 2 * field + statistic, tl.sum(powers * tl.maximum(gaps, WIDEST_GAP), 1), mask=wanted)
        if FIELDS == 5:
            tl.store(sums + 3 * field + statistic, tl.sum(powers * powers, 1), mask=wanted)
    if stored is not None:
        within = first_row % 128 + tl.arange(0, logits.shape[0])
        pointers = stored_pointers(stored, None, first_row // 128, first_column // 128, within, rows, classes)
        tl.store(pointers, gaps, mask=wanted)


@triton.jit(do_not_specialize=["rows", "first", "classes", "width"])
def block_sums_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    live: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    scale: tl.tensor,
    own: tl.tensor,
    sums: tl.tensor,
    tops: tl.tensor,
    stored: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    classes: tl.tensor,
    width: tl.tensor,
    softcap: tl.tensor,
    CAPPED: tl.constexpr,
    FIELDS: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """`sums` is (`FIELDS`, blocks, rows): 0, 2, 3 or 5 of a `Summary`'s fields after `top`, with gaps in units of ln 2.

    `TILE_M` divides 128, and `TILE_N` is 128 or 256.
    """
    tl.assume(width > 0)
    m, to_log2 = tl.load(live), tl.load(scale) * LOG2_E
    for tile in tl.range(tl.program_id(0), m // TILE_M * tl.cdiv(classes, TILE_N), tl.num_programs(0), flatten=True):
        row, column = corner(tile, m, classes, TILE_M, TILE_N)
        label = tl.load(target + row + tl.arange(0, TILE_M)).to(tl.int32) - first
        parts, masked = logits_tile(
            hidden, weight, label, (row, column), (m, classes, width), TMA, PRECISION, TILE_M, TILE_N, TILE_K
        )
        for part in tl.static_range(TILE_N // 128):
            _sum_up_block(
                parts[part], (row, column + 128 * part), label, masked, bias, (own, sums, tops, stored),
                rows, classes, softcap, to_log2, CAPPED, FIELDS,
            )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "first", "blocks"])
def summary_kernel(
    sums: tl.tensor,
    tops: tl.tensor,
    target: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    blocks: tl.tensor,
    FIELDS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write the stacked `Summary` of all the blocks to `out`, in float64. An ignored token has none of them."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    kept, field, to_log2 = tl.load(target + row) >= 0, blocks.to(tl.int64) * rows, tl.load(scale) * LOG2_E
    highest = tl.full((STEP, ROWS), LOWEST, tl.float32)
    for start in range(0, blocks, STEP):
        block = start + tl.arange(0, STEP)[:, None]
        offsets, present = block.to(tl.int64) * rows + row[None, :], kept[None, :] & (block < blocks)
        highest = tl.maximum(highest, tl.load(tops + offsets, mask=present, other=LOWEST))
    top = tl.max(highest, 0)

    best, zeros = tl.full((STEP, ROWS), 0, tl.int32) + (blocks - 1), tl.zeros((STEP, ROWS), tl.float32)
    total, moment, squares, logit_sum = zeros, zeros, zeros, zeros
    for start in range(0, blocks, STEP):
        block = start + tl.arange(0, STEP)[:, None]
        offsets, present = block.to(tl.int64) * rows + row[None, :], kept[None, :] & (block < blocks)
        theirs = tl.load(tops + offsets, mask=present, other=LOWEST)
        best = tl.where(theirs == top[None, :], tl.minimum(best, block), best)
        gap = tl.maximum((theirs - top[None, :]) * to_log2, WIDEST_GAP)
        share, part = tl.exp2(gap), tl.load(sums + field + offsets, mask=present, other=0.0)
        total += share * part
        if FIELDS > 2:
            moment += share * (tl.load(sums + 2 * field + offsets, mask=present, other=0.0) + gap * part)
        if FIELDS == 5:
            squares += share * share * tl.load(sums + 3 * field + offsets, mask=present, other=0.0)
            logit_sum += tl.load(sums + 4 * field + offsets, mask=present, other=0.0)
    top_block = tl.min(best, 0)
    within = tl.load(sums + top_block.to(tl.int64) * rows + row, mask=kept, other=0.0).to(tl.int32)
    index, in_nats = first + top_block * 128 + within, tl.sum(moment, 0) * (1.0 / LOG2_E)
    values = top, index, tl.sum(total, 0), in_nats, tl.sum(squares, 0), tl.sum(logit_sum, 0)
    for place in tl.static_range(6):
        tl.store(out + place * rows + row, values[place].to(tl.float64))
