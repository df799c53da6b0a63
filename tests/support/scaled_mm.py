"""A stand-in for `F.scaled_mm` on GPUs that are not there: it checks a call as PyTorch does, and computes it.

The rules are those of PyTorch's `ScaledBlas.cpp` and `RowwiseScaledMM.cu`, and the order of the scales is that of
cuBLAS's manual. Nothing here comes from the library.
"""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def decode_scales(buffer, rows, blocks):
    """The (rows, blocks) E8M0 bytes of a swizzled buffer."""
    r, c = torch.arange(rows)[:, None], torch.arange(blocks)
    offsets = (r // 128 * -(-blocks // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    return buffer.view(torch.uint8).flatten().cpu()[offsets]


def _mx_scales(data, scale, swizzle):
    rows, blocks = len(data), data.shape[1] // 32
    assert (data.dtype, scale.dtype, swizzle) == (E4M3, torch.float8_e8m0fnu, F.SwizzleType.SWIZZLE_32_4_4)
    assert scale.is_contiguous()
    assert scale.numel() == -(-rows // 128) * 128 * -(-blocks // 4) * 4
    assert not decode_scales(scale, scale.numel() // blocks, blocks)[rows:].any()
    return decode_scales(scale, rows, blocks).view(scale.dtype).double().repeat_interleave(32, 1).to(data.device)


def scaled_mm(a, b, scale_a, kind_a, scale_b, kind_b, swizzle_a=None, swizzle_b=None, bias=None, output_dtype=None):
    (m, k), n = a.shape, b.shape[1]
    assert (a.stride(), b.stride(), len(b), k % 16, n % 16, kind_a) == ((k, 1), (1, k), k, 0, 0, kind_b)
    assert {a.dtype, b.dtype} in ({E4M3}, {E4M3, E5M2})
    assert all(tensor.data_ptr() % 16 == 0 for tensor in (a, b, scale_a, scale_b))
    if bias is not None:
        assert (bias.shape, bias.dtype, bias.dtype.itemsize, bias.is_contiguous()) == ((n,), output_dtype, 2, True)
    if kind_a == F.ScalingType.BlockWise1x32:
        scale_a, scale_b = _mx_scales(a, scale_a, swizzle_a), _mx_scales(b.t(), scale_b, swizzle_b).t()
    else:
        assert (scale_a.dtype, scale_b.dtype, swizzle_a, swizzle_b) == (torch.float32, torch.float32, None, None)
    if kind_a == F.ScalingType.TensorWise:
        assert scale_a.numel() == scale_b.numel() == 1
    if kind_a == F.ScalingType.RowWise:
        assert (scale_a.shape, scale_b.shape, scale_a.stride(0), scale_b.stride(1)) == ((m, 1), (1, n), 1, 1)
        assert (b.dtype, output_dtype) == (E4M3, torch.bfloat16)
    product = (a.double() * scale_a) @ (b.double() * scale_b)
    return (product if bias is None else product + bias).to(output_dtype)


@contextlib.contextmanager
def simulated_scaled_mm():
    with mock.patch.object(F, "scaled_mm", side_effect=scaled_mm) as calls:
        yield calls
