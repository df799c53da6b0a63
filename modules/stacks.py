"""A grouped layer's weight, and the operands that it gives its products."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.formats import BLOCK
from quantlib.matmul.grouped_op import Stack
from quantlib.modules.parallel.gathered import GatheredWeight, check_forms
from quantlib.modules.products import Form, from_saved, to_saved, weight_operands
from quantlib.quantize import repack
from quantlib.quantize.gather import gather_stack
from quantlib.quantize.quantizer import Quantizer
from quantlib.tensor import ceil_div, round_up

# Dequantizing makes float32 values, so it takes a few matrices at a time.
_VALUES_AT_ONCE = 2**26

# In high precision it is a (groups, N, K) tensor.
StackOperand = Stack | Tensor | None


class Weight(NamedTuple):
    """`values` is (groups, out, in), in either memory order, and `bias` is (groups, out).

    A frozen weight has contiguous E4M3 bytes, and in `bits` the int32 bits of each matrix's own 128x128 scales.
    """

    values: Tensor
    bits: Tensor | None = None
    bias: Tensor | None = None


def _flat_frozen(weight: Weight) -> tuple[Tensor, Tensor]:
    assert weight.bits is not None
    padding = -weight.values.shape[1] % BLOCK
    stored = F.pad(weight.values, (0, 0, 0, padding)) if padding else weight.values
    return stored.flatten(0, 1), weight.bits.view(torch.float32).flatten(0, 1)


def dequantized(weight: Weight, dtype: torch.dtype) -> Tensor:
    """Of a frozen weight. In plain PyTorch, so that it works on a GPU without FP8."""
    groups, n, k = weight.values.shape
    assert weight.bits is not None
    result, step = weight.values.new_empty(groups, n, k, dtype=dtype), max(1, _VALUES_AT_ONCE // max(1, n * k))
    for start in range(0, groups, step):
        some = Weight(weight.values[start : start + step], weight.bits[start : start + step])
        matrix = repack.reference(*_flat_frozen(some), False).dequantize(dtype)
        result[start : start + step] = matrix.view(some.values.shape[0], round_up(n, BLOCK), k)[:, :n]
    return result


def quantize_matrices(weight: Tensor, quantizer: Quantizer) -> tuple[Tensor, Tensor]:
    """The unpadded values and the tiles' scales of a matrix, or of each matrix of a stack in turn."""
    if weight.ndim == 2:
        quantized = quantizer.quantize(weight)
        return quantized.data.clone(), quantized.scale  # The copy leaves the padding behind.
    groups, n, k = weight.shape
    data = weight.new_empty(groups, n, k, dtype=quantizer.dtype)
    scale = weight.new_empty(groups, ceil_div(n, BLOCK), ceil_div(k, BLOCK), dtype=torch.float32)
    for index, matrix in enumerate(() if weight.is_meta else weight.detach()):
        quantized = quantizer.quantize(matrix)
        data[index], scale[index] = quantized.data, quantized.scale
    return data, scale


def _quantized(
    weight: Weight, plain: Quantizer | None, transposed: Quantizer | None, after: Tensor | None
) -> list[StackOperand]:
    """The matrices lie one below the other, and so their transposes side by side: one matrix, quantized both ways."""
    values, (groups, n, k) = weight.values, weight.values.shape
    if weight.bits is not None:
        flat = _flat_frozen(weight)
        first = None if plain is None else repack.repack(*flat)
        second = None if transposed is None else repack.repack(*flat, True, after)
    elif n % BLOCK:
        first, second, _ = gather_stack(values.reshape(groups * n, k), n, plain, transposed)
    else:
        first, second = weight_operands(values.reshape(groups * n, k), plain, transposed)  # type: ignore[assignment]
    return [
        None if first is None else Stack(first, n, round_up(n, BLOCK)),
        None if second is None else Stack(second, k, 0),
    ]


def stack_operands(weight: Weight, plain: Form, transposed: Form, after: Tensor | None = None) -> list[StackOperand]:
    """For forward and for dgrad. `after` is as for `repack`."""
    values = weight.values
    if weight.bits is None and values.stride(1) == 1 and values.stride(2) != 1:
        return stack_operands(Weight(values.mT), transposed, plain, after)[::-1]
    if isinstance(values, GatheredWeight):
        check_forms(values, plain, transposed)
        weight = Weight(values.stored, values.scale.view(torch.int32))
    quantizer, quantizer_t = (form if isinstance(form, Quantizer) else None for form in (plain, transposed))
    results: list[StackOperand] = [None, None]
    if quantizer is not None or quantizer_t is not None:
        results = _quantized(weight, quantizer, quantizer_t, after)
    dtype = plain if isinstance(plain, torch.dtype) else transposed
    if isinstance(dtype, torch.dtype):
        wide = values.to(dtype) if weight.bits is None else dequantized(weight, dtype)
        results[0] = wide if isinstance(plain, torch.dtype) else results[0]
        results[1] = wide.mT if isinstance(transposed, torch.dtype) else results[1]
    return results


# A stack's shape, `n` and `pitch`.
Outline = tuple[tuple[int, int], int, int] | None


def stack_to_saved(operand: StackOperand) -> tuple[tuple[Tensor | None, Tensor | None], Outline]:
    if not isinstance(operand, Stack):
        return (operand, None), None
    return to_saved(operand.matrix), ((operand.matrix.shape[0], operand.matrix.shape[1]), operand.n, operand.pitch)


def stack_from_saved(data: Tensor | None, scale: Tensor | None, outline: Outline, form: Form) -> StackOperand:
    if outline is None:
        return data
    return Stack(from_saved(data, scale, outline[0], form), *outline[1:])  # type: ignore[arg-type]
