"""`rms_norm_quantize_kernel` on Hopper, in Gluon, for where `suits_hopper` says that it is faster."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.jit.gluon_fp8 import LOADED, load_tile, quantize_tile
from quantlib.ops.rms_norm.kernels import normed_tile


@dependent_launch
@gluon.jit(do_not_specialize=["rows", "column_groups"])
def hopper_norm_quantize_kernel(
    source: gl.tensor, rstd: gl.tensor, weight: gl.tensor,
    data: gl.tensor, scales: gl.tensor, data_t: gl.tensor, scales_t: gl.tensor,
    rows: gl.tensor, column_groups: gl.tensor, offset: gl.tensor, DTYPE: gl.constexpr, SHARING: gl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    x, place = load_tile(source, gl.program_id(0), (rows, column_groups, column_groups))
    within = gl.arange(0, 128, gl.SliceLayout(1, LOADED)), gl.arange(0, 128, gl.SliceLayout(0, LOADED))
    normed = normed_tile(x, within, place, rstd, weight, offset, DTYPE)
    quantize_tile(normed, (data, scales, data_t, scales_t, None), place, SHARING, SHARING)
