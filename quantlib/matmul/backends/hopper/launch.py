"""The "hopper" backend: persistent, warp-specialized kernels for large GEMMs on sm_90."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from quantlib.formats import BLOCK, SUBCHANNEL, TILE, ceil_div, next_power_of_2
from quantlib.launch import REMEMBERED_LAUNCHES, Launch, descriptor
from quantlib.matmul.backends.outputs import Outputs
from quantlib.matmul.epilogues import EpilogueArgs
from quantlib.matmul.problem import (
    NO_BOUNDS,
    DynamicBounds,
    Grouping,
    Problem,
    StridedRanges,
    common_unsupported_reason,
)
from quantlib.quantize.grouped.metadata import TILE_START
from quantlib.target import Target, gluon_unsupported_reason
from quantlib.tensor import QuantizedTensor, kernel_scales
from quantlib.tuning import Config, config_for

_HALF = 64  # An epilogue takes this many rows at a time.
_HEAVY_EPILOGUES = "Gelu", "DGelu", "BiasGrad", "LowRank"
_WIDE_LEAD = 1.06  # over the tall kernel, with as many waves
_HALF_WAVE = 0.7  # the time of a wave of the wide kernel's half tiles
_NARROW_WAVE, _SQUARE_WAVE = 0.72, 0.53  # the same for the narrow kernel's, and for cuBLASLt's 128x128 tiles
_NARROW_RESIDUAL = 1.15  # how much longer a narrow wave takes with one
_STRIP = 32  # What a narrow tile has beyond a block of columns.
_RESIDENT_BYTES = 2**24
_LARGEST_SIDE = 2**31 - 512  # TMA's coordinates are 32-bit.


def unsupported_reason(problem: Problem, target: Target) -> str | None:
    if reason := common_unsupported_reason(problem) or gluon_unsupported_reason(target):
        return reason
    if problem.mx:
        return "cannot take MXFP8"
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


def _wide_tiles(problem: Problem) -> int:
    """The number of the wide kernel's tiles. For an M-grouped GEMM, this is the most that there can be."""
    grouping, columns = problem.grouping, ceil_div(problem.n, 2 * BLOCK)
    if grouping is not None and grouping.pitch is not None:
        return grouping.tiles * columns
    return (problem.batch if grouping is None else grouping.groups) * ceil_div(problem.m, BLOCK) * columns


def _tall_tiles(problem: Problem) -> int:
    return ceil_div(problem.m, 2 * BLOCK) * ceil_div(problem.n, BLOCK)


def _narrow_tiles(problem: Problem) -> int:
    return ceil_div(problem.m, BLOCK) * ceil_div(problem.n, BLOCK + _STRIP)


def _square_waves(problem: Problem, target: Target) -> int:
    return ceil_div(problem.batch * ceil_div(problem.m, BLOCK) * ceil_div(problem.n, BLOCK), target.sms)


def _wide_waves(problem: Problem, target: Target) -> float:
    whole, last = divmod(_wide_tiles(problem), target.sms)
    return whole + (_HALF_WAVE if whole and 0 < 2 * last <= target.sms else bool(last))


def _tall_waves(problem: Problem, target: Target) -> float:
    return ceil_div(_tall_tiles(problem), target.sms)


def _reads_marks(problem: Problem) -> bool:
    """Whether the wide kernel uses `b`'s shared scales. Its tiles must be those of the quantizer."""
    whole = problem.batch == 1 and (problem.grouping is None or problem.grouping.pitch is None)
    return problem.shared and whole and problem.blocks == (SUBCHANNEL, SUBCHANNEL)


def _is_wide(problem: Problem, target: Target) -> bool:
    """Whether the wide kernel runs it. The tall one is faster with a scale for each column, or with fewer waves."""
    if problem.epilogue in _HEAVY_EPILOGUES:
        return False
    outer = problem.epilogue in ("Outer", "Accumulate") and problem.bias_dtype is not None
    if problem.grouping is not None or problem.batch > 1 or outer or _reads_marks(problem):
        return True
    return problem.tiled[1] and _wide_waves(problem, target) <= _WIDE_LEAD * _tall_waves(problem, target)


def _fits_narrow(problem: Problem) -> bool:
    single = problem.grouping is None and problem.batch == 1 and problem.epilogue in (None, "Bias", "Residual")
    return single and problem.blocks == (SUBCHANNEL, TILE) and problem.out_dtype.itemsize == 2 and problem.n % 8 == 0


