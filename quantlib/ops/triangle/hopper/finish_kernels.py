"""The kernels of the output: the norm of `o`, its projection, the gate, and any residual.

A warpgroup cannot hold both operands of the widest layers. Those take two launches: `value_kernel`, and then
`finish_kernel` with its result in the place of `o`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from quantlib.jit.dependent_launch import dependent_launch
from quantlib.ops.triangle.hopper.chunks import fetch, fetched, gated, put, put_normalized, start_product
from quantlib.ops.triangle.hopper.operands import take, take_normalized
from quantlib.ops.triangle.hopper.rings import chunk_at, first_position, first_tile, free_weights, run_turns
from quantlib.ops.triangle.hopper.tiles import place, store_vector


@gluon.jit
def _take_o(
    saved: gl.tuple, frame: gl.tuple, turn: gl.tensor, where: gl.tuple, sizes: gl.tuple,
    GROUP: gl.constexpr, S: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Normalize `o`, and write those of its values and statistics that have a place in `saved`."""
    normalized, rstds, means = saved
    o, rstd, mean = take_normalized(frame, turn, sizes[2], 0, S)
    if rstds is not None:
        store_vector(rstds, rstd, where, sizes[1])
        store_vector(means, mean, where, sizes[1])
    if normalized is not None:
        put_normalized(o, normalized, where, frame, GROUP, True, S)
    return o


@gluon.jit
def _value_turn(
    arguments: gl.tuple, frame: gl.tuple, sizes: gl.tuple, turn: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr
) -> None:
    out, saved = arguments
    where = place(first_tile(turn, sizes, S), sizes[1])
    o = take(frame, turn, 0, S) if S.normalized else _take_o(saved, frame, turn, where, sizes, GROUP, S)
    for step in range(S.chunks):
        position = first_position(turn, S) + step
        value = warpgroup_mma_wait(0, deps=[start_product(o, frame, position, 0, S)])
        free_weights(frame, position, S)
        put(value, out, where, chunk_at(position, S)[1], frame, GROUP, 0, True, S)


@dependent_launch
@gluon.jit(do_not_specialize=["tiles", "side"])
def value_kernel(
    matrices: tma.tensor_descriptor, o: tma.tensor_descriptor, out: tma.tensor_descriptor,
    normalized: tma.tensor_descriptor, biases: gl.tensor, rstd: gl.tensor, mean: gl.tensor,
    tiles: gl.tensor, side: gl.tensor, eps: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    """Half of the output's value, as planes, which may lie in `o`'s."""
    run_turns(_value_turn, (out, (normalized, rstd, mean)), (o, None), (matrices, biases, 0), (tiles, side, eps), S)


@gluon.jit
def output_chunk(
    operands: gl.tuple, pairs: tma.tensor_descriptor, values: tma.tensor_descriptor, where: gl.tuple, frame: gl.tuple,
    turn: gl.tensor, step: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Half of a chunk's value, from `o` or else from `values`; half of its gate; and that chunk of any `pairs`."""
    o, x = operands
    position, other = first_position(turn, S) + step, 0.0
    gate = start_product(x, frame, position, 0, S)
    if values is None:
        value = start_product(o, frame, position, 1, S)
    if pairs is not None or values is not None:
        fetch(pairs, values, where, chunk_at(position, S)[1], frame, GROUP, S)
    if values is None:
        value, gate = warpgroup_mma_wait(0, deps=[value, gate])
    else:
        gate = warpgroup_mma_wait(0, deps=[gate])
    free_weights(frame, position, S)
    if values is not None:
        other, value = fetched(pairs, values, turn, step, frame, GROUP, S)
    elif pairs is not None:
        other = fetched(pairs, None, turn, step, frame, GROUP, S)[0]
    return value, gate, other


@gluon.jit
def _finish_turn(
    arguments: gl.tuple, frame: gl.tuple, sizes: gl.tuple, turn: gl.tensor, GROUP: gl.constexpr, S: gl.constexpr
) -> None:
    out, values, saved = arguments
    ADDS: gl.constexpr = S.pair_bytes > 0
    where = place(first_tile(turn, sizes, S), sizes[1])
    o = _take_o(saved, frame, turn, where, sizes, GROUP, S) if values is None else ()
    x = take(frame, turn, 1, S) if S.normalized else take_normalized(frame, turn, sizes[2], 1, S)[0]
    for step in range(S.chunks):
        value, gate, z = output_chunk((o, x), out if ADDS else None, values, where, frame, turn, step, GROUP, S)
        update, channel = gated(value, gate, None, frame[3].dtype), chunk_at(first_position(turn, S) + step, S)[1]
        put(z + update if ADDS else update, out, where, channel, frame, GROUP, 0, False, S)


@dependent_launch
@gluon.jit(do_not_specialize=["tiles", "side"])
def finish_kernel(
    matrices: tma.tensor_descriptor, o: tma.tensor_descriptor, x: tma.tensor_descriptor, values: tma.tensor_descriptor,
    out: tma.tensor_descriptor, normalized: tma.tensor_descriptor, biases: gl.tensor, rstd: gl.tensor, mean: gl.tensor,
    tiles: gl.tensor, side: gl.tensor, eps: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    """The output, from `o` or else from its `values`. With `S.pair_bytes`, it is added to what `out` holds."""
    arguments = out, values, (normalized, rstd, mean)
    run_turns(_finish_turn, arguments, (o, x), (matrices, biases, 0), (tiles, side, eps), S)
