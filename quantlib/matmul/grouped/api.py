"""`grouped_gemm`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib._compat.dispatch import assert_async
from quantlib.errors import UnsupportedError
from quantlib.formats import BLOCK, MX, SUBCHANNEL, TILE, round_up
from quantlib.matmul.api import check_operand, check_options
from quantlib.matmul.grouped.op import GroupedOperand, k_grouped_gemm, m_grouped_gemm
from quantlib.matmul.problem import grouped_scaling_unsupported_reason
from quantlib.quantize.grouped.metadata import ROW, check_offsets, plan_groups
from quantlib.quantize.grouped.op import GroupedTensor, align_rows
from quantlib.tensor import QuantizedTensor, matrix_shape, mx_exponents, pack

_OTHER_OFFSETS = "grouped_gemm: a and b must be quantized with the offsets that it is given. Quantize them again."
_CUT_TILE = (
    "grouped_gemm: an offset is not a multiple of 128, so a 128x128 tile of a spans the end of a group, and outliers "
    "and NaNs would cross it. Quantize a with SubchannelQuantizer."
)


def grouped_gemm(
    a: QuantizedTensor | GroupedTensor,
    b: QuantizedTensor | GroupedTensor,
    offsets: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """Compute an FP8 GEMM for each group of rows, with no host synchronization. This is not differentiable.

    It has two forms, in which `start:end` are a group's rows:

    - With two `QuantizedTensor` operands it computes `a[start:end] @ b[group].T`, as for a layer's output or its
      input's gradient.
    - With two results of `quantize_groups` it computes `a[:, start:end] @ b[:, start:end].T`, as for a weight's
      gradient.

    The scales are 1x128 on one operand and 1x128 or 128x128 on the other, or MXFP8 on both. No 128x128 tile may span
    two groups. `SubchannelQuantizer` suits any shape, and takes the same kernel.

    Args:
        a: (rows, K) in the first form, and (M, rows) in the second.
        b: (groups, N, K) in the first form, and (N, rows) in the second.
        offsets: The row at which each group ends, (groups,), with no leading 0. It is int32 or int64, on the operands'
            device.
        out_dtype: bfloat16, which is the default, float16 or float32.
        backend: "hopper", "triton" or "reference", which then runs or raises. The default is the fastest that takes
            these arguments.

    Returns:
        (rows, N) in the first form, with zeros in rows past the last offset. (groups, M, N) in the second, with zeros
        for an empty group.

    Raises:
        TypeError: If an operand is not quantized, only one comes from `quantize_groups`, or `offsets` has another type.
        ValueError: If shapes or devices disagree. Also if the offsets are negative, decrease, pass the last row, cut a
            128x128 tile of `a`, or are not those given to `quantize_groups`; on CUDA these are device-side asserts.
        UnsupportedError: If the scales are not as above; if `b` has 128x128 tiles, several groups and an N that is not
            a multiple of 128; if `rows + 128 * groups` exceeds 2^31 - 2^20; or if the backend refuses.
    """
    check_options("grouped_gemm", out_dtype, backend)
    out_dtype = out_dtype or torch.bfloat16
    if isinstance(a, GroupedTensor) and isinstance(b, GroupedTensor):
        _check_pair(a, b, a.shape[1] == b.shape[1])
        _check_same_offsets(a, b, offsets)
        return k_grouped_gemm(a._matrix, b._matrix, a._plan, out_dtype, backend)
    if isinstance(a, GroupedTensor) or isinstance(b, GroupedTensor):
        raise TypeError("grouped_gemm: only one operand is from quantize_groups. Use it for both, or for neither.")
    check_operand("grouped_gemm", "a", a)
    check_operand("grouped_gemm", "b", b)
    _check_pair(a, b, (len(a.shape), len(b.shape)) == (2, 3) and a.shape[1] == b.shape[2])
    check_offsets("grouped_gemm", offsets, a.device, b.shape[0])
    if reason := grouped_scaling_unsupported_reason((a._block, b._block)):
        raise UnsupportedError(f"grouped_gemm {reason}.")
    _check_tiles(a, b, offsets)
    if a._block == MX:
        return _mx_grouped_gemm(a, b, offsets, out_dtype, backend)
    n, matrix = b.shape[1], QuantizedTensor(b._data, b._scale, matrix_shape(b.shape), b._block)
    weight = GroupedOperand(_by_rows(matrix) if n % BLOCK else matrix, n, max(n, 1))
    return m_grouped_gemm(_by_rows(a), weight, plan_groups(offsets, a.shape[0], False), out_dtype, None, backend)


def _mx_grouped_gemm(
    a: QuantizedTensor, b: QuantizedTensor, offsets: Tensor, out_dtype: torch.dtype, backend: str | None
) -> Tensor:
    """The kernel reads the scales of 128 rows at a time, so the groups are copied to multiples of that."""
    (groups, n, k), metadata = b.shape, plan_groups(offsets, a.shape[0])
    data, exponents = (align_rows(part, metadata.blocks) for part in (a.data.view(torch.uint8), mx_exponents(a)))
    rows, matrix = pack(data.view(a.dtype), exponents, MX), QuantizedTensor(b._data, b._scale, (groups * n, k), MX)
    if n % BLOCK:
        parts = b.data.view(torch.uint8), mx_exponents(b).unflatten(0, (groups, n))
        data, exponents = (F.pad(part, (0, 0, 0, -n % BLOCK)).flatten(0, 1) for part in parts)
        matrix = pack(data.view(b.dtype), exponents, MX)
    weight = GroupedOperand(matrix, n, max(round_up(n, BLOCK), 1))
    return m_grouped_gemm(rows, weight, metadata, out_dtype, None, backend)


def _check_tiles(a: QuantizedTensor, b: QuantizedTensor, offsets: Tensor) -> None:
    """Groups that share a tile share its scale, and so one's outlier or NaN."""
    if b._block == TILE and b.shape[0] > 1 and b.shape[1] % BLOCK:
        raise UnsupportedError(
            f"grouped_gemm: b is {tuple(b.shape)}, and N is not a multiple of 128, so its 128x128 tiles span two "
            "groups, whose outliers and NaNs would reach each other. Quantize b with SubchannelQuantizer, which takes "
            "the same kernel."
        )
    if a._block == TILE:
        _require(((offsets % BLOCK == 0) | (offsets == a.shape[0])).all(), _CUT_TILE)


