"""The "triton" backend: every scaling pair, format and epilogue, with no feature of one GPU generation."""

import functools
from collections.abc import Callable, Hashable

from torch import Tensor

from quantlib.formats import BLOCK, ceil_div, round_up
from quantlib.launch import REMEMBERED_LAUNCHES, Launch
from quantlib.matmul.backends.outputs import Outputs
from quantlib.matmul.backends.triton import small_m
from quantlib.matmul.epilogues import EpilogueArgs
from quantlib.matmul.problem import DynamicBounds, Problem, kernel_unsupported_reason
from quantlib.quantize.grouped.metadata import TILE_ROWS
from quantlib.target import Target, triton_unsupported_reason
from quantlib.tensor import QuantizedTensor, kernel_scales
from quantlib.tuning import config_for

LAUNCH_BOUND_K = 512


def unsupported_reason(problem: Problem, target: Target) -> str | None:
    return kernel_unsupported_reason(problem) or triton_unsupported_reason(target)


def is_launch_bound(problem: Problem, target: Target) -> bool:
    """One short wave of tiles, which any backend finishes in less time than the host needs to launch it."""
    config = config_for("gemm", target)
    tiles = problem.batch * ceil_div(problem.m, config.tile_m) * ceil_div(problem.n, config.tile_n)
    return problem.k <= LAUNCH_BOUND_K and tiles <= target.sms


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _launch(problem: Problem, variant: Hashable, tanh: bool, target: Target) -> Launch:
    from quantlib.matmul.backends.triton.kernel import gemm_kernel  # Triton may be absent.

    (m, n, k), config = problem[:3], config_for("gemm", target)
    rows, batched = problem.batch * m, m if problem.batch > 1 else None
    # Even with no columns, one column of programs computes BiasGrad.
    programs = ceil_div(rows, config.tile_m) * max(ceil_div(n, config.tile_n), 1)
    flags = *problem.tiled, problem.epilogue or "", tanh, problem.rank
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
    (m, n, _), (count, pitch, tiles, strides), config = problem[:3], problem.grouping, config_for("gemm", target)
    columns, shared = ceil_div(n, config.tile_n), (*strides, *problem.tiled, config.tile_m, config.tile_n)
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
