"""The blockwise quantizer: one read of a matrix gives it quantized along either axis or both."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantlib.formats import BLOCK, ceil_div, kernel_flags
from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.jit.fp8 import load_tile, pick, store_orientations
from quantlib.jit.strips import STRIP_CONFIG, locate_strip, store_blocks, strip_count
from quantlib.launch import Launch, launch
from quantlib.quantize.source import HOPPER_RUN, HOPPER_TILE, RUN_TILES, Formats, Source
from quantlib.target import Target
from quantlib.tuning import Config, config_for

_RUNS_FOR_AN_SM = 24  # With fewer, the last wave costs more than runs gain.


@triton.jit
def _quantize_tile(
    source: tl.tensor,
    outputs: tl.tuple,
    tile: tl.tensor,
    sizes: tl.tuple,
    GROUP: tl.constexpr,
    WAYS: tl.constexpr,
    SHARING: tl.constexpr,
    POW2: tl.constexpr,
    SHARING_T: tl.constexpr,
    POW2_T: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    x, row_block, column_block, columns = load_tile(source, tile, sizes, GROUP, WAYS)
    place = row_block, column_block, sizes[0], columns
    store_orientations(x, outputs, place, WAYS, SHARING, POW2, SHARING_T, POW2_T, VIA_FP16)


# Triton would turn a size of 1 into a constant. The compiler then knows that most of the tile is zero and shares one
# conversion between several stores, which ptxas before 13.3 miscompiles into stray bytes (Triton issue 11111).
SIZES = ["rows", "column_groups", "row_stride_groups"]
WEIGHT_SIZES = ["rows_0", "groups_0", "rows_1", "groups_1", "rows_2", "groups_2"]
STACK_SIZES = ["rows", "column_groups", "second_start", "third_start"]


@dependent_launch
@triton.jit(do_not_specialize=SIZES)
def quantize_kernel(
    source: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    data_t: tl.tensor,
    scales_t: tl.tensor,
    rows: tl.tensor,
    column_groups: tl.tensor,
    row_stride_groups: tl.tensor,
    column_stride: tl.tensor,
    GROUP: tl.constexpr,
    WAYS: tl.constexpr,
    SHARING: tl.constexpr,
    POW2: tl.constexpr,
    SHARING_T: tl.constexpr,
    POW2_T: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    outputs, sizes = (data, scales, data_t, scales_t), (rows, column_groups, row_stride_groups, column_stride)
    _quantize_tile(source, outputs, tl.program_id(0), sizes, GROUP, WAYS, SHARING, POW2, SHARING_T, POW2_T, VIA_FP16)


@dependent_launch
@triton.jit(do_not_specialize=SIZES)
def strip_kernel(
    source: tl.tensor, data: tl.tensor, scales: tl.tensor,
    rows: tl.tensor, column_groups: tl.tensor, row_stride_groups: tl.tensor, column_stride: tl.tensor,
    GROUP: tl.constexpr, POW2: tl.constexpr, VIA_FP16: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    columns, row_stride = column_groups.to(tl.int64) * GROUP, row_stride_groups.to(tl.int64) * GROUP
    row, step, column, inside = locate_strip(rows, columns)
    x = tl.load(source + row[:, None] * row_stride + column * column_stride, inside, 0.0)
    store_blocks(x, data, scales, row, step, rows, columns, POW2, VIA_FP16)


@triton.jit
def tile_count(rows: tl.tensor, column_groups: tl.tensor) -> tl.tensor:
    return tl.cdiv(rows, 128) * tl.cdiv(column_groups, 8)


@triton.jit
def weight_at(tile: tl.tensor, first: tl.tuple, second: tl.tuple, third: tl.tuple) -> tl.tuple:
    """A tile's number in its own weight, and that weight: its values, data, scales, rows and groups of columns.

    With Triton 3.6, branches in place of these selects spill on Blackwell and do not compile for AMD.
    """
    end = tile_count(first[3], first[4])
    ends = end, end + tile_count(second[3], second[4])
    weight: tl.tuple = ()
    for field in tl.static_range(5):
        weight += (pick(tile, ends, first[field], second[field], third[field]),)
    return tile - pick(tile, ends, 0, ends[0], ends[1]), weight


@dependent_launch
@triton.jit(do_not_specialize=[*SIZES, *WEIGHT_SIZES])
def with_weights_kernel(
    source: tl.tensor, data: tl.tensor, scales: tl.tensor, data_t: tl.tensor, scales_t: tl.tensor,
    weight_0: tl.tensor, data_0: tl.tensor, scales_0: tl.tensor,
    weight_1: tl.tensor, data_1: tl.tensor, scales_1: tl.tensor,
    weight_2: tl.tensor, data_2: tl.tensor, scales_2: tl.tensor,
    rows: tl.tensor, column_groups: tl.tensor, row_stride_groups: tl.tensor,
    rows_0: tl.tensor, groups_0: tl.tensor, rows_1: tl.tensor, groups_1: tl.tensor,
    rows_2: tl.tensor, groups_2: tl.tensor,
    WAYS: tl.constexpr, SHARING: tl.constexpr, SHARING_T: tl.constexpr, WEIGHT_SHARING: tl.constexpr,
    TRANSPOSED: tl.constexpr, VIA_FP16: tl.constexpr,
) -> None:  # fmt: skip
    """`quantize_kernel` for a matrix, and then for the tiles of contiguous weights, as far as the grid goes.

    All scales are powers of two, and all widths are in groups of 16.
    """
    wait_for_previous_kernel()
    tile = tl.program_id(0) - tile_count(rows, column_groups)
    if tile < 0:
        outputs, sizes = (data, scales, data_t, scales_t), (rows, column_groups, row_stride_groups, 1)
        _quantize_tile(source, outputs, tl.program_id(0), sizes, 16, WAYS, SHARING, True, SHARING_T, True, VIA_FP16)
    else:
        tile, weight = weight_at(
            tile, (weight_0, data_0, scales_0, rows_0, groups_0), (weight_1, data_1, scales_1, rows_1, groups_1),
            (weight_2, data_2, scales_2, rows_2, groups_2),
        )  # fmt: skip
        _quantize_tile(
            weight[0], (None, None, weight[1], weight[2]) if TRANSPOSED else (weight[1], weight[2], None, None), tile,
            (weight[3], weight[4], weight[4], 1), 16, WAYS, WEIGHT_SHARING, True, WEIGHT_SHARING, True, VIA_FP16,
        )  # fmt: skip


@triton.jit
def stacked_source(sources: tl.tuple, starts: tl.tuple, column_groups: tl.tensor) -> tl.tuple:
    """The matrix that has the program's tile, the tile's number in that, and its row of tiles in the stack."""
    tile = tl.program_id(0)
    source = pick(tile, starts, sources[0], sources[1], sources[2])
    return source, tile - pick(tile, starts, 0, starts[0], starts[1]), (tile // tl.cdiv(column_groups, 8)).to(tl.int64)


@dependent_launch
@triton.jit(do_not_specialize=STACK_SIZES)
def stacked_kernel(
    source: tl.tensor, second: tl.tensor, third: tl.tensor,
    data: tl.tensor, scales: tl.tensor, data_t: tl.tensor, scales_t: tl.tensor,
    rows: tl.tensor, column_groups: tl.tensor, second_start: tl.tensor, third_start: tl.tensor,
    WAYS: tl.constexpr, SHARING: tl.constexpr, POW2: tl.constexpr, VIA_FP16: tl.constexpr,
) -> None:  # fmt: skip
    """The tiles of contiguous matrices, one below the other. Each starts at a tile. The width is in groups of 16."""
    wait_for_previous_kernel()
    source, tile, row_block = stacked_source((source, second, third), (second_start, third_start), column_groups)
    x, _, column_block, columns = load_tile(source, tile, (rows, column_groups, column_groups, 1), 16, WAYS)
    place = row_block, column_block, rows, columns
    store_orientations(x, (data, scales, data_t, scales_t), place, WAYS, SHARING, POW2, SHARING, POW2, VIA_FP16)


@triton.jit
def _mixed(index: tl.tensor, SEED: tl.constexpr) -> tl.tensor:
    """An odd, pseudo-random 32-bit key for each index."""
    key = (index.to(tl.uint32) + SEED) * 0x2C1B3C6D
    key = (key ^ (key >> 15)) * 0x297A2D39
    return ((key ^ (key >> 14)) | 1).to(tl.uint64)


@triton.jit
def _hash_tile(x: tl.tensor) -> tl.tensor:
    """A nonzero hash: the sum of the tile's 32-bit words, each times two keys that together are its own.

    A thread of four warps holds every eighth row, so the first sum takes one instruction for each word.
    """
    if x.dtype == tl.float32:
        words = x.to(tl.uint32, bitcast=True)
    else:
        low, high = tl.split(x.to(tl.uint16, bitcast=True).to(tl.uint32).reshape(128, 64, 2))
        words = low | (high << 16)
    WIDTH: tl.constexpr = words.shape[1]
    sums = tl.sum(words.reshape(16, 8, WIDTH).to(tl.uint64) * _mixed(tl.arange(0, 16), 1)[:, None, None], 0)
    places = tl.arange(0, 8)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return (tl.sum(tl.sum(sums * _mixed(places, 1000), 1), 0) * 2 + 1).to(tl.int64, bitcast=True)


@triton.jit(do_not_specialize=SIZES)
def hash_kernel(
    source: tl.tensor,
    hashes: tl.tensor,
    rows: tl.tensor,
    column_groups: tl.tensor,
    row_stride_groups: tl.tensor,
    column_stride: tl.tensor,
    GROUP: tl.constexpr,
) -> None:
    """Each tile's hash. In one kernel with the quantizer, it would take twice as long."""
    tile, sizes = tl.program_id(0), (rows, column_groups, row_stride_groups, column_stride)
    tl.store(hashes + tile, _hash_tile(load_tile(source, tile, sizes, GROUP, 1)[0]))