def _is_narrow(problem: Problem, target: Target) -> bool:
    """Whether the narrow kernel runs it, because every other tile would leave more SMs idle."""
    if not _fits_narrow(problem):
        return False
    others = _wide_waves(problem, target), _tall_waves(problem, target), _SQUARE_WAVE * _square_waves(problem, target)
    wave = _NARROW_WAVE * (_NARROW_RESIDUAL if problem.epilogue == "Residual" else 1)
    return wave * ceil_div(_narrow_tiles(problem), target.sms) < min(others)


def beats_triton(problem: Problem, target: Target) -> bool:
    return 2 * (_wide_tiles if _is_wide(problem, target) else _tall_tiles)(problem) >= target.sms


def beats_cublaslt(problem: Problem, target: Target) -> bool:
    """Whether its lead covers the SMs that its large tiles leave idle. Misaligned rows or a tiled `a` leave none."""
    if problem.coarse:  # It would apply the same scales at every step.
        return False
    if _is_narrow(problem, target):
        return True
    a_tiled, b_tiled = problem.tiled
    lead, least_busy = (1.12 if problem.k <= 1024 else 1.04, 0.8) if b_tiled else (1.0, 0.9)
    if _reads_marks(problem):
        lead, least_busy = 1.35, 0.5
    waves = (_wide_waves if _is_wide(problem, target) else _tall_waves)(problem, target)
    busy = problem.m * problem.n / (waves * target.sms * 2 * BLOCK**2)
    return (
        not a_tiled and problem.n % 8 == 0 and busy >= least_busy and 2 * waves <= lead * _square_waves(problem, target)
    )


