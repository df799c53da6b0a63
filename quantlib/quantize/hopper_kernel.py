"""The kernels of `blockwise_kernel.py` on Hopper, in Gluon, for where `suits_hopper` says that they are faster."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.jit.gluon_fp8 import load_tile, quantize_tile
from quantlib.quantize.blockwise_kernel import SIZES, STACK_SIZES, WEIGHT_SIZES, stacked_source, tile_count, weight_at


@dependent_launch
@gluon.jit(do_not_specialize=SIZES)
def hopper_quantize_kernel(
    source: gl.tensor, data: gl.tensor, scales: gl.tensor, data_t: gl.tensor, scales_t: gl.tensor,
    rows: gl.tensor, column_groups: gl.tensor, row_stride_groups: gl.tensor,
    SHARING: gl.constexpr, SHARING_T: gl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    x, place = load_tile(source, gl.program_id(0), (rows, column_groups, row_stride_groups))
    quantize_tile(x, (data, scales, data_t, scales_t, None), place, SHARING, SHARING_T)


@dependent_launch
@gluon.jit(do_not_specialize=[*SIZES, *WEIGHT_SIZES])
def hopper_with_weights_kernel(
    source: gl.tensor, data: gl.tensor, scales: gl.tensor, data_t: gl.tensor, scales_t: gl.tensor,
    weight_0: gl.tensor, data_0: gl.tensor, scales_0: gl.tensor,
    weight_1: gl.tensor, data_1: gl.tensor, scales_1: gl.tensor,
    weight_2: gl.tensor, data_2: gl.tensor, scales_2: gl.tensor,
    rows: gl.tensor, column_groups: gl.tensor, row_stride_groups: gl.tensor,
    rows_0: gl.tensor, groups_0: gl.tensor, rows_1: gl.tensor, groups_1: gl.tensor,
    rows_2: gl.tensor, groups_2: gl.tensor,
    SHARING: gl.constexpr, SHARING_T: gl.constexpr,
) -> None:  # fmt: skip
    """The weights are transposed."""
    wait_for_previous_kernel()
    tile = gl.program_id(0) - tile_count(rows, column_groups)
    if tile < 0:
        x, place = load_tile(source, gl.program_id(0), (rows, column_groups, row_stride_groups))
        quantize_tile(x, (data, scales, data_t, scales_t, None), place, SHARING, SHARING_T)
    else:
        tile, weight = weight_at(
            tile, (weight_0, data_0, scales_0, rows_0, groups_0), (weight_1, data_1, scales_1, rows_1, groups_1),
            (weight_2, data_2, scales_2, rows_2, groups_2),
        )  # fmt: skip
        values, corner = load_tile(weight[0], tile, (weight[3], weight[4], weight[4]))
        quantize_tile(values, (None, None, weight[1], weight[2], None), corner, "all", "all")


@dependent_launch
@gluon.jit(do_not_specialize=STACK_SIZES)
def hopper_stacked_kernel(
    source: gl.tensor, second: gl.tensor, third: gl.tensor,
    data: gl.tensor, scales: gl.tensor, data_t: gl.tensor, scales_t: gl.tensor,
    rows: gl.tensor, column_groups: gl.tensor, second_start: gl.tensor, third_start: gl.tensor,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    source, tile, row_block = stacked_source((source, second, third), (second_start, third_start), column_groups)
    x, place = load_tile(source, tile, (rows, column_groups, column_groups))
    quantize_tile(x, (data, scales, data_t, scales_t, None), (row_block, place[1], place[2], place[3]), "all", "all")
