"""The row and tensor quantizers. A scale spans many tiles, so one pass finds the magnitudes and another casts."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantlib.formats import BLOCK, TENSOR, ceil_div
from quantlib.jit.fp8 import (
    ROW_MULTIPLE,
    amax_bits,
    block_scale,
    interleaved,
    load_tile,
    round_up,
    store_data,
    stored_rows,
    to_fp8,
)
from quantlib.launch import Launch
from quantlib.quantize.source import Formats, Source
from quantlib.target import Target

# What an orientation's scales span; 0 if it is not wanted.
ROWS, WHOLE = tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _slots(
    maxima: tl.tensor, rows: tl.tensor, row_block: tl.tensor, column_block: tl.tensor, WAYS: tl.constexpr
) -> tl.tuple:
    """Where a tile's rows and its columns have their maxima. The tensor's own comes first, in a run of its own."""
    of_rows = maxima + 128
    of_columns = of_rows + round_up(rows.to(tl.int64), 128)
    return of_rows + row_block * 128 + interleaved(WAYS), of_columns + column_block * 128 + tl.arange(0, 128)


@triton.jit(do_not_specialize=["rows", "column_groups", "row_stride_groups"])
def amax_kernel(
    source: tl.tensor,
    maxima: tl.tensor,
    rows: tl.tensor,
    column_groups: tl.tensor,
    row_stride_groups: tl.tensor,
    column_stride: tl.tensor,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    SPAN_T: tl.constexpr,
) -> None:
    """`maxima` starts as zeros. Unlike a sum, a maximum does not depend on the order of the atomics."""
    sizes = rows, column_groups, row_stride_groups, column_stride
    x, row_block, column_block, _ = load_tile(source, tl.program_id(0), sizes, GROUP, 1)
    of_rows, of_columns = _slots(maxima, rows, row_block, column_block, 1)
    if SPAN == ROWS:
        tl.atomic_max(of_rows, amax_bits(x), sem="relaxed")
    if SPAN_T == ROWS:
        tl.atomic_max(of_columns, amax_bits(tl.trans(x)), sem="relaxed")
    if SPAN == WHOLE or SPAN_T == WHOLE:
        tl.atomic_max(maxima, tl.max(amax_bits(x), 0), sem="relaxed")


@triton.jit
def _store(
    x: tl.tensor,
    amax: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    place: tl.tuple,
    SPAN: tl.constexpr,
    ROW_WAYS: tl.constexpr,
    COLUMN_WAYS: tl.constexpr,
    POW2: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    FP8: tl.constexpr = data.dtype.element_ty
    row_block, step, rows, columns = place
    stored = stored_rows(row_block, round_up(rows.to(tl.int64), ROW_MULTIPLE), ROW_WAYS)
    scale = block_scale(amax, FP8, POW2)
    row = row_block * 128 + interleaved(ROW_WAYS)
    tl.store(scales + row, scale, mask=(row == 0 if SPAN == WHOLE else stored) & (step == 0))
    values = to_fp8(x, scale[:, None], FP8, POW2, VIA_FP16)
    store_data(values, data, row_block, step, tl.cdiv(columns.to(tl.int64), 128), stored, ROW_WAYS, COLUMN_WAYS)


@triton.jit(do_not_specialize=["rows", "column_groups", "row_stride_groups"])
def cast_kernel(
    source: tl.tensor,
    maxima: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    data_t: tl.tensor,
    scales_t: tl.tensor,
    rows: tl.tensor,
    column_groups: tl.tensor,
    row_stride_groups: tl.tensor,
    column_stride: tl.tensor,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    SPAN_T: tl.constexpr,
    WAYS: tl.constexpr,
    POW2: tl.constexpr,
    POW2_T: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    """Cast one tile. The programs go backwards, since the end of the matrix is still in L2."""
    sizes = rows, column_groups, row_stride_groups, column_stride
    x, row_block, column_block, columns = load_tile(
        source, tl.num_programs(0) - 1 - tl.program_id(0), sizes, GROUP, WAYS
    )
    of_rows, of_columns = _slots(maxima, rows, row_block, column_block, WAYS)
    whole = maxima + tl.zeros((128,), tl.int32)
    if data is not None:
        amax = tl.load(whole if SPAN == WHOLE else of_rows)
        _store(x, amax, data, scales, (row_block, column_block, rows, columns), SPAN, WAYS, 1, POW2, VIA_FP16)
    if data_t is not None:
        # Volatile, or a tensor's two casts would become one that feeds both stores, which ptxas miscompiles.
        amax = tl.load(whole if SPAN_T == WHOLE else of_columns, volatile=SPAN_T == WHOLE)
        _store(
            tl.trans(x),
            amax,
            data_t,
            scales_t,
            (column_block, row_block, columns, rows),
            SPAN_T,
            1,
            WAYS,
            POW2_T,
            VIA_FP16,
        )


def launcher(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, formats: Formats, target: Target
) -> Callable[[Tensor, list[Tensor]], None]:
    """A function that fills the buffers of such a matrix and then of its transpose, for each that has a format."""
    source = Source.of(shape, strides, formats)
    spans = [0 if s is None else (WHOLE if s.block == TENSOR else ROWS).value for s in source.formats]
    config, pow2 = source.config(target), [s is None or s.pow2 for s in source.formats]
    measure = Launch(amax_kernel, source.tiles, (*source.sizes, *spans), config)
    scalars = *source.sizes, *spans, config.interleave, *pow2, target.casts_via_fp16
    cast = Launch(cast_kernel, source.tiles, scalars, config)
    slots = BLOCK * (1 + ceil_div(source.rows, BLOCK) + ceil_div(source.columns, BLOCK))

    def fill(x: Tensor, buffers: list[Tensor]) -> None:
        maxima = torch.zeros(slots, dtype=torch.int32, device=x.device)
        measure(x, maxima)
        cast(x, maxima, *source.outputs(buffers))

    return fill
