"""The quantizers: frozen values that say how a tensor becomes FP8."""

import functools
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from quantlib.errors import check_switch
from quantlib.formats import (
    BLOCKS,
    E4M3,
    FP8_DTYPES,
    MX,
    ROW,
    SUBCHANNEL,
    TENSOR,
    TILE,
    Block,
    ScalingFormat,
    check_high_precision,
    format_named,
)
from quantlib.quantize.op import quantize_buffers
from quantlib.tensor import QuantizedTensor, matrix_shape


@dataclass(frozen=True, kw_only=True)
class Quantizer:
    """The base class of the quantizers, which are immutable descriptions of how a tensor becomes FP8.

    Blocks run along the last axis, and all other axes count as rows. A block that holds inf or NaN gets a NaN scale.

    Args:
        dtype: The FP8 format: `torch.float8_e4m3fn`, or `torch.float8_e5m2` for more range and less precision.
        pow2: If True, a block's scale is the smallest power of two with which nothing clips. If False, it is the
            block's largest magnitude divided by the format's largest value.

    Attributes:
        block: The rows and columns that share a scale. A side of -1 spans its whole axis.

    Raises:
        TypeError: If `pow2` is not a bool, or this class is used in place of a subclass.
        ValueError: If `dtype` has another value.
    """

    block: ClassVar[Block]
    _shared: ClassVar[bool] = False
    dtype: torch.dtype = E4M3
    pow2: bool = True
    _scheme: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if type(self) is Quantizer:
            raise TypeError("Quantizer is a base class. Use a subclass, such as SubchannelQuantizer or BlockQuantizer.")
        if self.dtype not in FP8_DTYPES:
            raise ValueError(
                f"{type(self).__name__}: dtype is {self.dtype!r}. Use torch.float8_e4m3fn or torch.float8_e5m2."
            )
        if self.block not in BLOCKS:
            raise ValueError(f"{type(self).__name__}: block is {self.block}. Use one of {BLOCKS}.")
        check_switch(type(self).__name__, "pow2", self.pow2)
        object.__setattr__(self, "_scheme", ScalingFormat(self.block, self.dtype, self.pow2, self._shared).name)

    def _wrap(self, data: Tensor, scale: Tensor, shape: tuple[int, ...]) -> QuantizedTensor:
        """The tensor whose buffers a kernel has written in this format."""
        return QuantizedTensor(data, scale, shape, self.block, self._shared)

    def quantize(self, x: Tensor) -> QuantizedTensor:
        """Quantize a tensor. This is not differentiable.

        Args:
            x: A float32, bfloat16 or float16 tensor of any shape and strides.

        Returns:
            A `QuantizedTensor` of the same shape, on the same device.

        Raises:
            TypeError: If `x` has another dtype, or is sparse or nested.
            UnsupportedError: If it is on a GPU that cannot run FP8.
        """
        check_high_precision("quantize", "x", x)
        return _for_users(*quantize_orientations(x.detach(), self, None))

    def quantize_with_transpose(self, x: Tensor) -> tuple[QuantizedTensor, QuantizedTensor]:
        """Quantize a tensor and its transpose, with no more reads of it than `quantize` takes.

        Args:
            x: A float32, bfloat16 or float16 tensor, (..., columns).

        Returns:
            `quantize(x)`, and the quantized transpose of `x` as a matrix, (columns, rows).

        Raises:
            TypeError: If `x` has another dtype, or is sparse or nested.
            UnsupportedError: If it is on a GPU that cannot run FP8.
        """
        check_high_precision("quantize_with_transpose", "x", x)
        rowwise, columnwise = quantize_orientations(x.detach(), self, self)
        return _for_users(rowwise), _for_users(columnwise)


def _for_users(q: QuantizedTensor) -> QuantizedTensor:
    """The tensor without its marks' promise, since a user may write to its `scale`."""
    return QuantizedTensor(q._data, q._scale, q.shape, q._block) if q._shared else q


@dataclass(frozen=True, kw_only=True)
class SubchannelQuantizer(Quantizer):
    """A `Quantizer` with one scale for each 128 values of a row. It suits activations and gradients.

    Args:
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        pow2: Whether the scales are powers of two.
    """

    block: ClassVar[Block] = SUBCHANNEL


@dataclass(frozen=True, kw_only=True)
class SharedScaleQuantizer(SubchannelQuantizer):
    """A `SubchannelQuantizer` that gives a whole 128x128 tile one scale where that loses almost nothing.

    If the 128 scales of a tile lie within 2^10 of their largest, all are raised to it. As the second quantizer of a
    recipe's `wgrad`, which is how `BlockScaling` uses it, this speeds up that GEMM on Hopper.

    Args:
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        pow2: It must be True.

    Raises:
        ValueError: If `pow2` is False.
    """

    _shared: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.pow2:
            raise ValueError("SharedScaleQuantizer: only powers of two can be shared. Use SubchannelQuantizer.")


