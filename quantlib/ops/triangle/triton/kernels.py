"""The kernels of the triangle update's "triton" backend. Their tiles of pairs divide 256, and so the padded pairs.

A launch may take only a slab of the pairs, from `first_tile` on. The normalized tensors then hold that slab alone.
"""

import triton
import triton.language as tl

from quantlib.jit.activations import gate_backward, normalize, sigmoid


@triton.jit
def _pairs(tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tile * TILE + tl.arange(0, TILE)


@triton.jit
def _locate(pair: tl.tensor, n: tl.tensor, side: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where these padded pairs lie among the caller's, and whether they are there at all."""
    line, column = pair // side, pair % side
    sample, row = line // side, line % side
    return (sample * n + row) * n + column, (row < n) & (column < n)


@triton.jit
def _offsets(
    pair: tl.tensor, channel: tl.tensor, pairs: tl.tensor, WIDTH: tl.constexpr, PLANES: tl.constexpr
) -> tl.tensor:
    """The offsets in a tensor of either layout, for indices that broadcast against each other."""
    pairs = pairs // 256 * 256  # As it was, but the compiler now knows that each plane is aligned.
    return pair + channel.to(tl.int64) * pairs if PLANES else pair.to(tl.int64) * WIDTH + channel


@triton.jit(do_not_specialize=["first_tile", "pairs", "n", "side"])
def normalize_kernel(
    source: tl.tensor,
    out: tl.tensor,
    rstds: tl.tensor,
    mask: tl.tensor,
    padded_mask: tl.tensor,
    eps: tl.tensor,
    first_tile: tl.tensor,
    pairs: tl.tensor,
    n: tl.tensor,
    side: tl.tensor,
    WIDTH: tl.constexpr,
    PLANES: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Normalize from planes to planes; or from the caller's pairs to padded ones, and pad the mask too."""
    pair, channel = _pairs(tl.program_id(0), TILE), tl.arange(0, BLOCK)
    index, inside = _pairs(first_tile + tl.program_id(0), TILE), (channel < WIDTH)[None, :]
    readable = inside
    if not PLANES:
        index, kept = _locate(index, n, side)
        readable &= kept[:, None]
        if mask is not None:
            kept = tl.load(mask + index, kept, 0)
        tl.store(padded_mask + pair, kept.to(tl.float32))
    x = tl.load(source + _offsets(index[:, None], channel[None, :], pairs, WIDTH, PLANES), readable, 0.0)
    x, rstd, _ = normalize(x, channel, eps, WIDTH)
    tl.store(out + _offsets(pair[:, None], channel[None, :], tl.num_programs(0) * TILE, WIDTH, PLANES), x, inside)
    tl.store(rstds + pair, rstd)


@triton.jit(do_not_specialize=["pairs", "n", "side"])
def normalize_backward_kernel(
    grads: tl.tensor,
    normalized: tl.tensor,
    rstds: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    n: tl.tensor,
    side: tl.tensor,
    WIDTH: tl.constexpr,
    PLANES: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pair, channel = _pairs(tl.program_id(0), TILE), tl.arange(0, BLOCK)
    offsets, inside = _offsets(pair[:, None], channel[None, :], pairs, WIDTH, PLANES), (channel < WIDTH)[None, :]
    grad = tl.load(grads + offsets, inside, 0.0).to(tl.float32)
    values = tl.load(normalized + offsets, inside, 0.0).to(tl.float32)
    # The gradient has come through folded matrices, so its mean is zero already.
    grad = (grad - values * (tl.sum(grad * values, 1) * (1.0 / WIDTH))[:, None]) * tl.load(rstds + pair)[:, None]
    if not PLANES:
        index, real = _locate(pair, n, side)
        offsets, inside = _offsets(index[:, None], channel[None, :], pairs, WIDTH, False), inside & real[:, None]
    tl.store(out + offsets, grad, inside)


@triton.jit
def _project(
    inputs: tl.tuple,
    layer: tl.tuple,
    pair: tl.tensor,
    channel: tl.tensor,
    pairs: tl.tensor,
    SIZES: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The value and the gate's argument, as (channels, pairs). Both read `x`, but the value reads `o` if given."""
    x, o = inputs
    matrices, biases = layer
    DIM, HIDDEN, ROWS, COLUMNS = SIZES
    row = tl.minimum(channel, ROWS - 1)[:, None]  # The stores drop the rest.
    value = tl.zeros((channel.shape[0], pair.shape[0]), tl.float32)
    gate = value
    for first in range(0, DIM, TILE_K):
        term = first + tl.arange(0, TILE_K)
        inside, weights = term < DIM, matrices + row * COLUMNS + term[None, :]
        columns = tl.load(x + _offsets(pair[None, :], term[:, None], pairs, DIM, False), inside[:, None], 0.0)
        gate = tl.dot(tl.load(weights + ROWS * COLUMNS, inside[None, :], 0.0), columns, gate, PRECISION)
        if o is None:
            value = tl.dot(tl.load(weights, inside[None, :], 0.0), columns, value, PRECISION)
    if o is not None:
        for first in range(0, HIDDEN, TILE_K):
            term = first + tl.arange(0, TILE_K)
            inside, weights = term < HIDDEN, matrices + row * COLUMNS + term[None, :]
            columns = tl.load(o + _offsets(pair[None, :], term[:, None], pairs, HIDDEN, True), inside[:, None], 0.0)
            value = tl.dot(tl.load(weights, inside[None, :], 0.0), columns, value, PRECISION)
    return value + tl.load(biases + row), gate + tl.load(biases + ROWS + row)


@triton.jit(do_not_specialize=["first_row", "first_tile", "pairs", "n", "side"])
def gated_kernel(
    x: tl.tensor,
    o: tl.tensor,
    mask: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    upstream: tl.tensor,
    bias_sums: tl.tensor,
    first_row: tl.tensor,
    first_tile: tl.tensor,
    pairs: tl.tensor,
    n: tl.tensor,
    side: tl.tensor,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
    LAYERS: tl.constexpr,
    ADDS: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """`LAYERS` gated projections, from `first_row` on: to masked planes, or with `o` to the caller's pairs.

    With `ADDS` it adds to what is there. Given the `upstream` gradient of one such result, it writes those of the value
    and the gate's argument instead, as planes, and their sums over each tile.
    """
    ROWS: tl.constexpr = HIDDEN if o is None else DIM
    BLOCKS: tl.constexpr = (ROWS + TILE_N - 1) // TILE_N
    tile, block = tl.program_id(0) // (LAYERS * BLOCKS), tl.program_id(0) % (LAYERS * BLOCKS)
    pair, channel = _pairs(tile, TILE_M), block % BLOCKS * TILE_N + tl.arange(0, TILE_N)
    first_row += block // BLOCKS * 2 * ROWS
    layer = matrices + first_row * COLUMNS, biases + first_row
    slab = tl.num_programs(0) // (LAYERS * BLOCKS) * TILE_M
    value, gate = _project((x, o), layer, pair, channel, slab, (DIM, HIDDEN, ROWS, COLUMNS), PRECISION, TILE_K)
    gate, row, placed = sigmoid(gate), channel[:, None], _pairs(first_tile + tile, TILE_M)[None, :]
    if o is None:
        offsets, inside = _offsets(placed, block // BLOCKS * ROWS + row, pairs, ROWS, True), row < ROWS
        factor = tl.load(mask + pair)[None, :]
    else:
        index, real = _locate(placed, n, side)
        offsets, inside, factor = _offsets(index, row, pairs, ROWS, False), real & (row < ROWS), 1.0

    if upstream is None:
        result = (value * gate * factor).to(x.dtype.element_ty)
        if ADDS:
            result = tl.load(out + offsets, inside).to(tl.float32) + result.to(tl.float32)
        tl.store(out + offsets, result, inside)
    else:
        grads = gate_backward(tl.load(upstream + offsets, inside, 0.0).to(tl.float32) * factor, value, gate)
        for part in tl.static_range(2):
            tl.store(out + _offsets(pair[None, :], part * ROWS + row, pairs, ROWS, True), grads[part], row < ROWS)
            sums = bias_sums + (tile.to(tl.int64) * 2 + part) * ROWS + channel
            tl.store(sums, tl.sum(grads[part], 1), channel < ROWS)
