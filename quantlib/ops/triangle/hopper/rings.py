"""The frame of the "hopper" kernels that stream the folded matrices past tiles of pairs, in Gluon.

Each block stays on its SM. In a *turn*, a warpgroup takes a tile into its registers, and works through the results'
channels a *chunk* at a time. One warp loads tiles into a ring of *slots* for each operand. Another loads the chunks'
weights into a ring of *stages*, round and round, or once if they all fit. Every warpgroup reads every stage, but each
starts its turns at another chunk, so that only one at a time stops to normalize.

`frame` is the operands' rings and that of the weights, each as (buffers, full, empty); the biases; and the warpgroups'
*rooms*. A chunk's results leave through those, and what its epilogue reads arrives there. The barriers of the rooms and
the biases follow the weights' `full`. `S` is the kernel's `Schedule`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from quantlib.jit.dependent_launch import wait_for_previous_kernel
from quantlib.jit.gluon import async_load, barrier, barriers, buffers, ring_slot
from quantlib.ops.triangle.hopper.schedule import Schedule
from quantlib.ops.triangle.hopper.tiles import box_corner, place

_BIASES = gl.constexpr(gl.NVMMASharedLayout(32, element_bitwidth=16, rank=2))
_ROOMS = gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2))


@gluon.jit
def _turn_count(tiles: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return gl.cdiv(tiles // S.run - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def first_tile(turn: gl.tensor, sizes: gl.tuple, S: gl.constexpr) -> gl.tensor:
    """Neighbouring tiles go to neighbouring blocks; but runs stay in one, whose scales then fill whole sectors.

    The projection of `a` and `b` goes backwards: what the layer before it touched last is still in L2.
    """
    block, blocks = gl.program_id(0), gl.num_programs(0)
    if S.run == 1:
        tile = sizes[0] - 1 - (turn * blocks + block) if S.layers == 2 else turn * blocks + block
    else:
        runs = sizes[0] // S.run
        tile = (block * (runs // blocks) + gl.minimum(block, runs % blocks) + turn) * S.run
    return tile


@gluon.jit
def first_position(turn: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Where a turn starts in the stream of chunks."""
    return turn * S.chunks // S.groups if S.streams else 0


