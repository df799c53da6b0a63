"""The "triton" backend: every scaling pair, format and epilogue, on every GPU with FP8."""

import functools
from collections.abc import Callable, Hashable

from torch import Tensor

from quantlib.formats import BLOCK, ceil_div, round_up
from quantlib.launch import REMEMBERED_LAUNCHES, Launch
from quantlib.matmul.backends.outputs import Outputs
from quantlib.matmul.backends.triton import small_m
from quantlib.matmul.epilogues import EpilogueArgs
from quantlib.matmul.problem import DynamicBounds, Problem, common_unsupported_reason
from quantlib.quantize.grouped.metadata import TILE_ROWS
from quantlib.target import Target, triton_unsupported_reason
from quantlib.tensor import QuantizedTensor, kernel_scales
from quantlib.tuning import Config, config_for, table_name

LAUNCH_BOUND_K = 512


def unsupported_reason(problem: Problem, target: Target) -> str | None:
    if reason := common_unsupported_reason(problem) or triton_unsupported_reason(target):
        return reason
    if problem.mx and target.casts_via_fp16 and target.triton < (3, 8):  # It would ask for a cast that Ada lacks.
        return f"needs Triton 3.8 or later for MXFP8 on {target.name}: upgrade torch, or use BlockScaling"
    return None


def _config(problem: Problem, target: Target) -> Config:
    if problem.mx:
        return config_for("gemm_mx", target)
    config = config_for("gemm", target)
    # With a scale for each column, the largest tile would spill. A config that was chosen or timed runs as it is.
    is_default = table_name("gemm", target) == "default" and config not in target.forced
    return config._replace(tile_n=64) if is_default and config.tile_m == BLOCK and not problem.tiled[1] else config


def _scale_flags(problem: Problem, target: Target) -> tuple[bool, bool, bool]:
    """The kernels' `A_TILED`, `B_TILED` and `UNIT_SCALES`."""
    return *problem.tiled, target.half_rate_fp8 and target.prefers_mx and not problem.mx


def is_launch_bound(problem: Problem, target: Target) -> bool:
    """One short wave of tiles, which any backend finishes in less time than the host needs to launch it."""
    config = _config(problem, target)
    tiles = problem.batch * ceil_div(problem.m, config.tile_m) * ceil_div(problem.n, config.tile_n)
    return problem.k <= LAUNCH_BOUND_K and tiles <= target.sms


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _launch(problem: Problem, variant: Hashable, tanh: bool, target: Target) -> Launch:
    from quantlib.matmul.backends.triton.kernel import gemm_kernel  # Triton may be absent.

    (m, n, k), config = problem[:3], _config(problem, target)
    rows, batched = problem.batch * m, m if problem.batch > 1 else None
    # Even with no columns, one column of programs computes BiasGrad.
    programs = ceil_div(rows, config.tile_m) * max(ceil_div(n, config.tile_n), 1)
    flags = *_scale_flags(problem, target), problem.epilogue or "", tanh, problem.rank
    scalars = rows, batched, n, round_up(k, BLOCK), *problem.scale_strides, *flags, config.tile_m, config.tile_n
    return Launch(gemm_kernel, programs, scalars, config)


def run(
    problem: Problem,
    a: QuantizedTensor,
    b: QuantizedTensor,
    epilogue: EpilogueArgs,
    bounds: DynamicBounds,
    target: Target,
) -> Tensor:
    if small_m.takes(problem):
        return small_m.run(problem, a, [b], epilogue, target)
    launch = _launch(problem, (epilogue.variant, bounds.variant), epilogue.approximate == "tanh", target)
    outputs = Outputs(problem, epilogue, launch.config.tile_m, a.device)
    launch(a._data, kernel_scales(a), b._data, kernel_scales(b), *outputs.tensors, *bounds)
    return outputs.finish()


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _grouped_launch(problem: Problem, widths: tuple[int, int], target: Target) -> Launch:
    from quantlib.matmul.backends.triton.grouped_kernel import k_grouped_kernel, m_grouped_kernel

    assert problem.grouping is not None
    (m, n, _), (count, pitch, tiles, strides), config = problem[:3], problem.grouping, _config(problem, target)
    columns, shared = (
        ceil_div(n, config.tile_n),
        (*strides, *_scale_flags(problem, target), config.tile_m, config.tile_n),
    )
    if pitch is None:
        return Launch(
            k_grouped_kernel, count * ceil_div(m, config.tile_m) * columns, (m, n, widths[0], *shared), config
        )
    programs = tiles * (TILE_ROWS // config.tile_m) * columns
    return Launch(m_grouped_kernel, programs, (tiles, pitch, n, *widths, *shared), config)


def grouped_launcher(
    problem: Problem, a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None, out: Tensor, target: Target
) -> Callable[[Tensor], None]:
    launch = _grouped_launch(problem, (a._data.shape[1], b._data.shape[1]), target)
    return functools.partial(launch, a._data, a._scale, b._data, b._scale, out, bias)
