"""An M-grouped GEMM that takes the weights in bfloat16. Its result is that of quantizing them first, bit for bit."""

import torch
from torch import Tensor

from quantlib.custom_ops import needs_dispatcher
from quantlib.formats import BLOCK
from quantlib.launch import allocate, count_gemm, descriptor, launch
from quantlib.quantize.grouped.metadata import GroupMetadata
from quantlib.quantize.quantizer import BlockQuantizer
from quantlib.target import gluon_unsupported_reason, target_of
from quantlib.tensor import QuantizedTensor
from quantlib.tuning import Config

# The kernel quantizes a weight again for every 256 of its rows. With more than these on average, a pass costs less.
MOST_ROWS = 384
_QUANTIZER = BlockQuantizer()
_CONFIG = Config(warps=8, registers=168)


def quantizes_on_load(weights: Tensor, quantizer: object, metadata: GroupMetadata, dtype: torch.dtype) -> bool:
    """Whether `quantizing_gemm` takes these (groups, n, k) weights or their transposes, and is the faster way."""
    if needs_dispatcher(weights, metadata.groups) or gluon_unsupported_reason(target_of(weights.device)):
        return False
    groups, n, k = weights.shape
    whole = n % BLOCK == k % BLOCK == 0 < n * k and (weights.is_contiguous() or weights.mT.is_contiguous())
    suits = quantizer == _QUANTIZER and weights.dtype == dtype == torch.bfloat16
    return whole and suits and weights.data_ptr() % 16 == 0 and 0 < metadata.rows <= MOST_ROWS * groups


def quantizing_gemm(a: QuantizedTensor, weights: Tensor, metadata: GroupMetadata) -> Tensor:
    """Each group of `a`'s rows by its matrix of `weights`. `a` has 1x128 scales, and it and the result are aligned."""
    from quantlib.matmul.backends.hopper.quantizing_kernel import quantizing_kernel  # Triton may be absent.

    (_, n, k), transposed = weights.shape, not weights.is_contiguous()
    (out,) = allocate([((metadata.out_rows, n), weights.dtype)], a.device)
    stacked = (weights.mT if transposed else weights).flatten(0, 1)
    operands = descriptor(a._data, BLOCK, BLOCK), descriptor(stacked, BLOCK, BLOCK), descriptor(a._scale, 2 * BLOCK)
    programs = min(metadata.out_rows // BLOCK * (n // BLOCK), target_of(a.device).sms)
    scalars = n // BLOCK, k // BLOCK, a._scale.shape[1], transposed
    count_gemm("hopper")
    launch(quantizing_kernel, programs, _CONFIG, (metadata.tiles,), scalars, (*operands, descriptor(out, BLOCK, 64)))
    return out