def _dense_config(problem: Problem, target: Target) -> Config:
    """If all of `b` stays in L2, wide waves read each operand from memory once."""
    config = config_for("gemm_hopper", target)
    resident = problem.batch == 1 and problem.n * problem.k <= _RESIDENT_BYTES
    return config._replace(group=max(config.group // 2, 1)) if resident else config


def _boxes(matrix: Tensor | None, n: int, width: int = _HALF) -> Any:
    """The descriptor of an epilogue's 16-bit matrix whose rows are all aligned. Others go through pointers."""
    if matrix is None or matrix.itemsize != 2 or n % 8 or matrix.data_ptr() % 16:
        return None
    return descriptor(matrix if matrix.ndim == 2 else matrix.view(-1, n), _HALF, width)


def _operands(
    a: QuantizedTensor, b: QuantizedTensor, height: int = BLOCK
) -> tuple[tuple[Tensor, ...], tuple[Any, ...]]:
    """Their scales, and the descriptors of their data and of any 1x128 scales."""
    a_scales, b_scales = kernel_scales(a), kernel_scales(b)
    return (a_scales, b_scales), (
        descriptor(a._data, height, BLOCK),
        descriptor(b._data, BLOCK, BLOCK),
        None if a._block == TILE else descriptor(a_scales, height),
        None if b._block == TILE else descriptor(b_scales, BLOCK),
    )


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _tall_launch(problem: Problem, variant: Hashable, tanh: bool, target: Target) -> Launch:
    from quantlib.matmul.backends.hopper.kernel import gemm_kernel  # Triton may be absent.

    (m, n, k), config = problem[:3], _dense_config(problem, target)
    scalars = m, n, ceil_div(k, BLOCK), *problem.scale_strides, config.group, problem.epilogue or "", tanh
    return Launch(gemm_kernel, min(_tall_tiles(problem), target.sms), scalars, config_for("gemm_hopper", target))


def _run_tall(
    problem: Problem, a: QuantizedTensor, b: QuantizedTensor, epilogue: EpilogueArgs, outputs: Outputs, target: Target
) -> None:
    (out, _, aux_in, aux_out), (scales, operands) = outputs.tensors, _operands(a, b, 2 * BLOCK)
    if aux_in is not None and problem.rank:
        added = descriptor(aux_in, BLOCK, min(next_power_of_2(problem.rank), BLOCK // aux_in.itemsize))
    else:
        added = _boxes(out if epilogue.kind == "Accumulate" else aux_in, problem.n, BLOCK)
    boxes = _boxes(out, problem.n), _boxes(aux_out if epilogue.kind == "Gelu" else None, problem.n), added
    variant = epilogue.variant, *[box is None for box in boxes]
    launch = _tall_launch(problem, variant, epilogue.approximate == "tanh", target)
    launch(a._data, *scales, *outputs.tensors, descriptors=operands + boxes)


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _narrow_launch(problem: Problem, variant: Hashable, target: Target) -> Launch:
    from quantlib.matmul.backends.hopper.narrow_kernel import narrow_kernel  # Triton may be absent.

    scalars = problem.m, problem.n, ceil_div(problem.k, BLOCK), *problem.scale_strides
    return Launch(narrow_kernel, min(_narrow_tiles(problem), target.sms), scalars, config_for("gemm_hopper", target))


def _run_narrow(
    problem: Problem, a: QuantizedTensor, b: QuantizedTensor, epilogue: EpilogueArgs, outputs: Outputs, target: Target
) -> None:
    (out, bias, residual, _), (scales, (left, right, row_scales, _)) = outputs.tensors, _operands(a, b)
    operands = left, right, descriptor(b._data, _STRIP, BLOCK), row_scales
    boxes = descriptor(out, _HALF, BLOCK), descriptor(out, _HALF, _STRIP)
    _narrow_launch(problem, epilogue.variant, target)(scales[1], bias, residual, descriptors=operands + boxes)


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _wide_launch(
    problem: Problem,
    variant: Hashable,
    target: Target,
    strided: StridedRanges | None = None,
    activation: str = "",
    pow2: bool = True,
) -> Launch:
    """`variant` is only part of the cache's key."""
    from quantlib.matmul.backends.hopper.wide_kernel import wide_kernel  # Triton may be absent.

    (m, n, k), tiles = problem[:3], _wide_tiles(problem)
    count, pitch = problem.batch if problem.batch > 1 else None, None
    config = config_for("gemm_hopper" if problem.grouping is None else "gemm_grouped", target)
    group = _dense_config(problem, target).group if problem.grouping is None else config.group
    if strided is not None:
        m = strided.ranges * strided.length
        tiles = m // BLOCK * ceil_div(n, 2 * BLOCK)
    elif problem.grouping is not None:
        count, pitch = problem.grouping.groups if problem.grouping.pitch is None else None, problem.grouping.pitch
    sizes = m, n, ceil_div(k, BLOCK), *problem.scale_strides, 2 * group, count, pitch, *(strided or [None] * 6)[1:]
    epilogue = activation or (problem.epilogue if problem.epilogue != "Bias" else "") or ""
    marked = int(problem.tiled[1] or _reads_marks(problem))
    flags = marked, epilogue, bool(activation) and problem.out_dtype == torch.float16, pow2
    return Launch(wide_kernel, min(tiles, target.sms), (*sizes, *flags), config)


def run(
    problem: Problem,
    a: QuantizedTensor,
    b: QuantizedTensor,
    epilogue: EpilogueArgs,
    bounds: DynamicBounds,
    target: Target,
) -> Tensor:
    outputs = Outputs(problem, epilogue, _HALF, a.device)
    out, bias, aux_in, _ = outputs.tensors
    bounded = bounds.variant != NO_BOUNDS.variant and problem.epilogue not in _HEAVY_EPILOGUES
    if not bounded and _is_narrow(problem, target):  # Only the wide kernel reads bounds.
        _run_narrow(problem, a, b, epilogue, outputs, target)
        return out
    if not (bounded or _is_wide(problem, target)):
        _run_tall(problem, a, b, epilogue, outputs, target)
        return outputs.finish()
    (scales, operands), boxes = _operands(a, b), _boxes(out, problem.n)
    added = boxes if epilogue.kind == "Accumulate" else None
    if epilogue.kind == "Residual" and aux_in is not None:  # It comes through the result's buffers.
        added = _boxes(aux_in, problem.n) if boxes is not None and aux_in.dtype == out.dtype else None
        boxes = None if added is None else boxes
    launch = _wide_launch(problem, (epilogue.variant, bounds.variant, boxes is None), target)
    launch(*scales, out, bias, aux_in, None, None, *bounds, descriptors=(*operands, boxes, added, None))
    return out


def grouped_launcher(
    problem: Problem, a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None, out: Tensor, target: Target
) -> Callable[[Tensor | StridedRanges], None]:
    """The launcher also takes evenly spaced ranges of one matrix's rows, which need no table."""
    (scales, operands), boxes = _operands(a, b), _boxes(out, problem.n)

    def launch(rows: Tensor | StridedRanges) -> None:
        table, strided = (rows, None) if isinstance(rows, Tensor) else (None, rows)
        tensors = *scales, out, bias, None, None, table, None, None
        _wide_launch(problem, boxes is None, target, strided)(*tensors, descriptors=(*operands, boxes, None, None))

    return launch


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

    It fills `out`, if there is one, and the `hidden` data and 1x128 scales of their product. `b` has 128x128 scales.
    """
    (scales, descriptors), (data, hidden_scales) = _operands(*operands), hidden
    descriptors += _boxes(out, problem.n), None, descriptor(data, _HALF, BLOCK)
    launch = _wide_launch(problem, (out is None, data.dtype), target, None, activation, pow2)
    launch(*scales, out, None, None, hidden_scales, tiles, None, None, descriptors=descriptors)
