"""`QuantizedTensor`. A tensor of any rank is stored as a matrix whose rows are its leading axes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from quantlib.errors import UnsupportedError
from quantlib.formats import (
    BLOCK,
    BLOCKS,
    FP8_DTYPES,
    MX,
    TENSOR,
    TILE,
    Block,
    ScalingFormat,
    block_name,
    ceil_div,
    check_high_precision,
    dtype_name,
    resolve_block,
)
from quantlib.mx import E8M0, from_e8m0, swizzle, to_e8m0, unswizzle


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Rows and columns of a tensor whose leading axes are flattened."""
    if len(shape) == 2:
        return shape[0], shape[1]
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def has_layout(q: "QuantizedTensor") -> bool:
    """Whether the buffers are as a kernel reads them. Those of an instance that was built by hand may not be."""
    data, scale, scaling = q._data, q._scale, ScalingFormat(q._block)
    return (
        (data.shape, scale.shape) == scaling.buffer_shapes(*matrix_shape(q.shape))
        and (data.dtype in FP8_DTYPES and scale.dtype == scaling.scale_dtype and data.device == scale.device)
        and (data.is_contiguous() and scale.is_contiguous())
    )


def buffers_of(q: "QuantizedTensor") -> tuple[Tensor, Tensor]:
    """The data and scale buffers, for code that saves or sends them without reading them."""
    return q._data, q._scale


def from_buffers(
    data: Tensor, scale: Tensor, shape: tuple[int, ...], block: Block, shared: bool = False
) -> "QuantizedTensor":
    """The reverse. A saved-tensor hook or a compiler may have changed their strides."""
    return QuantizedTensor(data.contiguous(), scale.contiguous(), shape, block, shared)


def kernel_scales(q: "QuantizedTensor") -> Tensor:
    """The scale buffer, with a tensor's one scale repeated for each row."""
    return q._scale.expand(-1, q._data.shape[0]).contiguous() if q._block == TENSOR else q._scale


def pack(data: Tensor, scale: Tensor, block: Block) -> "QuantizedTensor":
    """Copy logically shaped data and scales into fresh buffers. 1x32 scales are E8M0 bytes."""
    data_shape, scale_shape = ScalingFormat(block).buffer_shapes(*matrix_shape(data.shape))
    scales = swizzle(scale) if block == MX else scale.new_ones(scale_shape, dtype=torch.float32)
    packed = QuantizedTensor(data.new_zeros(data_shape), scales, data.shape, block)
    packed.data.copy_(data.detach())
    if block != MX:
        packed.scale.copy_(scale.detach())
    return packed


