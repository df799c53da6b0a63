"""The "triton" backend's path for up to 128 rows, as in decoding, where reading `b` takes all the time."""

import functools
import itertools
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from quantlib.formats import BLOCK, ceil_div, next_power_of_2
from quantlib.launch import REMEMBERED_LAUNCHES, Launch, allocate
from quantlib.matmul.backends.outputs import Outputs
from quantlib.matmul.epilogues import EpilogueArgs
from quantlib.matmul.problem import Problem
from quantlib.target import Target
from quantlib.tensor import QuantizedTensor, kernel_scales
from quantlib.tuning import Config, config_for

MAX_SMALL_M = 128

# A narrow `b` leaves SMs idle, so K is split into parts. Shorter ones would not repay the launch that sums them.
_MOST_PARTS, _SHORTEST_SPAN = 8, 8
_SUM = Config(warps=4, tile_m=4, tile_n=128)


def takes(problem: Problem) -> bool:
    """Whether it takes the problem. BiasGrad belongs to wgrad, whose M is large."""
    small = problem.m <= MAX_SMALL_M and problem.batch == 1 and not problem.mx
    return small and 0 not in problem[:3] and problem.epilogue != "BiasGrad"


def beats_cublaslt(problem: Problem, target: Target) -> bool:
    """Whether all its programs run at once. Past that, cuBLASLt fills the GPU too, and leaves no slow last wave."""
    resident = 4 if problem.m <= 16 else 2 if problem.m <= 64 else 1
    return takes(problem) and ceil_div(problem.n, 64) <= resident * target.sms


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _launches(
    problem: Problem, starts: tuple[int, ...], variant: Hashable, tanh: bool, target: Target
) -> tuple[Launch, int, Launch | None]:
    """The GEMM's launch, its number of parts, and the launch that sums them if there are several."""
    from quantlib.matmul.backends.triton.kernel import small_m_kernel, sum_parts_kernel  # Triton may be absent.

    m, n, k = problem[:3]
    config, k_blocks = config_for(f"gemm_rows_{max(next_power_of_2(m), 16)}", target), ceil_div(k, BLOCK)
    tiles = ceil_div(n, config.tile_n)
    splits = max(min(config.resident * target.sms // tiles, k_blocks // _SHORTEST_SPAN, _MOST_PARTS), 1)
    span = ceil_div(k_blocks, splits)
    parts, epilogue = ceil_div(k_blocks, span), (problem.epilogue or "", tanh)
    sizes = m, n, k_blocks * BLOCK, span, *problem.scale_strides, *problem.tiled
    shape = *[*starts, n, n][:2], problem.rank, config.tile_m, config.tile_n, config.stages
    if parts == 1:
        return Launch(small_m_kernel, tiles, (*sizes, *epilogue, *shape), config), 1, None
    gemm = Launch(small_m_kernel, parts * tiles, (*sizes, "", False, *shape), config)
    programs = ceil_div(m, _SUM.tile_m) * ceil_div(n, _SUM.tile_n)
    scalars = m, n, parts, *epilogue, _SUM.tile_m, _SUM.tile_n, _MOST_PARTS
    return gemm, parts, Launch(sum_parts_kernel, programs, scalars, _SUM)


def run(
    problem: Problem, a: QuantizedTensor, parts_of_b: Sequence[QuantizedTensor], epilogue: EpilogueArgs, target: Target
) -> Tensor:
    """Up to three matrices may make up `b`, one below the other, if their rows are whole 128x128 tiles."""
    starts = tuple(itertools.accumulate(b.shape[0] for b in parts_of_b[:-1]))
    gemm, count, sum_parts = _launches(problem, starts, epilogue.variant, epilogue.approximate == "tanh", target)
    operands: list[Tensor | None] = [buffer for q in (a, *parts_of_b) for buffer in (q._data, kernel_scales(q))]
    operands = (operands + (operands[-2:] if starts else [None] * 4))[:8]
    outputs = Outputs(problem, epilogue, MAX_SMALL_M if sum_parts is None else _SUM.tile_m, a.device)
    if sum_parts is None:
        gemm(*operands, *outputs.tensors)
    else:
        (parts,) = allocate([((count * problem.m, problem.n), torch.float32)], a.device)
        gemm(*operands, parts, None, outputs.tensors[2] if problem.rank else None, None)
        sum_parts(parts, *outputs.tensors)
    return outputs.finish()
