"""How Hopper's FP8 tensor cores add: a bit-level model, and the error bound in docs/reference/numerics.md."""

import torch

from quantlib.formats import BLOCK, ceil_div, resolve_block

TERMS = 32  # in one instruction
UNIT = 2.0**-13  # the last bit that survives, relative to the leading one


def _scales(operand):
    """One for each element."""
    (rows, columns), (height, width) = operand.shape, resolve_block(operand.block, *operand.shape)
    return operand.scale.double().repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]


def _magnitudes(operand):
    """Of the data. A subnormal is aligned by the smallest normal's exponent, so it counts as that value."""
    data = operand.data.double()
    return data.abs().clamp(min=torch.finfo(operand.dtype).tiny) * (data != 0)


def truncation_bound(a, b):
    """The most by which each element of `a @ b.T` can be off on Hopper, before the rounding of the output."""
    terms, blocks = min(a.shape[1], BLOCK), ceil_div(a.shape[1], BLOCK)
    truncations = terms - 1 + ceil_div(terms, TERMS)
    roundings = blocks + 2  # Two multiplications by scales, and the additions to the total.
    total = (_magnitudes(a) * _scales(a)) @ (_magnitudes(b) * _scales(b)).t()
    return (truncations * UNIT + roundings * torch.finfo(torch.float32).eps) * total


def _leading_bit(x):
    return torch.exp2(torch.frexp(x).exponent.double() - 1) * (x != 0)


def _truncate(x, leading_bit):
    unit = torch.where(leading_bit > 0, leading_bit * UNIT, 1.0)
    return (x / unit).trunc() * unit


def emulate_product(a, b):
    """`a @ b.T` in float32, as Hopper computes it with power-of-two scales."""
    values = a.data.double()[:, None], b.data.double()
    leading_bits = _leading_bit(_magnitudes(a))[:, None], _leading_bit(_magnitudes(b))
    scales, k = (_scales(a), _scales(b)), a.shape[1]
    total = values[1].new_zeros(a.shape[0], b.shape[0])
    for block in range(0, k, BLOCK):
        partial = torch.zeros_like(total)
        for start in range(block, min(block + BLOCK, k), TERMS):
            run = slice(start, start + TERMS)
            products, bits = (left[..., run] * right[..., run] for left, right in (values, leading_bits))
            largest = torch.maximum(bits.amax(2), _leading_bit(partial))
            partial = _truncate(partial, largest) + _truncate(products, largest[..., None]).sum(2)
            partial = _truncate(partial, _leading_bit(partial))
        total = (total + partial * scales[0][:, block, None] * scales[1][:, block]).float().double()
    return total.float()
