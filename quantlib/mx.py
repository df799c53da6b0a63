"""MXFP8's scales: E8M0, which is a float32's exponent alone, in the order that Blackwell's tensor cores read."""

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.formats import BLOCK

E8M0 = torch.float8_e8m0fnu


def to_e8m0(scale: Tensor) -> Tensor:
    """The bytes of float32 powers of two, from 2^-127 on. NaN is 255."""
    return (scale.view(torch.int32) >> 23).to(torch.uint8)


def from_e8m0(exponents: Tensor) -> Tensor:
    """The float32 values of such bytes."""
    bits = exponents.int() << 23
    # 2^-127 and NaN both have the first bit of their mantissa set.
    return bits.where((exponents > 0) & (exponents < 255), bits | 1 << 22).view(torch.float32)


def swizzle(exponents: Tensor) -> Tensor:
    """A matrix of scales, padded with zeros, as cuBLASLt reads it.

    Each 128 rows by 4 columns are 512 consecutive bytes, among which row `r` starts at `r % 32 * 16 + r // 32 * 4`.
    """
    padded = F.pad(exponents, (0, -exponents.shape[1] % 4, 0, -exponents.shape[0] % BLOCK))
    rows, columns = padded.shape
    return padded.reshape(rows // BLOCK, 4, 32, columns // 4, 4).transpose(1, 3).reshape(rows, columns).contiguous()


def unswizzle(buffer: Tensor) -> Tensor:
    """The padded matrix again."""
    rows, columns = buffer.shape
    return buffer.reshape(rows // BLOCK, columns // 4, 32, 4, 4).transpose(1, 3).reshape(rows, columns)
