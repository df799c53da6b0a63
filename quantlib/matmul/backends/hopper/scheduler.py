"""Which tiles the "hopper" kernel computes, and where each one's operands and result lie.

`split` is (count, table, ranges). A single GEMM has none of them, and a batch has only the count of its matrices.
A K-grouped one has a count and the metadata's `groups`. Evenly spaced ranges of rows have only a `StridedRanges`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantlib.quantize.grouped.metadata_kernel import k_blocks_of


@gluon.jit
def _tiles_of_a_matrix(sizes: gl.tuple) -> gl.tensor:
    return gl.cdiv(sizes[0], 256) * gl.cdiv(sizes[1], 128)


@gluon.jit
def tile_count(sizes: gl.tuple, split: gl.tuple) -> gl.tensor:
    tiles = _tiles_of_a_matrix(sizes)
    return tiles if split[0] is None else split[0] * tiles


@gluon.jit
def sweep(tile: gl.tensor, rows: gl.tensor, columns: gl.tensor, group: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Its row and column among the tiles. `group` rows sweep the columns together, so a wave reads few of either."""
    per_group = group * columns
    first, within = tile // per_group * group, tile % per_group
    height = gl.minimum(rows - first, group)
    return first + within % height, within // height


@gluon.jit
def _corner(tile: gl.tensor, sizes: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
    row, column = sweep(tile, gl.cdiv(sizes[0], 256), gl.cdiv(sizes[1], 128), sizes[5])
    return row * 256, column * 128


@gluon.jit
def locate(tile: gl.tensor, sizes: gl.tuple, split: gl.tuple) -> gl.tuple:
    """What a tile reads: its first rows of `a` and `b`, its first steps in them, and its number of steps.

    And what it writes: its first row and column, and the rows at which its matrix begins and ends.
    """
    m, n, steps = sizes[0], sizes[1], sizes[2]
    count, table, ranges = split
    if count is None:
        row, column = _corner(tile, sizes)
        if ranges is None:
            place = (row, column, 0, 0, steps), (row, column, 0, m)
        else:
            length, source, source_pitch, destination, destination_pitch = ranges
            run, within = row // length, row % length
            out_row = destination + run * destination_pitch + within
            place = (source + run * source_pitch + within, column, 0, 0, steps), (out_row, column, 0, out_row + 256)
    else:
        index = tile // _tiles_of_a_matrix(sizes)
        row, column = _corner(tile % _tiles_of_a_matrix(sizes), sizes)
        if table is None:
            reads = index * m + row, index * n + column, 0, 0, steps
        else:
            index, first, blocks = k_blocks_of(table, index)
            reads = row, column, first, first, blocks
        place = reads, (index * m + row, column, 0, index * m + m)
    return place
