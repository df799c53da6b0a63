"""The "hopper" backend: a persistent, warp-specialized kernel for large GEMMs on sm_90."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from quantlib.formats import BLOCK, SUBCHANNEL, TILE, ceil_div, next_power_of_2
from quantlib.launch import REMEMBERED_LAUNCHES, Launch, descriptor
from quantlib.matmul.backends.outputs import Outputs
from quantlib.matmul.epilogues import EpilogueArgs
from quantlib.matmul.problem import DynamicBounds, Grouping, Problem, StridedRanges, kernel_unsupported_reason
from quantlib.quantize.grouped.metadata import TILE_ROWS, TILE_START
from quantlib.target import Target, gluon_unsupported_reason
from quantlib.tensor import QuantizedTensor, kernel_scales
from quantlib.tuning import config_for

_TILE_M, _TILE_N, _HALF = 256, 128, 64  # The kernel is written for these. Its epilogue takes `_HALF` rows at a time.
_RESIDENT_BYTES = 2**24
_LARGEST_SIDE = 2**31 - 512  # TMA's coordinates are 32-bit.


def unsupported_reason(problem: Problem, target: Target) -> str | None:
    if reason := kernel_unsupported_reason(problem) or gluon_unsupported_reason(target):
        return reason
    if 0 in problem[:3]:
        return "cannot take an empty operand"
    if (
        max(problem.batch * problem.m + (problem.n if problem.rank else 0), problem.batch * problem.n, problem.k)
        > _LARGEST_SIDE
    ):
        return f"cannot take a side longer than {_LARGEST_SIDE}"
    return None if problem.grouping is None else _grouped_unsupported_reason(problem, problem.grouping)


def _grouped_unsupported_reason(problem: Problem, grouping: Grouping) -> str | None:
    count, pitch, _, strides = grouping
    if pitch is not None and pitch % TILE_START and not problem.tiled[1]:
        return f"needs N to be a multiple of {TILE_START}"
    stacked, k_blocks = count * (problem.m if pitch is None else pitch or problem.k + BLOCK), ceil_div(problem.k, BLOCK)
    a_scales, b_scales = (
        0 if tiled else k_blocks * stride for tiled, stride in zip(problem.tiled, strides, strict=True)
    )
    if max(stacked, a_scales, b_scales * (count if pitch == 0 else 1)) > _LARGEST_SIDE:
        return f"cannot take groups with more than {_LARGEST_SIDE} rows or scales in all"
    return None


def _tiles(problem: Problem, height: int) -> int:
    """The number of tiles. An M-grouped GEMM has its own shape of them, and this is the most that there can be."""
    grouping = problem.grouping
    if grouping is not None and grouping.pitch is not None:
        return grouping.tiles * ceil_div(problem.n, 2 * _TILE_N)
    matrices = problem.batch if grouping is None else grouping.groups
    return matrices * ceil_div(problem.m, height) * ceil_div(problem.n, _TILE_N)


def _reads_marks(problem: Problem) -> bool:
    """Whether the kernel uses `b`'s shared scales. Its tiles must be those of the quantizer."""
    whole = problem.batch == 1 and (problem.grouping is None or problem.grouping.pitch is None)
    return problem.shared and whole and problem.blocks == (SUBCHANNEL, SUBCHANNEL)


def _shared_scales(problem: Problem, b: QuantizedTensor) -> Tensor | None:
    if not _reads_marks(problem):
        return None
    from quantlib.matmul.backends.hopper.shared_scales import list_shared_scales  # Triton may be absent.

    return list_shared_scales(b, problem.n, problem.k)


def beats_triton(problem: Problem, target: Target) -> bool:
    return 2 * _tiles(problem, 256) >= target.sms