@dataclass(frozen=True, kw_only=True)
class BlockQuantizer(Quantizer):
    """A `Quantizer` with one scale for each 128x128 tile. It suits weights.

    Args:
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        pow2: Whether the scales are powers of two.
    """

    block: ClassVar[Block] = TILE


@dataclass(frozen=True, kw_only=True)
class MXQuantizer(Quantizer):
    """A `Quantizer` for MXFP8, with one E8M0 scale, a power of two, for each 32 values of a row.

    Args:
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        pow2: It must be True.

    Raises:
        ValueError: If `pow2` is False.
    """

    block: ClassVar[Block] = MX

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.pow2:
            raise ValueError("MXQuantizer: E8M0 scales are powers of two. For pow2=False, use SubchannelQuantizer.")


@dataclass(frozen=True, kw_only=True)
class _AsMXQuantizer(MXQuantizer):
    """The values and scales of a 1x128 or 128x128 `source`, written in MXFP8's layout."""

    source: Quantizer

    def __post_init__(self) -> None:
        object.__setattr__(self, "_scheme", format_named(self.source._scheme)._replace(as_mx=True).name)


@dataclass(frozen=True, kw_only=True)
class RowQuantizer(Quantizer):
    """A `Quantizer` with one scale for each row. It reads its input twice.

    Args:
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        pow2: Whether the scales are powers of two.
    """

    block: ClassVar[Block] = ROW


@dataclass(frozen=True, kw_only=True)
class TensorQuantizer(Quantizer):
    """A `Quantizer` with one scale for the whole tensor, taken from its current values. It reads its input twice.

    Args:
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        pow2: Whether the scale is a power of two.
    """

    block: ClassVar[Block] = TENSOR


# By the name of their source's format. They are made ahead, so that a compiler need not.
_AS_MX: dict[str, Quantizer] = {
    source._scheme: _AsMXQuantizer(dtype=source.dtype, source=source)
    for kind in (SubchannelQuantizer, SharedScaleQuantizer, BlockQuantizer)
    for source in (kind(dtype=dtype) for dtype in FP8_DTYPES)
}


def in_mx_layout(pair: tuple[Any, Any]) -> tuple[Any, Any]:
    """A GEMM's two quantizers, writing the same values in MXFP8's layout if both have blockwise powers of two."""
    if all(isinstance(quantizer, Quantizer) and quantizer._scheme in _AS_MX for quantizer in pair):
        return _AS_MX[pair[0]._scheme], _AS_MX[pair[1]._scheme]
    return pair


def saved_input_kind(pow2: bool) -> type[Quantizer]:
    """The kind of quantizer with which `BlockScaling` saves a layer's input by default."""
    return SharedScaleQuantizer if pow2 else SubchannelQuantizer


class QuantizeSpec(NamedTuple):
    """What a fused kernel is to write of a matrix: each orientation that has a quantizer, and its column sums."""

    rowwise: Quantizer | None = None
    columnwise: Quantizer | None = None
    sums: bool = False

    @property
    def format_names(self) -> list[str | None]:
        return [None if quantizer is None else quantizer._scheme for quantizer in (self.rowwise, self.columnwise)]

    def take(self, buffers: list[Tensor], rows: int, columns: int) -> list[QuantizedTensor | None]:
        """The two orientations, whose buffers it removes from the front of an op's results."""
        return [
            None if quantizer is None else quantizer._wrap(buffers.pop(0), buffers.pop(0), shape)
            for quantizer, shape in ((self.rowwise, (rows, columns)), (self.columnwise, (columns, rows)))
        ]


class Quantized(NamedTuple):
    """The answer to a `QuantizeSpec`. The `sums` are float32, and taken before quantizing."""

    rowwise: QuantizedTensor | None
    columnwise: QuantizedTensor | None
    sums: Tensor | None


def quantize_orientations(x: Tensor, rowwise: Quantizer | None, columnwise: Quantizer | None) -> list[QuantizedTensor]:
    """`x` and then its transpose, each under its own quantizer and left out if it has none."""
    shape = x.shape
    rows, columns = matrix_shape(shape)
    buffers = quantize_buffers(
        x if len(shape) == 2 else x.reshape(rows, columns),
        None if rowwise is None else rowwise._scheme,
        None if columnwise is None else columnwise._scheme,
    )
    results = []
    if rowwise is not None:
        results.append(rowwise._wrap(buffers[0], buffers[1], shape))
    if columnwise is not None:
        results.append(columnwise._wrap(buffers[-2], buffers[-1], (columns, rows)))
    return results


@functools.cache
def quantizer_named(name: str) -> Quantizer:
    """The quantizer of the `ScalingFormat` of this name."""
    block, dtype, pow2, shared, as_mx = format_named(name)
    kind = SharedScaleQuantizer if shared else next(kind for kind in Quantizer.__subclasses__() if kind.block == block)
    quantizer = kind(dtype=dtype, pow2=pow2)
    return _AS_MX[quantizer._scheme] if as_mx else quantizer
