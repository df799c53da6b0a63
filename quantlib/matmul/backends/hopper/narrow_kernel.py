"""The narrow kernel of the "hopper" backend, in Gluon: for few waves, which the other tiles can fill badly.

Each block stays on its SM and works through 128x160 tiles of the output. One warp loads K blocks of 128 into a ring of
stages, and two warpgroups own 64 rows each and take turns. A tile's columns are in two parts, so that each has one
scale of `b`: tile `j` of a row has block `j` of 128, and strip `j` of 32 among the columns after all those blocks.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from quantlib.jit.dependent_launch import dependent_launch, wait_for_previous_kernel
from quantlib.jit.gluon import arrive_at, async_load, async_store, barrier, barriers, buffers, wait_at
from quantlib.matmul.backends.hopper.epilogue import MMA, load_bias
from quantlib.matmul.backends.hopper.mainloop import promote
from quantlib.matmul.backends.hopper.scheduler import sweep

_STAGES = gl.constexpr(5)
# Named barriers: a turn for each warpgroup, and one that frees each stage.
_TURNS, _FREE = gl.constexpr(6), gl.constexpr(8)
_STRIP = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 32, 32]))


@gluon.jit
def _corner(tile: gl.tensor, sizes: gl.tuple) -> gl.tuple:
    """A tile's first row, and the first column of each of its parts. A strip may lie outside the result."""
    across = gl.cdiv(sizes[1], 160)
    row, column = sweep(tile, gl.cdiv(sizes[0], 128), across, 16)
    return row * 128, (column * 128, across * 128 + column * 32)


@gluon.jit
def _load(sources: gl.tuple, ring: gl.tuple, sizes: gl.tuple) -> None:
    m, n, steps, a_stride, _ = sizes
    rooms, full = ring
    stage = 0
    for tile in range(gl.program_id(0), gl.cdiv(m, 128) * gl.cdiv(n, 160), gl.num_programs(0)):
        row, columns = _corner(tile, sizes)
        for step in range(steps):
            wait_at(_FREE + stage, 288)
            arrived = full.index(stage)
            mbarrier.expect(arrived, (128 + 160) * 128 + 128 * 4)
            async_load(sources[0], [row, step * 128], arrived, rooms[0].index(stage))
            for part in gl.static_range(2):
                async_load(sources[1 + part], [columns[part], step * 128], arrived, rooms[1 + part].index(stage))
            fence_async_shared()  # Unlike the tiles, the stage's last scales were read by plain loads.
            async_load(sources[3], [step * a_stride + row], arrived, rooms[3].index(stage))
            stage = gl.where(stage == _STAGES - 1, 0, stage + 1)
    for each in gl.static_range(_STAGES):
        wait_at(_FREE + each, 288)


@gluon.jit
def _read(matrix: gl.tensor, corner: gl.tuple, m: gl.tensor, n: gl.tensor, like: gl.tensor) -> gl.tensor:
    row = corner[0] + gl.arange(0, 64, gl.SliceLayout(1, like.type.layout))[:, None]
    column = corner[1] + gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]
    return gl.load(matrix + row.to(gl.int64) * n + column, (row < m) & (column < n))


