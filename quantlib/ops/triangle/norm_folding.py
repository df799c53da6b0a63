"""Folds each norm's weight and bias into the matrices that follow it, and takes the gradients back.

With `n` a norm's normalized input, `W (n * gamma + beta) + b` is `W' n + b'`: `W' = W * gamma`, `b' = W beta + b`.
The gradients of `gamma` and `beta` then follow from those of `W'` and `b'`, with no sum over pairs of their own. Since
`n` has mean zero, each row of `W'` can lose its mean too, which spares the norm's backward one of its two sums.
The biases stay apart: folded in by an offset on `n`, they would make a row's rounding errors add up.
A program of these kernels takes one row of the folded matrices.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantlib.formats import next_power_of_2, round_up
from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.launch import launch
from quantlib.ops.triangle.layout import Folded, TrianglePlan, TriangleStages, Weights
from quantlib.target import Target
from quantlib.tuning import config_for


@triton.jit
def _source(row: tl.tensor, SIZES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Which of p_in, g_in, p_out and g_out a folded row comes from; its row there; and whether it is not padding."""
    DIM, HIDDEN, DIM_ROWS, HIDDEN_ROWS = SIZES
    inner, outer = row < 4 * HIDDEN_ROWS, row - 4 * HIDDEN_ROWS
    matrix = tl.where(inner, row // HIDDEN_ROWS % 2, 2 + outer // DIM_ROWS)
    index = tl.where(inner, row // (2 * HIDDEN_ROWS) * HIDDEN + row % HIDDEN_ROWS, outer % DIM_ROWS)
    return matrix, index, tl.where(inner, row % HIDDEN_ROWS < HIDDEN, outer % DIM_ROWS < DIM)


@triton.jit
def _load(vector: tl.tensor, index: tl.tensor, mask: tl.tensor, OMITTED: tl.constexpr) -> tl.tensor:
    return tl.where(mask, OMITTED, 0.0) if vector is None else tl.load(vector + index, mask, 0.0).to(tl.float32)


@triton.jit
def _fold(
    linear: tl.tuple, norm: tl.tuple, index: tl.tensor, real: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    inside = real & (column < WIDTH)
    weights = _load(linear[0], index * WIDTH + column, inside, 0.0)
    bias = _load(linear[1], index, real, 0.0) + tl.sum(weights * _load(norm[1], column, inside, 0.0))
    weights *= _load(norm[0], column, inside, 1.0)
    return tl.where(inside, weights - tl.sum(weights) * (1.0 / WIDTH), 0.0), bias


@dependent_launch
@triton.jit
def fold_kernel(
    matrices: tl.tensor,
    biases: tl.tensor,
    norm_in: tl.tensor,
    norm_in_bias: tl.tensor,
    p_in: tl.tensor,
    p_in_bias: tl.tensor,
    g_in: tl.tensor,
    g_in_bias: tl.tensor,
    norm_out: tl.tensor,
    norm_out_bias: tl.tensor,
    p_out: tl.tensor,
    p_out_bias: tl.tensor,
    g_out: tl.tensor,
    g_out_bias: tl.tensor,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    DIM_ROWS: tl.constexpr,
    HIDDEN_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    matrix, index, real = _source(row, (DIM, HIDDEN, DIM_ROWS, HIDDEN_ROWS))
    if matrix == 0:
        weights, bias = _fold((p_in, p_in_bias), (norm_in, norm_in_bias), index, real, column, DIM)
    elif matrix == 1:
        weights, bias = _fold((g_in, g_in_bias), (norm_in, norm_in_bias), index, real, column, DIM)
    elif matrix == 2:
        weights, bias = _fold((p_out, p_out_bias), (norm_out, norm_out_bias), index, real, column, HIDDEN)
    else:
        weights, bias = _fold((g_out, g_out_bias), (norm_in, norm_in_bias), index, real, column, DIM)
    tl.store(matrices + row * COLUMNS + column, weights, column < COLUMNS)
    tl.store(biases + row, bias)


@triton.jit
def _unfold(
    sums: tl.tuple,
    weight: tl.tensor,
    norm: tl.tuple,
    grads: tl.tuple,
    index: tl.tensor,
    real: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Store a row's gradients, and return its terms of those of the norm's weight and bias."""
    inside = real & (column < WIDTH)
    folded = tl.where(inside, sums[0], 0.0)
    folded -= tl.sum(folded) * (1.0 / WIDTH)
    grad = folded * _load(norm[0], column, inside, 1.0) + sums[1] * _load(norm[1], column, inside, 0.0)
    tl.store(grads[0] + index * WIDTH + column, grad, inside)
    if grads[1] is not None:
        tl.store(grads[1] + index, sums[1], real)
    weights = _load(weight, index * WIDTH + column, inside, 0.0)
    return tl.where(inside, weights * folded, 0.0), tl.where(inside, weights * sums[1], 0.0)


@triton.jit(do_not_specialize=["parts"])
def unfold_kernel(
    matrix_sums: tl.tensor,
    bias_sums: tl.tensor,
    terms: tl.tensor,
    norm_in: tl.tensor,
    norm_in_bias: tl.tensor,
    norm_out: tl.tensor,
    norm_out_bias: tl.tensor,
    p_in: tl.tensor,
    g_in: tl.tensor,
    p_out: tl.tensor,
    g_out: tl.tensor,
    p_in_grad: tl.tensor,
    p_in_bias_grad: tl.tensor,
    g_in_grad: tl.tensor,
    g_in_bias_grad: tl.tensor,
    p_out_grad: tl.tensor,
    p_out_bias_grad: tl.tensor,
    g_out_grad: tl.tensor,
    g_out_bias_grad: tl.tensor,
    parts: tl.tensor,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    DIM_ROWS: tl.constexpr,
    HIDDEN_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """One row's gradients. `terms` is (2, rows, COLUMNS). `PARTS` partial sums are loaded at a time."""
    row, rows, column = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    matrix_sum, bias_sum = tl.zeros((PARTS, BLOCK), tl.float32), tl.zeros((PARTS,), tl.float32)
    for first in range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS)
        inside = (part < parts)[:, None] & (column < COLUMNS)[None, :]
        matrix_sum += tl.load(matrix_sums + (part * rows + row)[:, None] * COLUMNS + column[None, :], inside, 0.0)
        bias_sum += tl.load(bias_sums + part * rows + row, part < parts, 0.0)
    sums = tl.sum(matrix_sum, 0), tl.sum(bias_sum)

    matrix, index, real = _source(row, (DIM, HIDDEN, DIM_ROWS, HIDDEN_ROWS))
    if matrix == 0:
        own = _unfold(sums, p_in, (norm_in, norm_in_bias), (p_in_grad, p_in_bias_grad), index, real, column, DIM)
    elif matrix == 1:
        own = _unfold(sums, g_in, (norm_in, norm_in_bias), (g_in_grad, g_in_bias_grad), index, real, column, DIM)
    elif matrix == 2:
        own = _unfold(
            sums, p_out, (norm_out, norm_out_bias), (p_out_grad, p_out_bias_grad), index, real, column, HIDDEN
        )
    else:
        own = _unfold(sums, g_out, (norm_in, norm_in_bias), (g_out_grad, g_out_bias_grad), index, real, column, DIM)
    tl.store(terms + row * COLUMNS + column, own[0], column < COLUMNS)
    tl.store(terms + (rows + row) * COLUMNS + column, own[1], column < COLUMNS)


@triton.jit
def _store_sum(out: tl.tensor, terms: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> None:
    if out is not None:
        tl.store(out + column, tl.sum(terms, 0), column < WIDTH)


@triton.jit
def norm_gradients_kernel(
    terms: tl.tensor,
    norm_in: tl.tensor,
    norm_in_bias: tl.tensor,
    norm_out: tl.tensor,
    norm_out_bias: tl.tensor,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    DIM_ROWS: tl.constexpr,
    HIDDEN_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
) -> None:
    """The norms' gradients, `TILE_N` columns of weights or biases a program. Only p_out follows the output norm."""
    ROWS: tl.constexpr = 4 * HIDDEN_ROWS + 2 * DIM_ROWS
    bias, column = tl.program_id(0) % 2, tl.program_id(0) // 2 * TILE_N + tl.arange(0, TILE_N)
    inner, outer = tl.zeros((TILE_M, TILE_N), tl.float32), tl.zeros((TILE_M, TILE_N), tl.float32)
    for first in range(0, ROWS, TILE_M):
        row = first + tl.arange(0, TILE_M)[:, None]
        values = tl.load(terms + (bias * ROWS + row) * COLUMNS + column[None, :], row < ROWS, 0.0)
        is_outer = _source(row, (DIM, HIDDEN, DIM_ROWS, HIDDEN_ROWS))[0] == 2
        inner, outer = inner + tl.where(is_outer, 0.0, values), outer + tl.where(is_outer, values, 0.0)
    if bias == 0:
        _store_sum(norm_in, inner, column, DIM)
        _store_sum(norm_out, outer, column, HIDDEN)
    else:
        _store_sum(norm_in_bias, inner, column, DIM)
        _store_sum(norm_out_bias, outer, column, HIDDEN)


def _sizes(plan: TrianglePlan, backend: TriangleStages) -> tuple[int, int, int, int, int]:
    """The widths, the rows that each takes, and the columns."""
    dim_rows, hidden_rows = backend.padded_width(plan.dim), backend.padded_width(plan.hidden)
    return plan.dim, plan.hidden, dim_rows, hidden_rows, round_up(max(dim_rows, hidden_rows), 16)


def fold(weights: Weights, plan: TrianglePlan, backend: TriangleStages, target: Target) -> Folded:
    sizes = *_, dim_rows, hidden_rows, columns = _sizes(plan, backend)
    rows, like = 4 * hidden_rows + 2 * dim_rows, weights.p_in_weight
    matrices, biases = like.new_empty((rows, columns), dtype=plan.dtype), like.new_empty(rows, dtype=torch.float32)
    scalars = *sizes, next_power_of_2(columns)
    launch(fold_kernel, rows, config_for("triangle_fold", target), (matrices, biases, *weights), scalars)
    return Folded(matrices, biases)


def unfold(sums: Folded, weights: Weights, plan: TrianglePlan, backend: TriangleStages, target: Target) -> list[Tensor]:
    """The gradient of each weight that is not None."""
    sizes, (parts, rows, columns) = _sizes(plan, backend), sums.matrices.shape
    grads = [None if weight is None else torch.empty_like(weight) for weight in weights]
    norms, terms = (0, 1, 6, 7), sums.biases.new_empty((2, rows, columns))
    matrices = weights.p_in_weight, weights.g_in_weight, weights.p_out_weight, weights.g_out_weight
    tensors = *sums, terms, *(weights[index] for index in norms), *matrices, *grads[2:6], *grads[8:]
    config, block = config_for("triangle_unfold", target), next_power_of_2(columns)
    launch(unfold_kernel, rows, config, tensors, (parts, *sizes, block, max(config.tile_m * config.tile_n // block, 1)))

    config = config_for("triangle_norm_gradients", target)
    tensors, scalars = (terms, *(grads[index] for index in norms)), (*sizes, config.tile_m, config.tile_n)
    launch(norm_gradients_kernel, 2 * columns // config.tile_n, config, tensors, scalars)
    return [grad for grad in grads if grad is not None]
