"""The forward kernels of the "hopper" backend, in Gluon.

Each block stays on its SM with the folded matrices in shared memory. Its two warpgroups work through tiles of their
own, so that one's sigmoids overlap the other's products. A tile goes to registers at once, which frees its buffer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from quantlib.matmul.hopper_kernel import barrier
from quantlib.ops.triangle.hopper_tiles import (
    COLUMNS,
    ROWS,
    WIDE,
    barriers,
    buffers,
    by_pair,
    fetch,
    first_pair,
    gated_matrices,
    load_layers,
    place,
    put,
)
from quantlib.ops.triangle.primitives import normalize, sigmoid

_OPERAND = gl.constexpr(gl.DotOperandLayout(0, WIDE.value, 2))


@gluon.jit
def _start_product(rows: gl.tensor, matrix: gl.shared_memory_descriptor) -> gl.tensor:
    operand, unused = gl.convert_layout(rows, _OPERAND, assert_trivial=True), gl.zeros((64, 128), gl.float32, WIDE)
    return warpgroup_mma(operand, matrix.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _gated(
    value_input: gl.tensor, gate_input: gl.tensor, layers: gl.tuple, FIRST: gl.constexpr, tile: gl.tensor
) -> gl.tensor:
    matrices, biases = gated_matrices(layers, FIRST, tile), layers[1]
    gate, value = _start_product(gate_input, matrices[1]), _start_product(value_input, matrices[0])
    gate = sigmoid(warpgroup_mma_wait(1, deps=[gate]) + biases.index(FIRST + 1).load(COLUMNS)[None, :])
    return (warpgroup_mma_wait(0, deps=[value]) + biases.index(FIRST).load(COLUMNS)[None, :]) * gate


@gluon.jit
def _prefetch(sources: gl.tuple, targets: gl.tuple, arrived: gl.tuple, tile: gl.tensor, sizes: gl.tuple) -> None:
    tiles, side = sizes[0], sizes[1]
    barrier()  # All four warps have read the last tile.
    BYTES: gl.constexpr = (
        sources[0].block_type.nbytes + (len(sources) - 1) * sources[len(sources) - 1].block_type.nbytes
    )
    mbarrier.expect(arrived, BYTES, pred=tile < tiles)
    for index in gl.static_range(len(sources)):
        fetch(sources[index], place(tile, side), arrived, targets[index], tile < tiles)


@gluon.jit
def _store_vector(out: gl.tensor, values: gl.tensor, where: gl.tuple, side: gl.tensor) -> None:
    pair = gl.arange(0, 64, ROWS)
    gl.store(out + first_pair(where, side) + pair, values, mask=where[2] + pair < side)


@gluon.jit
def _project(
    x: tma.tensor_descriptor,
    outs: gl.tuple,
    normalized: tma.tensor_descriptor,
    mask: gl.tensor,
    statistics: gl.tuple,
    layers: gl.tuple,
    shared: gl.tuple,
    sizes: gl.tuple,
    DIM: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    tiles, side, n, eps = sizes
    buffer, staging, arrived = shared[0].index(GROUP), shared[1].index(GROUP), shared[2].index(GROUP)
    first, step, phase = GROUP * gl.num_programs(0) + gl.program_id(0), 2 * gl.num_programs(0), 0
    _prefetch((x,), (buffer,), arrived, first, sizes)
    mbarrier.wait(layers[2], 0)
    for tile in range(first, tiles, step):
        where = place(tile, side)
        sample, row, column = where[0], where[1], where[2] + gl.arange(0, 64, ROWS)
        kept = (row < n) & (column < n)
        if mask is not None:
            kept = gl.load(mask + (sample * n + row) * n + column, mask=kept, other=0)
        mbarrier.wait(arrived, phase)
        phase ^= 1
        rows = by_pair(buffer).load(WIDE)
        _prefetch((x,), (buffer,), arrived, tile + step, sizes)
        rows, rstd, _ = normalize(rows, gl.arange(0, 128, COLUMNS), eps, DIM)
        rows, kept = rows.to(outs[0].dtype), kept.to(gl.float32)
        if normalized is not None:
            put(rows, normalized, where, staging)
            _store_vector(statistics[0], rstd, where, side)
            _store_vector(statistics[1], kept, where, side)
        for half in gl.static_range(2):
            put(_gated(rows, rows, layers, 2 * half, tile) * kept[:, None], outs[half], where, staging)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "side", "n"])
def project_kernel(
    matrices: tma.tensor_descriptor,
    x: tma.tensor_descriptor,
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    normalized: tma.tensor_descriptor,
    biases: gl.tensor,
    mask: gl.tensor,
    rstd: gl.tensor,
    padded_mask: gl.tensor,
    tiles: gl.tensor,
    side: gl.tensor,
    n: gl.tensor,
    eps: gl.tensor,
    DIM: gl.constexpr,
) -> None:
    """Without `normalized`, it writes no statistics either."""
    shared = buffers(x, 2), buffers(a, 2), barriers(2, 1)
    layers, sizes = load_layers(matrices, biases, 0, 4), (tiles, side, n, eps)
    gl.warp_specialize(
        [
            (_project, (x, (a, b), normalized, mask, (rstd, padded_mask), layers, shared, sizes, DIM, 0)),
            (_project, (x, (a, b), normalized, mask, (rstd, padded_mask), layers, shared, sizes, DIM, 1)),
        ],
        worker_num_warps=[4],
        worker_num_regs=[248],
    )


@gluon.jit
def _finish(
    sources: gl.tuple,
    out: tma.tensor_descriptor,
    normalized: tma.tensor_descriptor,
    statistics: gl.tuple,
    layers: gl.tuple,
    shared: gl.tuple,
    sizes: gl.tuple,
    DIM: gl.constexpr,
    HIDDEN: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    tiles, side, eps = sizes
    targets = shared[0].index(GROUP), shared[1].index(GROUP)
    staging, arrived, channel = shared[2].index(GROUP), shared[3].index(GROUP), gl.arange(0, 128, COLUMNS)
    first, step, phase = GROUP * gl.num_programs(0) + gl.program_id(0), 2 * gl.num_programs(0), 0
    _prefetch(sources, targets, arrived, first, sizes)
    mbarrier.wait(layers[2], 0)
    for tile in range(first, tiles, step):
        where = place(tile, side)
        mbarrier.wait(arrived, phase)
        phase ^= 1
        o, x = by_pair(targets[0]).load(WIDE), by_pair(targets[1]).load(WIDE)
        _prefetch(sources, targets, arrived, tile + step, sizes)
        o, rstd, mean = normalize(o, channel, eps, HIDDEN)
        o = o.to(out.dtype)
        if statistics[0] is None:
            x = normalize(x, channel, eps, DIM)[0].to(out.dtype)
        else:
            _store_vector(statistics[0], rstd, where, side)
            _store_vector(statistics[1], mean, where, side)
        if normalized is not None:
            put(o, normalized, where, staging)
        put(_gated(o, x, layers, 0, tile), out, where, staging)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "side"])
def finish_kernel(
    matrices: tma.tensor_descriptor,
    o: tma.tensor_descriptor,
    x: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    normalized: tma.tensor_descriptor,
    biases: gl.tensor,
    rstd: gl.tensor,
    mean: gl.tensor,
    tiles: gl.tensor,
    side: gl.tensor,
    eps: gl.tensor,
    DIM: gl.constexpr,
    HIDDEN: gl.constexpr,
) -> None:
    """With `rstd` and `mean` to write for `o`, `x` is normalized already. `normalized` may take the normalized `o`."""
    shared = buffers(o, 2), buffers(x, 2), buffers(out, 2), barriers(2, 1)
    layers, sizes = load_layers(matrices, biases, 4, 2), (tiles, side, eps)
    gl.warp_specialize(
        [
            (_finish, ((o, x), out, normalized, (rstd, mean), layers, shared, sizes, DIM, HIDDEN, 0)),
            (_finish, ((o, x), out, normalized, (rstd, mean), layers, shared, sizes, DIM, HIDDEN, 1)),
        ],
        worker_num_warps=[4],
        worker_num_regs=[248],
    )
