"""Quantization in plain PyTorch: the specification that the kernels equal byte for byte."""

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.formats import BLOCK, MAX_EXPONENT, MX, ROW_MULTIPLE, SHARED_SPAN, ScalingFormat, ceil_div, resolve_block
from quantlib.mx import to_e8m0
from quantlib.tensor import QuantizedTensor, as_mx, buffers_of, pack

_SMALLEST_EXPONENT = -126


def block_scale(amax: Tensor, dtype: torch.dtype, pow2: bool) -> Tensor:
    """The multiplier for blocks whose largest magnitudes are `amax` (float32)."""
    if pow2:
        bits = amax.view(torch.int32)
        above_1_75 = (bits & 0x7FFFFF) > 0x600000
        exponent = (bits >> 23) - 127 - MAX_EXPONENT[dtype] + above_1_75
        scale = ((exponent.clamp(min=_SMALLEST_EXPONENT) + 127) << 23).view(torch.float32)
    else:
        # A tensor divisor, since CUDA multiplies by the reciprocal of a scalar one.
        scale = (amax / torch.full_like(amax, torch.finfo(dtype).max)).clamp(min=2.0**_SMALLEST_EXPONENT)
    scale = torch.where(amax == 0, 1.0, scale)
    return torch.where(amax.isfinite(), scale, torch.nan)


def _share_close_scales(scale: Tensor, amax: Tensor) -> Tensor:
    """Raise each tile's scales to its largest, unless one is NaN or they are too far apart, zero blocks aside."""
    tiles, padding = (ceil_div(len(scale), BLOCK), BLOCK), (0, 0, 0, -len(scale) % BLOCK)
    own, nonzero = F.pad(scale, padding).unflatten(0, tiles), F.pad(amax != 0, padding).unflatten(0, tiles)
    largest, smallest = own.where(nonzero, 0).amax(1, keepdim=True), own.where(nonzero, torch.inf).amin(1, keepdim=True)
    close = largest <= smallest * 2**SHARED_SPAN
    # In any other tile, the first two rows get exponents of unlike parity.
    parity = torch.arange(2, device=own.device)[:, None]
    own[:, :2] *= 1 + ((own[:, :2].view(torch.int32) >> 23) + parity) % 2
    return torch.where(close, largest.where(largest > 0, 1), own).flatten(0, 1)[: len(scale)]


def quantize(x: Tensor, scaling: ScalingFormat) -> QuantizedTensor:
    """Quantize a matrix along its last axis."""
    (rows, columns), (height, width) = x.shape, resolve_block(scaling.block, *x.shape)
    padded = F.pad(x.detach().float(), (0, -columns % width, 0, -rows % (ROW_MULTIPLE if scaling.shared else height)))
    blocks = padded.reshape(len(padded) // height, height, ceil_div(columns, width), width)
    scale = block_scale(amax := blocks.abs().amax(dim=(1, 3)), scaling.dtype, scaling.pow2)
    scale = _share_close_scales(scale, amax) if scaling.shared else scale
    # What PyTorch's cast makes of an overflow differs between releases and formats.
    largest = torch.finfo(scaling.dtype).max
    data = (blocks / scale[:, None, :, None]).clamp_(-largest, largest).to(scaling.dtype)
    if scaling.block == MX:  # A block of zeros gets the smallest scale, as in other libraries.
        scale = to_e8m0(scale).where(amax != 0, 0)
    packed = pack(data.reshape(padded.shape)[: None if scaling.shared else rows, :columns], scale, scaling.block)
    result = QuantizedTensor(*buffers_of(packed), x.shape, scaling.block, scaling.shared)
    return as_mx(result) if scaling.as_mx else result
