"""`torch.ops.quantlib.pack` and `unpack`: a matrix in FP8 with 1x128 scales, as one tensor of bytes to save.

Each row holds its E4M3 values, padded to whole blocks, and then their power-of-two scales, padded to 16 bytes. No GEMM
reads this form.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.custom_ops import direct_op
from quantlib.formats import BLOCK, E4M3, SUBCHANNEL, ScalingFormat, ceil_div, round_up
from quantlib.launch import allocate, launch
from quantlib.quantize import reference
from quantlib.target import target_of
from quantlib.tuning import Config

_CONFIG, _BLOCKS_IN_A_PROGRAM = Config(warps=4), 32


def _sizes(columns: int) -> tuple[int, int]:
    """The blocks in a row, and with the scales' padding."""
    return ceil_div(columns, BLOCK), round_up(ceil_div(columns, BLOCK), 4)


def _pitch(columns: int) -> int:
    blocks, scales = _sizes(columns)
    return blocks * BLOCK + 4 * scales


def _launch(name: str, x: Tensor, packed: Tensor, *flags: bool) -> None:
    from quantlib.quantize import packed_kernel  # Triton may be absent.

    (rows, columns), (blocks, scales) = x.shape, _sizes(x.shape[1])
    scalars = rows, columns, blocks, scales, _BLOCKS_IN_A_PROGRAM, *flags
    launch(getattr(packed_kernel, name), ceil_div(rows * scales, _BLOCKS_IN_A_PROGRAM), _CONFIG, (x, packed), scalars)


def _pack(x: Tensor) -> Tensor:
    (rows, columns), (blocks, scales) = x.shape, _sizes(x.shape[1])
    if (target := target_of(x.device)).vendor == "cpu":
        q = reference.quantize(x, ScalingFormat(SUBCHANNEL))
        padded = F.pad(q.scale, (0, scales - blocks), value=1.0).flatten().view(torch.uint8)
        return torch.cat([q._data[:rows].view(torch.uint8), padded.view(rows, 4 * scales)], 1)
    (packed,) = allocate([((rows, _pitch(columns)), torch.uint8)], x.device)
    _launch("pack_kernel", x.contiguous(), packed, target.casts_via_fp16)
    return packed


def _unpack(packed: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    rows, blocks, packed = len(packed), _sizes(columns)[0], packed.contiguous()
    if target_of(packed.device).vendor == "cpu":
        values = packed[:, : blocks * BLOCK].view(E4M3).float().view(rows, blocks, BLOCK)
        scales = packed[:, blocks * BLOCK :].view(torch.float32)[:, :blocks, None]
        largest = torch.finfo(dtype).max  # Rounding to FP8 can take a value past it.
        return (values * scales).flatten(1)[:, :columns].clamp(-largest, largest).to(dtype).contiguous()
    (x,) = allocate([((rows, columns), dtype)], packed.device)
    _launch("unpack_kernel", x, packed)
    return x


pack = direct_op(
    "pack(Tensor x) -> Tensor", _pack, lambda x: x.new_empty((x.shape[0], _pitch(x.shape[1])), dtype=torch.uint8)
)
unpack = direct_op(
    "unpack(Tensor packed, SymInt columns, ScalarType dtype) -> Tensor",
    _unpack,
    lambda packed, columns, dtype: packed.new_empty((packed.shape[0], columns), dtype=dtype),
)
