"""The kernel of `plan_groups`, and the helpers with which GEMM kernels read its tables."""

import triton
import triton.language as tl

from quantlib.quantize.grouped import metadata as layout

TILE_ROWS, TILE_START, WIDTH = map(tl.constexpr, (layout.TILE_ROWS, layout.TILE_START, layout.TABLE_WIDTH))
LENGTH, FIRST_BLOCK, LONGEST = map(tl.constexpr, (layout.LENGTH, layout.FIRST_BLOCK, layout.LONGEST))
PAIR = tl.constexpr(5)
_RUN = tl.constexpr(256)


@triton.jit
def row_tile(tiles: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Its group, its first row in `a` and in the result, and the result's rows at which its group begins and ends."""
    entry = tiles + (index + 1) * WIDTH
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4)


@triton.jit
def row_pair(tiles: tl.tensor, index: tl.tensor) -> tl.tuple:
    """The group of a pair of tiles, its first row in the result, and the row at which that group ends."""
    entry = tiles + (index + 1) * WIDTH + PAIR
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def k_blocks_of(groups: tl.tensor, rank: tl.tensor) -> tl.tuple:
    """A group, its first aligned block and its number of blocks. Taking long groups first evens out the SMs' work."""
    group = tl.load(groups + rank * WIDTH + LONGEST)
    entry = groups + group * WIDTH
    return group, tl.load(entry + FIRST_BLOCK), (tl.load(entry + LENGTH) + 127) // 128


@triton.jit
def _bounds(offsets: tl.tensor, group: tl.tensor, count: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """A group's start and end. From group `count` on, the end is `rows`."""
    start = tl.load(offsets + tl.minimum(group, count) - 1, group > 0, 0)
    return start, tl.where(group < count, tl.load(offsets + group, group < count, 0), rows)


@triton.jit
def _tile_count(length: tl.tensor, lead: tl.tensor) -> tl.tensor:
    return tl.where(length > 0, (length + lead + TILE_ROWS - 1) // TILE_ROWS, 0)


@triton.jit
def _store_row(table: tl.tensor, row: tl.tensor, values: tl.tuple, mask: tl.tensor) -> None:
    for column in tl.static_range(len(values)):
        tl.store(table + row * WIDTH + column, values[column], mask)


@triton.jit(do_not_specialize=["count", "rows", "capacity"])
def plan_kernel(
    offsets: tl.tensor,
    groups: tl.tensor,
    blocks: tl.tensor,
    tiles: tl.tensor,
    valid: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    ALIGNED_A: tl.constexpr,
    ALIGNED_OUT: tl.constexpr,
) -> None:
    """A program for each group, and a last one for the rows past them. Each checks all the offsets."""
    group = tl.program_id(0)
    start, end = _bounds(offsets, group, count, rows)
    bad, first_block, first_tile, first_pair, rank = 0, 0, 0, 0, 0
    for run in range(0, count + 1, _RUN):
        other = run + tl.arange(0, _RUN)
        starts, ends = _bounds(offsets, other, count, rows)
        bad += tl.sum((ends < starts).to(tl.int32))
        lengths, earlier = (ends - starts).to(tl.int32), other < group
        leads = 0 if ALIGNED_A else starts.to(tl.int32) % TILE_START
        first_block += tl.sum(tl.where(earlier, (lengths + 127) // 128, 0))
        first_tile += tl.sum(tl.where(earlier, _tile_count(lengths, leads), 0))
        first_pair += tl.sum(tl.where(earlier, (_tile_count(lengths, leads) + 1) // 2, 0))
        ahead = (lengths > end - start) | ((lengths == end - start) & earlier)
        rank += tl.sum((ahead & (other < count)).to(tl.int32))

    good, tail = bad == 0, group == count
    start, end = tl.where(good, start, 0).to(tl.int32), tl.where(good | tail, end, 0).to(tl.int32)
    first_block, first_tile = tl.where(good, first_block, 0), tl.where(good, first_tile, 0)
    first_pair = tl.where(good, first_pair, 0)
    block_count = tl.where(tail, capacity - first_block, (end - start + 127) // 128)
    a_row, out_row, out_end = first_block * 128 if ALIGNED_A else start, start, end
    if ALIGNED_OUT:
        out_row, out_end = first_block * 128, (first_block + block_count) * 128
    _store_row(groups, group, (start, end - start, first_block), None)
    _store_row(groups + LONGEST + 1, group, (a_row, out_row, out_end), None)
    tl.store(groups + tl.where(good & ~tail, rank, group) * WIDTH + LONGEST, tl.where(tail, 0, group))

    for run in range(0, block_count, _RUN):
        index = run + tl.arange(0, _RUN)
        entry, first = blocks + (first_block + index) * 2, tl.where(tail, 0, start + index * 128)
        tl.store(entry, first, index < block_count)
        tl.store(entry + 1, tl.where(tail, 0, end - first), index < block_count)
    lead = a_row % TILE_START
    tile_count = _tile_count(out_end - out_row, lead)
    for run in range(0, tile_count, _RUN):
        index = run + tl.arange(0, _RUN)
        shift = index * TILE_ROWS - lead
        values = tl.where(tail, -1, group), a_row + shift, out_row + shift, out_row, out_end
        _store_row(tiles, 1 + first_tile + index, values, index < tile_count)
        pair = values[0], values[2], out_end
        _store_row(tiles + PAIR, 1 + first_pair + index // 2, pair, (index < tile_count) & (index % 2 == 0))
    _store_row(tiles, 0, (first_tile + tile_count, first_pair + (tile_count + 1) // 2), tail)
    tl.store(valid, tl.where(good, 1, 0), tail)