def beats_cublaslt(problem: Problem, target: Target) -> bool:
    """Whether its lead covers the SMs that its tall tiles leave idle. Misaligned rows or a tiled `a` leave none."""
    if problem.coarse:  # It would apply the same scales at every step.
        return False
    a_tiled, b_tiled = problem.tiled
    lead, least_busy = (1.12 if problem.k <= 1024 else 1.04, 0.8) if b_tiled else (1.0, 0.9)
    if _reads_marks(problem):
        lead, least_busy = 1.35, 0.5
    waves, short_waves = (ceil_div(_tiles(problem, height), target.sms) for height in (256, 128))
    busy = problem.m * problem.n / (waves * target.sms * _TILE_M * _TILE_N)
    return not a_tiled and problem.n % 8 == 0 and busy >= least_busy and 2 * waves <= lead * short_waves


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _launch(problem: Problem, variant: Hashable, tanh: bool, target: Target) -> Launch:
    from quantlib.matmul.backends.hopper.kernel import gemm_kernel  # Triton may be absent.

    (m, n, k), config = problem[:3], config_for("gemm_hopper", target)
    # If all of `b` stays in L2, wide waves read each operand from memory once.
    group = max(config.group // 2, 1) if problem.batch == 1 and n * k <= _RESIDENT_BYTES else config.group
    sizes = m, n, ceil_div(k, BLOCK), *problem.scale_strides, group, problem.batch if problem.batch > 1 else None
    programs = min(_tiles(problem, _TILE_M), target.sms)
    return Launch(gemm_kernel, programs, (*sizes, problem.epilogue or "", tanh), config)


def _boxes(matrix: Tensor | None, n: int, width: int) -> Any:
    """The descriptor of an epilogue's 16-bit matrix whose rows are all aligned. Others go through pointers."""
    if matrix is None or matrix.itemsize != 2 or n % 8 or matrix.data_ptr() % 16:
        return None
    return descriptor(matrix if matrix.ndim == 2 else matrix.view(-1, n), _HALF, width)


def _aux_in_boxes(problem: Problem, out: Tensor | None, aux_in: Tensor | None) -> Any:
    if aux_in is not None and problem.rank:
        return descriptor(aux_in, _TILE_N, min(next_power_of_2(problem.rank), BLOCK // aux_in.itemsize))
    return _boxes(out if problem.epilogue == "Accumulate" else aux_in, problem.n, _TILE_N)


def _operands(
    a: QuantizedTensor, a_scales: Tensor, b: QuantizedTensor, b_scales: Tensor, height: int = _TILE_M
) -> tuple[Any, ...]:
    return (
        descriptor(a._data, height, BLOCK),
        descriptor(b._data, _TILE_N, BLOCK),
        None if a._block == TILE else descriptor(a_scales, height),
        None if b._block == TILE else descriptor(b_scales, _TILE_N),
    )


def run(
    problem: Problem,
    a: QuantizedTensor,
    b: QuantizedTensor,
    epilogue: EpilogueArgs,
    bounds: DynamicBounds,
    target: Target,
) -> Tensor:
    outputs = Outputs(problem, epilogue, _HALF, a.device)
    out, _, aux_in, aux_out = outputs.tensors
    a_scales, b_scales = kernel_scales(a), kernel_scales(b)
    boxes = (
        _boxes(out, problem.n, _TILE_N // 2),
        _boxes(aux_out if epilogue.kind == "Gelu" else None, problem.n, _TILE_N // 2),
        _aux_in_boxes(problem, out, aux_in),
    )
    variant = epilogue.variant, bounds.variant, *[box is None for box in boxes]
    launch = _launch(problem, variant, epilogue.approximate == "tanh", target)
    operands = a._data, a_scales, b_scales, _shared_scales(problem, b)
    launch(*operands, *outputs.tensors, *bounds, descriptors=_operands(a, a_scales, b, b_scales) + boxes)
    return outputs.finish()


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _k_grouped_launch(problem: Problem, target: Target) -> Launch:
    from quantlib.matmul.backends.hopper.kernel import grouped_kernel

    assert problem.grouping is not None
    (m, n, k), (count, _, _, strides), config = problem[:3], problem.grouping, config_for("gemm_grouped", target)
    sizes = m, n, ceil_div(k, BLOCK), *strides, config.group, count
    return Launch(grouped_kernel, min(_tiles(problem, _TILE_M), target.sms), sizes, config)


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _m_grouped_launch(
    problem: Problem, target: Target, activation: str = "", pow2: bool = True, variant: Hashable = None
) -> Launch:
    """`variant` is only part of the cache's key."""
    from quantlib.matmul.backends.hopper.wide_kernel import wide_kernel

    assert problem.grouping is not None
    (m, n, k), (_, pitch, _, strides), config = problem[:3], problem.grouping, config_for("gemm_grouped", target)
    sizes = m, n, ceil_div(k, BLOCK), *strides, config.group * _TILE_M // TILE_ROWS, pitch
    flags = activation, problem.out_dtype == torch.float16, pow2
    return Launch(wide_kernel, min(_tiles(problem, _TILE_M), target.sms), (*sizes, *flags), config)


def grouped_launcher(
    problem: Problem, a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None, out: Tensor, target: Target
) -> Callable[[Tensor], None]:
    assert problem.grouping is not None
    boxes = _boxes(out, problem.n, _TILE_N // 2)
    if problem.grouping.pitch is None:
        launch, tensors = _k_grouped_launch(problem, target), (_shared_scales(problem, b), out)
        descriptors = *_operands(a, a._scale, b, b._scale), boxes
        return functools.partial(launch, a._scale, b._scale, *tensors, descriptors=descriptors)
    launch = _m_grouped_launch(problem, target, variant=boxes is None)
    descriptors = *_operands(a, a._scale, b, b._scale, TILE_ROWS), boxes, None
    return functools.partial(launch, a._scale, b._scale, out, bias, None, descriptors=descriptors)


def run_gated(
    problem: Problem,
    operands: tuple[QuantizedTensor, QuantizedTensor],
    tiles: Tensor,
    out: Tensor | None,
    hidden: Sequence[Tensor],
    activation: str,
    pow2: bool,
    target: Target,
) -> None:
    """An M-grouped GEMM into aligned 16-bit rows, each a gate and then the value that it multiplies, of whole blocks.

    It fills `out`, if there is one, and the `hidden` data and 1x128 scales of their product.
    """
    (a, b), (data, scales) = operands, hidden
    boxes = _boxes(out, problem.n, _TILE_N // 2), descriptor(data, _HALF, BLOCK)
    launch = _m_grouped_launch(problem, target, activation, pow2, (out is None, data.dtype))
    descriptors = _operands(a, a._scale, b, b._scale, TILE_ROWS) + boxes
    launch(a._scale, b._scale, out, None, scales, tiles, descriptors=descriptors)


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _strided_launch(problem: Problem, strided: StridedRanges, boxed: bool, target: Target) -> Launch:
    """The launch for these ranges. `boxed` is only part of the cache's key."""
    from quantlib.matmul.backends.hopper.kernel import spaced_kernel

    (_, n, k), m, config = problem[:3], strided.ranges * strided.length, config_for("gemm_grouped", target)
    sizes = m, n, ceil_div(k, BLOCK), *problem.scale_strides, config.group, *strided[1:]
    return Launch(spaced_kernel, min(m // _TILE_M * ceil_div(n, _TILE_N), target.sms), sizes, config)


def strided_launcher(
    problem: Problem, a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None, out: Tensor, target: Target
) -> Callable[[StridedRanges], None]:
    """The launcher for a grouped problem of one matrix, with 1x128 by 128x128 scales."""
    descriptors = *_operands(a, a._scale, b, b._scale)[:3], _boxes(out, problem.n, _TILE_N // 2)

    def launch(strided: StridedRanges) -> None:
        _strided_launch(problem, strided, descriptors[-1] is None, target)(b._scale, out, bias, descriptors=descriptors)

    return launch
