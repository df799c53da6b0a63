"""Which 128x256 tiles the wide kernel computes, and where each one's operands and result lie.

`split` is (count, table, pitch, ranges), which may be None or hold None. A single GEMM has none, and a batch only the
count of its matrices. A K-grouped one has a count and the metadata's `groups`, and an M-grouped one its `tiles` and a
pitch. Evenly spaced ranges of rows have only a `StridedRanges`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantlib.quantize.grouped.metadata_kernel import k_blocks_of, row_tile


@gluon.jit
def sweep(tile: gl.tensor, rows: gl.tensor, columns: gl.tensor, group: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Its row and column among the tiles. `group` rows sweep the columns together, so a wave reads few of either."""
    per_group = group * columns
    first, within = tile // per_group * group, tile % per_group
    height = gl.minimum(rows - first, group)
    return first + within % height, within // height


@gluon.jit
def _tiles_of_a_matrix(sizes: gl.tuple) -> gl.tensor:
    return gl.cdiv(sizes[0], 128) * gl.cdiv(sizes[1], 256)


@gluon.jit
def tile_counts(sizes: gl.tuple, split: gl.tuple, GATED: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The number of whole tiles, and of all. If half the blocks would sit out the last wave, its tiles are halved.

    Gated ones never are. For an M-grouped GEMM, the first of `sizes` counts 128 rows for each of the metadata's tiles.
    """
    tiles = _tiles_of_a_matrix(sizes) * (1 if split[0] is None else split[0])
    last = 0 if GATED else tiles % gl.num_programs(0)
    halved = gl.where(2 * last <= gl.num_programs(0), last, 0)
    return tiles - halved, tiles + halved


@gluon.jit
def locate(tile: gl.tensor, whole: gl.tensor, sizes: gl.tuple, split: gl.tuple, GATED: gl.constexpr) -> gl.tuple:
    """What a tile reads: its first row of `a`, its halves' first rows of `b`, its first steps in both, and its steps.

    And what it writes: its first row, its halves' first columns, the rows at which its matrix begins and ends, and the
    group whose bias it adds, or -1. With `GATED`, the halves lie in the two halves of `b`. `whole` is the number of
    whole tiles, or None if this is one. Any other has its right half outside the result.
    """
    m, n, steps, _, _, group = sizes
    count, table, pitch, ranges = split
    if whole is not None:
        beyond, tile = tile - whole, gl.minimum(tile, (tile + whole) >> 1)
    within = tile if count is None else tile % _tiles_of_a_matrix(sizes)
    index, column = sweep(within, gl.cdiv(m, 128), gl.cdiv(n, 256), group)
    left = column * (128 if GATED else 256)
    right = left + (n // 2 if GATED else 128)
    if whole is not None:
        left, right = gl.where(beyond < 0, left, left + (beyond & 1) * 128), gl.where(beyond < 0, right, n)
    a_row, b_row, a_step, b_step = index * 128, 0, 0, 0
    row, begin, end, owner = a_row, 0, m, 0
    if pitch is not None:
        owner, a_row, row, begin, end = row_tile(table, index)
        b_row, b_step, steps = owner * pitch, gl.where(pitch == 0, owner * steps, 0), gl.where(owner < 0, 0, steps)
    elif count is not None:
        matrix = tile // _tiles_of_a_matrix(sizes)
        if table is None:
            a_row, b_row = matrix * m + a_row, matrix * n
        else:
            matrix, a_step, steps = k_blocks_of(table, matrix)
            b_step = a_step
        row, end = matrix * m + row, matrix * m + m
    elif ranges[0] is not None:
        length, source, source_pitch, destination, destination_pitch = ranges
        run, offset = a_row // length, a_row % length
        a_row, row = source + run * source_pitch + offset, destination + run * destination_pitch + offset
        end = row + 128
    if whole is not None:
        steps = gl.where(left < n, steps, 0)
    b_rows = b_row + left, b_row + gl.where(right < n, right, left)
    return (a_row, b_rows, a_step, b_step, steps), (row, (left, right), begin, end, owner)
