"""The "triton" backend: every scaling pair, format and epilogue, with no feature of one GPU generation."""

import functools

import torch
from torch import Tensor

from quantlib.formats import BLOCK, TILE
from quantlib.launch import REMEMBERED_LAUNCHES, Launch, allocate
from quantlib.matmul.epilogues import Fusion
from quantlib.matmul.problem import Extent, Problem, common_refusal
from quantlib.target import Target, triton_refusal
from quantlib.tensor import QuantizedTensor, ceil_div, round_up
from quantlib.tuning import config_for

LAUNCH_BOUND_K = 512


def refusal(problem: Problem, target: Target) -> str | None:
    return common_refusal(problem) or triton_refusal(target)


def is_launch_bound(problem: Problem, target: Target) -> bool:
    """One short wave of tiles, which any backend finishes in less time than the host needs to launch it."""
    config = config_for("gemm", target)
    tiles = problem.batch * ceil_div(problem.m, config.tile_m) * ceil_div(problem.n, config.tile_n)
    return problem.k <= LAUNCH_BOUND_K and tiles <= target.sms


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _launch(problem: Problem, approximate: str, target: Target, *extra_dtypes: torch.dtype | None) -> Launch:
    """`extra_dtypes` are those of the epilogue's and the extent's tensors, which need a launch each."""
    from quantlib.matmul.portable_kernel import gemm_kernel  # Triton may be absent.

    (m, n, k), config = problem[:3], config_for("gemm", target)
    rows, batched = problem.batch * m, m if problem.batch > 1 else None
    # Even with no columns, one column of programs computes BiasGrad.
    programs = ceil_div(rows, config.tile_m) * max(ceil_div(n, config.tile_n), 1)
    flags = *(block == TILE for block in problem.blocks), problem.epilogue or "", approximate == "tanh"
    scalars = rows, batched, n, round_up(k, BLOCK), *problem.scale_strides, *flags, config.tile_m, config.tile_n
    return Launch(gemm_kernel, programs, scalars, config)


def run(
    problem: Problem, a: QuantizedTensor, b: QuantizedTensor, fusion: Fusion, extent: Extent, target: Target
) -> Tensor:
    kind, approximate, bias, read, written = fusion
    extra_dtypes = [None if tensor is None else tensor.dtype for tensor in (read, written, *extent)]
    launch, partial_sums = _launch(problem, approximate, target, *extra_dtypes), None
    if kind == "Accumulate" and written is not None:
        out, written = written, None
    else:
        (out,) = allocate([((problem.batch * problem.m, problem.n), problem.out_dtype)], a.device)
    if kind == "DGelu" and written is not None:
        # One sum for each row of tiles; atomics would make the result differ between runs.
        partial_sums = out.new_empty((ceil_div(problem.m, launch.config.tile_m), problem.n), dtype=torch.float32)

    bias, read = None if bias is None else bias.contiguous(), None if read is None else read.contiguous()
    extras = bias, read, written if partial_sums is None else partial_sums
    launch(a._data, a._scale, b._data, b._scale, out, *extras, *extent)
    if written is not None and partial_sums is not None:
        written.detach().copy_(partial_sums.sum(0))
    return out
