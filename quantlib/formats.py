"""Number formats and scaling formats."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 128
SUBCHANNEL = (1, BLOCK)
TILE = (BLOCK, BLOCK)
MX = (1, 32)
# A side of -1 spans its whole axis.
ROW, TENSOR = (1, -1), (-1, -1)
BLOCKWISE, COARSE = (SUBCHANNEL, TILE, MX), (ROW, TENSOR)
BLOCKS = BLOCKWISE + COARSE

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
FP8_DTYPES = (E4M3, E5M2)
HIGH_PRECISION_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# The largest finite value of both formats is 1.75 * 2^MAX_EXPONENT.
MAX_EXPONENT = {E4M3: 8, E5M2: 15}
# In a `shared` format, a tile's 128 scales become the largest of them if that raises none by more than 2^this.
SHARED_SPAN = 10

Block = tuple[int, int]


Layout = Sequence[tuple[tuple[int, int], torch.dtype]]


ROW_MULTIPLE = 16
TILE_SCALE_MULTIPLE = 4


def ceil_div(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def resolve_block(block: Block, rows: int, columns: int) -> Block:
    """`block` with the matrix's own size, or 1 if that is 0, for a side of -1."""
    return block[0] if block[0] > 0 else max(rows, 1), block[1] if block[1] > 0 else max(columns, 1)


class ScalingFormat(NamedTuple):
    """One way to quantize a matrix along its last axis, and the layout of the two buffers that hold the result.

    Both are contiguous, since saved-tensor hooks keep no other strides, and are what cuBLASLt reads without a copy:

        data                (rows up to a multiple of 16, columns up to a multiple of 128), padded with zeros
        1x128 scales        (column blocks, padded rows), padded with ones
        128x128 scales      (row blocks, column blocks up to a multiple of 4), padded with ones
        row scales          (1, padded rows), padded with ones
        a tensor scale      (1, 1)
        1x32 scales         (rows up to a multiple of 128, column blocks), as `swizzle` orders them, padded with zeros

    1x32 scales are E8M0, in uint8, and all others are float32. With `as_mx`, 1x128 or 128x128 powers of two are stored
    as the 1x32 scales that give the same values, which is how Blackwell's tensor cores take them.

    `shared` is for 1x128 powers of two. Blocks of zeros, padding included, take their tile's scale if it has one.
    A tile's first two scales are its mark: they are equal if and only if it has.
    """

    block: Block
    dtype: torch.dtype = E4M3
    pow2: bool = True
    shared: bool = False
    as_mx: bool = False

    @property
    def name(self) -> str:
        """What an op takes for it, since an op's arguments cannot be objects."""
        scales = "shared" if self.shared else "pow2" if self.pow2 else "fp32"
        return f"{block_name(self.block)} {dtype_name(self.dtype)} {scales}{' mx' * self.as_mx}"

    @property
    def has_mx_layout(self) -> bool:
        return self.as_mx or self.block == MX

    @property
    def sharing(self) -> str:
        """Which rows of a tile have one scale, as the blockwise kernels take it: "all", "close" or "none"; or "mx"."""
        return {TILE: "all", MX: "mx"}.get(self.block, "close" if self.shared else "none")

    @property
    def is_blockwise_by_row(self) -> bool:
        """Whether each 1x128 block has a float32 scale of its own, so that a kernel needs no whole tile."""
        return self.block == SUBCHANNEL and not (self.shared or self.as_mx)

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.uint8 if self.has_mx_layout else torch.float32

    def buffer_shapes(self, rows: int, columns: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The shapes of the data buffer and the scale buffer."""
        (height, width), data_shape = self.block, (round_up(rows, ROW_MULTIPLE), round_up(columns, BLOCK))
        if self.has_mx_layout:
            return data_shape, (round_up(rows, BLOCK), data_shape[1] // MX[1])
        if height > 1:
            return data_shape, (ceil_div(rows, height), round_up(data_shape[1] // width, TILE_SCALE_MULTIPLE))
        column_blocks = data_shape[1] // width if width > 0 else min(ceil_div(columns, BLOCK), 1)
        return data_shape, (column_blocks, data_shape[0] if height == 1 else min(rows, 1))

    def buffer_layout(self, rows: int, columns: int) -> Layout:
        """The same with their dtypes."""
        data_shape, scale_shape = self.buffer_shapes(rows, columns)
        return (data_shape, self.dtype), (scale_shape, self.scale_dtype)

    def scale_view(self, buffer: Tensor, rows: int, columns: int) -> Tensor:
        """A float32 scale buffer as (row blocks, column blocks), without its padding."""
        height, width = self.block
        by_rows = buffer if height > 1 else buffer.t()[:rows]
        return by_rows[:, : ceil_div(columns, width)] if width > 0 else by_rows


@functools.cache
def format_named(name: str) -> ScalingFormat:
    """The inverse of `ScalingFormat.name`."""
    block, dtype, scales, *as_mx = name.split()
    height, width = {"row": ROW, "tensor": TENSOR}.get(block) or map(int, block.split("x"))
    fp8 = {"E4M3": E4M3, "E5M2": E5M2}[dtype]
    return ScalingFormat((height, width), fp8, scales != "fp32", scales == "shared", bool(as_mx))


def kernel_flags(*formats: ScalingFormat | None) -> list[str | bool]:
    """Each format's `SHARING` and `POW2`, for a blockwise kernel. None stands for an output that is not wanted."""
    return [flag for found in formats for flag in ((found.sharing, found.pow2) if found else ("none", True))]


def block_name(block: Block) -> str:
    return {ROW: "row", TENSOR: "tensor"}.get(block) or f"{block[0]}x{block[1]}"


def dtype_name(dtype: torch.dtype) -> str:
    return {E4M3: "E4M3", E5M2: "E5M2"}.get(dtype) or str(dtype).removeprefix("torch.")


def is_finite(values: Tensor) -> bool:
    """Whether all values are finite, from the extremes, since a mask would take memory of the tensor's size."""
    return values.numel() == 0 or bool(torch.stack(values.aminmax()).isfinite().all())


def check_high_precision(caller: str, name: str, value: object) -> None:
    """Raise unless `value` is a dense tensor in one of the three formats that FP8 is made from and returned to."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{caller}: {name} must be a torch.Tensor, not {type(value).__name__}.")
    if value.dtype not in HIGH_PRECISION_DTYPES:
        raise TypeError(
            f"{caller}: {name} is {value.dtype}, but must be float32, bfloat16 or float16. Cast it with .to() first."
        )
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{caller}: {name} is sparse or nested, but must be dense. Make it dense or pad it first.")
