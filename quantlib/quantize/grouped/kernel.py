"""The kernel of `gather`: the blockwise quantizer, with a table that says which rows each tile holds."""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantlib.formats import BLOCK, ceil_div, kernel_flags
from quantlib.jit.fp8 import interleaved, store_quantized
from quantlib.launch import Launch
from quantlib.quantize.op import formats_named
from quantlib.quantize.source import HOPPER_RUN, RUN_TILES, Source, group_of
from quantlib.target import Target
from quantlib.tuning import config_for


@triton.jit
def gathered_rows(
    blocks: tl.tensor, order: tl.tensor, within: tl.tensor, sizes: tl.tuple, REPEATS: tl.constexpr
) -> tl.tuple:
    """The source's rows for those `within` the program's tile, which of them exist, and its place among the tiles."""
    count, steps, height = sizes
    if REPEATS > 1:  # Rows that are picked several times then stay in L2.
        block, column_block = tl.program_id(0) % count, tl.program_id(0) // count
    else:
        block, column_block = tl.program_id(0) // steps, tl.program_id(0) % steps
    if blocks is None:
        skipped = block % tl.cdiv(height, 128) * 128
        first, left = block // tl.cdiv(height, 128) * height + skipped, height - skipped
    else:
        first, left = tl.load(blocks + 2 * block), tl.load(blocks + 2 * block + 1)
    row, kept = first + within, within < left
    if order is not None:
        row = tl.load(order + row, kept, 0).to(tl.uint32) // REPEATS
    return row.to(tl.int64), kept, block.to(tl.int64), column_block.to(tl.int64)


@triton.jit(do_not_specialize=["count", "column_groups", "row_stride_groups", "height"])
def gather_kernel(
    source: tl.tensor,
    blocks: tl.tensor,
    order: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    data_t: tl.tensor,
    scales_t: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    column_groups: tl.tensor,
    row_stride_groups: tl.tensor,
    height: tl.tensor,
    REPEATS: tl.constexpr,
    GROUP: tl.constexpr,
    WAYS: tl.constexpr,
    SHARING: tl.constexpr,
    POW2: tl.constexpr,
    SHARING_T: tl.constexpr,
    POW2_T: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    rows, columns = count.to(tl.int64) * 128, column_groups.to(tl.int64) * GROUP
    sizes = count, tl.cdiv(columns, 128).to(tl.int32), height
    row, kept, row_block, column_block = gathered_rows(blocks, order, interleaved(WAYS), sizes, REPEATS)
    column = tl.arange(0, 128)
    in_row = column < tl.minimum(columns - column_block * 128, 128).to(tl.int32)
    starts = source + column_block * 128 + row * row_stride_groups * GROUP
    x = tl.load(starts[:, None] + column[None, :], kept[:, None] & in_row[None, :], 0)

    if sums is not None:
        tl.store(sums + row_block * columns + column_block * 128 + column, tl.sum(x.to(tl.float32), 0), in_row)
    if data is not None:
        store_quantized(x, data, scales, row_block, column_block, rows, columns, WAYS, 1, SHARING, POW2, VIA_FP16)
    if data_t is not None:
        store_quantized(
            tl.trans(x), data_t, scales_t, column_block, row_block, columns, rows, 1, WAYS, SHARING_T, POW2_T, VIA_FP16
        )


def launcher(
    sizes: tuple[int, ...], dtype: torch.dtype, rowwise: str | None, columnwise: str | None, sums: bool, target: Target
) -> Callable[[Sequence[Tensor | None], list[Tensor]], None]:
    """A function of the kernel's three inputs, and the buffers that are wanted."""
    count, columns, stride, repeats, height = sizes
    group, formats = group_of(columns, stride), formats_named(rowwise, columnwise)
    flags, tiles = kernel_flags(*formats), count * ceil_div(columns, BLOCK)
    scalars = count, columns // group, stride // group, height, repeats
    source = Source(count * BLOCK, columns, (stride, 1), tuple(formats), False)
    if source.suits_hopper(target, dtype):
        from quantlib.quantize.grouped.hopper_kernel import hopper_gather_kernel

        launch = Launch(hopper_gather_kernel, source.runs, (*scalars, RUN_TILES, *flags[::2]), HOPPER_RUN)
    else:
        config = config_for("quantize_heavy", target) if sums else source.config(target, "gather")
        launch = Launch(
            gather_kernel, tiles, (*scalars, group, config.interleave, *flags, target.casts_via_fp16), config
        )
    present = [bool(rowwise)] * 2 + [bool(columnwise)] * 2 + [sums]

    def fill(inputs: Sequence[Tensor | None], buffers: list[Tensor]) -> None:
        remaining = iter(buffers)
        launch(*inputs, *[next(remaining) if given else None for given in present])

    return fill
