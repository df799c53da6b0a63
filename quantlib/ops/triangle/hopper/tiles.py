"""Tiles of 64 pairs by 128 channels, and their way in and out of shared memory, for the "hopper" kernels.

A tile lies in one row of the pairs. Every descriptor has the axes (batch, row, ..., ...), so TMA fills what lies past N
or past the width with zeros and drops it from a store: no kernel masks a tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from quantlib.jit.gluon import async_load, barrier, barriers, buffers, reinterpret, start_store

# A warpgroup's MMA results with 128 and with 64 columns.
WIDE = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 16]))
NARROW = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 64, 16]))
ROWS, COLUMNS = gl.constexpr(gl.SliceLayout(1, WIDE.value)), gl.constexpr(gl.SliceLayout(0, WIDE.value))


@gluon.jit
def place(tile: gl.tensor, side: gl.tensor) -> gl.tuple:
    """The sample, the row and the first column of a tile."""
    tile, side = tile.to(gl.uint32), side.to(gl.uint32)  # Unsigned division is shorter.
    per_row = (side + 63) // 64
    line = tile // per_row
    return (line // side).to(gl.int32), (line % side).to(gl.int32), (tile % per_row * 64).to(gl.int32)


@gluon.jit
def first_pair(where: gl.tuple, side: gl.tensor) -> gl.tensor:
    return (where[0] * side + where[1]) * side + where[2]


@gluon.jit
def store_vector(out: gl.tensor, values: gl.tensor, where: gl.tuple, side: gl.tensor) -> None:
    pair = gl.arange(0, 64, ROWS)
    gl.store(out + first_pair(where, side) + pair, values, mask=where[2] + pair < side)


@gluon.jit
def load_layers(
    matrices: tma.tensor_descriptor, biases: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr
) -> gl.tuple:
    """Start to load `COUNT` folded matrices. Returns their buffers, their biases', and the barrier to wait at."""
    loaded, arrived = buffers(matrices, COUNT), barriers(1, 1).index(0)
    fence_async_shared()
    barrier()
    mbarrier.expect(arrived, COUNT * matrices.block_type.nbytes)
    for index in gl.static_range(COUNT):
        async_load(matrices, [(FIRST + index) * 128, 0], arrived, loaded.index(index))
    vectors = gl.allocate_shared_memory(gl.float32, [COUNT, 128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    channel = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    for index in gl.static_range(COUNT):
        vectors.index(index).store(gl.load(biases + (FIRST + index) * 128 + channel))
    return loaded, vectors, arrived


@gluon.jit
def gated_matrices(layers: gl.tuple, FIRST: gl.constexpr, tile: gl.tensor) -> gl.tuple:
    """A value's matrix and its gate's.

    The shift gives 0. If the compiler knew, it would work out every operand's address ahead of the loop, and spill.
    """
    first = FIRST + (tile >> 30)
    return layers[0].index(first), layers[0].index(first + 1)


@gluon.jit
def box_corner(where: gl.tuple, channel: gl.tensor, PLANES: gl.constexpr) -> gl.tuple:
    channel = gl.to_tensor(channel)
    return (where[0], where[1], channel, where[2]) if PLANES else (where[0], where[1], where[2], channel)


@gluon.jit
def fetch(
    source: tma.tensor_descriptor,
    where: gl.tuple,
    arrived: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
    wanted: gl.tensor,
) -> None:
    async_load(source, box_corner(where, 0, buffer.shape[2] == 128), arrived, buffer, wanted)


@gluon.jit
def by_pair(buffer: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """A tile of pairs or of planes, as (pairs, channels)."""
    return buffer.reshape([64, 128]) if buffer.shape[2] == 64 else buffer.reshape([128, 64]).permute((1, 0))


@gluon.jit
def put(values: gl.tensor, out: tma.tensor_descriptor, where: gl.tuple, staging: gl.shared_memory_descriptor) -> None:
    """Start to store (pairs, channels) through `staging`, which is the warpgroup's own and has the tile's bytes."""
    buffer = reinterpret(staging, out.dtype, out.block_shape, out.layout)
    start_store(values.to(out.dtype), by_pair(buffer), buffer, out, box_corner(where, 0, buffer.shape[2] == 128))
