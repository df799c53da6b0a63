"""The "hopper" backend: a persistent, warp-specialized kernel for large products on sm_90."""

import functools

from torch import Tensor

from quantlib.formats import BLOCK, SUBCHANNEL, TILE
from quantlib.launch import REMEMBERED_LAUNCHES, Launch, allocate, descriptor
from quantlib.matmul.epilogues import Fusion
from quantlib.matmul.problem import Extent, Problem, common_refusal
from quantlib.target import Target, gluon_refusal
from quantlib.tensor import QuantizedTensor, ceil_div
from quantlib.tuning import Config

# Gluon is experimental, and a miscompiled barrier hangs. So a release is listed only once the tests have run on it.
TRITON_RELEASES = ((3, 6),)

# The kernel is written for these. Three warpgroups start with 168 registers a thread, and then share them out.
_CONFIG = Config(warps=4, tile_m=256, tile_n=128, registers=168)
_LARGEST_SIDE = 2**31 - 512  # TMA's coordinates are 32-bit.


def refusal(problem: Problem, target: Target) -> str | None:
    if reason := common_refusal(problem) or gluon_refusal(target, TRITON_RELEASES):
        return reason
    if problem.blocks[0] != SUBCHANNEL:
        return "needs 1x128 scales on the first operand"
    if problem.epilogue not in (None, "Bias", "Accumulate"):
        return f"cannot fuse {problem.epilogue}"
    if 0 in problem[:3]:
        return "cannot take an empty operand"
    if max(problem.batch * problem.m, problem.batch * problem.n, problem.k) > _LARGEST_SIDE:
        return f"cannot take a side longer than {_LARGEST_SIDE}"
    return None


def _tiles(problem: Problem, height: int) -> int:
    return problem.batch * ceil_div(problem.m, height) * ceil_div(problem.n, _CONFIG.tile_n)


def beats_portable(problem: Problem, target: Target) -> bool:
    return 2 * _tiles(problem, 256) >= target.sms


def beats_cublaslt(problem: Problem, target: Target) -> bool:
    """It leads only with whole vectors to store, and no more idle SMs than shorter tiles leave."""
    waves, short_waves = (ceil_div(_tiles(problem, height), target.sms) for height in (256, 128))
    busy = problem.m * problem.n >= 0.8 * waves * target.sms * _CONFIG.tile_m * _CONFIG.tile_n
    return problem.n % 16 == 0 and busy and 2 * waves <= 1.07 * short_waves


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _launch(problem: Problem, target: Target, *limited: bool) -> Launch:
    """`limited` says which parts of the extent are given, which needs a launch each."""
    from quantlib.matmul.hopper_kernel import gemm_kernel  # Triton may be absent.

    m, n, k = problem[:3]
    batch = problem.batch if problem.batch > 1 else None
    scalars = m, n, ceil_div(k, BLOCK), *problem.scale_strides, batch, problem.epilogue == "Accumulate"
    return Launch(gemm_kernel, min(_tiles(problem, _CONFIG.tile_m), target.sms), scalars, _CONFIG)


def run(
    problem: Problem, a: QuantizedTensor, b: QuantizedTensor, fusion: Fusion, extent: Extent, target: Target
) -> Tensor:
    out = fusion.written
    if out is None:
        (out,) = allocate([((problem.batch * problem.m, problem.n), problem.out_dtype)], a.device)
    tiled = b.block == TILE
    descriptors = (
        descriptor(a._data, _CONFIG.tile_m, BLOCK),
        descriptor(b._data, _CONFIG.tile_n, BLOCK),
        descriptor(a._scale, _CONFIG.tile_m),
        None if tiled else descriptor(b._scale, _CONFIG.tile_n),
    )
    bias = None if fusion.bias is None else fusion.bias.contiguous()
    launch = _launch(problem, target, extent.rows is not None, extent.terms is not None)
    launch(out, bias, b._scale if tiled else None, *extent, descriptors=descriptors)
    return out
