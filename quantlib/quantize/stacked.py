"""`torch.ops.quantlib.quantize_stacked`: two or three weights as one operand, with no copy in high precision."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from quantlib.custom_ops import direct_op, empty_buffers
from quantlib.formats import BLOCK, ceil_div, format_named, kernel_flags
from quantlib.launch import allocate, contiguous, launch
from quantlib.quantize.op import check_target, layout_of, reference_buffers
from quantlib.quantize.quantizer import Quantizer
from quantlib.quantize.source import HOPPER_TILE, Source
from quantlib.target import target_of
from quantlib.tensor import QuantizedTensor


def can_stack(weights: Sequence[Tensor]) -> bool:
    """Whether no tile would span two of these matrices, which have one width, and the kernel takes them."""
    alike = 2 <= len(weights) <= 3 and len({weight.dtype for weight in weights}) == 1
    return alike and all(w.shape[0] % BLOCK == 0 and w.shape[1] % 16 == 0 and w.is_contiguous() for w in weights)


def _shape(weights: Sequence[Tensor]) -> torch.Size:
    return torch.Size((sum(weight.shape[0] for weight in weights), weights[0].shape[1]))


def _run(weights: list[Tensor], *names: str | None) -> list[Tensor]:
    if (target := target_of(weights[0].device)).vendor == "cpu":
        return reference_buffers(torch.cat(weights), *names)
    check_target(target)
    from quantlib.quantize.blockwise_kernel import stacked_kernel  # Triton may be absent.

    shape, formats = _shape(weights), tuple(format_named(name) if name else None for name in names)
    source, buffers = Source.of(shape, (shape[1], 1), formats), allocate(layout_of(shape, *names), weights[0].device)
    ends = list(itertools.accumulate(len(weight) // BLOCK * ceil_div(shape[1], BLOCK) for weight in weights))
    tensors, sizes = (
        (*contiguous(*[*weights, weights[0]][:3]), *source.outputs(buffers)),
        (*source.sizes[:2], *ends[:2]),
    )
    if source.suits_hopper(target, weights[0].dtype):
        from quantlib.quantize.hopper_kernel import hopper_stacked_kernel

        launch(hopper_stacked_kernel, source.tiles, HOPPER_TILE, tensors, sizes)
    else:
        config, flags = source.config(target), kernel_flags(formats[0] or formats[1])
        scalars = *sizes, config.interleave, *flags, target.casts_via_fp16
        launch(stacked_kernel, source.tiles, config, tensors, scalars)
    return buffers


_op = direct_op(
    "quantize_stacked(Tensor[] weights, str? plain, str? transposed) -> Tensor[]",
    _run,
    lambda weights, *names: empty_buffers(weights[0], layout_of(_shape(weights), *names)),
)


def quantize_stacked(weights: Sequence[Tensor], quantizer: Quantizer, transposed: bool) -> QuantizedTensor:
    """`torch.cat(weights)` or its transpose, with 128x128 or 1x32 scales."""
    data, scale = _op(list(weights), *((None, quantizer._scheme) if transposed else (quantizer._scheme, None)))
    return quantizer._wrap(data, scale, tuple(_shape(weights))[:: -1 if transposed else 1])
