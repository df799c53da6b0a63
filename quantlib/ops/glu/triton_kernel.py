"""The gated activation's Triton kernels, and the choice of kernel. A program takes a 128x128 tile, or a strip."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantlib.formats import BLOCK, ceil_div, format_named, kernel_flags
from quantlib.jit.activations import activated, slope
from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.jit.fp8 import interleaved, store_quantized
from quantlib.jit.strips import STRIP_CONFIG, locate_strip, store_blocks, strip_count
from quantlib.launch import Launch, launch
from quantlib.ops.glu.reference import Wanted
from quantlib.quantize.op import formats_named
from quantlib.quantize.source import gluon_writes, group_of
from quantlib.target import Target, gluon_unsupported_reason
from quantlib.tuning import Config, config_for


@triton.jit
def _store_result(
    gate: tl.tensor,
    factor: tl.tensor,
    grad: tl.tensor,
    weights: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    data_t: tl.tensor,
    scales_t: tl.tensor,
    sums: tl.tensor,
    d_weights: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ACTIVATION: tl.constexpr,
    WAYS: tl.constexpr,
    SHARING: tl.constexpr,
    POW2: tl.constexpr,
    SHARING_T: tl.constexpr,
    POW2_T: tl.constexpr,
    VIA_FP16: tl.constexpr,
    PARTS: tl.constexpr,
    RESULT: tl.constexpr,
) -> None:
    """One tile of `activation(gate) * factor`; or, given `grad`, of `grad * factor * activation'(gate)`.

    Each row is multiplied by its entry of `weights`. With 2 `PARTS`, the gate and the value that it multiplies lie side
    by side, and so do their gradients.
    """
    steps = tl.cdiv(columns, 128).to(tl.int32)
    row_block, column_block = (tile // steps).to(tl.int64), (tile % steps).to(tl.int64)
    height = tl.minimum(rows - row_block * 128, 128).to(tl.int32)
    width = tl.minimum(columns - column_block * 128, 128).to(tl.int32)
    row, column = interleaved(WAYS)[:, None], tl.arange(0, 128)
    corner, within = (row_block * columns + column_block) * 128, row * columns + column[None, :]
    inside = (row < height) & (column[None, :] < width)
    pitch = columns * PARTS
    far_corner, far_within = (row_block * pitch + column_block) * 128, row * pitch + column[None, :]

    before = tl.load(gate + far_corner + far_within, mask=inside, other=0.0).to(tl.float32)
    factors = factor + corner + within if RESULT == "d_up" else factor + far_corner + far_within
    result = tl.load(factors, mask=inside, other=0.0).to(tl.float32)
    if grad is None:
        result *= activated(before, ACTIVATION)
    else:
        result = result * tl.load(grad + corner + within, mask=inside, other=0.0).to(tl.float32)
        if d_weights is not None:
            dots = tl.sum(result * activated(before, ACTIVATION), 1, keep_dims=True)
            tl.store(d_weights + (column_block * rows + row_block * 128) + row, dots, row < height)
        result *= slope(before, ACTIVATION)
    if weights is not None:
        result *= tl.load(weights + row_block * 128 + row, row < height, 0.0)
    x = result.to(gate.dtype.element_ty)

    if sums is not None:
        tl.store(sums + row_block * columns + column_block * 128 + column, tl.sum(x.to(tl.float32), 0), column < width)
    if PARTS == 2 and RESULT != "product":
        column_block, columns = column_block + (steps if RESULT == "d_up" else 0), pitch
    if data is not None:
        store_quantized(x, data, scales, row_block, column_block, rows, columns, WAYS, 1, SHARING, POW2, VIA_FP16)
    if data_t is not None:
        store_quantized(
            x.T, data_t, scales_t, column_block, row_block, columns, rows, 1, WAYS, SHARING_T, POW2_T, VIA_FP16
        )


# As in the quantizer, a size of 1 must not become a constant, and the width comes in units of `GROUP`.
@dependent_launch
@triton.jit(do_not_specialize=["rows", "column_groups"])
def gated_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    column_groups: tl.tensor,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WAYS: tl.constexpr,
    SHARING: tl.constexpr,
    POW2: tl.constexpr,
    VIA_FP16: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    tile, columns = tl.program_id(0), column_groups.to(tl.int64) * GROUP
    _store_result(
        gate, up, None, None, data, scales, None, None, None, None,
        tile, rows, columns, ACTIVATION, WAYS, SHARING, POW2, "none", True, VIA_FP16, PARTS, "product",
    )  # fmt: skip


@dependent_launch
@triton.jit(do_not_specialize=["rows", "column_groups"])
def gated_backward_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    grad: tl.tensor,
    weights: tl.tensor,
    d_gate: tl.tensor,
    d_gate_scales: tl.tensor,
    d_gate_t: tl.tensor,
    d_gate_scales_t: tl.tensor,
    d_up: tl.tensor,
    d_up_scales: tl.tensor,
    d_up_t: tl.tensor,
    d_up_scales_t: tl.tensor,
    product_t: tl.tensor,
    product_scales_t: tl.tensor,
    d_gate_sums: tl.tensor,
    d_up_sums: tl.tensor,
    d_weights: tl.tensor,
    rows: tl.tensor,
    column_groups: tl.tensor,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WAYS: tl.constexpr,
    SHARING: tl.constexpr,
    POW2: tl.constexpr,
    SHARING_T: tl.constexpr,
    POW2_T: tl.constexpr,
    PRODUCT_SHARING: tl.constexpr,
    PRODUCT_POW2: tl.constexpr,
    VIA_FP16: tl.constexpr,
    PARTS: tl.constexpr,
    RESULTS: tl.constexpr,
) -> None:
    """Backward. Each result has its own programs, two to an SM. They are neighbours, so their inputs meet in L2."""
    wait_for_previous_kernel()
    OF_GATE: tl.constexpr = (
        d_gate is not None or d_gate_t is not None or d_gate_sums is not None or d_weights is not None
    )
    OF_UP: tl.constexpr = d_up is not None or d_up_t is not None or d_up_sums is not None
    tile, result, columns = tl.program_id(0) // RESULTS, tl.program_id(0) % RESULTS, column_groups.to(tl.int64) * GROUP
    if OF_GATE and result == 0:
        _store_result(
            gate, up, grad, weights, d_gate, d_gate_scales, d_gate_t, d_gate_scales_t, d_gate_sums, d_weights,
            tile, rows, columns, ACTIVATION, WAYS, SHARING, POW2, SHARING_T, POW2_T, VIA_FP16, PARTS, "d_gate",
        )  # fmt: skip
    if OF_UP and result == (1 if OF_GATE else 0):
        _store_result(
            gate, grad, None, weights, d_up, d_up_scales, d_up_t, d_up_scales_t, d_up_sums, None,
            tile, rows, columns, ACTIVATION, WAYS, SHARING, POW2, SHARING_T, POW2_T, VIA_FP16, PARTS, "d_up",
        )  # fmt: skip
    if product_t is not None and result == RESULTS - 1:
        _store_result(
            gate, up, None, weights, None, None, product_t, product_scales_t, None, None,
            tile, rows, columns, ACTIVATION, WAYS, "none", True, PRODUCT_SHARING, PRODUCT_POW2, VIA_FP16,
            PARTS, "product",
        )  # fmt: skip


@dependent_launch
@triton.jit(do_not_specialize=["rows", "column_groups"])
def gated_strip_kernel(
    gate: tl.tensor, up: tl.tensor, grad: tl.tensor, product: tl.tensor, d_gate: tl.tensor, d_up: tl.tensor,
    data: tl.tensor, scales: tl.tensor, up_data: tl.tensor, up_scales: tl.tensor,
    rows: tl.tensor, column_groups: tl.tensor,
    GROUP: tl.constexpr, ACTIVATION: tl.constexpr, POW2: tl.constexpr, VIA_FP16: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """The product in the inputs' dtype, and given `grad` both gradients too. Any FP8 is of those, or else of it.

    With 2 `PARTS`, the gate and the value that it multiplies lie side by side, and so do their gradients.
    """
    wait_for_previous_kernel()
    DTYPE: tl.constexpr = gate.dtype.element_ty
    columns = column_groups.to(tl.int64) * GROUP
    row, step, column, inside = locate_strip(rows, columns)
    index, far = row[:, None] * columns + column, row[:, None] * (columns * PARTS) + column
    before, factor = tl.load(gate + far, inside, 0.0).to(tl.float32), tl.load(up + far, inside, 0.0).to(tl.float32)
    after = activated(before, ACTIVATION)
    result = (factor * after).to(DTYPE)
    if grad is not None:
        upstream = tl.load(grad + index, inside, 0.0).to(tl.float32)
    if product is not None:
        tl.store(product + index, result, inside)
    if grad is not None:
        of_gate, of_up = (factor * upstream * slope(before, ACTIVATION)).to(DTYPE), (upstream * after).to(DTYPE)
        tl.store(d_gate + far, of_gate, inside)
        tl.store(d_up + far, of_up, inside)
        if data is not None:
            store_blocks(of_gate, data, scales, row, step, rows, columns * PARTS, POW2, VIA_FP16)
            step += columns // 128 * (PARTS - 1)
            store_blocks(of_up, up_data, up_scales, row, step, rows, columns * PARTS, POW2, VIA_FP16)
    elif data is not None:
        store_blocks(result, data, scales, row, step, rows, columns, POW2, VIA_FP16)


def launch_strips(tensors: tuple[Any, ...], parts: int, activation: str, name: str | None, target: Target) -> None:
    (rows, columns), pow2 = tensors[0].shape, name is None or format_named(name).pow2
    group = group_of(columns, columns)
    scalars = rows, columns // group, group, activation, pow2, target.casts_via_fp16, parts
    launch(gated_strip_kernel, strip_count(rows, columns), STRIP_CONFIG, tensors, scalars)


_HOPPER = Config(warps=8, registers=128)  # Two blocks fit an SM.


def _tiles(shape: torch.Size) -> int:
    return ceil_div(shape[0], BLOCK) * ceil_div(shape[1], BLOCK)


def _scalars(
    shape: torch.Size, activation: str, names: list[str | None], config: Config, target: Target
) -> tuple[int | str, ...]:
    group = next(size for size in (16, 8, 1) if shape[1] % size == 0)
    flags = kernel_flags(*formats_named(*names))
    return shape[0], shape[1] // group, group, activation, config.interleave, *flags, target.casts_via_fp16


def forward_launcher(
    shape: torch.Size, parts: int, activation: str, format_name: str, target: Target
) -> Callable[..., None]:
    """A function of `gate` and `up`, and the two buffers to fill. Rows are `parts` times their length apart."""
    config = config_for("gated", target)
    scalars = *_scalars(shape, activation, [format_name], config, target), parts
    return Launch(gated_kernel, _tiles(shape), scalars, config)


def _backward_launch(
    shape: torch.Size, parts: int, dtype: torch.dtype, activation: str, wanted: Wanted, target: Target
) -> Launch:
    names = [wanted.d_gate or wanted.d_up, wanted.d_gate_t or wanted.d_up_t, wanted.product_t]
    formats = tuple(formats_named(*names))
    if (
        dtype.itemsize == 2
        and shape[1] % 16 == 0
        and gluon_writes(formats)
        and gluon_unsupported_reason(target) is None
    ):
        from quantlib.ops.glu.hopper_kernel import hopper_backward_kernel

        sizes, sharing = (shape[0], shape[1] // 16), kernel_flags(*formats)[::2]
        return Launch(hopper_backward_kernel, _tiles(shape), (*sizes, activation, *sharing, parts), _HOPPER)
    config = config_for("gated_backward", target)
    of_gate, of_up = (*wanted[:2], wanted.d_gate_sums, wanted.d_weights), (*wanted[2:4], wanted.d_up_sums)
    results = any(of_gate) + any(of_up) + bool(wanted.product_t)
    scalars = *_scalars(shape, activation, names, config, target), parts, results
    return Launch(gated_backward_kernel, results * _tiles(shape), scalars, config)


def backward_launcher(
    shape: torch.Size, parts: int, dtype: torch.dtype, activation: str, wanted: Wanted, target: Target
) -> Callable[..., None]:
    """A function of `gate`, `up`, contiguous `grad` and `weights`, and the buffers that are wanted."""
    both = wanted._replace(d_up=wanted.d_gate, d_up_t=wanted.d_gate_t) if parts == 2 else wanted
    launch = _backward_launch(shape, parts, dtype, activation, both, target)
    present = [name is not None for name in wanted[:5] for _ in range(2)] + [*wanted[5:]]

    def fill(gate: Tensor, up: Tensor, grad: Tensor | None, weights: Tensor | None, *buffers: Tensor) -> None:
        remaining = iter(buffers)
        outputs = [next(remaining) if given else None for given in present]
        launch(gate, up, grad, weights, *outputs[:4], *(outputs[:4] if parts == 2 else outputs[4:8]), *outputs[8:])

    return fill