def as_mx(q: "QuantizedTensor") -> "QuantizedTensor":
    """The same values and data as MXFP8. Its scales must be 1x128 or 128x128 powers of two."""
    exponents, (rows, columns) = to_e8m0(q._scale), q._data.shape
    by_row = exponents[:, : columns // BLOCK].repeat_interleave(BLOCK, 0)[:rows] if q._block == TILE else exponents.t()
    return QuantizedTensor(q._data, swizzle(by_row.repeat_interleave(BLOCK // MX[1], 1)), q.shape, MX)


def mx_exponents(q: "QuantizedTensor") -> Tensor:
    """The E8M0 bytes of an MXFP8 tensor, as (rows, column blocks)."""
    rows, columns = matrix_shape(q.shape)
    return unswizzle(q._scale)[:rows, : ceil_div(columns, MX[1])]


def _checked_exponents(caller: str, scale: Tensor) -> Tensor:
    if scale.dtype == E8M0:
        return scale.view(torch.uint8)
    exponents = to_e8m0(wide := scale.detach().float())
    if not (scale.is_meta or ((from_e8m0(exponents) == wide) | wide.isnan()).all()):
        raise ValueError(
            f"{caller}: a 1x32 scale is not a power of two from 2^-127 on, as MXFP8 needs. Requantize with MXQuantizer."
        )
    return exponents


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """A tensor of FP8 values, with one scale for each block of them. Make one with a quantizer or with `from_parts`.

    A tensor of any rank is treated as a matrix, whose columns are its last axis and whose rows are all the other axes.
    A value is its FP8 number times its block's scale. It is not a `torch.Tensor`, and has no gradient.

    Attributes:
        shape: The shape of the tensor that was quantized.
    """

    _data: Tensor
    _scale: Tensor
    shape: tuple[int, ...]
    _block: Block
    _shared: bool = False  # whether its format is, so that a kernel may trust each tile's mark

    @classmethod
    def from_parts(cls, data: Tensor, scale: Tensor, block: Block) -> "QuantizedTensor":
        """Build a `QuantizedTensor` from your own FP8 values and scales, which are copied exactly.

        Args:
            data: The values, of any shape, in `torch.float8_e4m3fn` or `torch.float8_e5m2`.
            scale: The multipliers, (ceil(rows / block[0]), ceil(columns / block[1])), without padding, in float32,
                bfloat16 or float16. Only those of MXFP8 must be powers of two, and they may be `torch.float8_e8m0fnu`.
            block: The rows and columns that share a scale: (1, 128), (128, 128), (1, -1) for each row, (-1, -1) for the
                whole tensor, or (1, 32) for MXFP8. An axis's size may stand for -1, unless that gives (1, 128) or
                (128, 128). With 32 columns, (1, 32) means a scale for each row unless the scales are E8M0.

        Returns:
            A tensor of the shape of `data`, on its device.

        Raises:
            TypeError: If `data` or `scale` has another dtype.
            ValueError: If `scale` has the wrong shape or device, or an MXFP8 scale is not a power of two.
            UnsupportedError: If `block` is none of those above.
        """
        caller = "QuantizedTensor.from_parts"
        if not isinstance(data, Tensor) or data.dtype not in FP8_DTYPES:
            found = data.dtype if isinstance(data, Tensor) else type(data).__name__
            raise TypeError(
                f"{caller}: data is {found}, but must be a float8_e4m3fn or float8_e5m2 tensor. "
                "Use a quantizer for high-precision values, or .view(dtype) for raw bytes."
            )
        rows, columns = matrix_shape(data.shape)
        given = tuple(block) if isinstance(block, (tuple, list)) else None
        if given == MX and getattr(scale, "dtype", None) == E8M0:
            kinds = [MX]
        else:
            check_high_precision(caller, "scale", scale)
            kinds = sorted(BLOCKS, key=MX.__eq__)  # A row of 32 may have any scale.
        known = next((kind for kind in kinds if given in (kind, resolve_block(kind, rows, columns))), None)
        if known is None:
            raise UnsupportedError(
                f"{caller}: block {block} is not supported. Requantize with a block of (1, 128), (128, 128) or "
                "(1, 32), or with one scale for each row, (1, -1), or for the tensor, (-1, -1)."
            )
        block, (height, width) = known, resolve_block(known, rows, columns)
        expected = ceil_div(rows, height), ceil_div(columns, width)
        if scale.shape != expected:
            raise ValueError(
                f"{caller}: scale has shape {tuple(scale.shape)}, but {block_name(block)} blocks of data "
                f"{tuple(data.shape)} need {expected}. Pass one unpadded multiplier for each block."
            )
        if scale.device != data.device:
            raise ValueError(f"{caller}: data is on {data.device} and scale on {scale.device}. Move one of them.")
        return pack(data, _checked_exponents(caller, scale) if block == MX else scale, block)

    @property
    def block(self) -> Block:
        """The rows and columns that share a scale. A block that spans a whole axis has that axis's size."""
        return resolve_block(self._block, *matrix_shape(self.shape))

    @property
    def data(self) -> Tensor:
        """The FP8 values, of shape `shape`. They are a view, which may not be contiguous."""
        rows, columns = matrix_shape(self.shape)
        return self._data[:rows, :columns].view(self.shape)

    @property
    def scale(self) -> Tensor:
        """The multipliers in float32, (ceil(rows / block[0]), ceil(columns / block[1])).

        They are a view, except for MXFP8, where they are a copy.
        """
        if self._block == MX:
            return from_e8m0(mx_exponents(self))
        return ScalingFormat(self._block).scale_view(self._scale, *matrix_shape(self.shape))

    @property
    def dtype(self) -> torch.dtype:
        """The format of the values: `torch.float8_e4m3fn` or `torch.float8_e5m2`."""
        return self._data.dtype

    @property
    def device(self) -> torch.device:
        """The device that holds the values and the scales."""
        return self._data.device

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Multiply the values by their scales.

        Args:
            dtype: The result's dtype. The product is taken in float32, or in float64 if that is asked for.

        Returns:
            A contiguous tensor of shape `shape`.

        Raises:
            TypeError: If `dtype` is not a floating-point type of 16 bits or more.
        """
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or dtype.itemsize < 2:
            raise TypeError(f"dequantize: {dtype} cannot hold the result. Ask for a float of 16 bits or more.")
        (rows, columns), (height, width) = matrix_shape(self.shape), self._block
        width = width if width > 0 else BLOCK
        blocks = ceil_div(columns, width)
        values = self._data[:rows, : blocks * width].to(torch.promote_types(dtype, torch.float32))
        values = values.view(rows, blocks, width)
        values *= (self.scale.repeat_interleave(height, dim=0) if height > 1 else self.scale)[:rows, :, None]
        return values.flatten(1)[:, :columns].to(dtype).contiguous().view(self.shape)

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor(shape={tuple(self.shape)}, dtype={dtype_name(self.dtype)}, "
            f"block={block_name(self._block)}, device={self.device})"
        )
