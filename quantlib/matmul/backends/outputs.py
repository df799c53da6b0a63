"""The tensors that a GEMM kernel's epilogue takes."""

import torch
from torch import Tensor

from quantlib.formats import ceil_div
from quantlib.launch import allocate
from quantlib.matmul.epilogues import EpilogueArgs
from quantlib.matmul.problem import Problem


def grouped_output(problem: Problem, device: torch.device) -> Tensor:
    assert problem.grouping is not None
    count, pitch, *_ = problem.grouping
    if pitch is None:
        return torch.empty((count, problem.m, problem.n), dtype=problem.out_dtype, device=device)
    return allocate([((problem.m, problem.n), problem.out_dtype)], device)[0]


class Outputs:
    """A kernel's `out`, `bias`, `aux_in` and `aux_out`, in `tensors`. Call `finish` after its launch.

    For DGelu the kernel writes the column sums of each `height` rows. Atomics would give results that vary.
    LowRank reads its residual from `aux_out`.
    """

    __slots__ = ("_bias_grad", "tensors")

    def __init__(self, problem: Problem, epilogue: EpilogueArgs, height: int, device: torch.device) -> None:
        kind, _, bias, aux_in, aux_out, residual = epilogue
        self._bias_grad = aux_out if kind == "DGelu" else None
        if kind == "Accumulate" and aux_out is not None:
            out, aux_out = aux_out, None
        else:
            (out,) = allocate([((problem.batch * problem.m, problem.n), problem.out_dtype)], device)
        if self._bias_grad is not None:
            (aux_out,) = allocate([((ceil_div(problem.m, height), problem.n), torch.float32)], device)
        bias, aux_in = None if bias is None else bias.contiguous(), None if aux_in is None else aux_in.contiguous()
        self.tensors = out, bias, aux_in, aux_out if residual is None else residual.contiguous()

    def finish(self) -> Tensor:
        out, _, _, sums = self.tensors
        if self._bias_grad is not None and sums is not None:
            self._bias_grad.detach().copy_(sums.sum(0))
        return out