def _by_rows(matrix: QuantizedTensor) -> QuantizedTensor:
    """The same values with 1x128 scales, which the kernels take at any row and for any N."""
    if matrix._block != TILE:
        return matrix
    scale = matrix.scale.t().repeat_interleave(BLOCK, 1)[:, : matrix._data.shape[0]].contiguous()
    return QuantizedTensor(matrix._data, scale, matrix.shape, SUBCHANNEL)


def _check_pair(a: QuantizedTensor | GroupedTensor, b: QuantizedTensor | GroupedTensor, fits: bool) -> None:
    if not fits:
        raise ValueError(
            f"grouped_gemm: a is {tuple(a.shape)} and b is {tuple(b.shape)}, but they must be (rows, K) and "
            "(groups, N, K). To contract the grouped rows, make both with quantize_groups, from the same rows."
        )
    if a.device != b.device:
        raise ValueError(f"grouped_gemm: a is on device {a.device} and b on {b.device}. Quantize both on one device.")


def _check_same_offsets(a: GroupedTensor, b: GroupedTensor, offsets: Tensor) -> None:
    check_offsets("grouped_gemm", offsets, a.device, a._plan.group_count)
    if a._plan.group_count != b._plan.group_count:
        raise ValueError(_OTHER_OFFSETS)
    _require(((a._plan.groups[1:, ROW] == offsets) & (b._plan.groups[1:, ROW] == offsets)).all(), _OTHER_OFFSETS)


def _require(condition: Tensor, message: str) -> None:
    """Raises without waiting for the device."""
    if condition.device.type != "cpu" or torch.compiler.is_compiling():
        assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
