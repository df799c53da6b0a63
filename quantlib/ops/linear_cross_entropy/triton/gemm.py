"""The head's GEMMs in the operands' own precision. They are persistent, and read on the device how much is live."""

import triton
import triton.language as tl

from quantlib.jit.activations import LOG2_E
from quantlib.ops.cross_entropy.kernels import LOWEST, capped, class_weights
from quantlib.ops.linear_cross_entropy.triton.exponentials import split_exp
from quantlib.ops.linear_cross_entropy.triton.storage import grouped, stored_pointers


@triton.jit
def corner(tile: tl.tensor, m: tl.tensor, n: tl.tensor, TILE_M: tl.constexpr, TILE_N: tl.constexpr) -> tl.tensor:
    row, column = grouped(tile, tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N), 2048 // TILE_M)
    return row * TILE_M, column * TILE_N


@triton.jit
def load_box(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """Part of a contiguous matrix, with zeros past its edges. With `TMA` it is a descriptor, and else a pointer."""
    if TMA:
        box = matrix.load([row, column])
    else:
        width = width // 8 * 8  # As it was, but the compiler now knows that it may load 16 bytes at a time.
        rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
        box = tl.load(matrix + rows.to(tl.int64) * width + columns, (rows < height) & (columns < width), 0.0)
    return box


@triton.jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def logits_tile(
    hidden: tl.tensor, weight: tl.tensor, label: tl.tensor, place: tl.tuple, sizes: tl.tuple,
    TMA: tl.constexpr, PRECISION: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile of logits in parts of 128 columns, and whether it holds a label or ends past the last class."""
    row, column = place
    rows, classes, width = sizes
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, width, TILE_K):
        left = load_box(hidden, row, start, rows, width, TILE_M, TILE_K, TMA)
        right = load_box(weight, column, start, classes, width, TILE_N, TILE_K, TMA)
        total = tl.dot(left, right.T, total, PRECISION)
    has_label = tl.max(((label >= column) & (label < column + TILE_N)).to(tl.int32)) > 0
    masked = has_label | (column + TILE_N > classes)
    return halves(total) if TILE_N == 256 else (total,), masked


@triton.jit
def block_softmax(z: tl.tensor, STORED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each row's log-sum-exp, and its softmax in the form in which that dtype is stored.

    That is the log2, in which 16 bits lose almost nothing; or for FP8 the values of `exponentials.py`.
    """
    top = tl.maximum(tl.max(z, 1), LOWEST)
    powers = (z - top[:, None]) * LOG2_E  # One fused multiply-add would leave a huge logit far from 0 at its own top.
    total = tl.sum(tl.exp2(powers), 1)
    log2_total = tl.log2(tl.where(total == 0, 1.0, total))
    lse = top + log2_total * (1.0 / LOG2_E)
    if tl.float8e4nv == STORED:
        values = tl.exp2(powers) * (split_exp(lse)[0] * tl.exp2(-log2_total))[:, None]
    else:
        values = powers - log2_total[:, None]
    return lse, values.to(STORED)


@triton.jit
def _store_logits(
    logits: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    bias: tl.tensor,
    class_weight: tl.tensor,
    label: tl.tensor,
    masked: tl.tensor,
    stored: tl.tensor,
    stored_t: tl.tensor,
    block_lse: tl.tensor,
    block_sums: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    softcap: tl.tensor,
    CAPPED: tl.constexpr,
) -> None:
    """Store the `block_softmax` of 128 columns, without the label's."""
    row, column = first_row + tl.arange(0, logits.shape[0]), first_column + tl.arange(0, 128)
    real, wanted = column < classes, first_column < classes
    statistic = (first_column // 128).to(tl.int64) * rows + row
    if bias is not None:
        logits += tl.load(bias + column, mask=real, other=0.0)[None, :]
    z = capped(logits, softcap, CAPPED)
    if block_sums is not None:
        tl.store(block_sums + statistic, tl.sum(z * class_weights(class_weight, column, real)[None, :], 1), wanted)
    if masked:  # Most tiles hold no label, and the tensor cores are idle meanwhile.
        z = tl.where(real[None, :] & (column[None, :] != label[:, None]), z, -float("inf"))
    lse, values = block_softmax(z, tl.float32 if stored is None else stored.dtype.element_ty)
    tl.store(block_lse + statistic, lse, mask=wanted)
    if stored is not None:
        within = first_row % 128 + tl.arange(0, logits.shape[0])
        pointers = stored_pointers(stored, stored_t, first_row // 128, first_column // 128, within, rows, classes)
        tl.store(pointers, values, mask=wanted)


@triton.jit(do_not_specialize=["rows", "classes", "width"])
def logits_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    live: tl.tensor,
    bias: tl.tensor,
    class_weight: tl.tensor,
    target: tl.tensor,
    stored: tl.tensor,
    stored_t: tl.tensor,
    block_lse: tl.tensor,
    block_sums: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    width: tl.tensor,
    softcap: tl.tensor,
    CAPPED: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """`TILE_M` divides 128, and `TILE_N` is 128 or 256."""
    tl.assume(width > 0)
    m = tl.load(live)
    tiles = tl.cdiv(m, TILE_M) * tl.cdiv(classes, TILE_N)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = corner(tile, m, classes, TILE_M, TILE_N)
        label = tl.load(target + row + tl.arange(0, TILE_M)).to(tl.int32)
        parts, masked = logits_tile(
            hidden, weight, label, (row, column), (m, classes, width), TMA, PRECISION, TILE_M, TILE_N, TILE_K
        )
        for part in tl.static_range(TILE_N // 128):
            _store_logits(
                parts[part], row, column + 128 * part, bias, class_weight, label, masked, stored, stored_t,
                block_lse, block_sums, rows, classes, softcap, CAPPED,
            )  # fmt: skip


@triton.jit(do_not_specialize=["m", "k"])
def product_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    unit: tl.tensor,
    live_rows: tl.tensor,
    live_k: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_stride: tl.tensor,
    TRANSPOSED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """`a @ b`. `a` is (m, k), or (k, m) if `TRANSPOSED`, in rows that are padded with zeros. `b` is (k, n)."""
    if live_rows is not None:
        m = tl.load(live_rows)
    if live_k is not None:
        k = tl.load(live_k)
        if ACCUMULATE:
            m = tl.where(k > 0, m, 0)
    for tile in tl.range(tl.program_id(0), tl.cdiv(m, TILE_M) * tl.cdiv(n, TILE_N), tl.num_programs(0), flatten=True):
        first_row, first_column = corner(tile, m, n, TILE_M, TILE_N)
        total = tl.zeros((TILE_M, TILE_N), tl.float32)
        for start in range(0, k, TILE_K):
            if TRANSPOSED:
                left = load_box(a, start, first_row, k, a_stride, TILE_K, TILE_M, TMA).T
            else:
                left = load_box(a, first_row, start, m, a_stride, TILE_M, TILE_K, TMA)
            total = tl.dot(left, load_box(b, start, first_column, k, n, TILE_K, TILE_N, TMA), total, PRECISION)
        if unit is not None:
            total *= tl.load(unit)
        row, parts = first_row + tl.arange(0, TILE_M)[:, None], halves(total)
        for part in tl.static_range(2):
            column = first_column + part * (TILE_N // 2) + tl.arange(0, TILE_N // 2)[None, :]
            pointers, inside, result = out + row.to(tl.int64) * n + column, (row < m) & (column < n), parts[part]
            if ACCUMULATE:
                result += tl.load(pointers, mask=inside).to(tl.float32)
            tl.store(pointers, result, mask=inside)
