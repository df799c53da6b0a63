"""A GEMM described without its tensors: all that a backend needs to accept or refuse it."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from quantlib.formats import (
    BLOCK,
    BLOCKWISE,
    COARSE,
    HIGH_PRECISION_DTYPES,
    MX,
    SUBCHANNEL,
    TILE,
    Block,
    ScalingFormat,
    block_name,
)
from quantlib.matmul.epilogues import EpilogueArgs
from quantlib.tensor import QuantizedTensor

_BLOCKWISE_PAIRS = (SUBCHANNEL, TILE), (TILE, SUBCHANNEL), (SUBCHANNEL, SUBCHANNEL), (MX, MX)
SCALING_PAIRS = (*_BLOCKWISE_PAIRS, *itertools.product(COARSE, COARSE))


class Grouping(NamedTuple):
    """A grouped GEMM: M-grouped with a `pitch`, as in `GroupedOperand`, and K-grouped with None."""

    groups: int
    pitch: int | None
    tiles: int  # The most that the metadata can list.
    scale_strides: tuple[int, int]


RANGE_ROWS = 256


class StridedRanges(NamedTuple):
    """Ranges of rows, each a multiple of `RANGE_ROWS` long, that start at even distances in `a` and in the result."""

    ranges: int
    length: int
    source: int
    source_pitch: int
    destination: int
    destination_pitch: int


class Problem(NamedTuple):
    """A GEMM of (m, k) by (n, k). In a batch, each operand and the result has its matrices one below the other."""

    m: int
    n: int
    k: int
    blocks: tuple[Block, Block]
    dtypes: tuple[torch.dtype, torch.dtype]
    out_dtype: torch.dtype
    epilogue: str | None = None
    bias_dtype: torch.dtype | None = None
    batch: int = 1
    rank: int = 0  # of the LowRank epilogue
    grouping: Grouping | None = None
    shared: bool = False  # whether `b`'s format is

    @property
    def tiled(self) -> tuple[bool, bool]:
        """Whether each operand has 128x128 scales."""
        return self.blocks[0] == TILE, self.blocks[1] == TILE

    @property
    def coarse(self) -> bool:
        """Whether the scales span whole rows."""
        return self.blocks[0] in COARSE

    @property
    def mx(self) -> bool:
        """Whether the operands are MXFP8."""
        return self.blocks[0] == MX

    @property
    def scale_strides(self) -> list[int]:
        """The row stride of each operand's scale buffer. With 0, a kernel for 1x128 scales reads coarse ones."""
        if self.coarse:
            return [0, 0]
        if self.grouping is not None:
            return list(self.grouping.scale_strides)
        operands = zip((self.m, self.n), self.blocks, strict=True)
        return [ScalingFormat(block).buffer_shapes(self.batch * rows, self.k)[1][1] for rows, block in operands]


class DynamicBounds(NamedTuple):
    """How much of a GEMM matters, as int32 scalars on the device. A backend may skip the rest, or ignore this."""

    rows: Tensor | None = None  # The result's rows from here on are not read.
    k: Tensor | None = None  # A multiple of 128, from which on every K block is zero.

    @property
    def variant(self) -> tuple[bool, bool]:
        """What a kernel is compiled for."""
        return self.rows is None, self.k is None


NO_BOUNDS = DynamicBounds()


def describe(
    a: QuantizedTensor, b: QuantizedTensor, epilogue: EpilogueArgs, out_dtype: torch.dtype, batch: int = 1
) -> Problem:
    (m, k), n, bias_dtype = a.shape, b.shape[0], None if epilogue.bias is None else epilogue.bias.dtype
    m, n = m // batch, n // batch
    rank = epilogue.aux_in.shape[1] if epilogue.aux_in is not None and epilogue.kind == "LowRank" else 0
    formats = (a._block, b._block), (a.dtype, b.dtype), out_dtype
    return Problem(m, n, k, *formats, epilogue.kind, bias_dtype, batch, rank, shared=b._shared)


def scaling_unsupported_reason(blocks: tuple[Block, Block]) -> str | None:
    """Why these two cannot be multiplied, even by the reference."""
    if blocks in SCALING_PAIRS:
        return None
    fix = "quantize one operand with SubchannelQuantizer"
    if blocks != (TILE, TILE):
        kinds = "MXQuantizer" if MX in blocks else "RowQuantizer or TensorQuantizer"
        fix = f"use {kinds} for both operands, or for neither"
    return f"cannot multiply {block_name(blocks[0])} by {block_name(blocks[1])} scales: {fix}"


def grouped_scaling_unsupported_reason(blocks: tuple[Block, Block]) -> str | None:
    if blocks[0] not in BLOCKWISE or blocks[1] not in BLOCKWISE:
        return "takes groups only with blockwise scales: use SubchannelQuantizer and BlockQuantizer, or MXQuantizer"
    return scaling_unsupported_reason(blocks)


def common_unsupported_reason(problem: Problem) -> str | None:
    """What no backend takes. The reference keeps to it too, so that a program that runs on a CPU runs on a GPU."""
    if problem.out_dtype not in HIGH_PRECISION_DTYPES:
        return f"cannot write {problem.out_dtype} output: ask for bfloat16, float16 or float32, and convert that"
    if problem.batch > 1 and (problem.epilogue or problem.m % BLOCK or problem.n % BLOCK):
        return "takes a batch only without an epilogue, and with M and N padded to multiples of 128"
    if problem.grouping is not None:
        return grouped_scaling_unsupported_reason(problem.blocks)
    return scaling_unsupported_reason(problem.blocks)
