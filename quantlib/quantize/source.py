"""A matrix as the quantizing kernels read it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from quantlib.formats import BLOCK, ScalingFormat, ceil_div
from quantlib.target import Target, gluon_unsupported_reason
from quantlib.tuning import Config, config_for

Formats = tuple[ScalingFormat | None, ...]

# For the Gluon kernels that quantize one tile. Four blocks fit an SM.
HOPPER_TILE = Config(warps=8, registers=64)
# For the one that takes a run of this many tiles, an even number. Three blocks fit an SM.
HOPPER_RUN, RUN_TILES = Config(warps=8, registers=80), 4


def group_of(columns: int, row_stride: int) -> int:
    """The unit in which `load_tile` takes the width and the row stride."""
    return next(size for size in (16, 8, 1) if math.gcd(columns, row_stride) % size == 0)


def gluon_writes(formats: Formats) -> bool:
    """Whether the Gluon quantizers write these blockwise formats: powers of two, in float32."""
    return all(found.pow2 and not found.has_mx_layout for found in formats if found)


class Source(NamedTuple):
    """A matrix to read. The kernels are tuned for row-major ones, so a column-major one is `flipped`."""

    rows: int
    columns: int
    strides: tuple[int, ...]
    formats: Formats
    flipped: bool

    @classmethod
    def of(cls, shape: torch.Size, strides: tuple[int, ...], formats: Formats) -> "Source":
        if strides[0] == 1 and strides[1] != 1:
            return cls(shape[1], shape[0], strides[::-1], formats[::-1], True)
        return cls(shape[0], shape[1], strides, formats, False)

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows, BLOCK) * ceil_div(self.columns, BLOCK)

    @property
    def runs(self) -> int:
        return ceil_div(self.rows, BLOCK) * ceil_div(self.columns, RUN_TILES * BLOCK)

    @property
    def sizes(self) -> tuple[int, ...]:
        """`load_tile`'s sizes, and then its group."""
        group = group_of(self.columns, self.strides[0])
        return self.rows, self.columns // group, self.strides[0] // group, self.strides[1], group

    def suits_hopper(self, target: Target, *dtypes: torch.dtype) -> bool:
        """Whether the Gluon kernels take it, and are faster.

        At the clock that a GEMM leaves, the Triton ones transpose more slowly than memory moves.
        """
        wide = self.sizes[-2:] == (1, 16) and all(dtype.itemsize == 2 for dtype in dtypes)
        suited = self.formats[1] is not None and gluon_writes(self.formats)
        return wide and suited and gluon_unsupported_reason(target) is None

    @property
    def is_light(self) -> bool:
        """Whether it takes few registers. Narrow loads need more for their pointers, and so do two exact divisions."""
        return self.sizes[-2:] == (1, 16) and (None in self.formats or all(s and s.pow2 for s in self.formats))

    def config(self, target: Target, light: str = "quantize") -> Config:
        """The config for it, given the name of the kernel's own for light work with float32 scales."""
        mx = any(found.has_mx_layout for found in self.formats if found)
        return config_for(("quantize_mx" if mx else light) if self.is_light else "quantize_heavy", target)

    def outputs(self, buffers: list[Tensor]) -> tuple[Tensor | None, ...]:
        """The data and scales of what the kernel reads, and then of its transpose. `buffers` has the caller's order."""
        first, second = (buffers[-2:], buffers[:2]) if self.flipped else (buffers[:2], buffers[-2:])
        return *(first if self.formats[0] else (None, None)), *(second if self.formats[1] else (None, None))
