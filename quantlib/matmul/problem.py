"""A GEMM described without its tensors: all that a backend needs to accept or refuse it."""

from typing import NamedTuple

import torch
from torch import Tensor

from quantlib.formats import SUBCHANNEL, TILE, WIDE_DTYPES, Block, block_name
from quantlib.matmul.epilogues import Fusion
from quantlib.tensor import QuantizedTensor, buffer_shapes

SCALING_PAIRS = ((SUBCHANNEL, TILE), (TILE, SUBCHANNEL), (SUBCHANNEL, SUBCHANNEL))


class Problem(NamedTuple):
    """(m, k) by (n, k) gives (m, n)."""

    m: int
    n: int
    k: int
    blocks: tuple[Block, Block]
    dtypes: tuple[torch.dtype, torch.dtype]
    out_dtype: torch.dtype
    epilogue: str | None = None
    bias_dtype: torch.dtype | None = None

    @property
    def scale_strides(self) -> list[int]:
        """The row stride of each operand's scale buffer."""
        operands = zip((self.m, self.n), self.blocks, strict=True)
        return [buffer_shapes(rows, self.k, block)[1][1] for rows, block in operands]


class Extent(NamedTuple):
    """How much of a product matters, as int32 scalars on the device. A backend may skip the rest, or ignore this."""

    rows: Tensor | None = None  # The result's rows from here on are not read.
    terms: Tensor | None = None  # A multiple of 128, from which on every term is zero.


WHOLE = Extent()


def describe(a: QuantizedTensor, b: QuantizedTensor, fusion: Fusion, out_dtype: torch.dtype) -> Problem:
    (m, k), bias_dtype = a.shape, None if fusion.bias is None else fusion.bias.dtype
    return Problem(m, b.shape[0], k, (a.block, b.block), (a.dtype, b.dtype), out_dtype, fusion.kind, bias_dtype)


def scaling_refusal(blocks: tuple[Block, Block]) -> str | None:
    if blocks in SCALING_PAIRS:
        return None
    return (
        f"cannot multiply {block_name(blocks[0])} by {block_name(blocks[1])} scales: "
        "quantize one operand with SubchannelQuantizer"
    )


def common_refusal(problem: Problem) -> str | None:
    """What no backend takes. The reference keeps to it too, so that a program that runs on a CPU runs on a GPU."""
    if problem.out_dtype not in WIDE_DTYPES:
        return f"cannot write {problem.out_dtype} output: ask for bfloat16, float16 or float32, and convert that"
    return scaling_refusal(problem.blocks)