@gluon.jit
def _multiply(tensors: gl.tuple, outputs: gl.tuple, ring: gl.tuple, sizes: gl.tuple, GROUP: gl.constexpr) -> None:
    """One warpgroup's work: its 64 rows of each tile. `outputs` has both parts' descriptors, and their buffers."""
    b_scales, bias, residual = tensors
    m, n, steps, b_stride = sizes[0], sizes[1] // 8 * 8, sizes[2], sizes[4]  # The compiler now knows that 8 divides n.
    rooms, full = ring
    for each in gl.static_range(_STAGES):
        arrive_at(_FREE + each, 288)
    if GROUP == 1:
        arrive_at(_TURNS, 256)
    zeros = gl.zeros((64, 128), gl.float32, MMA), gl.zeros((64, 32), gl.float32, _STRIP)
    stage, phase, partials = 0, 0, zeros
    for tile in range(gl.program_id(0), gl.cdiv(m, 128) * gl.cdiv(n, 160), gl.num_programs(0)):
        row, columns = _corner(tile, sizes)
        row += 64 * GROUP
        block, strip = zeros
        if residual is not None:  # It arrives during the products.
            added = _read(residual, (row, columns[0]), m, n, block), _read(residual, (row, columns[1]), m, n, strip)
        first = b_scales + columns[0] // 128 * b_stride, b_scales + gl.minimum(columns[1], n - 1) // 128 * b_stride
        for step in range(steps):
            scales = gl.load(first[0] + step), gl.load(first[1] + step)
            mbarrier.wait(full.index(stage), phase)
            a = rooms[0].index(stage).slice(64 * GROUP, 64)
            wait_at(_TURNS + GROUP, 256)
            left = warpgroup_mma(a, rooms[1].index(stage).permute((1, 0)), partials[0], use_acc=False, is_async=True)
            right = warpgroup_mma(a, rooms[2].index(stage).permute((1, 0)), partials[1], use_acc=False, is_async=True)
            arrive_at(_TURNS + 1 - GROUP, 256)
            rows = rooms[3].index(stage).slice(64 * GROUP, 64).load(gl.SliceLayout(1, MMA))
            left, right = warpgroup_mma_wait(0, deps=[left, right])
            block = promote(left, rows, scales[0], block)
            arrive_at(_FREE + stage, 288)
            strip = promote(right, gl.convert_layout(rows, gl.SliceLayout(1, _STRIP)), scales[1], strip)
            partials, phase = (left, right), phase ^ (stage == _STAGES - 1).to(gl.int32)
            stage = gl.where(stage == _STAGES - 1, 0, stage + 1)
        totals = block, strip
        if bias is not None:
            totals = block + load_bias(bias, columns[0], n, block), strip + load_bias(bias, columns[1], n, strip)
        if residual is not None:
            totals = totals[0] + added[0].to(gl.float32), totals[1] + added[1].to(gl.float32)
        tma.store_wait(0)
        barrier()
        for part in gl.static_range(2):
            outputs[1][part].index(GROUP).store(totals[part].to(outputs[0][part].dtype))
        fence_async_shared()
        barrier()
        for part in gl.static_range(2):
            async_store(outputs[0][part], [row, columns[part]], outputs[1][part].index(GROUP))
    if GROUP == 0:
        wait_at(_TURNS, 256)
    tma.store_wait(0)


# Where the waves fill as well, 128x256 tiles are faster even at short K. `a` from registers is 3% to 16% slower.
@dependent_launch
@gluon.jit(do_not_specialize=["m", "n", "steps", "a_stride", "b_stride"])
def narrow_kernel(
    a: tma.tensor_descriptor, b_blocks: tma.tensor_descriptor, b_strips: tma.tensor_descriptor,
    row_scales: tma.tensor_descriptor, out_blocks: tma.tensor_descriptor, out_strips: tma.tensor_descriptor,
    b_scales: gl.tensor, bias: gl.tensor, residual: gl.tensor,
    m: gl.tensor, n: gl.tensor, steps: gl.tensor, a_stride: gl.tensor, b_stride: gl.tensor,
) -> None:  # fmt: skip
    """1x128 by 128x128 scales, into 16-bit rows that are all aligned."""
    VECTOR: gl.constexpr = gl.NVMMASharedLayout(0, element_bitwidth=32, rank=1)
    scales = gl.allocate_shared_memory(gl.float32, [_STAGES, 128], VECTOR)
    ring = (buffers(a, _STAGES), buffers(b_blocks, _STAGES), buffers(b_strips, _STAGES), scales), barriers(_STAGES, 1)
    outputs = (out_blocks, out_strips), (buffers(out_blocks, 2), buffers(out_strips, 2))
    tensors, sizes = (b_scales, bias, residual), (m, n, steps, a_stride, b_stride)
    wait_for_previous_kernel()
    gl.warp_specialize(
        [
            (_multiply, (tensors, outputs, ring, sizes, 0)),
            (_multiply, (tensors, outputs, ring, sizes, 1)),
            (_load, ((a, b_blocks, b_strips, row_scales), ring, sizes)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )
