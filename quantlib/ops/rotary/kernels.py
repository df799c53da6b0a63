"""The rotary embedding's kernels. A program takes all the heads of a token, `HEADS` at a time.

A head is `WIDTH` wide, and `SPAN` with its padding. Its first `ROTATED` values turn.
"""

import triton
import triton.language as tl

from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.ops.rms_norm.kernels import input_gradient, inverse_rms


@triton.jit
def _columns(ROTATED: tl.constexpr, HEADS: tl.constexpr, SPAN: tl.constexpr) -> tl.tuple:
    """Each value's column, and the one that it turns with. In runs of `RUN`, both are loaded as vectors.

    They have the tile's shape, since a table that is loaded as one row would reach the threads through shared memory.
    """
    HALF: tl.constexpr = ROTATED // 2
    RUN: tl.constexpr = min(HALF & -HALF, SPAN)
    column = tl.arange(0, SPAN)
    partner = column + tl.where(column < HALF, HALF, tl.where(column < ROTATED, -HALF, 0))
    partner = tl.max_contiguous(tl.multiple_of(partner, RUN), RUN)
    return column[None, :].broadcast_to(HEADS, SPAN), partner[None, :].broadcast_to(HEADS, SPAN)


@triton.jit
def _factors(
    cos: tl.tensor, sin: tl.tensor, column: tl.tensor, sin_column: tl.tensor, ROTATED: tl.constexpr
) -> tl.tuple:
    """What multiplies a value, and what its partner."""
    own = tl.load(cos + column, column < ROTATED, 1.0).to(tl.float32)
    other = tl.load(sin + sin_column, column < ROTATED, 0.0).to(tl.float32)
    return own, tl.where(sin_column < ROTATED // 2, -other, other)


@triton.jit
def _weight_at(weight: tl.tensor, index: tl.tensor, inside: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return tl.load(weight + index, inside, 0.0).to(tl.float32) + offset


@triton.jit
def _turn(x: tl.tensor, partners: tl.tensor, factors: tl.tuple, column: tl.tensor, ROTATED: tl.constexpr) -> tl.tensor:
    return tl.where(column < ROTATED, x * factors[0] + partners * factors[1], x)


@triton.jit
def _copy(source: tl.tensor, out: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr) -> None:
    for first in range(0, COUNT, STEP):
        index = first + tl.arange(0, STEP)
        tl.store(out + index, tl.load(source + index, index < COUNT), index < COUNT)


@triton.jit
def _forward_heads(
    source: tl.tensor, out: tl.tensor, weight: tl.tensor, factors: tl.tuple, eps: tl.tensor, offset: tl.tensor,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, ROTATED: tl.constexpr, HEADS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    column, partner = _columns(ROTATED, HEADS, SPAN)
    for first in range(0, COUNT, HEADS):
        head = first + tl.arange(0, HEADS)[:, None]
        inside = (head < COUNT) & (column < WIDTH)
        x = tl.load(source + head * WIDTH + column, inside, 0.0).to(tl.float32)
        partners = tl.load(source + head * WIDTH + partner, inside, 0.0).to(tl.float32)
        if weight is not None:
            rstd = inverse_rms(x, eps, WIDTH)
            x = x * rstd * _weight_at(weight, column, column < WIDTH, offset)
            partners = partners * rstd * _weight_at(weight, partner, column < WIDTH, offset)
        tl.store(out + head * WIDTH + column, _turn(x, partners, factors, column, ROTATED), inside)


@dependent_launch
@triton.jit(do_not_specialize=["positions"])
def rotary_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, cos: tl.tensor, sin: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor,
    q_out: tl.tensor, k_out: tl.tensor, v_out: tl.tensor,
    q_pitch: tl.tensor, k_pitch: tl.tensor, v_pitch: tl.tensor, positions: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, ROTATED: tl.constexpr,
    HEADS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    token, column = tl.program_id(0).to(tl.int64), _columns(ROTATED, HEADS, SPAN)[0]
    table = (tl.program_id(0) % positions).to(tl.int64) * ROTATED
    factors = _factors(cos + table, sin + table, column, column, ROTATED)
    q_out, k_out = q_out + token * (QUERIES * WIDTH), k_out + token * (KEYS * WIDTH)
    _forward_heads(q + token * q_pitch, q_out, q_weight, factors, eps, offset, QUERIES, WIDTH, ROTATED, HEADS, SPAN)
    _forward_heads(k + token * k_pitch, k_out, k_weight, factors, eps, offset, KEYS, WIDTH, ROTATED, HEADS, SPAN)
    if v is not None:
        _copy(v + token * v_pitch, v_out + token * (KEYS * WIDTH), KEYS * WIDTH, HEADS * SPAN)


@triton.jit
def _backward_heads(
    grad: tl.tensor, source: tl.tensor, start: tl.tensor, out: tl.tensor, weight: tl.tensor, total: tl.tensor,
    factors: tl.tuple, eps: tl.tensor, offset: tl.tensor,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, ROTATED: tl.constexpr, HEADS: tl.constexpr, SPAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`total`, with these heads' parts of the weight's gradient. Their input is at `source + start`."""
    column, partner = _columns(ROTATED, HEADS, SPAN)
    for first in range(0, COUNT, HEADS):
        head = first + tl.arange(0, HEADS)[:, None]
        inside = (head < COUNT) & (column < WIDTH)
        upstream = tl.load(grad + head * WIDTH + column, inside, 0.0).to(tl.float32)
        partners = tl.load(grad + head * WIDTH + partner, inside, 0.0).to(tl.float32)
        result = _turn(upstream, partners, factors, column, ROTATED)
        if weight is not None:
            x = tl.load(source + start + head * WIDTH + column, inside, 0.0).to(tl.float32)
            rstd = inverse_rms(x, eps, WIDTH)
            total += tl.where(inside, result * x * rstd, 0.0)
            result = input_gradient(result * _weight_at(weight, column, column < WIDTH, offset), x * rstd, rstd, WIDTH)
        tl.store(out + head * WIDTH + column, result, inside)
    return total


@dependent_launch
@triton.jit(do_not_specialize=["tokens", "positions"])
def rotary_backward_kernel(
    q_grad: tl.tensor, k_grad: tl.tensor, v_grad: tl.tensor, q: tl.tensor, k: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, out: tl.tensor, partial_sums: tl.tensor,
    q_pitch: tl.tensor, k_pitch: tl.tensor, tokens: tl.tensor, positions: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, ROTATED: tl.constexpr,
    HEADS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """The three gradients side by side. Each program also writes its tokens' part of the two weights' gradients."""
    wait_for_previous_kernel()
    column, partner = _columns(ROTATED, HEADS, SPAN)
    q_total, k_total = tl.zeros((HEADS, SPAN), tl.float32), tl.zeros((HEADS, SPAN), tl.float32)
    for index in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token, table = tl.cast(index, tl.int64), tl.cast(index % positions, tl.int64) * ROTATED
        factors, row = (
            _factors(cos + table, sin + table, column, partner, ROTATED),
            out + token * ((QUERIES + 2 * KEYS) * WIDTH),
        )
        q_total = _backward_heads(
            q_grad + token * (QUERIES * WIDTH), q, token * q_pitch, row, q_weight, q_total,
            factors, eps, offset, QUERIES, WIDTH, ROTATED, HEADS, SPAN,
        )  # fmt: skip
        k_total = _backward_heads(
            k_grad + token * (KEYS * WIDTH), k, token * k_pitch, row + QUERIES * WIDTH, k_weight, k_total,
            factors, eps, offset, KEYS, WIDTH, ROTATED, HEADS, SPAN,
        )  # fmt: skip
        _copy(v_grad + token * (KEYS * WIDTH), row + (QUERIES + KEYS) * WIDTH, KEYS * WIDTH, HEADS * SPAN)
    if partial_sums is not None:
        own = tl.arange(0, SPAN)
        sums = partial_sums + tl.program_id(0) * 2 * WIDTH + own
        tl.store(sums, tl.sum(q_total, 0), own < WIDTH)
        tl.store(sums + WIDTH, tl.sum(k_total, 0), own < WIDTH)
