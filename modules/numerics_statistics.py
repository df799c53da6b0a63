"""What a quantizer does to a matrix, reduced to a few numbers that stay on its device."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.quantize.quantizer import Quantizer, quantize_orientations

Row = dict[str, Any]

TENSORS = ("input", "weight", "gradient")

# The arithmetic is in float64, in which no square of a float32 overflows or vanishes; slices bound its memory.
_VALUES_AT_ONCE, _VALUES_AT_ONCE_ON_CPU = 1 << 22, 1 << 17


class Tally(NamedTuple):
    """`sums` holds the signal, the noise, and the counts of nonzero, flushed and non-finite values."""

    values: int
    sums: Tensor
    scale_min: Tensor
    scale_max: Tensor

    def merged(self, other: "Tally") -> "Tally":
        device = self.sums.device
        return Tally(
            self.values + other.values,
            self.sums + other.sums.to(device),
            self.scale_min.minimum(other.scale_min.to(device)),
            self.scale_max.maximum(other.scale_max.to(device)),
        )

    def figures(self) -> Row:
        """None stands for what has no finite value, since JSON has no other way to say it."""
        signal, noise, nonzero, flushed, non_finite = self.sums.tolist()
        return {
            "snr_db": 10 * math.log10(signal / noise) if noise and not non_finite else None,
            "flushed": flushed / nonzero if nonzero else 0.0,
            "scale_min": self.scale_min.item() if nonzero else None,
            "scale_max": self.scale_max.item() if nonzero else None,
            "values": self.values,
            "non_finite": int(non_finite),
        }


def tally(x: Tensor, quantizer: Quantizer, transposed: bool) -> Tally:
    """Of the matrix `x`, which is not empty, or of its transpose."""
    (quantized,) = quantize_orientations(x, *((None, quantizer) if transposed else (quantizer, None)))
    x = x.t() if transposed else x
    (rows, columns), (height, width) = x.shape, quantized.block
    step = max(1, (_VALUES_AT_ONCE_ON_CPU if x.is_cpu else _VALUES_AT_ONCE) // columns)
    block_rows, parts = torch.arange(rows, device=x.device) // height, []
    for part in (slice(start, start + step) for start in range(0, rows, step)):
        scale = quantized.scale[block_rows[part]].repeat_interleave(width, dim=1)[:, :columns]
        parts.append(_compare(x[part].contiguous(), quantized.data[part].float(), scale))
    return functools.reduce(Tally.merged, parts)


def _compare(x: Tensor, data: Tensor, scale: Tensor) -> Tally:
    """Each value comes with its own scale, so that those of blocks of zeros, and NaN ones, can be left out."""
    exact, counted = x.double(), (x != 0) & ~scale.isnan()
    signal, noise = exact.square().sum(), data.double().mul_(scale).sub_(exact).square_().sum()
    counts = [mask.count_nonzero().double() for mask in (counted, counted & (data == 0), ~x.isfinite())]
    extremes = scale.where(counted, math.inf).amin(), scale.where(counted, 0.0).amax()
    return Tally(x.numel(), torch.stack([signal, noise, *counts]), *extremes)
