"""Stacks OpenFold's four inner projections into `p_in` and `g_in`. `torch.cat` takes the host several times as long."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from quantlib.formats import next_power_of_2
from quantlib.launch import launch
from quantlib.target import Target
from quantlib.tuning import config_for


@triton.jit
def _copy_row(out: tl.tuple, half: tl.tuple, first: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(out[0] + (first + row) * DIM + column, tl.load(half[0] + row * DIM + column, column < DIM), column < DIM)
    if out[1] is not None:
        tl.store(out[1] + first + row, tl.load(half[1] + row))


@triton.jit
def stack_kernel(
    p_in: tl.tensor,
    p_in_bias: tl.tensor,
    g_in: tl.tensor,
    g_in_bias: tl.tensor,
    a_p: tl.tensor,
    a_p_bias: tl.tensor,
    b_p: tl.tensor,
    b_p_bias: tl.tensor,
    a_g: tl.tensor,
    a_g_bias: tl.tensor,
    b_g: tl.tensor,
    b_g_bias: tl.tensor,
    HIDDEN: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program copies one row of each projection."""
    _copy_row((p_in, p_in_bias), (a_p, a_p_bias), 0, DIM, BLOCK)
    _copy_row((p_in, p_in_bias), (b_p, b_p_bias), HIDDEN, DIM, BLOCK)
    _copy_row((g_in, g_in_bias), (a_g, a_g_bias), 0, DIM, BLOCK)
    _copy_row((g_in, g_in_bias), (b_g, b_g_bias), HIDDEN, DIM, BLOCK)


def stack_alike(inner: Sequence[Any], target: Target) -> list[Any]:
    """`p_in` and `g_in` with their biases, from four contiguous projections of one shape and dtype with theirs."""
    hidden, dim = inner[0].shape
    stacked = [None if tensor is None else tensor.new_empty((2 * hidden, *tensor.shape[1:])) for tensor in inner[:4]]
    scalars = hidden, dim, next_power_of_2(dim)
    launch(stack_kernel, hidden, config_for("triangle_fold", target), (*stacked, *inner), scalars)
    return stacked
