"""Backward through one gated projection, for widths whose matrices' gradients do not fit an SM's registers.

It recomputes the value and the gate, and writes their gradients as planes, for cuBLAS to multiply.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from quantlib.jit.activations import gate_backward, sigmoid
from quantlib.jit.dependent_launch import dependent_launch
from quantlib.ops.triangle.hopper.chunks import fetch, fetched, put, result_layout, sides, start_product
from quantlib.ops.triangle.hopper.finish_kernels import output_chunk
from quantlib.ops.triangle.hopper.operands import take
from quantlib.ops.triangle.hopper.rings import chunk_at, first_position, first_tile, free_weights, run_turns
from quantlib.ops.triangle.hopper.tiles import first_pair, place


@gluon.jit
def _turn(
    arguments: gl.tuple, frame: gl.tuple, sizes: gl.tuple, turn: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr
) -> None:
    upstream, values, outs, mask, bias_sums = arguments
    LAYOUT: gl.constexpr = result_layout(S.channels)
    tile, side = first_tile(turn, sizes, S), sizes[1]
    where = place(tile, side)
    if mask is not None:
        pair = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
        kept = gl.load(mask + first_pair(where, side) + pair, where[2] + pair < side, 0.0)[:, None]
    first = take(frame, turn, 0, S) if values is None else ()
    second = first if S.joined else take(frame, turn, 1, S)
    for step in range(S.chunks):
        position = first_position(turn, S) + step
        channel = chunk_at(position, S)[1]
        if S.joined:
            pending = start_product(first, frame, position, 0, S)
            fetch(None, upstream, where, channel, frame, GROUP, S)
            value, gate = sides(warpgroup_mma_wait(0, deps=[pending]))
            free_weights(frame, position, S)
            grad = fetched(None, upstream, turn, step, frame, GROUP, S)[1] * kept
        else:
            value, gate, grad = output_chunk((first, second), upstream, values, where, frame, turn, step, GROUP, S)
        grads = gate_backward(grad, 2.0 * value, sigmoid(2.0 * gate))
        column = channel + gl.arange(0, S.channels, gl.SliceLayout(0, LAYOUT))
        for part in gl.static_range(2):
            put(grads[part], outs[part], where, channel, frame, GROUP, part % S.rooms, True, S)
            sums = bias_sums + (tile.to(gl.int64) * 2 + part) * S.results
            gl.store(sums + column, gl.sum(grads[part], 0), column < S.results)


@dependent_launch
@gluon.jit(do_not_specialize=["tiles", "side"])
def gate_backward_kernel(
    matrices: tma.tensor_descriptor, value_operand: tma.tensor_descriptor, gate_operand: tma.tensor_descriptor,
    upstream: tma.tensor_descriptor, values: tma.tensor_descriptor,
    value_grad: tma.tensor_descriptor, gate_grad: tma.tensor_descriptor,
    biases: gl.tensor, mask: gl.tensor, bias_sums: gl.tensor, tiles: gl.tensor, side: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    """The operands are normalized. `bias_sums` takes each tile's sums of both gradients."""
    arguments = upstream, values, (value_grad, gate_grad), mask, bias_sums
    run_turns(_turn, arguments, (value_operand, gate_operand), (matrices, biases, 0), (tiles, side), S)
