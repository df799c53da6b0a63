"""The "triton" backend: every scaling pair, format and epilogue, with no feature of one GPU generation."""

import torch
from torch import Tensor

from quantlib.formats import TILE
from quantlib.matmul.epilogues import Fusion
from quantlib.matmul.problem import Problem, common_refusal
from quantlib.target import Target, triton_refusal
from quantlib.tensor import QuantizedTensor, ceil_div
from quantlib.tuning import config_for


def refusal(problem: Problem, target: Target) -> str | None:
    return common_refusal(problem) or triton_refusal(target)


def run(problem: Problem, a: QuantizedTensor, b: QuantizedTensor, fusion: Fusion, target: Target) -> Tensor:
    from quantlib.matmul.portable_kernel import launch  # Triton may be absent.

    m, n, config = problem.m, problem.n, config_for("gemm", target)
    # Even with no columns, one column of programs computes BiasGrad.
    tiles_m, tiles_n = ceil_div(m, config.tile_m), max(ceil_div(n, config.tile_n), 1)
    written = fusion.written
    if fusion.kind == "Accumulate" and written is not None:
        out, written = written, None
    else:
        out = a._data.new_empty((m, n), dtype=problem.out_dtype)
    if fusion.kind == "DGelu" and written is not None:
        # One partial sum for each row of tiles; atomics would make the result differ between runs.
        written = out.new_empty((tiles_m, n), dtype=torch.float32)

    bias, read = (None if tensor is None else tensor.contiguous() for tensor in (fusion.bias, fusion.read))
    sizes = m, n, a._data.shape[1], a._scale.shape[1], b._scale.shape[1]
    flags = a.block == TILE, b.block == TILE, fusion.kind or "", fusion.approximate == "tanh"
    tensors = a._data, a._scale, b._data, b._scale, out, bias, read, written
    launch(tiles_m * tiles_n, tensors, (*sizes, *flags, config.tile_m, config.tile_n), config)

    if fusion.kind == "DGelu" and fusion.written is not None and written is not None:
        fusion.written.detach().copy_(written.sum(0))
    return out
