"""`QuantizedTensor`, and the layout of its buffers.

A tensor of any rank is stored as a matrix whose rows are its leading axes. Both buffers are contiguous, since
saved-tensor hooks keep no other strides, and are what cuBLASLt reads without a copy:

    data            (rows up to a multiple of 16, columns up to a multiple of 128), padded with zeros
    1x128 scales    (column blocks, padded rows), padded with ones
    128x128 scales  (row blocks, column blocks up to a multiple of 4), padded with ones
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from quantlib.errors import UnsupportedError
from quantlib.formats import BLOCK, BLOCKS, FP8_DTYPES, SUBCHANNEL, Block, block_name, check_wide, dtype_name

ROW_MULTIPLE = 16
TILE_SCALE_MULTIPLE = 4


def ceil_div(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Rows and columns of a tensor whose leading axes are flattened."""
    if len(shape) == 2:
        return shape[0], shape[1]
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def buffer_shapes(rows: int, columns: int, block: Block) -> tuple[tuple[int, int], tuple[int, int]]:
    """Shapes of the data buffer and the scale buffer."""
    padded_rows, steps = round_up(rows, ROW_MULTIPLE), ceil_div(columns, BLOCK)
    if block == SUBCHANNEL:
        return (padded_rows, steps * BLOCK), (steps, padded_rows)
    return (padded_rows, steps * BLOCK), (ceil_div(rows, BLOCK), round_up(steps, TILE_SCALE_MULTIPLE))


def has_layout(q: "QuantizedTensor") -> bool:
    """False for an instance that was constructed by hand from other tensors, which a kernel would misread."""
    data, scale = q._data, q._scale
    return (
        (data.shape, scale.shape) == buffer_shapes(*matrix_shape(q.shape), q.block)
        and (data.dtype in FP8_DTYPES and scale.dtype == torch.float32 and data.device == scale.device)
        and (data.is_contiguous() and scale.is_contiguous())
    )


def pack(data: Tensor, scale: Tensor, block: Block) -> "QuantizedTensor":
    """Copy logically shaped data and scales into fresh buffers."""
    data_shape, scale_shape = buffer_shapes(*matrix_shape(data.shape), block)
    buffers = data.new_zeros(data_shape), scale.new_ones(scale_shape, dtype=torch.float32)
    packed = QuantizedTensor(*buffers, data.shape, block)
    packed.data.copy_(data.detach())
    packed.scale.copy_(scale.detach())
    return packed


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """FP8 values with one fp32 multiplier for each block. Make one with a quantizer or with `from_parts`.

    The layout of the two buffers is private and may change; read `data` and `scale`.
    """

    _data: Tensor
    _scale: Tensor
    shape: tuple[int, ...]
    block: Block

    @classmethod
    def from_parts(cls, data: Tensor, scale: Tensor, block: Block) -> "QuantizedTensor":
        """Check and copy FP8 `data` and its multipliers, which keep their exact values."""
        caller = "QuantizedTensor.from_parts"
        if not isinstance(data, Tensor) or data.dtype not in FP8_DTYPES:
            found = data.dtype if isinstance(data, Tensor) else type(data).__name__
            raise TypeError(
                f"{caller}: data is {found}, but must be a float8_e4m3fn or float8_e5m2 tensor. "
                "Use a quantizer for wider values, or .view(dtype) for raw bytes."
            )
        check_wide(caller, "scale", scale)
        if not isinstance(block, (tuple, list)) or tuple(block) not in BLOCKS:
            raise UnsupportedError(
                f"{caller}: block {block} is not supported. Requantize with a block of (1, 128) or (128, 128)."
            )
        block = (int(block[0]), int(block[1]))
        rows, columns = matrix_shape(data.shape)
        expected = ceil_div(rows, block[0]), ceil_div(columns, block[1])
        if scale.shape != expected:
            raise ValueError(
                f"{caller}: scale has shape {tuple(scale.shape)}, but {block_name(block)} blocks of data "
                f"{tuple(data.shape)} need {expected}. Pass one unpadded multiplier for each block."
            )
        if scale.device != data.device:
            raise ValueError(f"{caller}: data is on {data.device} and scale on {scale.device}. Move one of them.")
        return pack(data, scale, block)

    @property
    def data(self) -> Tensor:
        """The FP8 values, in the logical shape. A view of the stored buffer."""
        rows, columns = matrix_shape(self.shape)
        return self._data[:rows, :columns].view(self.shape)

    @property
    def scale(self) -> Tensor:
        """The multipliers, `(ceil(rows / block[0]), ceil(columns / block[1]))`. A view of the stored buffer."""
        rows, columns = matrix_shape(self.shape)
        if self.block == SUBCHANNEL:
            return self._scale.t()[:rows]
        return self._scale[:, : ceil_div(columns, BLOCK)]

    @property
    def dtype(self) -> torch.dtype:
        return self._data.dtype

    @property
    def device(self) -> torch.device:
        return self._data.device

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """`data` times its scales, multiplied in float32, or in float64 if that is asked for."""
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or dtype.itemsize < 2:
            raise TypeError(f"dequantize: {dtype} cannot hold the result. Ask for a float of 16 bits or more.")
        rows, columns = matrix_shape(self.shape)
        steps = ceil_div(columns, BLOCK)
        values = self._data[:rows].to(torch.promote_types(dtype, torch.float32)).view(rows, steps, BLOCK)
        values *= self.scale.repeat_interleave(self.block[0], dim=0)[:rows, :, None]
        return values.flatten(1)[:, :columns].to(dtype).contiguous().view(self.shape)

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor(shape={tuple(self.shape)}, dtype={dtype_name(self.dtype)}, "
            f"block={block_name(self.block)}, device={self.device})"
        )
