"""`torch.ops.quantlib.quantize`: the reference for CPU tensors, the Triton kernel for all others."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from quantlib.custom_ops import define_op, empty_buffers, needs_dispatcher
from quantlib.errors import UnsupportedError
from quantlib.formats import COARSE, Layout, ScalingFormat, format_named
from quantlib.launch import REMEMBERED_LAUNCHES, allocate
from quantlib.quantize import reference
from quantlib.target import Target, target_of, triton_unsupported_reason


def formats_named(*names: str | None) -> list[ScalingFormat | None]:
    """The formats that a kernel is to write."""
    return [None if name is None else format_named(name) for name in names]


def layout_of(shape: torch.Size, rowwise: str | None, columnwise: str | None) -> Layout:
    """The shape and dtype of each output."""
    parts = (rowwise, shape[0], shape[1]), (columnwise, shape[1], shape[0])
    return [buffer for name, *sizes in parts if name for buffer in format_named(name).buffer_layout(*sizes)]


def check_target(target: Target) -> None:
    if reason := triton_unsupported_reason(target):
        raise UnsupportedError(
            f"FP8 quantization {reason}. Run the model in high precision with fp8_recipe(enabled=False), "
            "or move it to the CPU, where FP8 is emulated."
        )


def reference_buffers(x: Tensor, rowwise: str | None, columnwise: str | None) -> list[Tensor]:
    results = [reference.quantize(t, format_named(name)) for t, name in ((x, rowwise), (x.t(), columnwise)) if name]
    return [buffer for result in results for buffer in (result._data, result._scale)]


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _plan(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    rowwise: str | None,
    columnwise: str | None,
    target: Target,
) -> tuple[Layout, Callable[[Tensor, list[Tensor]], None]]:
    """The results' layout and their launcher."""
    check_target(target)
    from quantlib.quantize import blockwise_kernel, rowwise_kernel  # Triton may be absent.

    layout, formats = layout_of(shape, rowwise, columnwise), tuple(formats_named(rowwise, columnwise))
    launchers = [
        (rowwise_kernel if scaling.block in COARSE else blockwise_kernel).launcher for scaling in formats if scaling
    ]
    if launchers[0] is launchers[-1]:
        return layout, launchers[0](shape, strides, dtype, formats, target)
    first = launchers[0](shape, strides, dtype, (formats[0], None), target)
    second = launchers[1](shape, strides, dtype, (None, formats[1]), target)

    def fill(x: Tensor, buffers: list[Tensor]) -> None:
        first(x, buffers)
        second(x, buffers)

    return layout, fill


def _run(x: Tensor, rowwise: str | None, columnwise: str | None) -> list[Tensor]:
    device = x.device
    target = target_of(device)
    if target.vendor == "cpu":
        return reference_buffers(x, rowwise, columnwise)
    layout, fill = _plan(x.shape, x.stride(), x.dtype, rowwise, columnwise, target)
    buffers = allocate(layout, device)
    fill(x, buffers)
    return buffers


_op = define_op(
    "quantize(Tensor x, str? plain, str? transposed) -> Tensor[]",
    _run,
    lambda x, *names: empty_buffers(x, layout_of(x.shape, *names)),
)


def quantize_buffers(x: Tensor, rowwise: str | None, columnwise: str | None) -> list[Tensor]:
    """The data and scale buffers of the matrix `x` and then of its transpose, for each that names a format."""
    return (_op if needs_dispatcher(x) else _run)(x, rowwise, columnwise)