@triton.jit(do_not_specialize=SIZES)
def refresh_kernel(
    source: tl.tensor,
    hashes: tl.tensor,
    old_hashes: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    data_t: tl.tensor,
    scales_t: tl.tensor,
    rows: tl.tensor,
    column_groups: tl.tensor,
    row_stride_groups: tl.tensor,
    column_stride: tl.tensor,
    GROUP: tl.constexpr,
    WAYS: tl.constexpr,
    SHARING: tl.constexpr,
    POW2: tl.constexpr,
    SHARING_T: tl.constexpr,
    POW2_T: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    """`quantize_kernel`, for the tiles whose hashes have changed."""
    tile, sizes = tl.program_id(0), (rows, column_groups, row_stride_groups, column_stride)
    found = tl.load(hashes + tile)
    if found != tl.load(old_hashes + tile):
        tl.debug_barrier()  # Every warp must have read the old hash.
        tl.store(old_hashes + tile, found)
        outputs = data, scales, data_t, scales_t
        _quantize_tile(source, outputs, tile, sizes, GROUP, WAYS, SHARING, POW2, SHARING_T, POW2_T, VIA_FP16)


def _launch(kernel: Any, source: Source, target: Target) -> Launch:
    config = source.config(target)
    flags = kernel_flags(*source.formats)
    return Launch(kernel, source.tiles, (*source.sizes, config.interleave, *flags, target.casts_via_fp16), config)


def _hopper_launcher(source: Source, target: Target) -> Callable[[Tensor, list[Tensor]], None]:
    """A large matrix, such as a stack of experts, takes runs of tiles. That kernel copies 16 bytes at a time."""
    from quantlib.quantize.grouped.hopper_kernel import hopper_gather_kernel
    from quantlib.quantize.hopper_kernel import hopper_quantize_kernel

    sharing, (rows, *widths) = kernel_flags(*source.formats)[::2], source.sizes[:3]
    by_tile = Launch(hopper_quantize_kernel, source.tiles, (rows, *widths, *sharing), HOPPER_TILE)
    scalars = rows // BLOCK, *widths, rows, 1, RUN_TILES, *sharing
    by_run = Launch(hopper_gather_kernel, source.runs, scalars, HOPPER_RUN)
    large = rows % BLOCK == 0 and source.runs >= _RUNS_FOR_AN_SM * target.sms

    def fill(x: Tensor, buffers: list[Tensor]) -> None:
        if large and x.data_ptr() % 16 == 0:
            by_run(x, None, None, *source.outputs(buffers), None)
        else:
            by_tile(x, *source.outputs(buffers))

    return fill


def launcher(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, formats: Formats, target: Target
) -> Callable[[Tensor, list[Tensor]], None]:
    """A function that fills the buffers of such a matrix and then of its transpose, for each that has a format."""
    source = Source.of(shape, strides, formats)
    if (
        source.rows < BLOCK
        and source.formats[1] is None
        and (scaling := source.formats[0])
        and scaling.is_blockwise_by_row
    ):
        scalars = *source.sizes, scaling.pow2, target.casts_via_fp16
        strips = Launch(strip_kernel, strip_count(source.rows, source.columns), scalars, STRIP_CONFIG)
        return lambda x, buffers: strips(x, *source.outputs(buffers)[:2])
    if source.suits_hopper(target, dtype):
        return _hopper_launcher(source, target)
    start = _launch(quantize_kernel, source, target)
    return lambda x, buffers: start(x, *source.outputs(buffers))


def refreshers(source: Source, target: Target) -> tuple[Launch, Launch]:
    return Launch(hash_kernel, source.tiles, source.sizes, Config(warps=4)), _launch(refresh_kernel, source, target)


def launch_with_weights(
    x: Tensor, source: Source, buffers: list[Tensor], weights: list[list[Tensor]], formats: Formats, target: Target
) -> None:
    """Fill the `buffers` of `x`. Each of up to three weights is given with the data and scales to fill.

    Those are of the one orientation that has a format among `formats`.
    """
    transposed, (of_weights,) = formats[0] is None, filter(None, formats)
    sharing = [scaling.sharing if scaling else "none" for scaling in source.formats]
    padded = [*weights, weights[0], weights[0]][:3]
    spills = x.dtype == torch.float32 and "close" in sharing
    config = config_for("quantize_heavy", target) if spills else source.config(target)
    tiles = source.tiles + sum(
        ceil_div(weight.shape[0], BLOCK) * ceil_div(weight.shape[1], BLOCK) for weight, *_ in weights
    )
    sizes = [size for weight, *_ in padded for size in (weight.shape[0], weight.shape[1] // 16)]
    tensors, sizes = (x, *source.outputs(buffers), *itertools.chain(*padded)), [*source.sizes[:3], *sizes]
    if transposed and not of_weights.has_mx_layout and source.suits_hopper(target, x.dtype, weights[0][0].dtype):
        from quantlib.quantize.hopper_kernel import hopper_with_weights_kernel

        launch(hopper_with_weights_kernel, tiles, HOPPER_TILE, tensors, (*sizes, *sharing))
    else:
        flags = config.interleave, *sharing, of_weights.sharing, transposed, target.casts_via_fp16
        launch(with_weights_kernel, tiles, config, tensors, (*sizes, *flags))
