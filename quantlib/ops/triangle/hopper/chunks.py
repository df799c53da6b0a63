"""What a warpgroup of `rings.py` does with a chunk: its products, its gate, and its way in and out of the rooms."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma

from quantlib.jit.activations import sigmoid
from quantlib.jit.gluon import async_load, reinterpret, ring_slot, start_store
from quantlib.jit.gluon_fp8 import widened
from quantlib.ops.triangle.hopper.rings import await_weights
from quantlib.ops.triangle.hopper.tiles import box_corner


@gluon.constexpr_function
def result_layout(channels: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, channels, 16])


@gluon.jit
def start_product(
    operand: gl.tuple, frame: gl.tuple, position: gl.tensor, PRODUCT: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """Start half of a chunk's value or gate, or of both side by side.

    The first MMA picks out the biases. Loaded into every thread, they would take a third of shared memory's bandwidth.
    """
    N: gl.constexpr = S.columns
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, result_layout(N), 2)
    stages, stage = frame[1][0], await_weights(frame, position, PRODUCT, S)
    product = ring_slot(position, S.chunks)[0] * S.products + PRODUCT
    picked = (gl.arange(0, 16, gl.SliceLayout(0, OPERAND)) // 2 == product % 8)[None, :]
    zeros, biases = gl.zeros((64, 16), stages.dtype, OPERAND), frame[2][1].index(product // 8).permute((1, 0))
    total = gl.zeros((64, N), gl.float32, result_layout(N))
    total = warpgroup_mma(gl.where(picked, zeros + 1, zeros), biases, total, use_acc=False, is_async=True)
    for piece in gl.static_range(gl.constexpr(len(operand))):
        rows = gl.convert_layout(operand[piece], OPERAND, assert_trivial=True)
        matrix = stages.index(stage * S.most_pieces + piece).reshape([N, 128]).permute((1, 0))
        total = warpgroup_mma(rows, matrix, total, is_async=True)
    return total


@gluon.jit
def sides(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The left and right halves of a product, or of a piece."""
    LAYOUT: gl.constexpr = result_layout(x.shape[1] // 2)
    left, right = x.reshape(64, 2, x.shape[1] // 2).permute(0, 2, 1).split()
    return gl.convert_layout(left, LAYOUT, assert_trivial=True), gl.convert_layout(right, LAYOUT, assert_trivial=True)


@gluon.jit
def gated(value: gl.tensor, gate: gl.tensor, factor: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """The value times the gate's sigmoid and any `factor`, given half of each of the first two.

    `tanh.approx` gives the sigmoid to 4e-6, and to 1% of itself down to a gate of -12, where rounding the gate to
    bfloat16 would cost 3%.
    """
    if DTYPE == gl.bfloat16:  # noqa: SIM300
        tanh = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [gate], gl.float32, True, 1)
        result = tanh * value + value if factor is None else (tanh * factor + factor) * value
    else:
        result = sigmoid(2.0 * gate) * value * (2.0 if factor is None else 2.0 * factor)
    return result.to(DTYPE)


@gluon.jit
def _room(
    frame: gl.tuple, boxes: tma.tensor_descriptor, GROUP: gl.constexpr, ROOM: gl.constexpr, S: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A warpgroup's room of that number, as a box. One of float32 takes two."""
    SPAN: gl.constexpr = boxes.dtype.primitive_bitwidth // 16
    SHAPE: gl.constexpr = [S.groups * S.rooms // SPAN] + boxes.block_shape  # noqa: RUF005
    return reinterpret(frame[3], boxes.dtype, SHAPE, boxes.layout).index((S.rooms * GROUP + ROOM) // SPAN)


@gluon.jit
def _by_pair(box: gl.shared_memory_descriptor, PLANES: gl.constexpr) -> gl.shared_memory_descriptor:
    return box.reshape([box.shape[2], 64]).permute((1, 0)) if PLANES else box.reshape([64, box.shape[3]])


@gluon.jit
def put(
    values: gl.tensor, out: tma.tensor_descriptor, where: gl.tuple, channel: gl.tensor, frame: gl.tuple,
    GROUP: gl.constexpr, ROOM: gl.constexpr, PLANES: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """Start to store a chunk of (pairs, channels)."""
    room = _room(frame, out, GROUP, ROOM, S)
    start_store(values.to(out.dtype), _by_pair(room, PLANES), room, out, box_corner(where, channel, PLANES))


@gluon.jit
def put_normalized(
    operand: gl.tuple, out: tma.tensor_descriptor, where: gl.tuple, frame: gl.tuple,
    GROUP: gl.constexpr, PLANES: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """Store the normalized values of an operand."""
    for piece in gl.static_range(gl.constexpr(len(operand))):
        parts = sides(operand[piece] * 2.0)
        if S.channels == 32:
            parts = sides(parts[0]) + sides(parts[1])
        for part in gl.static_range(gl.constexpr(len(parts))):
            put(parts[part], out, where, 128 * piece + S.channels * part, frame, GROUP, 0, PLANES, S)


@gluon.constexpr_function
def _bytes(source: tma.tensor_descriptor) -> int:
    return 0 if source is None else source.block_type.nbytes


@gluon.jit
def fetch(
    pairs: tma.tensor_descriptor, planes: tma.tensor_descriptor, where: gl.tuple, channel: gl.tensor, frame: gl.tuple,
    GROUP: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """Start to load a chunk of `pairs` into the first room, and one of `planes` into the last. Either may be None."""
    arrived = frame[1][1].index(S.stages + GROUP)
    tma.store_wait(0)
    mbarrier.expect(arrived, _bytes(pairs) + _bytes(planes))
    if pairs is not None:
        async_load(pairs, box_corner(where, channel, False), arrived, _room(frame, pairs, GROUP, 0, S))
    if planes is not None:
        async_load(planes, box_corner(where, channel, True), arrived, _room(frame, planes, GROUP, S.rooms - 1, S))


@gluon.jit
def fetched(
    pairs: tma.tensor_descriptor, planes: tma.tensor_descriptor, turn: gl.tensor, step: gl.tensor, frame: gl.tuple,
    GROUP: gl.constexpr, S: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """What `fetch` has loaded for that step of the turn, in float32."""
    LAYOUT: gl.constexpr = result_layout(S.channels)
    mbarrier.wait(frame[1][1].index(S.stages + GROUP), (turn // S.groups * S.chunks + step) & 1)
    return (
        0.0 if pairs is None else widened(_by_pair(_room(frame, pairs, GROUP, 0, S), False).load(LAYOUT)),
        0.0 if planes is None else widened(_by_pair(_room(frame, planes, GROUP, S.rooms - 1, S), True).load(LAYOUT)),
    )