@gluon.jit
def chunk_at(position: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Its layer and its first channel."""
    chunk, per_layer = ring_slot(position, S.chunks)[0], S.chunks // S.layers
    return chunk // per_layer, chunk % per_layer * S.channels


@gluon.constexpr_function
def _part(product: int, schedule: Schedule) -> int:
    """1 if a chunk's product of that number is the gate's, which comes first. A joined one starts with the value."""
    return int(product == 0 and schedule.widths[1] > 0 and not schedule.joined)


@gluon.jit
def _load_tiles(sources: gl.tuple, rings: gl.tuple, sizes: gl.tuple, S: gl.constexpr) -> None:
    """Each warpgroup has barriers of its own, so that none can mistake an earlier phase for its tile's."""
    for count in range(_turn_count(sizes[0], S) * S.run):
        where = place(first_tile(count // S.run, sizes, S) + count % S.run, sizes[1])
        freed, phase = ring_slot(count - S.slots, 2 * S.groups)
        for index in gl.static_range(2):
            if sources[index] is not None:
                slots, full, empty = rings[index]
                mbarrier.wait(empty.index(freed), phase, pred=count >= S.slots)
                fence_async_shared()  # Plain loads have read the slot.
                arrived, first = full.index(ring_slot(count, 2 * S.groups)[0]), count % S.slots * S.pieces[index]
                mbarrier.expect(arrived, sources[index].block_type.nbytes * S.pieces[index])
                for piece in gl.static_range(gl.constexpr(S.pieces[index])):
                    corner = box_corner(where, 128 * piece, sources[index].block_shape[2] == 128)
                    async_load(sources[index], corner, arrived, slots.index(first + piece))


@gluon.jit
def _load_weights(
    matrices: tma.tensor_descriptor, ring: gl.tuple, sizes: gl.tuple, first: gl.tensor, S: gl.constexpr
) -> None:
    stages, full, empty = ring
    for position in range(first_position(_turn_count(sizes[0], S) - 1, S) + S.chunks):
        layer, channel = chunk_at(position, S)
        for product in gl.static_range(gl.constexpr(S.products)):
            stage, phase = ring_slot(position * S.products + product, S.stages)
            mbarrier.wait(empty.index(stage), phase ^ 1)
            mbarrier.expect(full.index(stage), matrices.block_type.nbytes * S.pieces[_part(product, S)])
            for piece in gl.static_range(gl.constexpr(S.pieces[_part(product, S)])):
                corner = 2 * layer + _part(product, S), first + channel, gl.to_tensor(128 * piece)
                async_load(matrices, corner, full.index(stage), stages.index(stage * S.most_pieces + piece))


@gluon.jit
def await_weights(frame: gl.tuple, position: gl.tensor, PRODUCT: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """Wait for a product's weights, and return their stage."""
    stage, phase = ring_slot(position * S.products + PRODUCT, S.stages)
    if S.streams:
        mbarrier.wait(frame[1][1].index(stage), phase)
    return stage


@gluon.jit
def free_weights(frame: gl.tuple, position: gl.tensor, S: gl.constexpr) -> None:
    """Free a chunk's stages, once its products have ended."""
    if S.streams:
        barrier()  # One thread frees them for all four warps.
        for product in gl.static_range(gl.constexpr(S.products)):
            mbarrier.arrive(frame[1][2].index(ring_slot(position * S.products + product, S.stages)[0]))


@gluon.jit
def _skip(frame: gl.tuple, begin: gl.tensor, end: gl.tensor, S: gl.constexpr) -> None:
    for position in range(begin, end):
        for product in gl.static_range(gl.constexpr(S.products)):
            await_weights(frame, position, product, S)
        free_weights(frame, position, S)


@gluon.jit
def _load_biases(given: gl.tuple, S: gl.constexpr) -> None:
    """Each product's halved biases, as two columns of a matrix: the rounded values, and what that leaves of them."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])
    biases, room, first = given
    row = gl.arange(0, room.shape[1], gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, 16, gl.SliceLayout(0, LAYOUT))[None, :]
    for block in range(room.shape[0]):
        product = block * 8 + column // 2
        part = row // S.channels if S.joined else _part(0, S) - product % S.products
        layer, channel = chunk_at(product // S.products, S)
        channel += first + row % S.channels
        halves = gl.load(biases + (2 * layer + part) * S.rows + channel, channel < S.rows, 0.0) * 0.5
        room.index(block).store(gl.where(column % 2 == 0, halves, halves - halves.to(room.dtype)).to(room.dtype))
    fence_async_shared()


@gluon.jit
def _work(
    TURN: gl.constexpr, arguments: gl.tuple, frame: gl.tuple, sizes: gl.tuple, GROUP: gl.constexpr, S: gl.constexpr
) -> None:
    """A warpgroup's life. A fourth one, a second room, or starting the next product earlier gains nothing."""
    full, turns = frame[1][1], _turn_count(sizes[0], S)
    if GROUP == 0:
        _load_biases(frame[2], S)
        barrier()
        mbarrier.arrive(full.index(S.stages + S.groups))
    mbarrier.wait(full.index(S.stages + S.groups), 0)
    if S.streams:
        _skip(frame, 0, GROUP * S.chunks // S.groups, S)
    else:
        for stage in range(S.stages):
            mbarrier.wait(full.index(stage), 0)
    for turn in range(GROUP, turns, S.groups):
        TURN(arguments, frame, sizes, turn, GROUP, S)
    if S.streams:
        following = GROUP + gl.cdiv(turns - GROUP, S.groups) * S.groups
        _skip(frame, first_position(following, S), first_position(turns - 1, S) + S.chunks, S)
    tma.store_wait(0)


@gluon.jit
def _operand_ring(source: tma.tensor_descriptor, PIECES: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    return buffers(source, S.slots * PIECES), barriers(2 * S.groups, 1), barriers(2 * S.groups, 1)


@gluon.jit
def run_turns(
    TURN: gl.constexpr, arguments: gl.tuple, sources: gl.tuple, layers: gl.tuple, sizes: gl.tuple, S: gl.constexpr
) -> None:
    """A kernel's body, in which each warpgroup calls `TURN` for each of its turns.

    `sources` are the value's operand and the gate's, either of which may be None. `layers` are the matrices, the biases
    and the first channel. `sizes` start with the number of tiles and the side.
    """
    matrices, biases, first = layers
    rings = (
        None if sources[0] is None else _operand_ring(sources[0], S.pieces[0], S),
        None if sources[1] is None else _operand_ring(sources[1], S.pieces[1], S),
    )
    stages = buffers(matrices, S.stages * S.most_pieces)
    weights = stages, barriers(S.stages + S.groups + 1, 1), barriers(S.stages, S.groups)
    vectors = gl.allocate_shared_memory(matrices.dtype, [S.bias_blocks, S.columns, 16], _BIASES)
    rooms = gl.allocate_shared_memory(matrices.dtype, [S.groups * S.rooms, S.channels, 64], _ROOMS)
    frame = rings, weights, (biases, vectors, first), rooms
    wait_for_previous_kernel()
    if S.groups == 3:
        gl.warp_specialize(
            [
                (_work, (TURN, arguments, frame, sizes, 0, S)),
                (_work, (TURN, arguments, frame, sizes, 1, S)),
                (_work, (TURN, arguments, frame, sizes, 2, S)),
                (_load_tiles, (sources, rings, sizes, S)),
                (_load_weights, (matrices, weights, sizes, first, S)),
            ],
            worker_num_warps=[4, 4, 1, 1],
            worker_num_regs=[160, 160, 32, 32],
        )
    else:
        gl.warp_specialize(
            [
                (_work, (TURN, arguments, frame, sizes, 0, S)),
                (_work, (TURN, arguments, frame, sizes, 1, S)),
                (_load_tiles, (sources, rings, sizes, S)),
                (_load_weights, (matrices, weights, sizes, first, S)),
            ],
            worker_num_warps=[4, 1, 1],
            worker_num_regs=[232, 32, 32],
        )
